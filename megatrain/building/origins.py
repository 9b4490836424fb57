"""A run goes on only from the models that it began with, and has a copy of those that may vanish."""

import os
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, replace
from itertools import chain, count
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from megatrain.building.locations import Origin, origins_of, stamp_of
from megatrain.building.source import ModelSource
from megatrain.checkpoint.older import run_id_of
from megatrain.checkpoint.reader import PARALLEL_READS, Checkpoint
from megatrain.distributed.agreement import Ranks
from megatrain.errors import UserError
from megatrain.monitor.run_folder import RunFolder

# Above this, weights are compared by their fingerprint's samples alone.
_MOST_CHECKSUMMED_BYTES = 32 * 10**9


class Origins:
    """The models of one launch, by the setting that names each. Its methods are collective."""

    def __init__(self, folder: RunFolder | None, resumed: Checkpoint | None, ranks: Ranks) -> None:
        """Without a folder the models are only scored, so nothing is checked or copied."""
        self._folder, self._resumed, self._ranks = folder, resumed, ranks
        self._before, self._now = origins_of(resumed), dict[str, Origin]()
        self._is_own = bool(folder and resumed and resumed.run_folder.resolve() == folder.path.resolve())

    def enter(self, setting: str, source: ModelSource, may_change: bool = False) -> Origin:
        """Record the model, and refuse it if the resumed run had other weights there."""
        found = self._ranks.on_rank_zero(lambda: asdict(self._checked(setting, source, may_change)))
        # A branch makes its own copies, as its parent's names may be taken in its folder.
        self._now[setting] = Origin(**found if self._is_own else found | {"copy": None})
        return self._now[setting]

    def keep(self, setting: str, source: ModelSource, name: str) -> ModelSource:
        """A model that was entered, from a place where no other run can change it."""
        origin, folder = self._now[setting], self._folder
        if folder is None:
            return source
        made = [*self._now.values(), *(self._before.values() if self._is_own else ())]
        same = next((each.copy for each in made if each.copy and _is_same(each, origin)), None)
        same = same or origin.copy
        copy = same or self._ranks.on_rank_zero(lambda: _free_name(folder, name, made))
        frozen = self._resumed.state.get("model", {}).get("frozen weights") if self._resumed else None
        kept = source.kept_in(folder.path / copy, self._ranks, bool(same), frozen)
        self._now[setting] = replace(origin, copy=copy if kept.place == str(folder.path / copy) else None)
        return kept

    def state(self) -> dict[str, Any]:
        return {setting: asdict(origin) for setting, origin in self._now.items()}

    def _checked(self, setting: str, source: ModelSource, may_change: bool) -> Origin:
        before = self._before.get(setting)
        if before and before.is_named_by(source.path) and before.options in (None, source.options):
            if before.fingerprint is None:
                return replace(self._describe(source), folder=before.folder, copy=before.copy)
            assert self._resumed is not None
            if before.copy:
                is_stand_in = (self._resumed.run_folder / before.copy / "config.json").exists()
            else:  # The run needs no more than the config and tokenizer, or it checks the weights itself.
                is_stand_in = before.is_of_a_run or not os.path.isdir(os.path.expanduser(source.path))
            if is_stand_in or before.stamp == stamp_of(source.place):
                return before
        now = self._describe(source)
        if before and not (
            may_change or self._is_branched_from(source) or self._has_begun(before, now, source)
        ):
            assert self._resumed is not None
            same_path = before.path == now.path
            cause = "its weights have changed since" if same_path else f"{now.path} has other weights"
            raise UserError(
                f"{setting}: the run that saved {self._resumed.path} began with {before.path}, and {cause}. "
                + ("Put the earlier ones back" if same_path else f"Set {setting} to {before.path}")
                + " to go on, or start a new run with another output_dir or --resume never."
            )
        return now

    def _describe(self, source: ModelSource) -> Origin:
        path = os.path.expanduser(source.path)
        is_local = os.path.isdir(path) or source.place != path
        return Origin(
            source.path,
            source.options,
            os.path.abspath(path) if is_local and "://" not in path else None,
            source.is_of_a_run,
            stamp_of(source.place),
            source.fingerprint() if source.has_weights else "none",
            _checksum(source.files) if self._folder else None,
        )

    def _has_begun(self, before: Origin, now: Origin, source: ModelSource) -> bool:
        """Whether the weights that `now` describes are those that the run began with."""
        if before.fingerprint:
            return _is_same(before, now)
        assert self._resumed is not None
        # An older run recorded only its frozen weights, which are compared later.
        with suppress(UserError):
            if "frozen weights" not in self._resumed.state["model"]:
                return _is_same(self._describe(source.other(before.path, before.options)), now)
        return True

    def _is_branched_from(self, source: ModelSource) -> bool:
        """A branch may name the run that it comes from, for its config and tokenizer."""
        if (resumed := self._resumed) is None or self._is_own:
            return False
        if source.checkpoint:
            return run_id_of(source.checkpoint.state) == run_id_of(resumed.state)
        return source.is_of_a_run and Path(source.place).resolve().parent == resumed.run_folder.resolve()


def _free_name(folder: RunFolder, name: str, needed: list[Origin]) -> str:
    """A name that is unused, or has only a copy that no checkpoint needs."""
    names = chain([name], (f"{name}_{number}" for number in count(1)))
    taken = {*os.listdir(folder.path)} - {*folder.owned.names()} | {each.copy for each in needed}
    return next(each for each in names if each not in taken)


def _is_same(one: Origin, other: Origin) -> bool:
    checksums = {one.checksum, other.checksum} - {None}
    return one.fingerprint == other.fingerprint and len(checksums) < 2


def _checksum(files: list[Path]) -> str | None:
    """A digest of every value, however the tensors are divided among files."""
    size = sum(file.stat().st_size for file in files if file.suffix == ".safetensors")
    if not 0 < size <= _MOST_CHECKSUMMED_BYTES:
        return None

    def checksums(file: Path) -> Iterator[tuple[str, int]]:
        with safe_open(file, "pt") as tensors:
            for key in tensors.keys():  # noqa: SIM118
                yield key, zlib.crc32(tensors.get_tensor(key).flatten().view(torch.uint8).numpy().data)

    with ThreadPoolExecutor(PARALLEL_READS) as pool:
        found = sorted(chain(*pool.map(lambda file: list(checksums(file)), files)))
    return f"{zlib.crc32(repr(found).encode()):08x}"
