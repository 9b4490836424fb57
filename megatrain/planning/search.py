"""Finding the fastest of thousands of settings that fits, with few of them traced."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from megatrain.config.schema import Config
from megatrain.planning.memory import Memory

# How far each miss lowers the rough peak that is worth a trace.
_CAUTION = 0.97


@dataclass(frozen=True)
class Estimate:
    config: Config
    layout: str
    rows: int
    """The rows in a micro-batch."""
    memory: Memory
    step_s: float
    fits: bool
    idle_ranks: int = 0
    """The batch has no row for them."""

    @property
    def is_usable(self) -> bool:
        return self.fits and not self.idle_ranks


def merit(estimate: Estimate) -> tuple[bool, bool, float]:
    """Less is better."""
    return (
        not estimate.fits,
        not estimate.is_usable,
        estimate.step_s if estimate.fits else estimate.memory.peak,
    )


class Candidate(NamedTuple):
    config: Config
    rows: int
    rough_peak: float
    """It errs on the low side."""


def best_of(
    candidates: Sequence[Candidate],
    memory: float,
    step_s: Callable[[Config, int], float],
    estimate: Callable[[Config, int], Estimate | None],
) -> Estimate | None:
    """The fastest that fits, or else the smallest. `estimate` gives None for one that can't run."""
    hopeful = sorted((each for each in candidates if each.rough_peak <= memory), key=lambda c: step_s(*c[:2]))
    for config, rows, rough_peak in hopeful:
        if rough_peak <= memory and (found := estimate(config, rows)):
            if found.fits:
                return found
            memory *= _CAUTION
    by_size = sorted(candidates, key=lambda each: each.rough_peak)
    return next(filter(None, (estimate(config, rows) for config, rows, _ in by_size)), None)
