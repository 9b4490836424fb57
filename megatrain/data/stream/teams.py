"""Dealing a team's windows to its lanes by bytes, which keeps the lanes level."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from megatrain.data.formats.part import Item, Part
from megatrain.data.stream.layout import Layout, keyed_hashes, keyed_number
from megatrain.data.stream.windows import (
    SLICES_PER_ROW,
    Address,
    Window,
    joined,
    long_bytes,
    piece,
    read_windows,
    slices_of,
    taken_apart,
)
from megatrain.errors import UserError

_TURN = 1 << 24
"""One lane's turn, in `Address.turn`."""
_MOST_PIECE_BYTES = 256 << 10
"""Tokenizing takes a hundred times a text's size."""
_MOST_PIECE_ROWS = 16
_MOST_TURN_ROWS = 4


class TeamShare(NamedTuple):
    """One lane's part of a window."""

    address: Address
    items: list[Item]
    marks: list[int]
    """The progress, in units of `EPOCH`, before each item and after the last."""
    first_place: float
    """How far into the source its first item is, in passes."""
    place_step: float
    keys: Sequence[int] = ()
    """What the items are sorted by, which no other record affects. Order 1 has none."""


Dealt = tuple[int, list[Item], list[int], Sequence[int]]
"""A lane's number within its team, and its items, marks and keys."""


