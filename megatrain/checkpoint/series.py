"""The folder of a run's checkpoints: their names and order, putting one in place, and which ones stay."""

import json
import math
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from megatrain.checkpoint.manifest import MANIFEST, MODEL_FOLDER, STATE, DamagedCheckpoint, Manifest
from megatrain.checkpoint.older import is_older_id, run_id_of
from megatrain.config.checkpoint import CheckpointConfig
from megatrain.io.owned import files_in, remove_files, remove_matching, set_aside, unchanged_files
from megatrain.io.storage import Folder

LATEST = "latest"
SUPERSEDED = "superseded"
STEP_NAME = re.compile(r"step_([0-9]{6}|[1-9][0-9]{6,})")
ASIDE_NAME = re.compile(r"(step_[0-9]{6,})\.saving-[0-9a-f]+")

_SAVING = ".saving"
"""This file marks a save in progress on object storage, which can't rename a folder."""
_REMOVING = ".removing"
"""The manifest of a checkpoint that is being removed."""
_MARKS = rf"{SUPERSEDED}|\{_SAVING}|\..*\.[0-9a-f]{{8}}\.tmp"
_UNFINISHED = rf"rank_\d{{5,}}(_\d+\.safetensors|\.json|\.[0-9a-f]+\.done)|{STATE}|{MODEL_FOLDER}/.*"


def name_of(step: int) -> str:
    return f"step_{step:06d}"


def remove_checkpoint(folder: Folder, is_unfinished: bool = False) -> None:
    """Remove what its manifest lists, if unchanged. Any other file stays, and so then does the folder."""
    if folder.is_link:
        return
    present = files_in(folder)
    if record := next((name for name in (MANIFEST, _REMOVING) if name in present), None):
        if (ours := _listed_in(folder, record, folder)) is None:
            return
        if record == MANIFEST:  # So that an interrupted removal leaves nothing that looks complete.
            folder.rename_file(MANIFEST, _REMOVING)
        remove_files(folder, ours)
    elif is_unfinished or _SAVING in present or ASIDE_NAME.fullmatch(os.path.basename(folder.inner)):
        remove_matching(folder, _UNFINISHED)
    elif present:
        return
    remove_files(folder / MODEL_FOLDER, ())
    remove_matching(folder, rf"{_MARKS}|\{_REMOVING}")


def _listed_in(checkpoint: Folder, record: str, folder: Folder) -> list[str] | None:
    """The files in `folder` that are as the checkpoint's manifest has them. None if that isn't ours."""
    try:
        files = Manifest.decode(checkpoint.read(record) or b"", checkpoint.path).files
    except DamagedCheckpoint:
        return None
    return unchanged_files(folder, files, sealed_by=MANIFEST if checkpoint == folder else None)


def _state_in(folder: Folder) -> dict[str, Any] | None:
    try:
        return dict(json.loads(folder.read(STATE) or b""))
    except (ValueError, TypeError):
        return None


def _is_of_another(state: Mapping[str, Any], own: Mapping[str, Any]) -> bool:
    """Whether another run or command wrote it."""
    writer, run = run_id_of(state), run_id_of(own)
    is_own = writer in (None, run) or (is_older_id(writer) and is_older_id(run))
    return "imported" in state or "averaged" in state or not is_own


