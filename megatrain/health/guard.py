"""Skipping updates whose loss spikes. Every rank sees the same global loss, so all decide alike."""

import math
from typing import Any

from megatrain.config.schema import GuardConfig


class SpikeGuard:
    def __init__(self, config: GuardConfig) -> None:
        self._config = config
        self._average: float | None = None
        self._since = 0
        self.skips_in_a_row = 0

    def skip_reason(self, step: int, loss: float) -> str | None:
        if not math.isfinite(loss):
            return "the loss is not finite"
        config, average = self._config, self._average or 0
        if config.spikes and step - self._since >= config.start and 0 < config.factor * average < loss:
            return f"the loss {loss:.4g} is over {config.factor:g} times its moving average, {average:.4g}"
        return None

    def record(self, loss: float, applied: bool) -> None:
        self.skips_in_a_row = 0 if applied else self.skips_in_a_row + 1
        if applied:
            previous = loss if self._average is None else self._average
            self._average = previous + self._config.smoothing * (loss - previous)

    @property
    def has_given_up(self) -> bool:
        return self.skips_in_a_row >= self._config.max_skips

    def restart(self, step: int) -> None:
        """Forget the level, and allow a grace period from `step`."""
        self._average, self._since, self.skips_in_a_row = None, step, 0

    def state(self) -> dict[str, Any]:
        return {"average": self._average, "since": self._since, "skips_in_a_row": self.skips_in_a_row}

    def load(self, state: dict[str, Any]) -> None:
        self._average, self._since = state["average"], state["since"]
        self.skips_in_a_row = state["skips_in_a_row"]
