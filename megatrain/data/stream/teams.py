"""Dealing a team's windows to its lanes by bytes, which keeps the lanes level."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from megatrain.data.formats.part import Item, Part
from megatrain.data.stream.layout import Layout, keyed_number, lots, permutation
from megatrain.data.stream.windows import (
    SLICES_PER_ROW,
    Address,
    Window,
    long_bytes,
    piece,
    read_windows,
    slices_of,
)
from megatrain.errors import UserError

_TURN = 1 << 24
"""One member's turn, in `Address.turn`."""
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


_Hand = tuple[int, list[Item], list[int], Sequence[int]]
"""A member, and its items, marks and keys."""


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
        """`starts` has the members on this rank. `worth` is (progress, the passes that make it)."""
        self._layout, self._team, self._starts, self._worth = layout, team, starts, worth
        self._members, start = layout.members(team), min(starts.values())
        self._windows = read_windows(layout, parts, team, start, end_pass)
        self._pass, self._turn = start.passes, start.turn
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
            window.items.clear()  # The reader holds on to the list, and most of it is for other ranks.
        return self._shares[member].popleft()

    def _deal(self, window: Window) -> None:
        if window.address.passes != self._pass:
            self._pass, self._turn = window.address.passes, 0
        address = window.address._replace(turn=self._turn)
        low, high = (self._mark(address.passes, offset) for offset in (window.start, window.stop))
        deal = self._deal_whole if self._layout.order == 1 else self._deal_in_turn
        for member, items, marks, keys in deal(window, low, high):
            if member not in self._starts or address < self._starts[member]:
                continue
            step = (window.place[1] - window.place[0]) / max(1, len(items))
            lot = keyed_number(self._layout.key, self._team, *address[:3], member)
            place = address.passes + window.place[0] + step * lot / 2**64
            self._shares[member].append(TeamShare(address, items, marks, place, step, keys))

    def _deal_whole(self, window: Window, low: int, high: int) -> Iterator[_Hand]:
        """Order 1: every member gets an equal range of the window, and which one turns."""
        address, items, key = window.address, window.items, self._layout.key
        if key:
            items = [
                items[i] for i in permutation(len(items), key, "items", self._team, *address[:3]).tolist()
            ]
        ends = np.cumsum([0] + [item.size + 1 for item in items]) / max(1, sum(i.size + 1 for i in items))
        marks = (low + (ends * (high - low)).astype(np.int64)).tolist() if items else [low, high]
        middles = (ends[:-1] + ends[1:]) / 2
        slots, firsts = np.unique((middles * self._members).astype(np.int64), return_index=True)
        bounds = [*firsts.tolist(), len(items)]
        turn = keyed_number(key, self._team, *address[:3]) if key else sum(address[:3])
        for index, slot in enumerate(slots.tolist() or [0]):
            first, end = bounds[index : index + 2] if items else (0, 1)
            yield (slot + turn) % self._members, items[first:end], marks[first : end + 1], ()

    def _deal_in_turn(self, window: Window, low: int, high: int) -> Iterator[_Hand]:
        """The records lie end to end, and each member in turn gets the same length of them."""
        layout, members = self._layout, self._members
        items, names = self._in_pieces(window)
        sizes = np.array([item.size + 1 for item in items], np.int64)
        order = (
            np.argsort(lots(names, layout.key, "deal", self._pass)) if layout.key else np.arange(len(items))
        )
        keys = lots(names, layout.key, "read", self._pass) >> 12 if layout.key else names % (1 << 44)
        shuffled = sizes[order]
        ends, total = np.cumsum(shuffled), int(sizes.sum())
        # A window that is small for its team goes to a few members, so that their documents aren't shredded.
        least = min(_MOST_TURN_ROWS * (layout.row_bytes or 0), layout.size / layout.lanes / 32)
        length = max(1, total / members, least)
        opening = keyed_number(layout.key, self._team, self._pass) if layout.key else self._pass
        start = opening % members + self._turn / _TURN
        self._turn = (self._turn + round(total / length * _TURN)) % (members * _TURN)
        if not items:
            yield int(start) % members, [], [low, high], ()
            return

        # A long record is dealt slice by slice, and a member's slices of it are then one piece.
        counts = np.ones(len(items), np.int64)
        for at in np.flatnonzero(shuffled > (layout.row_bytes or total) // SLICES_PER_ROW).tolist():
            first, end, _ = slices_of(items[order[at]], layout)
            counts[at] = end - first
        place = np.repeat(np.arange(len(items)), counts)
        within = np.arange(len(place)) - (np.cumsum(counts) - counts)[place]
        slice_bytes = (shuffled / counts)[place]
        slice_starts = (ends - shuffled)[place] + within * slice_bytes
        owners = (start + (slice_starts + slice_bytes / 2) / length).astype(np.int64) % members
        firsts = np.flatnonzero((within == 0) | (np.diff(owners, prepend=-1) != 0))
        taken = np.diff(firsts, append=len(place))
        gains = np.diff((slice_starts[firsts] / total * (high - low)).astype(np.int64), append=high - low)
        owners, indices, within = owners[firsts], order[place[firsts]], within[firsts]
        are_cut = taken < counts[place[firsts]]

        for member in self._starts.keys() & set(np.unique(owners).tolist()):
            own = np.flatnonzero(owners == member)
            own = own[np.argsort(keys[indices[own]], kind="stable")] if layout.key else own
            hand = [items[index] for index in indices[own].tolist()]
            for at in np.flatnonzero(are_cut[own]).tolist():
                slices = slices_of(hand[at], layout)
                first = slices[0] + int(within[own[at]])
                hand[at] = piece(hand[at], slices, first, first + int(taken[own[at]]))
            yield member, hand, [0, *np.cumsum(gains[own]).tolist()], keys[indices[own]].tolist()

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
            names[at] ^= lots(bounds, "piece")
        return pieces, names

    def _mark(self, passes: int, offset: int) -> int:
        progress, repeat = self._worth
        return (passes * self._layout.size + offset) * progress // (self._layout.size * repeat)
