"""Laying runs out as a page that needs no other file and no network."""

import json
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from megatrain.config.loading import flatten
from megatrain.errors import UserError, printable
from megatrain.monitor.report import charts
from megatrain.monitor.report.charts import Chart, Floats
from megatrain.monitor.report.history import History

_FIRST = ("loss", "eval_loss", "reward", "eval_reward", "accuracy", "eval_accuracy", "lr", "grad_norm")
_SPEED = ("tokens_per_s", "mfu", "tflops", "data_wait", "peak_memory_gib")
_SUMMARY = ("tokens", "loss", "eval_loss", "reward", "eval_reward", "eval_accuracy", "tokens_per_s", "mfu")
_SECTIONS = ("Learning", "More on training", "More on evaluation", "Speed and memory", "Data")


def write_report(runs: list[History], out: Path, x: str = "step") -> None:
    """`x` is `step` or `tokens`."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {"short": charts.short, "plain": lambda value: printable(str(value))}
    page = environment.get_template("page.html.jinja").render(
        runs=runs,
        x=x,
        frame=charts,
        summary=[metric for metric in _SUMMARY if any(metric in run.series for run in runs)],
        sections=_sections(runs, x),
        differences=_differences(runs),
    )
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text(page, encoding="utf-8")
    except OSError as error:
        raise UserError(f"can't write the report to {out}: {error.strerror}") from None


def _sections(runs: list[History], x: str) -> dict[str, list[Chart]]:
    logged = dict.fromkeys(metric for run in runs for metric in run.series)
    sections: dict[str, list[Chart]] = {title: [] for title in _SECTIONS}
    for metric in dict.fromkeys([*_FIRST, *_SPEED, *logged]):
        curves = {n: _curve(run, metric, x) for n, run in enumerate(runs) if metric in run.series}
        says_something = metric in _FIRST or any(y.any() for _, y in curves.values())
        if curves and says_something and metric != x:
            sections[_section_of(metric)].append(charts.draw(metric, curves))
    return {title: drawn for title, drawn in sections.items() if drawn}


def _section_of(metric: str) -> str:
    if metric in _FIRST:
        return "Learning"
    if metric in _SPEED:
        return "Speed and memory"
    if metric.partition("/")[0] in ("data", "share", "epoch", "tokens", "eval_tokens"):
        return "Data"
    return "More on evaluation" if metric.startswith("eval_") else "More on training"


def _curve(run: History, metric: str, x: str) -> tuple[Floats, Floats]:
    steps, values = np.array(run.series[metric].steps), np.array(run.series[metric].values)
    if x == "step":
        return steps, values
    if x not in run.series:
        raise UserError(f"{run.name} has logged no {x}; draw it against the step")
    return np.interp(steps, run.series[x].steps, run.series[x].values), values


def _differences(runs: list[History]) -> dict[str, list[Any]]:
    settings = [flatten(run.config) for run in runs]
    keys = dict.fromkeys(key for each in settings for key in each if key != "output_dir")
    table = {
        key: [json.dumps(each.get(key), ensure_ascii=False, default=str).strip('"') for each in settings]
        for key in keys
    }
    return {key: values for key, values in table.items() if len(set(values)) > 1}
