"""How well a scaling law, fitted on four sizes, predicts a run of 4 times the largest one's compute."""

import argparse
import json
from pathlib import Path
from typing import Any

from megatrain.cli.main import main as megatrain
from tools.benchmarks import tiny

_WIDTHS, _STEPS, _LARGE_WIDTH, _RATE = (32, 48, 64, 96), (100, 200, 400), 144, 0.016


def sweep(folder: Path, name: str, widths: list[int], steps: list[int], **more: Any) -> dict[str, Any]:
    optim = tiny.RECIPE | {"lr": _RATE, "schedule": "wsd", "warmup": 5, "decay": "30%"}
    shared = tiny.settings(folder) | {"optim": optim, "data.eval": str(folder / "eval.jsonl")}
    models = [str(tiny.architecture(folder, "llama", width, 2)) for width in widths]
    grid = {"model.path": models, "train.max_steps": steps}
    file = folder / f"{name}.json"
    file.write_text(
        json.dumps(
            {"output_dir": str(folder / name), "stage": "pretrain", "shared": shared, "grid": grid} | more
        )
    )
    megatrain(["sweep", str(file)])
    return json.loads((folder / name / "sweep.json").read_text())


def main(arguments: list[str]) -> None:
    folder = tiny.parse(argparse.ArgumentParser(description=__doc__), arguments).folder.resolve()
    small = sweep(folder, "small", [*_WIDTHS], [*_STEPS])
    largest = max((run["metrics"] for run in small["runs"]), key=lambda metrics: metrics["flops"])
    step_flops = sweep(folder, "one-step", [_LARGE_WIDTH], [1])["best"]["metrics"]["flops"]
    large = sweep(folder, "large", [_LARGE_WIDTH], [round(4 * largest["flops"] / step_flops)])["best"][
        "metrics"
    ]
    target = {key: large[key] for key in ("parameters", "tokens")}
    law = sweep(folder, "small", [*_WIDTHS], [*_STEPS], predict=target)["fits"]["law"]
    (predicted,) = law["predictions"]
    error = predicted["loss"] / large["eval_loss"] - 1
    tiny.print_row([law["formula"], predicted, f"measured {large['eval_loss']:.3f}", f"off by {error:.1%}"])
