"""The run folder's files of one JSON record per line, and reading them even while a run writes."""

import bisect
import json
import mmap
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from megatrain.errors import UserError

BENCHMARK = "benchmark/"
"""What the keys of benchmarks' scores start with."""
METRICS = "metrics.jsonl"
SAMPLES = "samples.jsonl"
LAYERS = "layers.jsonl"
POSITIONS = "data_positions.jsonl"
EXPERT_LOADS = "expert_loads.json"

_LARGEST = 1e100
_STEP = re.compile(rb'\{"step": (\d+)')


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


def last_record_up_to(path: Path, step: float) -> dict[str, Any] | None:
    """The last record of that step or an earlier one, found without reading the others."""
    with suppress(OSError, ValueError), path.open("rb") as file:
        end = end_of_records(path, step)
        with mmap.mmap(file.fileno(), end, access=mmap.ACCESS_READ) as text:
            return json.loads(text[text.rfind(b"\n", 0, end - 1) + 1 : end]) if end else None
    return None


def end_of_records(path: Path, step: float) -> int:
    """The byte at which the whole lines up to that step end, in a file that a run wrote step by step."""
    if not (size := path.stat().st_size):
        return 0
    with path.open("rb") as file, mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ) as text:

        def is_in_later_line(offset: int) -> bool:
            start = text.rfind(b"\n", 0, offset) + 1
            found = _STEP.match(text[start : start + 32])
            return found is None or int(found[1]) > step

        return bisect.bisect_left(range(text.rfind(b"\n") + 1), True, key=is_in_later_line)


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
