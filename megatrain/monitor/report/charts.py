"""The geometry of a chart: its axes, and each run's line thinned to what can be seen."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating]

WIDTH, HEIGHT = 420, 230
LEFT, RIGHT, TOP, BOTTOM = 52, 404, 10, 206
MOST_POINTS = 200
_MOST_DOTS = 25
_SPREAD_FOR_LOG_SCALE = 30


@dataclass(frozen=True)
class Line:
    run: int
    points: list[tuple[float, float]]
    readings: list[tuple[float, str, str]]
    """For each point: its place along the chart, and its two coordinates as text."""
    band: list[tuple[float, float]]
    """Where points were merged, the outline of their extremes, so that no spike is lost."""

    @property
    def has_dots(self) -> bool:
        return len(self.points) <= _MOST_DOTS


@dataclass(frozen=True)
class Chart:
    metric: str
    is_logarithmic: bool
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    lines: list[Line]


@dataclass(frozen=True)
class _Axis:
    low: float
    high: float
    start: float
    end: float
    is_logarithmic: bool = False

    def place(self, values: Floats) -> list[float]:
        values = np.log10(values) if self.is_logarithmic else values
        share = (values - self.low) / (self.high - self.low)
        return np.round(self.start + share * (self.end - self.start), 1).tolist()

    def ticks(self, least_gap: float = 0) -> list[tuple[float, str]]:
        rough = (self.high - self.low) / 5
        power = 10 ** math.floor(math.log10(rough))
        gap = max(least_gap, next(power * each for each in (1, 2, 5, 10) if power * each >= rough))
        values = np.arange(math.ceil(self.low / gap), math.floor(self.high / gap + 1e-9) + 1) * float(gap)
        if self.is_logarithmic:
            values = 10**values
        return list(zip(self.place(values), (short(value, 6) for value in values), strict=True))


def draw(metric: str, curves: dict[int, tuple[Floats, Floats]]) -> Chart:
    """`curves` has each run's x and y, by the run's number."""
    xs, ys = (np.concatenate(each) for each in zip(*curves.values(), strict=True))
    x_axis = _Axis(0, max(xs.max(), 1), LEFT, RIGHT)
    is_logarithmic = (
        "loss" in metric or "norm" in metric
    ) and 0 < ys.min() < ys.max() / _SPREAD_FOR_LOG_SCALE
    low, high = (math.log10(y) if is_logarithmic else float(y) for y in (ys.min(), ys.max()))
    is_flat = high - low <= 1e-4 * abs(high) + 1e-100
    margin = (abs(high) or 1) * 0.1 if is_flat else (high - low) * 0.05
    y_axis = _Axis(low - margin, high + margin, BOTTOM, TOP, is_logarithmic)
    lines = [_line(run, x, y, x_axis, y_axis) for run, (x, y) in curves.items()]
    return Chart(metric, is_logarithmic, x_axis.ticks(1), y_axis.ticks(int(is_logarithmic)), lines)


def _line(run: int, x: Floats, y: Floats, x_axis: _Axis, y_axis: _Axis) -> Line:
    starts = np.linspace(0, len(x), min(len(x), MOST_POINTS), endpoint=False).astype(int)
    sizes = np.diff(starts, append=len(x))
    last_x, mean_y = x[starts + sizes - 1], np.add.reduceat(y, starts) / sizes
    places, band = x_axis.place(last_x), []
    if len(x) > MOST_POINTS:
        lowest, highest = (y_axis.place(each.reduceat(y, starts)) for each in (np.minimum, np.maximum))
        band = list(zip(places + places[::-1], highest + lowest[::-1], strict=True))
    readings = [(at, f"{a:,.0f}", short(b)) for at, a, b in zip(places, last_x, mean_y, strict=True)]
    return Line(run, list(zip(places, y_axis.place(mean_y), strict=True)), readings, band)


def short(value: float, digits: int = 4) -> str:
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if size <= abs(value) < 1e15:
            return f"{value / size:.{digits}g}{suffix}"
    if 0 < abs(value) < 1e-3:
        mantissa, exponent = f"{value:.{digits - 1}e}".split("e")
        return f"{float(mantissa):g}e{int(exponent)}"
    return f"{value + 0:.{digits}g}"
