"""What counts as a spike. It follows from the global loss and gradient norm, so all ranks decide alike."""

import math
import statistics
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from megatrain.config.schema import GuardConfig

DIVERGED = 0.4
"""A loss that has risen by this much on the guard's scale, about a half, has left the run's course."""
_LEVEL_STEPS = 8
# A large batch's figures hardly vary, and a step that is a few percent off does no harm.
_LEAST_LOSS_SPREAD, _LEAST_NORM_SPREAD = 0.02, 0.15
_USUAL_SIGMA = 6.0


class Limits(NamedTuple):
    """The largest loss and gradient norm with which a step makes its update."""

    loss: float = math.inf
    grad_norm: float = math.inf

    def allow(self, loss: float, grad_norm: float) -> bool:
        return math.isfinite(loss + grad_norm) and loss <= self.loss and grad_norm <= self.grad_norm

    def within(self, other: "Limits") -> "Limits":
        return Limits(*map(min, self, other))


NO_UPDATE = Limits(-math.inf, -math.inf)


def loss_scale(loss: float) -> float:
    """A logarithm for large losses, but linear near zero, where a ratio means little."""
    return math.inf if math.isnan(loss) else math.asinh(loss)


def norm_scale(grad_norm: float) -> float:
    return math.inf if math.isnan(grad_norm) else math.log(max(grad_norm, 1e-30))


@dataclass
class _Recent:
    """A figure's level, and the spread of its rises above that. So a fall, however steep, adds no spread."""

    least_spread: float
    values: list[float] = field(default_factory=list)
    squares: float = 0.0
    mass: float = 0.0

    @property
    def level(self) -> float:
        return statistics.median(self.values)

    @property
    def spread(self) -> float:
        return max(self.least_spread, math.sqrt(2 * self.squares / (self.mass or 1)))

    def add(self, value: float, smoothing: float) -> None:
        if self.values:
            rise = min(max(0, value - self.level), 3 * self.spread)  # One outlier mustn't hide the next.
            self.squares += smoothing * (rise**2 - self.squares)
            self.mass += smoothing * (1 - self.mass)
        self.values = [*self.values, value][-_LEVEL_STEPS:]


class SpikeGuard:
    def __init__(self, config: GuardConfig) -> None:
        self._config = config
        self.sigma = config.sigma if config.spikes else None
        self.sound_step = 0
        """The last step whose weights are known to be undamaged, as the step after it was calm."""
        self.restart(0)

    def restart(self, step: int) -> None:
        """Forget the level, and allow a grace period from `step`."""
        self._since, self.skips_in_a_row = step, 0
        self._average: float | None = None
        self._loss, self._norm = _Recent(_LEAST_LOSS_SPREAD), _Recent(_LEAST_NORM_SPREAD)
        self._weights: list[int] = []
        self._baseline: float | None = None
        """The loss's level, which this follows down at once and up only slowly."""

    def is_judging(self, step: int) -> bool:
        return self._config.spikes and step - self._since >= self._config.start

    def skip_reason(self, step: int, loss: float) -> str | None:
        if not math.isfinite(loss):
            return "the loss is not finite"
        factor, average = self._config.factor, self._average or 0
        if self.is_judging(step) and 0 < factor * average < loss:
            return f"the loss {loss:.4g} is over {factor:g} times its moving average, {average:.4g}"
        return None

    @property
    def level(self) -> Limits:
        """The recent loss and gradient norm."""
        return self._limits(0, math.inf)

    @property
    def usual_loss(self) -> float:
        return math.sinh(self._baseline or 0)

    def spike_limits(self, step: int, weight: int) -> Limits:
        is_known = len(self._weights) >= min(_LEVEL_STEPS, self._config.start - 1)
        return (
            self._limits(self.sigma, weight)
            if self.sigma and is_known and self.is_judging(step)
            else Limits()
        )

    def suspicious_limits(self, weight: int) -> Limits:
        """Halfway to a spike. Until there is a level, any step may be one."""
        is_known = len(self._weights) == _LEVEL_STEPS
        return self._limits((self._config.sigma or _USUAL_SIGMA) / 2, weight) if is_known else NO_UPDATE

    def divergence_limits(self, step: int) -> Limits:
        """A slow rise takes the level along, so this is measured from the baseline."""
        if self.sigma and self._baseline is not None and self.is_judging(step):
            return Limits(math.sinh(self._baseline + DIVERGED))
        return Limits()

    def _limits(self, sigma: float, weight: float) -> Limits:
        if not self._weights:
            return Limits()
        # A smaller batch than the recent ones, as at the data's end, is noisier and has a longer gradient.
        noise = math.sqrt(max(1, statistics.median(self._weights) / weight))
        loss = self._loss.level + sigma * self._loss.spread * noise
        norm = self._norm.level + sigma * self._norm.spread
        return Limits(math.sinh(min(loss, 700)), math.exp(min(norm, 700)) * noise)

    def rise(self, loss: float) -> float:
        """How far a loss is above the baseline, on the guard's scale."""
        if self._baseline is None:
            return 0.0 if math.isfinite(loss) else math.inf
        return loss_scale(loss) - self._baseline

    def record_update(self, step: int, weight: int, loss: float, grad_norm: float) -> bool:
        """It says whether the step was calm: neither figure was halfway to a spike or to a divergence."""
        smoothing, limits = self._config.smoothing, self.suspicious_limits(weight)
        is_sound = self.rise(loss) < min(2 * _USUAL_SIGMA * self._loss.spread, DIVERGED) / 2
        self.sound_step, self.skips_in_a_row = step - 1 if is_sound else self.sound_step, 0
        previous = loss if self._average is None else self._average
        self._average = previous + smoothing * (loss - previous)
        self._loss.add(loss_scale(loss), smoothing)
        self._norm.add(norm_scale(grad_norm), smoothing)
        self._weights = [*self._weights, weight][-_LEVEL_STEPS:]
        level = self._loss.level
        baseline = level if self._baseline is None else self._baseline
        self._baseline = min(level, baseline + smoothing * (level - baseline))
        return is_sound and (limits is NO_UPDATE or limits.allow(loss, grad_norm))

    @property
    def has_given_up(self) -> bool:
        return self.skips_in_a_row >= self._config.max_skips

    def state(self) -> dict[str, Any]:
        recent = {"loss": asdict(self._loss), "grad_norm": asdict(self._norm), "weights": self._weights}
        return {
            "average": self._average,
            "since": self._since,
            "skips_in_a_row": self.skips_in_a_row,
            "recent": recent | {"baseline": self._baseline},
            "sound_step": self.sound_step,
        }

    def load(self, state: dict[str, Any], step: int) -> None:
        """An earlier version kept only the average."""
        self._average, self._since = state["average"], state["since"]
        self.skips_in_a_row, self.sound_step = state["skips_in_a_row"], state.get("sound_step", step)
        if recent := state.get("recent"):
            self._loss, self._norm = _Recent(**recent["loss"]), _Recent(**recent["grad_norm"])
            self._weights, self._baseline = recent["weights"], recent["baseline"]
