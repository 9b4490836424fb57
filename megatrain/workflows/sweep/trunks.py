"""Runs that differ only in length under `wsd` train their common stable phase once.

Each keeps a checkpoint from just before its cooldown, and the next longer one branches from that.
"""

import json
import logging
import math
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from typing import Any

from megatrain.checkpoint.reader import Checkpoint
from megatrain.checkpoint.series import Series
from megatrain.config.durations import Span, parse_span
from megatrain.config.loading import flatten, merge
from megatrain.errors import UserError
from megatrain.io.storage import Folder
from megatrain.monitor.progress import RunLength
from megatrain.workflows import ledger
from megatrain.workflows.sweep.grid import Run
from megatrain.workflows.sweep.results import result_of

logger = logging.getLogger(__name__)

_RECORDING = ("eval", "log", "checkpoint")
_PROGRESS = {"steps": "step", "tokens": "tokens"}


def with_shared_warmups(runs: list[Run]) -> list[Run]:
    """A percentage would give each length its own warmup, so a run takes that of the next shorter one.

    Other rates and seeds count too, so that they stay comparable. A run that has begun keeps its warmup.
    """
    groups: dict[str, list[Run]] = defaultdict(list)
    for run in runs:
        if run.config.optim.warmup.unit == "percent":
            others = _without_length(run)
            del others["seed"], others["optim"]["lr"]
            groups[json.dumps([others, _length(run)[0]], sort_keys=True)].append(run)
    changed = {}
    for group in groups.values():
        begun, shared = {run.name: _begun_with(run) for run in group}, None
        for run in sorted(group, key=lambda run: (_length(run), begun[run.name] is None)):
            own = begun[run.name] or (shared if stable_phase(run) else None) or _warmup(run)[1]
            if not math.isclose(own, _warmup(run)[1]):
                changed[run.name] = _with_warmup(run, Span(100 * own / _length(run)[1], "percent"))
            shared = own if stable_phase(run) else shared
    if changed:
        logger.info("%d runs take a shorter one's optim.warmup, to share its stable phase.", len(changed))
    return [changed.get(run.name, run) for run in runs]


def _begun_with(run: Run) -> float | None:
    """The warmup in the run's folder, in the unit of its length."""
    if not (record := ledger.record_of(run.stage)):
        return None
    written = parse_span(flatten(record["settings"]).get("optim.warmup", run.config.optim.warmup))
    return written.amount * _length(run)[1] / 100


def _with_warmup(run: Run, warmup: Span) -> Run:
    stage = replace(run.stage, settings=merge(run.stage.settings, {"optim": {"warmup": str(warmup)}}))
    optim = run.config.optim.model_copy(update={"warmup": warmup})
    return replace(run, stage=stage, config=run.config.model_copy(update={"optim": optim}))


class Trunks:
    def __init__(self, runs: list[Run]) -> None:
        groups: dict[str, list[Run]] = defaultdict(list)
        for run in runs:
            if stable_phase(run):
                others = _without_length(run), _length(run)[0], run.stage.ranks
                others[0]["optim"]["warmup"] = "{} {:.9g}".format(*_warmup(run))
                groups[json.dumps(others, sort_keys=True)].append(run)
        chains = [sorted(group, key=_length) for group in groups.values() if len(group) > 1]
        self.shorter = {run.name: chain[:place] for chain in chains for place, run in enumerate(chain)}
        """For each run that shares a trunk, those that must end before it starts."""

    def flags(self, run: Run) -> list[str]:
        """They stay out of the run's settings, since it gets the same weights without them."""
        if run.name not in self.shorter:
            return []
        flags = [f"--checkpoint.permanent_every={stable_phase(run)} {_length(run)[0]}"]
        if not any(_series(run).completed_steps()):
            # A branch from a diverged run would start at its loss, and so not be seen to have diverged.
            sound = (each for each in self.shorter[run.name][::-1] if result_of(each).status != "diverged")
            starts = (_trunk_end(each, _length(run)[1]) for each in sound)
            flags += [f"--resume={start}"] if (start := next(filter(None, starts), None)) else []
        return flags


def stable_phase(run: Run) -> int:
    """How far the run trains as any longer one would, in the unit of its length; 0 if that isn't certain."""
    config, limits = run.config, RunLength(run.config.train).limits
    (unit, length), decay = _length(run), config.optim.decay
    if config.optim.schedule != "wsd" or len(limits) > 1 or unit not in _PROGRESS:
        return 0
    # RL's rewards and rollouts can read the length, and so does any other duration that is a share of it.
    settings = {key: value for key, value in _without_length(run).items() if key not in _RECORDING}
    del settings["optim"]["decay"], settings["optim"]["warmup"]
    if run.stage.kind == "rl" or re.search(r'"(?!0%)[\d.e+-]+%"', json.dumps(settings)):
        return 0
    if config.resume != "auto" or config.new_data or config.checkpoint.permanent_every:
        return 0
    cooldown = {"percent": length * decay.amount / 100, unit: decay.amount}.get(decay.unit, length)
    # A shorter one would save little, and leave many permanent checkpoints.
    return math.floor(length - cooldown) if cooldown <= 0.75 * length else 0


def _length(run: Run) -> tuple[str, float]:
    return next(iter(RunLength(run.config.train).limits.items()))


def _warmup(run: Run) -> tuple[str, float]:
    warmup, (unit, length) = run.config.optim.warmup, _length(run)
    return (unit, warmup.amount * length / 100) if warmup.unit == "percent" else (warmup.unit, warmup.amount)


def _without_length(run: Run) -> dict[str, Any]:
    left_out: Any = {"output_dir": True, "checkpoint": {"dir"}, "train": {"max_steps", "max_tokens"}}
    return run.config.model_dump(mode="json", exclude=left_out)


def _series(run: Run) -> Series:
    return Series(Folder.at(run.config.checkpoint.dir or run.stage.folder / "checkpoints"))


def _trunk_end(run: Run, before: float) -> str | None:
    """The checkpoint of the step that reached the end of the run's stable phase, if it still has that."""
    (unit, _), stable, series = _length(run), stable_phase(run), _series(run)
    for step in sorted(series.completed_steps()):
        with suppress(UserError):
            checkpoint = Checkpoint.open(series.folder_of(step).path)
            state = checkpoint.state
            is_marked = state["config"]["checkpoint"]["permanent_every"] in (stable, f"{stable} {unit}")
            reached = state["progress"][_PROGRESS[unit]]
            # Later permanent ones lie at multiples of it, in the cooldown.
            if is_marked and state["permanent"] and reached < min(2 * stable, before):
                return checkpoint.path
    return None
