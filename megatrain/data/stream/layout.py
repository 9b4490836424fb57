"""How a source is cut into units and shared out. Nothing here depends on the number of ranks.

Lanes form equal teams. Each epoch the units are permuted and cut into one run per team. A team reads its run
in groups of units, a window at a time, and each lane of the team gets a share of every window.
"""

import hashlib
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from megatrain.data.formats.part import Extent, Part
from megatrain.data.sources.source import Source

ORDER_VERSION = 1
"""Raise it with any change to the order of the data, the numbers below included."""

WINDOW_BYTES = 32 << 20
"""The most that the windows of all teams and sources hold together."""
UNSHUFFLED_WINDOW_BYTES = 256 << 10
UNIT_BYTES = 128 << 10
MOST_FILES_TO_CUT = 256
"""Cutting a file means opening it, and with more files than this there are units enough."""
UNITS_PER_TEAM = 32
"""The least, counted in largest units, so that teams end an epoch within a few percent of each other."""
_MOST_UNITS = 1 << 15
_MOST_TEAMS = 32
_LARGE_UNITS_OPEN = 32
_SMALL_UNITS_OPEN = 1024


class Unit(NamedTuple):
    part: Part
    span: Extent


class Run(NamedTuple):
    """A team's units for one pass."""

    groups: list[NDArray[np.intp]]
    offsets: list[int]
    """The bytes of this pass, over all teams, before each group and after the last."""


def keyed_number(*key: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest())


def permutation(count: int, *key: object) -> NDArray[np.intp]:
    """Sorts by SplitMix64, since NumPy's generators may change their streams between versions."""
    mixed = np.arange(count, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(keyed_number(*key))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return np.argsort(mixed ^ (mixed >> np.uint64(31)))


class Layout:
    def __init__(self, source: Source, lanes: int, key: tuple[int, int] | None, source_count: int) -> None:
        """`key` seeds the shuffle; None keeps the files' order."""
        self.key = key
        budget = WINDOW_BYTES // min(source_count, 8)
        cut = key is not None and source.size > budget // 2 and len(source.parts) <= MOST_FILES_TO_CUT
        self.units = _units(source, max(UNIT_BYTES, source.size // _MOST_UNITS) if cut else None)
        self.sizes = np.array([max(1, unit.span.size) for unit in self.units], np.int64)
        self.size = int(self.sizes.sum())
        shareable = key is not None and self.size > budget // 2
        most_teams = (
            min(_MOST_TEAMS, self.size // (UNITS_PER_TEAM * int(self.sizes.max()))) if shareable else 1
        )
        self.teams = max(count for count in range(1, max(1, most_teams) + 1) if lanes % count == 0)
        self.members = lanes // self.teams
        self.window_bytes = budget // self.teams if key else UNSHUFFLED_WINDOW_BYTES * -(-lanes // 16)
        # Half is left for what records take beyond their stored bytes.
        fitting = min(budget // 2 * len(self.units) // self.size, _SMALL_UNITS_OPEN)
        self._group_units = max(1, max(_LARGE_UNITS_OPEN, fitting) // self.teams) if key else 1
        self._newest_order = (-1, np.arange(len(self.units)))

    def run(self, team: int, passes: int) -> Run:
        if self.key and self._newest_order[0] != passes:
            self._newest_order = (passes, permutation(len(self.units), self.key, "units", passes))
        order = self._newest_order[1]
        before = np.concatenate([[0], np.cumsum(self.sizes[order])])
        first, end = np.searchsorted(before, [self.size * each // self.teams for each in (team, team + 1)])
        count = max(1, -(-(end - first) // self._group_units))
        bounds = first + np.arange(count + 1) * (end - first) // count
        return Run(np.split(order[first:end], bounds[1:-1] - first), before[bounds].tolist())


def _units(source: Source, unit_bytes: int | None) -> list[Unit]:
    if unit_bytes is None:
        return [Unit(part, Extent(0, None, part.size)) for part in source.parts]
    return [Unit(part, span) for part in source.parts for span in part.spans(unit_bytes)]
