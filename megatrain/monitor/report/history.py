"""Finding runs, and reading what they have logged."""

import os
from array import array
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megatrain.errors import UserError
from megatrain.monitor.records import METRICS, SAMPLES, is_number, read_records
from megatrain.monitor.run_folder import RunFolder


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
    """Only finite numbers, and no series without any."""
    samples: list[dict[str, Any]]
    """Of the last step that has some."""

    def last(self, metric: str) -> float | None:
        return self.series[metric].values[-1] if metric in self.series else None


def find_runs(paths: list[Path]) -> dict[str, Path]:
    """By the shortest names that tell them apart. A path is a run, or a folder of runs (oldest first)."""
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
    return History(name, folder.status(), folder.config(), dict(series), samples)
