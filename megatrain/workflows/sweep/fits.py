"""Curves through a sweep's losses. A fit with no more points than parameters predicts nothing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import optimize, stats

Floats = NDArray[np.float64]

_NEAR = 0.1
"""Sizes or budgets whose logarithms are this close count as the same."""
_LEAST_SHARE = 0.01


class NoFit(Exception):
    """The points don't determine the curve. The message says why."""


def _require_more(points: int, parameters: int) -> None:
    if points <= parameters:
        raise NoFit(f"the fit has {parameters} parameters, so it needs more points than these {points}")


def best_rate(rates: Sequence[float], losses: Sequence[float]) -> float:
    """The lowest point of a parabola in the rate's logarithm, through the five rates around the best."""
    x, y = np.log(np.sort(rates)), np.array(losses)[np.argsort(rates)]
    if (best := int(y.argmin())) in (0, len(x) - 1):
        raise NoFit("the best rate has none on one side of it")
    _require_more(len(x), 3)
    near = np.argsort(abs(np.arange(len(x)) - best), kind="stable")[:5]
    # Far from its minimum the loss is no parabola, so the outer rates count for less.
    curvature, slope, _ = np.polyfit(x[near], y[near], 2, w=np.where(abs(near - best) > 1, 0.25, 1))
    if curvature <= 0 or not x[best - 1] < -slope / (2 * curvature) < x[best + 1]:
        raise NoFit("the losses don't form one valley")
    return float(np.exp(-slope / (2 * curvature)))


@dataclass(frozen=True)
class ScalingLaw:
    """`E + A / N^alpha + B / D^beta` for N parameters and D tokens, or `E + A / (N D)^alpha` along a line."""

    values: Floats
    """E, then each term's size at `center`, then each term's exponent."""
    center: Floats
    """The runs' mean log N and log D."""
    across: Floats | None
    """The normal of the line in log N and log D on which all runs lie, if they do."""
    error: float
    """The standard deviation of a run's log loss around the law."""
    influence: Floats
    """How the values move with each run's log loss."""

    def __str__(self) -> str:
        (floor, *rest), names = self.values, ["N", "D"] if self.across is None else ["(N D)"]
        centers = _inputs(self.center[None], self.across)[0]
        terms = zip(rest[: len(names)], rest[len(names) :], names, centers, strict=True)
        powers = (f"{size * np.exp(a * at):.4g} / {name}^{a:.3g}" for size, a, name, at in terms)
        return " + ".join([f"{floor:.4g}", *powers])

    def predict(self, parameters: float, tokens: float) -> tuple[float, float, float]:
        """The loss and its 95% prediction interval, from the law's linearisation."""
        place = np.log([[float(parameters), float(tokens)]]) - self.center
        if self.across is not None and abs(place[0] @ self.across) > _NEAR:
            raise NoFit("the runs don't vary size and tokens separately, and this lies off their line")
        (log_loss,), (slopes,) = _power_law(self.values, _inputs(place, self.across))
        spread = self.error * np.sqrt(1 + np.square(slopes @ self.influence).sum())
        half = min(50, spread * stats.t.ppf(0.975, self.influence.shape[1] - len(self.values)))
        return float(np.exp(log_loss)), float(np.exp(log_loss - half)), float(np.exp(log_loss + half))


def scaling_law(parameters: Sequence[float], tokens: Sequence[float], losses: Sequence[float]) -> ScalingLaw:
    _require_more(len(losses), 3)
    places = np.log(np.array([parameters, tokens], dtype=float).T)
    center, y = places.mean(0), np.log(np.maximum(losses, 1e-12))
    along, normal = np.linalg.svd(places - center, full_matrices=False)[2]
    across = normal if abs((places - center) @ normal).max() < _NEAR else None
    if across is None and any((np.diff(np.sort(each)) > _NEAR).sum() < 2 for each in places.T):
        raise NoFit("it takes three sizes and three budgets to tell their effects apart")
    x = _inputs(places - center, across)
    if across is not None and (along.prod() < -_NEAR or np.ptp(x) < _NEAR):
        raise NoFit("the runs don't grow in compute; vary the size or the tokens alone too")
    terms, least = x.shape[1], float(np.exp(y.min()))
    _require_more(len(y), 1 + 2 * terms)
    fits = [
        optimize.least_squares(
            lambda values: _power_law(values, x)[0] - y,
            [floor * least, *[(1 - floor) * least / terms] * terms, *[exponent] * terms],
            lambda values: _power_law(values, x)[1],
            bounds=([0] * (1 + terms) + [0.001] * terms, [np.inf] * (1 + terms) + [3] * terms),
        )
        for floor, exponent in product((0.1, 0.7), (0.1, 0.5))
    ]
    best = min(fits, key=lambda fit: fit.cost)
    error = float(np.sqrt(2 * best.cost / (len(y) - len(best.x))))
    return ScalingLaw(best.x, center, across, error, np.linalg.pinv(best.jac))


def _inputs(places: Floats, across: Floats | None) -> Floats:
    return places if across is None else places.sum(1, keepdims=True)


def _power_law(values: Floats, x: Floats) -> tuple[Floats, Floats]:
    """The log loss at each row of `x`, and its derivatives by the values."""
    sizes, exponents = np.split(values[1:], 2)
    powers = np.exp(-exponents * x)
    loss = values[0] + powers @ sizes
    return np.log(loss), np.column_stack([np.ones(len(x)), powers, -sizes * x * powers]) / loss[:, None]


MixLaw = Callable[[Floats], Floats]
"""The loss of one mix, or of each row of mixes."""


def mix_law(mixes: ArrayLike, losses: ArrayLike) -> MixLaw:
    """`c + exp(t · shares)` or `c + t · log(shares + 0.01)`, whichever lies closer to the losses."""
    shares, y = np.asarray(mixes, dtype=float), np.asarray(losses, dtype=float)
    _require_more(len(y), shares.shape[1] + 1)
    if np.linalg.matrix_rank(shares, tol=1e-3) < shares.shape[1]:
        raise NoFit("the mixes don't vary each source by itself")
    logs = np.column_stack([np.ones(len(y)), np.log(shares + _LEAST_SHARE)])
    by_log = np.linalg.lstsq(logs, y)[0]
    floor = y.min() - np.ptp(y) - 1e-6
    start = [floor, *np.linalg.lstsq(shares, np.log(y - floor))[0]]
    by_exp = optimize.least_squares(lambda v: v[0] + np.exp(np.minimum(shares @ v[1:], 50)) - y, start).x
    laws: list[MixLaw] = [
        lambda mix: by_exp[0] + np.exp(mix @ by_exp[1:]),
        lambda mix: by_log[0] + np.log(mix + _LEAST_SHARE) @ by_log[1:],
    ]
    return min(laws, key=lambda law: float(np.square(law(shares) - y).sum()))


def best_mix(laws: Sequence[MixLaw], mixes: ArrayLike) -> Floats:
    """The mix with the lowest mean of the laws' losses, with each share within the range that was tried."""
    shares = np.asarray(mixes, dtype=float)

    def mean(mix: Floats) -> float:
        return float(np.mean([law(mix) for law in laws]))

    start, bounds = min(shares, key=mean), optimize.Bounds(shares.min(0), shares.max(0))
    whole = {"type": "eq", "fun": lambda mix: mix.sum() - 1}
    found = optimize.minimize(mean, start, method="SLSQP", bounds=bounds, constraints=whole, tol=1e-10)
    return found.x if found.success else start
