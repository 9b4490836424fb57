"""`layers.jsonl` as the report's heat map: layers by steps, small enough for a page."""

import base64
import re
from pathlib import Path
from typing import Any

import numpy as np

from megatrain.errors import printable
from megatrain.monitor.records import is_number, read_records

FIGURES = ("grad_norm", "update_rms", "weight_rms", "output_rms")
MOST_COLUMNS, _FEWEST_COLUMNS, _MOST_CELLS = 300, 20, 2_000_000
# A cell is a 16-bit logarithm, which `report.js` decodes. 0 stands for no value.
_ZERO, _ONE, _NOT_FINITE, _CODES_PER_OCTAVE = 1, 2**15, 2**16 - 1, 512
_KEY = re.compile(rf"layers/(.+)/({'|'.join(FIGURES)})", re.DOTALL)


def layer_map(path: Path) -> dict[str, Any] | None:
    """A column that stands for several steps has their highest values, so that no spike is lost."""
    if (first := next(read_records(path), None)) is None:
        return None
    with path.open("rb") as lines:
        count = sum(1 for _ in lines)
    columns = min(count, MOST_COLUMNS, max(_FEWEST_COLUMNS, _MOST_CELLS // len(first)))
    places: dict[str, int] = {}
    codes, steps = np.zeros((0, columns), np.uint16), {}
    for index, record in zip(range(count), read_records(path), strict=False):
        column = index * columns // count
        steps[column] = record.pop("step")
        rows = [places.setdefault(key, len(places)) for key in record]
        if len(places) > len(codes):
            codes = np.pad(codes, ((0, len(places) - len(codes)), (0, 0)))
        codes[rows, column] = np.maximum(codes[rows, column], _coded(list(record.values())))
    cells: dict[str, dict[str, str]] = {}
    for key, row in zip(places, codes[:, list(steps)].astype("<u2"), strict=True):
        if found := _KEY.fullmatch(key):
            cells.setdefault(printable(found[1]), {})[found[2]] = base64.b64encode(row.tobytes()).decode()
    return {"steps": list(steps.values()), "cells": cells, "groups": _groups(list(cells))} if cells else None


def _coded(values: list[Any]) -> np.ndarray:
    numbers = np.array([each if is_number(each) else np.nan for each in values], np.float64)
    with np.errstate(divide="ignore", invalid="ignore"):
        codes = (np.log2(numbers) * _CODES_PER_OCTAVE + _ONE).round().clip(_ZERO, _NOT_FINITE - 1)
    return np.nan_to_num(codes, nan=_NOT_FINITE).astype(np.uint16)


def _groups(names: list[str]) -> list[tuple[str, list[str]]]:
    """What one map shows: the blocks, all that lies outside them, or the same matrix of every block."""
    parents = {name: [name[: dot.start()] for dot in re.finditer(r"\.", name)] for name in names}
    blocks = {parent for each in parents.values() for parent in each if parent in parents}
    groups: dict[str, list[str]] = {"blocks": [], "outside the blocks": []}
    for name in names:
        if block := next((parent for parent in parents[name] if parent in blocks), None):
            title = re.sub(r"(?<=\.)\d+(?=\.)", "*", name[len(block) + 1 :])
        else:
            title = "blocks" if name in blocks else "outside the blocks"
        groups.setdefault(title, []).append(name)
    return [(title, members) for title, members in groups.items() if members]
