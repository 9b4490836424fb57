"""Looking models up once for all ranks: other hosts may lack a folder, and the Hub limits its callers."""

import os
import socket
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from huggingface_hub import constants

from megatrain.checkpoint.reader import Checkpoint
from megatrain.config.schema import Config
from megatrain.distributed.agreement import Ranks
from megatrain.errors import UserError
from megatrain.io.shared_folder import ranks_sharing
from megatrain.io.storage import is_busy, retried

_NO_MODELS = {"data", "output_dir", "checkpoint", "resume"}

_locations: dict[str, str] = {}


@contextmanager
def locating_on_first_rank(config: Config, ranks: Ranks) -> Iterator[None]:
    """Collective. A run folder stands for one checkpoint, even if that run goes on saving."""
    _locations.update(ranks.on_rank_zero(lambda: _find(config)) if ranks.size > 1 else {})
    try:
        yield
    finally:
        _locations.clear()


@contextmanager
def configured(configure: Callable[[Config], None], config: Config, ranks: Ranks) -> Iterator[None]:
    """Collective. It configures a task, with its models looked up once and fixed until the block ends."""
    with locating_on_first_rank(config, ranks):
        models = [config.model.path, config.model.tokenizer, config.distill.teacher]
        asking_hub_once(lambda: configure(config), models, ranks)
        yield


def located(path: str) -> str:
    location = _locations.get(path, path)
    if path in _locations and "://" not in location and not os.path.exists(location):
        raise UserError(
            f"{location} is on the first rank's host, but not on {socket.gethostname()}; copy it there, or "
            "name a run whose checkpoint.dir all hosts see"
        )
    return location


def asking_hub_once(work: Callable[[], object], paths: Iterable[str | None], ranks: Ranks) -> None:
    """Collective. If a path is on the Hub, one rank fills each cache, and the others work from that."""
    cache = Path(constants.HF_HUB_CACHE)
    names = [
        path for path in paths if path and "://" not in path and not os.path.exists(os.path.expanduser(path))
    ]
    is_writable = os.access(next(folder for folder in (cache, *cache.parents) if folder.exists()), os.W_OK)
    if ranks.reduce_integers([not names or constants.HF_HUB_OFFLINE or not is_writable], "max")[0]:
        with ranks.patiently():
            work()
        return
    fills = ranks_sharing(cache, ranks)[0] == ranks.rank
    with ranks.patiently():
        if fills:
            retried(work, names[0], is_busy)
    with ranks.patiently():
        if not fills:
            # The Hub's client has no other switch that reaches every call which transformers makes.
            constants.HF_HUB_OFFLINE = True
            try:
                work()
            finally:
                constants.HF_HUB_OFFLINE = False


def _find(config: Config) -> dict[str, str]:
    paths = map(os.path.expanduser, _texts(config.model_dump(mode="json", exclude=_NO_MODELS)))
    found = {path: path for path in paths if os.path.isdir(path)}
    for path in found:
        with suppress(UserError):  # Loading it says what is wrong, if it is meant as a model.
            found[path] = checkpoint.path if (checkpoint := Checkpoint.find(path)) else path
    return found


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _texts(each)
