"""The table and the page with which a pipeline ends."""

from collections.abc import Collection

from megatrain.monitor.report import History, read_history, short, write_report
from megatrain.workflows.definition import Pipeline

_FIGURES = ("loss", "eval_loss", "eval_accuracy")
_RL_FIGURES = ("reward", "eval_reward")


def summarize(pipeline: Pipeline, pending: Collection[str]) -> str:
    """A pending stage's earlier result is shown as outdated."""
    runs = [read_history(stage.name, stage.folder) for stage in pipeline.stages]
    table = [("stage", "status", "engine", "steps", "result"), *(_row(run, pending) for run in runs)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
    if trained := [run for run in runs if run.series]:
        write_report(trained, pipeline.folder / "report.html")
        lines.append(f"Curves: {pipeline.folder / 'report.html'}")
    return "\n".join(lines)


def _row(run: History, pending: Collection[str]) -> tuple[str, ...]:
    figures = []
    for name in _RL_FIGURES if "reward" in run.series else _FIGURES:
        if series := run.series.get(name):
            first = f"{short(series.values[0], 3)} -> " if not name.startswith("eval_") else ""
            figures.append(f"{name} {first}{short(series.values[-1], 3)}")
    status, steps = run.status.get("status", "not started"), run.status.get("step") or ""
    if status == "finished" and run.name in pending:
        status = "outdated"
    return run.name, str(status), str(run.config.get("engine", "")), str(steps), ", ".join(figures)
