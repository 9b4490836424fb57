"""What counts as a spike. It follows from the global loss and gradient norm, so all ranks decide alike."""

import math
import statistics
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from megatrain.config.schema import GuardConfig

DIVERGED = 0.4
"""A loss that has risen by this much on the guard's scale, about a half, has left the run's course."""
_LEVEL_STEPS = 8
# A large batch's figures hardly vary, and a step that is a few percent off does no harm.
_LEAST_LOSS_SPREAD, _LEAST_NORM_SPREAD = 0.02, 0.18
# Documents differ by this much, though the spread of a few steps, or of heavy tails, doesn't show it.
_LOSS_SPREAD_OF_A_ROW, _NORM_SPREAD_OF_A_ROW = 0.1, 0.43
# A needless replay costs only time, so it goes by the spread that the run really has.
_LEAST_REPLAY_SPREAD = 0.05
_USUAL_SIGMA = 6.0
_YOUNG_STEPS = 100
# Spikes that come more often than this belong to the data, and only the largest of them are skipped.
_MOST_SPIKES, _SPIKES_STEPS = 10, 12_000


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


def _norm_rise(sigma: float, spread: float) -> float:
    """Deviations add up on the norm's square root. On its logarithm, a noisy run's limit would soar."""
    return 2 * math.log1p(sigma * spread / 2)


def _unscaled(loss: float, grad_norm: float) -> Limits:
    return Limits(math.sinh(min(loss, 700)), math.exp(min(grad_norm, 700)))


@dataclass
class _Recent:
    """A figure's level, and the spread of its rises above that. So a fall, however steep, adds no spread."""

    least_spread: float
    values: list[float] = field(default_factory=list)
    squares: float = 0.0
    mass: float = 0.0
    spikes: list[list[float]] = field(default_factory=list)
    """The last step and the rise of each spike by the usual sigma."""

    @property
    def level(self) -> float:
        return statistics.median(self.values)

    @property
    def measured_spread(self) -> float:
        return math.sqrt(2 * self.squares / (self.mass or 1))

    @property
    def spread(self) -> float:
        return max(self.least_spread, self.measured_spread)

    def limit(self, rise: float, sigma: float) -> float:
        largest = sorted((each * sigma / _USUAL_SIGMA for _, each in self.spikes), reverse=True)
        return self.level + max([rise, *largest[_MOST_SPIKES - 1 : _MOST_SPIKES]])

    def note(self, step: int, value: float, allowed: float) -> None:
        """Steps in a row are one spike, as a long document reaches over several."""
        if self.spikes and self.spikes[0][0] <= step - _SPIKES_STEPS:
            self.spikes = self.spikes[1:]
        if allowed < (rise := value - self.level) < math.inf:
            goes_on = bool(self.spikes) and self.spikes[-1][0] == step - 1
            self.spikes.append([step, max(rise, self.spikes.pop()[1]) if goes_on else rise])

    def add(self, value: float, smoothing: float) -> None:
        if self.values:
            rise = min(max(0, value - self.level), 3 * self.spread)  # One outlier mustn't hide the next.
            self.squares += smoothing * (rise**2 - self.squares)
            self.mass += smoothing * (1 - self.mass)
        self.values = [*self.values, value][-_LEVEL_STEPS:]


