"""The folder of a run's checkpoints: their names and order, putting one in place, and which ones stay."""

import json
import math
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from megatrain.checkpoint.manifest import MANIFEST, STATE
from megatrain.config.checkpoint import CheckpointConfig
from megatrain.io.storage import Folder

LATEST = "latest"
SUPERSEDED = "superseded"
STEP_NAME = re.compile(r"step_([0-9]{6}|[1-9][0-9]{6,})")
ASIDE_NAME = re.compile(r"(step_[0-9]{6,})\.saving-[0-9a-f]+")


def name_of(step: int) -> str:
    return f"step_{step:06d}"


def remove_checkpoint(folder: Folder) -> None:
    # The manifest goes first, so that an interrupted removal leaves nothing that looks complete.
    if not (folder.is_local and os.path.islink(folder.inner)):
        folder.remove_file(MANIFEST)
    folder.remove()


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
            # Only object storage, which can't rename, has unfinished saves under a step's own name.
            was_complete = MANIFEST in names or self.root.is_local or (latest is not None and step <= latest)
            if was_complete and SUPERSEDED not in names:
                yield step

    def begin(self, step: int, token: str) -> str:
        """The name of an empty folder to save `step` into. A checkpoint of that step stays as it is."""
        if self.root.is_local or MANIFEST in self.folder_of(step).names():
            return f"{name_of(step)}.saving-{token}"
        self.folder_of(step).remove()
        return name_of(step)

    def commit(self, step: int, name: str) -> None:
        """Make the complete checkpoint in the folder `name` the run's newest."""
        if name != name_of(step):
            self._move(self.root / name, self.folder_of(step))
        # After a return to an earlier step, the later ones are of a history that was given up.
        for later in self.steps():
            if later > step:
                self.folder_of(later).publish(SUPERSEDED, f"by {name_of(step)}\n".encode())
        self.root.publish(LATEST, f"{name_of(step)}\n".encode())
        self.root.sync()

    def recover(self) -> None:
        """Finish or clear away the saves that an earlier process left aside."""
        for name in self.root.names():
            if not (match := ASIDE_NAME.fullmatch(name)):
                continue
            if MANIFEST in (self.root / name).names():
                self.commit(int(match[1].removeprefix("step_")), name)
            else:
                (self.root / name).remove()

    def _move(self, source: Folder, target: Folder) -> None:
        # `source` is complete throughout, so `recover` can finish the move from any point.
        remove_checkpoint(target)
        if self.root.is_local:
            os.rename(source.inner, target.inner)
            self.root.sync()
            return
        for name in sorted(source.sizes(), key=lambda name: name == MANIFEST):
            source.copy_file(name, target)
        remove_checkpoint(source)


class Saved(NamedTuple):
    step: int
    is_usable: bool
    is_permanent: bool
    cost: float | None
    """By `checkpoint.keep_best`; the lowest is the best."""


def steps_to_remove(saved: list[Saved], keep: int, keep_best: bool) -> list[int]:
    """Those older than the newest `keep` usable ones, except the permanent ones and the best."""
    usable = sorted((each for each in saved if each.is_usable), key=lambda each: each.step)
    if len(usable) < keep:
        return []
    scored = [(each.cost, each.step) for each in usable if each.cost is not None]
    best = min(scored)[1] if keep_best and scored else None
    older = [each for each in saved if each.step < usable[-keep].step]
    return [each.step for each in older if not each.is_permanent and each.step != best]


class Retention:
    def __init__(self, series: Series, config: CheckpointConfig) -> None:
        self._series, self._config = series, config
        self._known: dict[int, Saved] = {}

    def mark_damaged(self, step: int) -> None:
        self._known[step] = self._look_at(step)._replace(is_usable=False)

    def prune(self, newest: int) -> None:
        if self._config.keep is None:
            return
        earlier = [step for step in self._series.steps() if step < newest]
        self._known = {step: self._known.get(step) or self._look_at(step) for step in earlier}
        self._known[newest] = self._look_at(newest)
        for step in steps_to_remove(
            list(self._known.values()), self._config.keep, bool(self._config.keep_best)
        ):
            remove_checkpoint(self._series.folder_of(step))

    def _look_at(self, step: int) -> Saved:
        folder = self._series.folder_of(step)
        names = folder.names()
        try:
            state = dict(json.loads(folder.read(STATE) or b""))
        except (ValueError, TypeError):
            # If it was complete it may have been permanent, so it is left to its owner.
            return Saved(step, is_usable=False, is_permanent=MANIFEST in names, cost=None)
        by, best = self._config.keep_best, state.get("best") or {}
        cost = state.get("eval_loss") if by is True else best.get("cost") if best.get("by") == by else None
        is_usable = MANIFEST in names and SUPERSEDED not in names
        is_scored = isinstance(cost, int | float) and math.isfinite(cost)
        return Saved(step, is_usable, bool(state.get("permanent")), cost if is_scored else None)
