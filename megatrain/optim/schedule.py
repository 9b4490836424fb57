"""The learning rate. Its clock is the run's own, skipped steps included, so both end together."""

import math
from dataclasses import asdict, replace
from typing import Any

from megatrain.config.schema import OptimConfig
from megatrain.monitor.progress import Clock, RunLength

INVERSE_SQRT_STEPS_WITHOUT_WARMUP = 10_000


class Schedule:
    def __init__(self, config: OptimConfig, length: RunLength) -> None:
        self._config, self._length = config, length
        self._clock = Clock()
        self._counts_skips = True
        # Where warmup ended, in every unit: it may be set in one unit and the run's length in another.
        self._warmup = Clock()
        self._since = Clock()
        """Where rows got their present length. One unit is extrapolated from another over the steps since."""

    def rate(self, batch: Clock) -> float:
        """The rate of the next update, which covers `batch`."""
        config = self._config
        if self._is_warming():
            return config.lr * min(
                1, self._length.read(self._clock + batch, config.warmup.unit) / config.warmup.amount
            )
        if config.schedule == "inverse_sqrt":
            scale = self._warmup.steps or INVERSE_SQRT_STEPS_WITHOUT_WARMUP
            return max(config.min_lr, config.lr * math.sqrt(scale / max(scale, self._clock.steps)))
        return config.min_lr + (config.lr - config.min_lr) * self._height(batch)

    def _height(self, batch: Clock) -> float:
        done, warmed = self._length.share(self._clock), self._length.share(self._warmup)
        left = max(0.0, 1 - done) / max(1 - warmed, 1e-12)
        match self._config.schedule:
            case "cosine":
                return (1 - math.cos(math.pi * left)) / 2
            case "linear":
                return left
            case "wsd" if self._config.decay.amount:
                # The run's length in the decay's unit is exact or, in another unit, extrapolated.
                decay, after = self._config.decay, self._clock + batch - self._since
                decay_share = (
                    decay.amount
                    * self._length.share(after)
                    / max(self._length.read(after, decay.unit), 1e-12)
                )
                return min(1.0, max(left, (1 - done) / max(decay_share, 1e-12)))
        return 1.0

    def advance(self, batch: Clock, is_skipped: bool = False) -> None:
        if is_skipped and not self._counts_skips:
            return
        if self._is_warming():
            self._warmup = self._clock + batch
        self._clock += batch

    def _is_warming(self) -> bool:
        warmup = self._config.warmup
        return self._length.read(self._clock, warmup.unit) < warmup.amount * (1 - 1e-9)

    def change_pace(self) -> None:
        self._since = self._clock

    def restart_epochs(self) -> None:
        self._since = replace(self._since, consumed=0)
        self._clock, self._warmup = replace(self._clock, consumed=0), replace(self._warmup, consumed=0)

    def state(self) -> dict[str, Any]:
        clocks = {
            "applied": asdict(self._clock),
            "warmup": asdict(self._warmup),
            "since": asdict(self._since),
        }
        return clocks | {"counts_skips": self._counts_skips}

    def load(self, state: dict[str, Any], now: Clock, is_same: bool) -> None:
        """A run from version 0.1 left skipped steps out, and goes on so while its schedule is the same."""
        self._counts_skips = state.get("counts_skips", False) or not is_same
        self._clock = now if self._counts_skips else Clock(**state["applied"])
        self._warmup, self._since = Clock(**state["warmup"]), Clock(**state.get("since", {}))

    def jump_to(self, steps: int) -> None:
        """A checkpoint from another trainer has a step, but none of our state."""
        for _ in range(steps):
            self.advance(Clock(steps=1))
