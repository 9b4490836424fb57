"""The learning rate. Its clock advances only with applied updates."""

import math
from dataclasses import asdict, replace
from typing import Any

from megatrain.config.schema import OptimConfig
from megatrain.monitor.progress import Clock, RunLength

INVERSE_SQRT_STEPS_WITHOUT_WARMUP = 10_000


class Schedule:
    def __init__(self, config: OptimConfig, length: RunLength) -> None:
        self._config, self._length = config, length
        self._applied = Clock()
        # Where warmup ended, in every unit: it may be set in one unit and the run's length in another.
        self._warmup = Clock()

    def rate(self, batch: Clock) -> float:
        """For the next update, which covers `batch`."""
        config = self._config
        if self._is_warming():
            return config.lr * min(
                1, self._length.read(self._applied + batch, config.warmup.unit) / config.warmup.amount
            )
        if config.schedule == "inverse_sqrt":
            scale = self._warmup.steps or INVERSE_SQRT_STEPS_WITHOUT_WARMUP
            return max(config.min_lr, config.lr * math.sqrt(scale / max(scale, self._applied.steps)))
        return config.min_lr + (config.lr - config.min_lr) * self._height(batch)

    def _height(self, batch: Clock) -> float:
        done, warmed = self._length.share(self._applied), self._length.share(self._warmup)
        left = max(0.0, 1 - done) / max(1 - warmed, 1e-12)
        match self._config.schedule:
            case "cosine":
                return (1 - math.cos(math.pi * left)) / 2
            case "linear":
                return left
            case "wsd" if self._config.decay.amount:
                # The run's length in the decay's unit is exact or, in another unit, extrapolated.
                decay, after = self._config.decay, self._applied + batch
                decay_share = (
                    decay.amount
                    * self._length.share(after)
                    / max(self._length.read(after, decay.unit), 1e-12)
                )
                return min(1.0, max(left, (1 - done) / max(decay_share, 1e-12)))
        return 1.0

    def advance(self, batch: Clock) -> None:
        if self._is_warming():
            self._warmup = self._applied + batch
        self._applied += batch

    def _is_warming(self) -> bool:
        warmup = self._config.warmup
        return self._length.read(self._applied, warmup.unit) < warmup.amount * (1 - 1e-9)

    def restart_epochs(self) -> None:
        self._applied, self._warmup = replace(self._applied, consumed=0), replace(self._warmup, consumed=0)

    def state(self) -> dict[str, Any]:
        return {"applied": asdict(self._applied), "warmup": asdict(self._warmup)}

    def load(self, state: dict[str, Any]) -> None:
        self._applied, self._warmup = Clock(**state["applied"]), Clock(**state["warmup"])

    def jump_to(self, steps: int) -> None:
        """For a checkpoint from another trainer, which has a step but none of our state."""
        for _ in range(steps):
            self.advance(Clock(steps=1))
