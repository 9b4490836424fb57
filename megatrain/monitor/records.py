"""The run folder's files of one JSON record per line, and reading them even while a run writes."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from megatrain.errors import UserError

BENCHMARK = "benchmark/"
"""What the keys of benchmarks' scores start with."""
METRICS = "metrics.jsonl"
SAMPLES = "samples.jsonl"
EXPERT_LOADS = "expert_loads.json"

_LARGEST = 1e100


def read_records(path: Path) -> Iterator[dict[str, Any]]:
    try:
        with path.open("rb") as file:
            for line in file:
                with suppress(ValueError):  # A line that is still being written.
                    record = json.loads(line)
                    if isinstance(record, dict) and is_number(record.get("step")):
                        yield record
    except FileNotFoundError:
        return
    except OSError as error:
        raise UserError(f"can't read {path}: {error.strerror}") from None


def last_figures(path: Path) -> dict[str, Any]:
    """The figures of the last logged training step, with the latest of every other figure."""
    training: dict[str, Any] = {}
    others: dict[str, Any] = {}
    for record in read_records(path):
        if "loss" in record:
            training = record
        else:
            others |= record
    return others | training


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < _LARGEST
