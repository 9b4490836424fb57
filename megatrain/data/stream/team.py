"""Deals a team's windows to those of its lanes that are on this rank, so that they share one reading."""

from collections import deque
from typing import NamedTuple

import numpy as np

from megatrain.data.formats.part import Item
from megatrain.data.stream.layout import Layout, keyed_number
from megatrain.data.stream.windows import Address, Window, read_windows
from megatrain.errors import UserError


class TeamShare(NamedTuple):
    """One lane's part of a window."""

    address: Address
    items: list[Item]
    marks: list[int]
    """The progress, in units of `EPOCH`, before each item and after the last."""
    first_place: float
    """How far into the source its first item is, in passes."""
    place_step: float


class Team:
    def __init__(
        self,
        layout: Layout,
        team: int,
        starts: dict[int, Address],
        end_pass: int | None,
        worth: tuple[int, int],
    ) -> None:
        """`starts` has the members on this rank. `worth` is (progress, the passes that make it)."""
        self._layout, self._team, self._starts, self._worth = layout, team, starts, worth
        self._windows = read_windows(layout, team, min(starts.values()), end_pass)
        self._shares: dict[int, deque[TeamShare]] = {member: deque() for member in starts}
        self._failure: UserError | None = None

    def next_share(self, member: int) -> TeamShare | None:
        """None at the end. A failure to read is raised for each member when it gets that far."""
        while not self._shares[member]:
            if self._failure is not None:
                raise self._failure
            try:
                window = next(self._windows, None)
            except UserError as error:
                self._failure = error
                raise
            if window is None:
                return None
            self._deal(window)
        return self._shares[member].popleft()

    def _deal(self, window: Window) -> None:
        """By bytes, which keeps the lanes close together; which lane gets which part turns."""
        address, items, members = window.address, window.items, self._layout.members
        low, high = (self._mark(address.passes, offset) for offset in (window.start, window.stop))
        ends = np.cumsum([0] + [item.size + 1 for item in items]) / max(1, sum(i.size + 1 for i in items))
        marks = (low + (ends * (high - low)).astype(np.int64)).tolist() if items else [low, high]
        slots, firsts = np.unique(((ends[:-1] + ends[1:]) / 2 * members).astype(np.int64), return_index=True)
        bounds = [*firsts.tolist(), len(items)]
        key = (self._layout.key, self._team, *address[:3])
        turn = keyed_number(*key) if self._layout.key else sum(address[:3])
        for index, slot in enumerate(slots.tolist() or [0]):
            member = (slot + turn) % members
            if member not in self._starts or address < self._starts[member]:
                continue
            first, end = bounds[index : index + 2] if items else (0, 1)
            step = (window.place[1] - window.place[0]) / (end - first)
            place = address.passes + window.place[0] + step * keyed_number(*key, member) / 2**64
            self._shares[member].append(
                TeamShare(address, items[first:end], marks[first : end + 1], place, step)
            )

    def _mark(self, passes: int, offset: int) -> int:
        progress, repeat = self._worth
        return (passes * self._layout.size + offset) * progress // (self._layout.size * repeat)
