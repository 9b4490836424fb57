"""How files are cut into units and shared out. Nothing here depends on the number of ranks.

Lanes form teams. Each epoch the units are permuted and cut into one run per team. A team reads its run in
groups of units, a window at a time, and deals each window to its lanes.
"""

import copy
import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from megatrain.io.integer_table import Table

ORDER_VERSION = 3
"""The order of new runs. Raise it with any change to the order of the data, the numbers below included."""

WINDOW_BYTES = 32 << 20
"""The windows of all teams and sources hold about this much together."""
UNSHUFFLED_WINDOW_BYTES = 256 << 10
UNIT_BYTES = 128 << 10
MOST_FILES_TO_CUT = 256
"""Cutting a file means opening it, and with more files than this there are units enough."""
BYTES_PER_TOKEN = 4
_MOST_UNITS = 1 << 15
_LANES_PER_TEAM = 32
LARGE_UNITS_OPEN = 32
SMALL_UNITS_OPEN = 1024
_NEAR_ENOUGH = 0.01
"""A team's run ends at a unit's edge if that changes its length by no more than this share."""


class Run(NamedTuple):
    """A team's units for one pass."""

    groups: list[NDArray[np.intp]]
    offsets: list[int]
    """The bytes of this pass, over all teams, before each group and after the last."""
    shared: dict[int, tuple[float, float]]
    """The team's range of each unit that others read too: of a long record, or of the short ones' hashes."""


def keyed_number(*key: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest())


def keyed_hashes(numbers: ArrayLike, *key: object) -> NDArray[np.uint64]:
    """SplitMix64, since NumPy's generators may change their streams between versions."""
    mixed = np.asarray(numbers, np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(keyed_number(*key))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return mixed ^ (mixed >> np.uint64(31))


def permutation(count: int, *key: object) -> NDArray[np.intp]:
    return np.argsort(keyed_hashes(np.arange(count), *key))


def unit_bytes(file_sizes: list[int], source_count: int, order: int) -> int | None:
    """What shuffled files are cut to, if they are cut."""
    size = sum(max(1, each) for each in file_sizes)
    is_cut = size > window_budget(source_count, order) // 2 and len(file_sizes) <= MOST_FILES_TO_CUT
    return max(UNIT_BYTES, size // _MOST_UNITS) if is_cut else None


def window_budget(source_count: int, order: int) -> int:
    """The bytes of one source's windows. Beyond 128 sources they shrink again, to bound the memory."""
    if order >= 3 and source_count > 128:
        return WINDOW_BYTES // min(source_count // 8, 128)
    return WINDOW_BYTES // min(source_count, 8 if order == 1 else 16)


def copy_units(size: int) -> int:
    """How many units the copy of a file has. An archive may hold a thousand times its size."""
    return max(1, min(_MOST_UNITS, size, max(size, 4 * WINDOW_BYTES) // UNIT_BYTES))


class Layout:
    def __init__(
        self,
        units: Table,
        lanes: int,
        key: tuple[int, int] | None,
        source_count: int,
        order: int,
        seq_len: int | None,
    ) -> None:
        """`key` seeds the shuffle; None keeps the files' order. Without `seq_len`, records stay whole."""
        self.units, self.lanes, self.key = units, lanes, key
        self.row_bytes = seq_len and BYTES_PER_TOKEN * seq_len
        self.joined_bytes = 0
        """A file's pieces were cut for shorter rows, and neighbours are joined up to this size."""
        self.later: Sequence[tuple[int, int, dict[int, list[int]]]] = ()
        """Each later `seq_len`, with its `joined_bytes` and each team's last window before it."""
        self.sizes = np.maximum(1, units[:, 3])
        self.size = int(self.sizes.sum())
        budget = window_budget(source_count, order)
        shareable = key is not None and self.size > budget // 2
        self.teams = self._team_count() if shareable else 1
        self.window_bytes = budget // self.teams if key else UNSHUFFLED_WINDOW_BYTES * -(-lanes // 16)
        # Half is left for what records take beyond their stored bytes.
        fitting = min(budget // 2 * len(units) // self.size, SMALL_UNITS_OPEN)
        self._group_units = self._units_in_a_group(fitting, source_count) if key else 1
        self._newest_order = (-1, np.arange(len(units)))

    def lanes_of(self, team: int) -> int:
        return len(range(team, self.lanes, self.teams))

    def for_dealing(self, team: int, window: Sequence[int]) -> "Layout":
        """The layout for the length that held when the team reached the window, which is dealt only once."""
        for seq_len, joined_bytes, reached in reversed(self.later):
            if list(window) > reached.get(team, []):
                layout = copy.copy(self)
                layout.row_bytes, layout.joined_bytes = (
                    self.row_bytes and BYTES_PER_TOKEN * seq_len,
                    joined_bytes,
                )
                return layout
        return self

    def run(self, team: int, passes: int) -> Run:
        if self.key and self._newest_order[0] != passes:
            self._newest_order = (passes, permutation(len(self.units), self.key, "units", passes))
        order = self._newest_order[1]
        before = np.concatenate([[0], np.cumsum(self.sizes[order])])
        low, high = (self._start_of(each, before) for each in (team, team + 1))
        first, end = int(np.searchsorted(before, low, "right")) - 1, int(np.searchsorted(before, high))
        count = max(1, -(-(end - first) // self._group_units))
        bounds = first + np.arange(count + 1) * (end - first) // count
        shared = {
            int(order[at]): (max(0, low - start) / (stop - start), min(1, (high - start) / (stop - start)))
            for at in ({first, end - 1} if first < end else ())
            for start, stop in [before[at : at + 2].tolist()]
            if start < low or high < stop
        }
        offsets = before[bounds].clip(low, high).tolist()
        return Run(np.split(order[first:end], bounds[1:-1] - first), offsets, shared)

    def _units_in_a_group(self, fitting: int, source_count: int) -> int:
        """A group has at least three, so that a sliver of a shared unit is never scanned alone."""
        return max(3, max(LARGE_UNITS_OPEN // min(source_count, 8), fitting) // self.teams)

    def _exact_start(self, team: int) -> int:
        even, larger = divmod(self.lanes, self.teams)
        return self.size * (team * even + min(team, larger)) // self.lanes

    def _start_of(self, team: int, before: NDArray[np.int64]) -> int:
        exact = self._exact_start(team)
        after = int(np.searchsorted(before, exact))
        edge = min(before[max(0, after - 1) : after + 1].tolist(), key=lambda edge: abs(edge - exact))
        return edge if abs(edge - exact) <= _NEAR_ENOUGH * self.size / self.teams else exact

    def _team_count(self) -> int:
        """A power of two, so that lanes which share a team in one source share one in the others."""
        units = round(self.size / int(self.sizes.max()))
        most = max(min(8, self.lanes, units // 8), min(self.lanes // _LANES_PER_TEAM, 2 * units - 1))
        # A record counts for the unit in which it starts, so a team's run must dwarf a book.
        is_cut = (self.units[:, 1] > 0).any()
        most = min(most, self.size // (2 * WINDOW_BYTES if is_cut else WINDOW_BYTES // 32))
        return 1 << (max(1, most).bit_length() - 1)
