"""A sweep's files, and the lines with which it ends."""

import json
from collections.abc import Iterator
from typing import Any

import yaml

from megatrain.config.loading import flatten
from megatrain.errors import without_secrets
from megatrain.io.owned import remove_files
from megatrain.io.storage import Folder
from megatrain.monitor.records import is_number
from megatrain.monitor.report import read_history, render_page, short, write_report
from megatrain.monitor.run_folder import RunFolder
from megatrain.workflows.sweep.findings import Findings
from megatrain.workflows.sweep.grid import Sweep, as_text, describe
from megatrain.workflows.sweep.results import Result, mix_of

BEST = "best.yaml"
_IN_TABLE = ("eval_loss", "eval_reward", "eval_accuracy", "loss", "parameters", "tokens", "flops")


def write_files(sweep: Sweep, findings: Findings) -> None:
    text = json.dumps(findings.as_json(), indent=2, default=str)
    folder = RunFolder(str(sweep.folder))
    folder.replace("sweep.json", text + "\n")
    if findings.best:
        folder.replace(BEST, yaml.safe_dump(_for_another_run(findings.best), sort_keys=False))
    elif folder.owned.is_unchanged(BEST):
        remove_files(Folder.at(folder.path), [BEST])
    rows = [_row(result, findings) for result in findings.results]
    settings = list(dict.fromkeys(key for row in rows for key in row["settings"]))
    logged = dict.fromkeys(key for row in rows for key in row["metrics"])
    shown = [key for key in dict.fromkeys([findings.metric, *_IN_TABLE]) if key in logged]
    render_page(
        "sweep.html.jinja",
        sweep.folder / "report.html",
        title=sweep.folder.absolute().name,
        findings=findings,
        rows=rows,
        settings=settings,
        shown=shown,
        metrics=list(dict.fromkeys([*shown, *sorted(logged)])),
        describe=describe,
        rate_labels=[describe(each["settings"]) for each in findings.rates],
    )


def _for_another_run(result: Result) -> dict[str, Any]:
    """A run's settings, without the places where it saved and the checkpoint that it started from."""
    settings = without_secrets(result.run.stage.settings)
    saving = {key: value for key, value in settings.get("checkpoint", {}).items() if key != "dir"}
    kept = {
        key: value for key, value in settings.items() if key not in ("output_dir", "resume", "checkpoint")
    }
    return kept | ({"checkpoint": saving} if saving else {})


def write_curves(sweep: Sweep) -> None:
    histories = [read_history(run.name, run.stage.folder) for run in sweep.runs]
    write_report([each for each in histories if each.series], sweep.folder / "curves.html")


def _row(result: Result, findings: Findings) -> dict[str, Any]:
    resolved = flatten(result.run.config.model_dump(mode="json"))  # It has `2B` as a number, which sorts.
    point = {key: resolved[key] if is_number(resolved.get(key)) else v for key, v in result.run.point.items()}
    if "data.train" in point and (mix := mix_of(result.run)):
        del point["data.train"]
        point |= {f"share of {name}": round(share, 4) for name, share in mix.items()}
    return {
        "name": result.run.name,
        "status": result.status,
        "reason": result.reason,
        "is_best": result is findings.best,
        "settings": {key: v if type(v) in (int, float) else as_text(v) for key, v in point.items()},
        "metrics": {key: float(value) for key, value in result.metrics.items() if is_number(value)},
    }


def summary(findings: Findings) -> Iterator[str]:
    yield from findings.notes
    for each in findings.rates:
        fitted = f", and {each['fitted']:.3g} by the fit" if each["fitted"] else ""
        yield f"The best rate for {describe(each['settings'])} is {each['best']:g}{fitted}."
    if law := findings.law:
        yield f"For N parameters and D tokens, {findings.metric} = {law['formula']}."
        for each in law["predictions"]:
            yield (
                f"It predicts {each['loss']:.4g} (95%: {each['low']:.4g} to {each['high']:.4g}) for "
                f"{short(each['parameters'])} parameters and {short(each['tokens'])} tokens."
            )
    for each in findings.mixes:
        shares = ", ".join(f"{name} {share:.1%}" for name, share in each["best"].items())
        yield f"The best mix for {describe(each['settings'])} is {shares}."
    if best := findings.best:
        score = best.metrics[str(findings.metric)]
        yield f"The best run is {best.run.stage.folder}, with {findings.metric} {score:.4g}."
        yield f"Its settings are in {best.run.stage.folder.parent / BEST}."
