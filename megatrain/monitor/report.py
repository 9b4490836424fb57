"""The curves of runs as one HTML page, which needs no other file and no network."""

import json
import os
from array import array
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from numpy.typing import NDArray
from plotly.offline import get_plotlyjs

from megatrain.config.loading import flatten
from megatrain.errors import UserError, printable, without_secrets
from megatrain.io.owned import write_page
from megatrain.monitor.layer_map import FIGURES, layer_map
from megatrain.monitor.records import (
    BENCHMARK,
    EXPERT_LOADS,
    LAYERS,
    METRICS,
    SAMPLES,
    is_number,
    read_records,
)
from megatrain.monitor.run_folder import RunFolder

Floats = NDArray[np.floating]

MOST_POINTS = 2000
_SPREAD_FOR_LOG_SCALE = 30
_FIRST = (
    *("loss", "eval_loss", "eval_loss_averaged", "reward", "eval_reward", "accuracy", "eval_accuracy"),
    *("lr", "grad_norm"),
)
_SPEED = ("tokens_per_s", "mfu", "tflops", "data_wait", "peak_memory_gib")
_SIZES = ("parameters", "flops")
_SUMMARY = ("tokens", "loss", "eval_loss", "reward", "eval_reward", "eval_accuracy", "tokens_per_s", "mfu")
_SECTIONS = ("Learning", "Benchmarks", "More on training", "More on evaluation", "Speed and memory", "Data")


@dataclass
class Curve:
    steps: "array[float]" = field(default_factory=lambda: array("d"))
    values: "array[float]" = field(default_factory=lambda: array("d"))


@dataclass(frozen=True)
class History:
    name: str
    status: dict[str, Any]
    config: dict[str, Any]
    series: dict[str, Curve]
    """Each metric's finite values, if it has any."""
    samples: list[dict[str, Any]]
    """The samples of the last step that has some."""
    expert_loads: dict[str, Any] | None = None
    """The `step`, and the `layers`: each expert's tokens over the mean."""
    layers: Path | None = None
    """The file of `log.layers_every`, which only the report reads."""

    def last(self, metric: str) -> float | None:
        return self.series[metric].values[-1] if metric in self.series else None


def find_runs(paths: list[Path]) -> dict[str, Path]:
    """The runs, by the shortest names that tell them apart. A folder's runs come oldest first."""
    folders = []
    for path in paths:
        inner = sorted(path.glob(f"*/{METRICS}"), key=os.path.getmtime)
        found = [path] if (path / METRICS).is_file() else [file.parent for file in inner]
        if not found:
            raise UserError(f"{path} has no {METRICS}; give a run's output_dir, or a folder of runs")
        folders += [folder.resolve() for folder in found]
    shared = os.path.commonpath([folder.parent for folder in folders])
    return {str(folder.relative_to(shared)): folder for folder in folders}


def read_history(name: str, path: Path) -> History:
    series: dict[str, Curve] = defaultdict(Curve)
    for record in read_records(path / METRICS):
        step = record.pop("step")
        for key, value in record.items():
            if is_number(value):
                series[key].steps.append(step)
                series[key].values.append(value)
    samples: list[dict[str, Any]] = []
    for record in read_records(path / SAMPLES):
        if samples and samples[0]["step"] != record["step"]:
            samples.clear()
        samples.append(record)
    folder = RunFolder(str(path))
    # An older run's folder may hold secrets.
    status, config, samples = without_secrets([folder.status(), folder.config(), samples])
    return History(name, status, config, dict(series), samples, _expert_loads(path), path / LAYERS)


def _expert_loads(path: Path) -> dict[str, Any] | None:
    for record in read_records(path / EXPERT_LOADS):
        layers = record.get("layers")
        rows = layers.values() if isinstance(layers, dict) else ()
        if rows and all(isinstance(row, list) and all(map(is_number, row)) for row in rows):
            return record
    return None


def write_report(runs: list[History], out: Path, x: str = "step") -> None:
    """`x` is `step`, `tokens` or `flops`."""
    render_page(
        "report.html.jinja",
        out,
        runs=runs,
        x=x,
        most_points=MOST_POINTS,
        summary=[metric for metric in _SIZES + _SUMMARY if any(metric in run.series for run in runs)],
        sections=_sections(runs, x),
        layer_maps=[run.layers and layer_map(run.layers) for run in runs],
        layer_figures=FIGURES,
        differences=_differences(runs),
    )