class SpikeGuard:
    def __init__(
        self, config: GuardConfig, batch_size_at: Callable[[int], float] = lambda _: math.inf
    ) -> None:
        self._config, self._batch_size_at = config, batch_size_at
        self.sigma = config.sigma if config.spikes else None
        self.sound_step = 0
        """The last step whose weights are known to be undamaged, as the step after it was calm."""
        self.restart(0)

    def restart(self, step: int) -> None:
        """Forget the level, and allow a grace period from `step`."""
        self._since, self.skips_in_a_row = step, 0
        self._average: float | None = None
        # The norm's spread starts as if after ten calm steps, so that an early jump hides less.
        self._loss, self._norm = _Recent(_LEAST_LOSS_SPREAD), _Recent(_LEAST_NORM_SPREAD, mass=0.1)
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
        return _unscaled(self._loss.level, self._norm.level) if self._weights else Limits()

    @property
    def usual_loss(self) -> float:
        return math.sinh(self._baseline or 0)

    def spike_limits(self, step: int, weight: int) -> Limits:
        is_known = len(self._weights) >= max(1, min(_LEVEL_STEPS, self._config.start - 1))
        if not (self.sigma and is_known and self.is_judging(step)):
            return Limits()
        loss, norm = self._allowed_rises(self.sigma, step, weight)
        return _unscaled(self._loss.limit(loss, self.sigma), self._norm.limit(norm, self.sigma))

    def wobble_limits(self, step: int, weight: int) -> Limits:
        """On healthy text, a young model's gradient jumps now and then, up to twice a spike's margin."""
        if not self.sigma or self.sigma < _USUAL_SIGMA or step > _YOUNG_STEPS:
            return NO_UPDATE
        norm = self._norm.level + 2 * self._allowed_rises(self.sigma, step, weight)[1]
        return Limits(self.spike_limits(step, weight).loss, _unscaled(0, norm).grad_norm)

    def suspicious_limits(self) -> Limits:
        """A step beyond these is replayed. Until there is a level, every step is."""
        if len(self._weights) < _LEVEL_STEPS:
            return NO_UPDATE
        sigma = (self._config.sigma or _USUAL_SIGMA) / 2
        norm = _norm_rise(sigma, max(self._norm.measured_spread, _LEAST_REPLAY_SPREAD))
        return _unscaled(self._loss.level + sigma * self._loss.spread, self._norm.level + norm)

    def _calm_limits(self, step: int, weight: int) -> Limits:
        """Halfway to a spike."""
        if len(self._weights) < _LEVEL_STEPS:
            return Limits()
        loss, norm = self._allowed_rises(_USUAL_SIGMA / 2, step, weight)
        return _unscaled(self._loss.level + loss, self._norm.level + norm)

    def divergence_limits(self, step: int) -> Limits:
        """A slow rise takes the level along, so this is measured from the baseline."""
        if self.sigma and self._baseline is not None and self.is_judging(step):
            return Limits(math.sinh(self._baseline + DIVERGED))
        return Limits()

    def _allowed_rises(self, sigma: float, step: int, weight: int) -> tuple[float, float]:
        root = math.sqrt(self._batch_size_at(step))
        loss = sigma * max(self._loss.spread, _LOSS_SPREAD_OF_A_ROW / root)
        least = sigma * max(_LEAST_NORM_SPREAD, _NORM_SPREAD_OF_A_ROW / root)
        norm = max(_norm_rise(sigma, self._norm.spread), least)
        # A smaller batch than the recent ones, as at the data's end, is noisier and has a longer gradient.
        noise = math.sqrt(max(1, statistics.median(self._weights) / weight))
        return loss * noise, norm + math.log(noise)

    def rise(self, loss: float) -> float:
        """How far a loss is above the baseline, on the guard's scale."""
        if self._baseline is None:
            return 0.0 if math.isfinite(loss) else math.inf
        return loss_scale(loss) - self._baseline

    def record_skip(self, step: int, weight: int, loss: float, grad_norm: float) -> None:
        self.skips_in_a_row += 1
        self._note_spikes(step, weight, loss, grad_norm)

    def _note_spikes(self, step: int, weight: int, loss: float, grad_norm: float) -> None:
        if self.sigma and self._weights and weight and self.is_judging(step):
            allowed_loss, allowed_norm = self._allowed_rises(_USUAL_SIGMA, step, weight)
            self._loss.note(step, loss_scale(loss), allowed_loss)
            self._norm.note(step, norm_scale(grad_norm), allowed_norm)

    def record_update(self, step: int, weight: int, loss: float, grad_norm: float) -> bool:
        """It says whether the step was calm: neither figure was halfway to a spike or to a divergence."""
        smoothing, limits = self._config.smoothing, self._calm_limits(step, weight)
        self._note_spikes(step, weight, loss, grad_norm)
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
        return is_sound and limits.allow(loss, grad_norm)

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