def _apart(
    items: list[Item], marks: list[int], keys: Sequence[int]
) -> tuple[list[Item], list[int], list[int]]:
    """A lane's items, marks and keys, with joined pieces as items of their own again."""
    pieces, finer, repeated = list[Item](), marks[:1], list[int]()
    for index, own in enumerate(map(taken_apart, items)):
        low, high = marks[index : index + 2]
        pieces += own
        finer += [low + (high - low) * (each + 1) // len(own) for each in range(len(own))]
        repeated += list(keys[index : index + 1]) * len(own)
    return pieces, finer, repeated


class Team:
    def __init__(
        self,
        layout: Layout,
        parts: Sequence[Part],
        team: int,
        starts: dict[int, Address],
        end_pass: int | None,
        worth: tuple[int, int],
    ) -> None:
        """`starts` has this rank's lanes, numbered within the team.

        `worth` is an amount of progress, and the passes that make it.
        """
        self._layout, self._team, self._starts, self._worth = layout, team, starts, worth
        self._first_layout = layout
        self._lanes, start = layout.lanes_of(team), min(starts.values())
        self._windows = read_windows(layout, parts, team, start, end_pass)
        self._pass, self._turn = start.passes, start.turn
        self._shares: dict[int, deque[TeamShare]] = {lane: deque() for lane in starts}
        self._failure: UserError | None = None

    def next_share(self, lane: int) -> TeamShare | None:
        """The lane's next share, or None at the end. A read's failure is raised once the lane reaches it."""
        while not self._shares[lane]:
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
            window.items.clear()  # The reader holds on to the list, and most of it is for other ranks.
        return self._shares[lane].popleft()

    def _deal(self, window: Window) -> None:
        if window.address.passes != self._pass:
            self._pass, self._turn = window.address.passes, 0
        address = window.address._replace(turn=self._turn)
        self._layout = self._first_layout.for_dealing(self._team, address[:3])
        window = joined(window, most) if (most := self._layout.joined_bytes) else window
        low, high = (self._mark(address.passes, offset) for offset in (window.start, window.stop))
        for lane, items, marks, keys in self._divide(window, low, high):
            if lane not in self._starts or address < self._starts[lane]:
                continue
            if most and items:
                items, marks, keys = _apart(items, marks, keys)
            step = (window.place[1] - window.place[0]) / max(1, len(items))
            draw = keyed_number(self._layout.key, self._team, *address[:3], lane)
            place = address.passes + window.place[0] + step * draw / 2**64
            self._shares[lane].append(TeamShare(address, items, marks, place, step, keys))

    def _divide(self, window: Window, low: int, high: int) -> Iterator[Dealt]:
        """The records lie end to end, and each lane in turn gets the same length of them."""
        layout, lanes = self._layout, self._lanes
        items, names = self._in_pieces(window)
        sizes = np.array([item.size + 1 for item in items], np.int64)
        order = (
            np.argsort(keyed_hashes(names, layout.key, "deal", self._pass))
            if layout.key
            else np.arange(len(items))
        )
        keys = keyed_hashes(names, layout.key, "read", self._pass) >> 12 if layout.key else names % (1 << 44)
        shuffled = sizes[order]
        ends, total = np.cumsum(shuffled), int(sizes.sum())
        # A window that is small for its team goes to a few lanes, so that their documents aren't shredded.
        least = min(_MOST_TURN_ROWS * (layout.row_bytes or 0), layout.size / layout.lanes / 32)
        length = max(1, total / lanes, least)
        opening = keyed_number(layout.key, self._team, self._pass) if layout.key else self._pass
        start = opening % lanes + self._turn / _TURN
        self._turn = (self._turn + round(total / length * _TURN)) % (lanes * _TURN)
        if not items:
            yield int(start) % lanes, [], [low, high], ()
            return

        # A long record is dealt slice by slice, and a lane's slices of it are then one piece.
        counts = np.ones(len(items), np.int64)
        for at in np.flatnonzero(shuffled > (layout.row_bytes or total) // SLICES_PER_ROW).tolist():
            first, end, _ = slices_of(items[order[at]], layout)
            counts[at] = end - first
        place = np.repeat(np.arange(len(items)), counts)
        within = np.arange(len(place)) - (np.cumsum(counts) - counts)[place]
        slice_bytes = (shuffled / counts)[place]
        slice_starts = (ends - shuffled)[place] + within * slice_bytes
        owners = (start + (slice_starts + slice_bytes / 2) / length).astype(np.int64) % lanes
        firsts = np.flatnonzero((within == 0) | (np.diff(owners, prepend=-1) != 0))
        taken = np.diff(firsts, append=len(place))
        gains = np.diff((slice_starts[firsts] / total * (high - low)).astype(np.int64), append=high - low)
        owners, indices, within = owners[firsts], order[place[firsts]], within[firsts]
        are_cut = taken < counts[place[firsts]]

        for lane in self._starts.keys() & set(np.unique(owners).tolist()):
            own = np.flatnonzero(owners == lane)
            own = own[np.argsort(keys[indices[own]], kind="stable")] if layout.key else own
            dealt = [items[index] for index in indices[own].tolist()]
            for at in np.flatnonzero(are_cut[own]).tolist():
                slices = slices_of(dealt[at], layout)
                first = slices[0] + int(within[own[at]])
                dealt[at] = piece(dealt[at], slices, first, first + int(taken[own[at]]))
            yield lane, dealt, [0, *np.cumsum(gains[own]).tolist()], keys[indices[own]].tolist()

    def _in_pieces(self, window: Window) -> tuple[list[Item], NDArray[np.uint64]]:
        """The items with the long ones cut, so that a book is spread out; and a number that names each."""
        layout, items = self._layout, list(window.items)
        givers, taken = np.array(window.takes, np.int64).reshape(-1, 2).T
        units = np.repeat(givers, taken).astype(np.uint64)
        # By number where a unit is read from its start, so a small file's line ends don't change the order.
        counted = np.arange(len(items)) - np.repeat(np.cumsum(taken) - taken, taken)
        places = [item.at for item in items] if window.address.window else counted
        names = (units << np.uint64(44)) + np.array(places, np.uint64)
        if layout.row_bytes is None:
            return items, names
        rows = _MOST_PIECE_BYTES // layout.row_bytes
        if layout.key and layout.lanes > 1:
            rows = min(rows, _MOST_PIECE_ROWS, layout.size // layout.lanes // layout.row_bytes // 8)
        most, least = max(2, rows) * SLICES_PER_ROW, long_bytes(layout)
        pieces, counts, numbers = [], np.ones(len(items), np.int64), []
        for index, item in enumerate(items):
            if item.size < least and item.cut is None:
                pieces.append(item)
                continue
            first, end, _ = slices = slices_of(item, layout)
            counts[index] = count = -(-(end - first) // most)
            bounds = [first + (end - first) * each // count for each in range(count + 1)]
            numbers += [(len(pieces) + each, bound) for each, bound in enumerate(bounds[:-1])]
            pieces += [piece(item, slices, *bounds[each : each + 2]) for each in range(count)]
        names = np.repeat(names, counts)
        if numbers and layout.key:
            at, bounds = map(list, zip(*numbers, strict=True))
            names[at] ^= keyed_hashes(bounds, "piece")
        return pieces, names

    def _mark(self, passes: int, offset: int) -> int:
        progress, repeat = self._worth
        return (passes * self._layout.size + offset) * progress // (self._layout.size * repeat)