def render_page(template: str, out: Path, **values: Any) -> None:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {"short": short, "plain": lambda value: printable(str(value))}
    page = environment.get_template(template).render(plotly=get_plotlyjs(), **values)
    try:
        write_page(out, page)
    except OSError as error:
        raise UserError(f"can't write the report to {out}: {error.strerror}") from None


def _sections(runs: list[History], x: str) -> dict[str, list[dict[str, Any]]]:
    logged = dict.fromkeys(metric for run in runs for metric in run.series)
    sections: dict[str, list[dict[str, Any]]] = {title: [] for title in _SECTIONS}
    for metric in dict.fromkeys([*_FIRST, *_SPEED, *logged]):
        curves = {n: _curve(run, metric, x) for n, run in enumerate(runs) if metric in run.series}
        says_something = (
            metric in _FIRST or metric.startswith(BENCHMARK) or any(y.any() for _, y in curves.values())
        )
        if curves and says_something and metric not in (x, *_SIZES):
            sections[_section_of(metric)].append(_chart(metric, curves))
    return {title: drawn for title, drawn in sections.items() if drawn}


def _section_of(metric: str) -> str:
    if metric in _FIRST:
        return "Learning"
    if metric.startswith(BENCHMARK):
        return "Benchmarks"
    if metric in _SPEED:
        return "Speed and memory"
    if metric.partition("/")[0] in ("data", "share", "recent_share", "epoch", "tokens", "eval_tokens"):
        return "Data"
    return "More on evaluation" if metric.startswith("eval_") else "More on training"


def _curve(run: History, metric: str, x: str) -> tuple[Floats, Floats]:
    steps, values = np.array(run.series[metric].steps), np.array(run.series[metric].values)
    if x == "step":
        return steps, values
    if x not in run.series:
        raise UserError(f"{run.name} has logged no {x}; draw it against the step")
    # From the origin, since a run that an earlier version began has no `flops` on its first lines.
    return np.interp(steps, [0, *run.series[x].steps], [0, *run.series[x].values]), values


def _chart(metric: str, curves: dict[int, tuple[Floats, Floats]]) -> dict[str, Any]:
    """`curves` has each run's x and y, by the run's number."""
    values = np.concatenate([y for _, y in curves.values()])
    is_spread = 0 < values.min() < values.max() / _SPREAD_FOR_LOG_SCALE
    return {
        "metric": metric,
        "is_logarithmic": is_spread and ("loss" in metric or "norm" in metric),
        "lines": [{"run": run, **_thinned(x, y)} for run, (x, y) in curves.items()],
    }


def _thinned(x: Floats, y: Floats) -> dict[str, list[float]]:
    """Each stretch's lowest and highest point, so that no spike is lost, and its mean, for smoothing."""
    stretches = len(y) if len(y) <= MOST_POINTS else MOST_POINTS // 2 - 1
    edges = np.linspace(0, len(y), stretches + 1).astype(int)
    extremes = (
        start + find(y[start:end]) for start, end in pairwise(edges) for find in (np.argmin, np.argmax)
    )
    kept = np.unique([0, *extremes, len(y) - 1])
    means = (np.add.reduceat(y, edges[:-1]) / np.diff(edges))[edges.searchsorted(kept, "right") - 1]
    rounded = {key: [float(f"{v:.6g}") for v in each] for key, each in (("y", y[kept]), ("means", means))}
    return {"x": x[kept].tolist(), **rounded}


def _differences(runs: list[History]) -> dict[str, list[Any]]:
    settings = [flatten(run.config) for run in runs]
    keys = dict.fromkeys(key for each in settings for key in each if key != "output_dir")
    table = {
        key: [json.dumps(each.get(key), ensure_ascii=False, default=str).strip('"') for each in settings]
        for key in keys
    }
    return {key: values for key, values in table.items() if len(set(values)) > 1}


def short(value: float, digits: int = 4) -> str:
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if size <= abs(value) < 1e15:
            return f"{value / size:.{digits}g}{suffix}"
    if 0 < abs(value) < 1e-3:
        mantissa, exponent = f"{value:.{digits - 1}e}".split("e")
        return f"{float(mantissa):g}e{int(exponent)}"
    return f"{value + 0:.{digits}g}"
