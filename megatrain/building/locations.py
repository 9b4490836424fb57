"""Where the models that a run names are now. One rank looks, as other hosts may lack a folder."""

import hashlib
import os
import socket
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import constants

from megatrain.checkpoint.frozen import frozen_location
from megatrain.checkpoint.older import origins_in
from megatrain.checkpoint.reader import Checkpoint
from megatrain.config.schema import Config
from megatrain.distributed.agreement import Ranks
from megatrain.errors import UserError
from megatrain.io.shared_folder import ranks_sharing
from megatrain.io.storage import Folder, is_busy, retried
from megatrain.monitor.run_folder import RunFolder

START = "model.path"
_NO_MODELS = {"data", "output_dir", "checkpoint", "resume"}

_places: dict[str, list[str]] = {}


@dataclass(frozen=True)
class Origin:
    """What a checkpoint records of a model that its run started from or keeps frozen."""

    path: str
    """The path as the setting spells it."""
    options: list[Any] | None = None
    """`model.revision` and `model.from_scratch`."""
    folder: str | None = None
    """The absolute path, unless the model is on the Hub."""
    is_of_a_run: bool = False
    """Another run wrote it, and may replace or move it."""
    stamp: str | None = None
    fingerprint: str | None = None
    checksum: str | None = None
    copy: str | None = None
    """The name of the run's own copy, in its folder."""

    def is_named_by(self, path: str) -> bool:
        return path == self.path or os.path.abspath(os.path.expanduser(path)) == self.folder


def origins_of(checkpoint: Checkpoint | None) -> dict[str, Origin]:
    """The models of a checkpoint's run, by the setting that names each."""
    stored = origins_in(checkpoint.state, checkpoint.run_folder) if checkpoint else {}
    return {setting: Origin(**origin) for setting, origin in stored.items()}


@contextmanager
def configured(configure: Callable[[Config], None], config: Config, ranks: Ranks) -> Iterator[None]:
    """Collective. It configures a task, with its models looked up once and fixed until the block ends.

    So a run folder stands for one checkpoint, even if that run goes on saving.
    """
    _places.update({"": []} | ranks.on_rank_zero(lambda: find(config)))  # Never empty during a run.
    try:
        models = [config.model.path, config.model.tokenizer, config.distill.teacher]
        asking_hub_once(
            lambda: configure(config), [path and _places.get(path, [path])[0] for path in models], ranks
        )
        yield
    finally:
        _places.clear()


def relocate(config: Config, ranks: Ranks) -> bool:
    """Collective. Look again for models that the run has since moved, and say whether there were any."""

    def look() -> dict[str, list[str]]:
        gone = [path for path, places in _places.items() if places and _is_gone(places[0])]
        found = find(config) if gone else {}
        return {path: found.get(path, []) for path in gone}

    _places.update(moved := ranks.on_rank_zero(look))
    return bool(moved)


def located(path: str, config: Config | None = None) -> str:
    """Outside a run, only a `config` can lead to a run's own copy."""
    places = (_places or (find(config) if config else {})).get(path)
    if not places:
        return path
    if place := next((place for place in places if "://" in place or os.path.exists(place)), None):
        return place
    raise UserError(
        f"{places[-1]} is on the first rank's host, but not on {socket.gethostname()}; copy it there, or "
        "name a run whose checkpoint.dir all hosts see"
    )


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


def find(config: Config) -> dict[str, list[str]]:
    """The places of each path that may name a model. A host takes the first that it has."""
    folder, resumed = RunFolder(config.output_dir), checkpoint_to_resume(config)
    origins, found = origins_of(resumed), {}
    for spelled in _texts(config.model_dump(mode="json", exclude=_NO_MODELS)):
        path = os.path.expanduser(spelled)
        named = _pinned(path)
        if not resumed and named in (None, path) and not Path(path, "config.json").exists():
            named = _set_aside_in(folder, path) or named
        own = _own_places(spelled, named, origins, resumed, config) if resumed else []
        if places := [*own, *filter(None, [named])]:
            found[path] = places
    return found


def stamp_of(location: str) -> str:
    """A digest that changes when a file in the folder is written. It reads none of them."""
    entries = sorted(Path(location).iterdir()) if os.path.isdir(location) else []
    files = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in entries if path.is_file()]
    return hashlib.sha256(repr(files or location).encode()).hexdigest()[:16]


def _own_places(
    path: str, named: str | None, origins: dict[str, Origin], resumed: Checkpoint, config: Config
) -> list[str]:
    """What a run that goes on has in place of the model at `path`."""
    copies = [
        resumed.run_folder / each.copy for each in origins.values() if each.copy and each.is_named_by(path)
    ]
    if copies := [copy for copy in copies if (copy / "config.json").exists()]:
        return [str(copies[0])]
    if not ((start := origins.get(START)) and start.folder and start.is_named_by(path)):
        return []
    if "frozen weights" in resumed.state["model"]:
        # The start's own files are needed. An older run has no copy of them, but they may lie nearby.
        place = start.folder if start.fingerprint else frozen_location(resumed, config.model.allow_pickle)
        return [place] if os.path.abspath(place) != start.folder and os.path.isdir(place) else []
    # It needs only a config and a tokenizer, which each of its checkpoints has too.
    is_lost = named is None or (start.is_of_a_run and stamp_of(named) != start.stamp)
    return [resumed.path] if is_lost else []


def checkpoint_to_resume(config: Config) -> Checkpoint | None:
    """The checkpoint that the run is about to go on from, or one just like it."""
    folder = RunFolder(config.output_dir)
    if config.resume == "never" or folder.is_half_moved():
        return None
    with suppress(UserError):  # The run itself says what is wrong with a checkpoint.
        own = Checkpoint.newest_in(
            Folder.at(config.checkpoint.dir or folder.path / "checkpoints"), folder.path
        )
        return own or (None if config.resume in ("auto", "required") else Checkpoint.open(config.resume))
    return None


def _set_aside_in(folder: RunFolder, path: str) -> str | None:
    """Where the folder's own result is, once `resume: never` has set its run aside."""
    inner = Path(os.path.relpath(os.path.realpath(path), folder.path.resolve()))
    if not path or inner.parts[:1] == ("..",):
        return None
    return next(filter(None, (_pinned(str(run / inner)) for run in folder.earlier_runs())), None)


def _pinned(path: str) -> str | None:
    """The checkpoint that a run folder stands for, any other folder, or None."""
    with suppress(UserError):  # Loading it says what is wrong, if it is meant as a model.
        checkpoint = Checkpoint.find(path) if os.path.isdir(path) else None
        return checkpoint.path if checkpoint else path if os.path.isdir(path) else None
    return None


def _is_gone(place: str) -> bool:
    return not (Folder.at(place).names() if "://" in place else os.path.exists(place))


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _texts(each)
