"""How far a run has come, how long it is, and when something periodic is due."""

import math
from dataclasses import dataclass, replace

from megatrain.config.durations import EPOCH, Span
from megatrain.config.schema import TrainConfig


@dataclass(frozen=True)
class Clock:
    """An amount of training, in each unit that a duration can have."""

    steps: int = 0
    tokens: int = 0
    consumed: int = 0
    """Data, in units of `EPOCH`."""

    def __add__(self, other: "Clock") -> "Clock":
        return Clock(self.steps + other.steps, self.tokens + other.tokens, self.consumed + other.consumed)

    def __sub__(self, other: "Clock") -> "Clock":
        return Clock(self.steps - other.steps, self.tokens - other.tokens, self.consumed - other.consumed)

    def read(self, unit: str) -> float:
        return {"steps": self.steps, "tokens": self.tokens, "epochs": self.consumed / EPOCH}[unit]


@dataclass(frozen=True)
class Progress:
    step: int = 0
    """Global batches consumed, applied or skipped."""
    updates: int = 0
    samples: int = 0
    tokens: int = 0
    epoch: int = 0
    batch_offset: int = 0
    """Steps since `epoch` last changed."""
    consumed: int = 0
    seconds: float = 0.0
    """Training time, over all launches."""
    flops: int = 0
    """The model FLOPs of training on `tokens`; 0 if the task can't count them."""

    @property
    def clock(self) -> Clock:
        return Clock(self.step, self.tokens, self.consumed)

    def at_start_of_data(self) -> "Progress":
        return replace(self, epoch=0, batch_offset=0, consumed=0)


class RunLength:
    def __init__(self, config: TrainConfig) -> None:
        limits = {"steps": config.max_steps, "tokens": config.max_tokens, "epochs": config.epochs}
        self.limits = {unit: limit for unit, limit in limits.items() if limit} or {"epochs": 1}

    @property
    def whole_epochs(self) -> int | None:
        """How many passes the loader must offer."""
        return math.ceil(self.limits["epochs"]) if "epochs" in self.limits else None

    def share(self, clock: Clock) -> float:
        """The share done of the nearest limit; the run is over at 1."""
        return max(clock.read(unit) / limit for unit, limit in self.limits.items())

    def read(self, clock: Clock, unit: str) -> float:
        return 100 * self.share(clock) if unit == "percent" else clock.read(unit)

    def is_due(self, interval: Span | None, before: Progress, after: Progress) -> bool:
        if interval is None:
            return False

        def periods(progress: Progress) -> int:
            if interval.unit == "seconds":
                amount = progress.seconds
            elif interval.unit == "epochs" and float(interval.amount).is_integer():
                amount = progress.epoch
            else:
                amount = self.read(progress.clock, interval.unit)
            return math.floor(amount / interval.amount + 1e-9)

        return periods(after) > periods(before)
