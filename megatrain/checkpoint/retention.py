"""Which checkpoints stay."""

import json
import math
from typing import NamedTuple

from megatrain.checkpoint.manifest import MANIFEST, STATE
from megatrain.checkpoint.series import SUPERSEDED, Series, remove_checkpoint
from megatrain.config.checkpoint import CheckpointConfig


class Saved(NamedTuple):
    step: int
    is_usable: bool
    is_permanent: bool
    eval_loss: float | None


def steps_to_remove(saved: list[Saved], keep: int, keep_best: bool) -> list[int]:
    """Those older than the newest `keep` usable ones, except the permanent ones and the best."""
    usable = sorted((each for each in saved if each.is_usable), key=lambda each: each.step)
    if len(usable) < keep:
        return []
    scored = [(each.eval_loss, each.step) for each in usable if each.eval_loss is not None]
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
        for step in steps_to_remove(list(self._known.values()), self._config.keep, self._config.keep_best):
            remove_checkpoint(self._series.folder_of(step))

    def _look_at(self, step: int) -> Saved:
        folder = self._series.folder_of(step)
        names = folder.names()
        try:
            state = dict(json.loads(folder.read(STATE) or b""))
        except (ValueError, TypeError):
            # If it was complete it may have been permanent, so it is left to its owner.
            return Saved(step, is_usable=False, is_permanent=MANIFEST in names, eval_loss=None)
        loss = state.get("eval_loss")
        is_usable = MANIFEST in names and SUPERSEDED not in names
        is_scored = isinstance(loss, int | float) and math.isfinite(loss)
        return Saved(step, is_usable, bool(state.get("permanent")), loss if is_scored else None)