class Series:
    def __init__(self, root: Folder) -> None:
        self.root = root

    def folder_of(self, step: int) -> Folder:
        return self.root / name_of(step)

    def steps(self) -> list[int]:
        """The steps that have a folder, complete or not, newest first."""
        matches = map(STEP_NAME.fullmatch, self.root.names())
        return sorted((int(match[1]) for match in matches if match), reverse=True)

    def latest(self) -> int | None:
        match = STEP_NAME.fullmatch((self.root.read(LATEST) or b"").decode(errors="replace").strip())
        return int(match[1]) if match else None

    def completed_steps(self) -> Iterator[int]:
        """The steps whose save once completed, newest first. They may have been damaged since."""
        latest = self.latest()
        for step in sorted({*self.steps(), *([] if latest is None else [latest])}, reverse=True):
            names = self.folder_of(step).names()
            if (MANIFEST in names or step == latest) and SUPERSEDED not in names:
                yield step

    def has_one_of(self, run_id: str) -> bool:
        return any(run_id_of(_state_in(self.folder_of(step)) or {}) == run_id for step in self.steps())

    def begin(self, step: int, token: str) -> str:
        """The name of an empty folder to save `step` into. What is under the step's name stays as it is."""
        if self.root.is_local or files_in(self.folder_of(step)):
            return f"{name_of(step)}.saving-{token}"
        self.folder_of(step).publish(_SAVING, b"")
        return name_of(step)

    def commit(self, step: int, name: str) -> None:
        """Make the complete checkpoint in the folder `name` the run's newest."""
        if name == name_of(step):
            self.folder_of(step).remove_file(_SAVING)
        else:
            self._move(self.root / name, step)
        self.end_at(step)

    def end_at(self, step: int | None) -> None:
        """Make a step's checkpoint the newest, or with None none. Later ones are of a history given up."""
        for later in self.steps():
            if (step is None or later > step) and MANIFEST in (folder := self.folder_of(later)).names():
                if folder.is_link:
                    set_aside(self.root, [name_of(later)])
                elif SUPERSEDED not in folder.names():
                    folder.publish(SUPERSEDED, f"by {name_of(step or 0)}\n".encode())
        if step is not None:
            self.root.publish(LATEST, f"{name_of(step)}\n".encode())
        elif self.latest() is not None:
            self.root.remove_file(LATEST)
        self.root.sync()

    def recover(self) -> None:
        """Finish or clear away the saves that an earlier process left, and make room for the next."""
        if LATEST in self.root.names() and self.latest() is None:
            set_aside(self.root, [LATEST])
        latest = self.latest()
        for name in self.root.names():
            aside, own = ASIDE_NAME.fullmatch(name), STEP_NAME.fullmatch(name)
            if not (aside or (own and (latest is None or int(own[1]) > latest))):
                continue
            if MANIFEST not in (self.root / name).names():
                remove_checkpoint(self.root / name)
            elif aside:
                self.commit(int(aside[1].removeprefix("step_")), name)

    def _move(self, source: Folder, step: int) -> None:
        # `source` is complete throughout, so `recover` can finish the move from any point.
        target, is_local = self.folder_of(step), self.root.is_local
        is_no_folder = is_local and (target.is_link or os.path.isfile(target.inner))
        if is_no_folder or _is_of_another(_state_in(target) or {}, _state_in(source) or {}):
            files = (f"{name_of(step)}/{name}" for name in files_in(target))
            set_aside(self.root, [name_of(step)] if is_local else list(files))
        remove_checkpoint(target)
        if is_local and not target.names():
            os.rename(source.inner, target.inner)
            self.root.sync()
            return
        remove_files(target, _listed_in(source, MANIFEST, target) or ())  # An interrupted move copied them.
        names = sorted(files_in(source), key=lambda name: name == MANIFEST)
        present = target.names() if is_local else files_in(target)
        needed = rf"{_UNFINISHED}|{MODEL_FOLDER}|{MANIFEST}|{SUPERSEDED}"
        set_aside(target, [name for name in present if re.fullmatch(needed, name)])
        for name in names:
            source.copy_file(name, target)
        remove_checkpoint(source)


class Saved(NamedTuple):
    is_usable: bool
    is_permanent: bool
    cost: float | None
    """The figure that `checkpoint.keep_best` follows, signed so that the lowest is the best."""


class Retention:
    def __init__(self, series: Series, config: CheckpointConfig) -> None:
        self._series, self._config = series, config
        self._known: dict[int, Saved] = {}
        self.damaged: set[int] = set()

    def prune(self, newest: int) -> None:
        """Remove all but the newest `keep` usable ones, the permanent, the best and the newest sound one."""
        if self._config.keep is None:
            return
        own = _state_in(self._series.folder_of(newest)) or {}
        self.damaged.discard(newest)
        earlier = [step for step in self._series.steps() if step < newest]
        self._known = {step: self._known.get(step) or self._look_at(step, own) for step in earlier}
        self._known[newest] = self._look_at(newest, own)
        usable = {step: each for step, each in sorted(self._known.items()) if each.is_usable}
        if len(usable) < self._config.keep:
            return
        oldest_kept = list(usable)[-self._config.keep]
        scored = [(each.cost, step) for step, each in usable.items() if each.cost is not None]
        best = min(scored)[1] if self._config.keep_best and scored else None
        sound_step = own.get("rollbacks", {}).get("sound_step", newest)
        sound = max((step for step in usable if step <= sound_step), default=None)
        for step, each in list(self._known.items()):
            if step < oldest_kept and not each.is_permanent and step not in (best, sound):
                remove_checkpoint(self._series.folder_of(step))
                del self._known[step]

    def _look_at(self, step: int, own: Mapping[str, Any]) -> Saved:
        folder = self._series.folder_of(step)
        names, state = folder.names(), _state_in(folder)
        if state is None or _is_of_another(state, own):
            # One whose state is lost may have been permanent, so it too is left to its owner.
            return Saved(is_usable=False, is_permanent=MANIFEST in names, cost=None)
        by, best = self._config.keep_best, state.get("best") or {}
        cost = state.get("eval_loss") if by is True else best.get("cost") if best.get("by") == by else None
        is_usable = MANIFEST in names and SUPERSEDED not in names and step not in self.damaged
        is_scored = isinstance(cost, int | float) and math.isfinite(cost)
        return Saved(is_usable, bool(state.get("permanent")), cost if is_scored else None)
