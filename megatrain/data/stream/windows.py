"""A team reads a source in windows, which a few integers find again, and deals them to its lanes."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from megatrain.data.formats.part import Item
from megatrain.data.stream.layout import Layout, Unit, keyed_number, permutation
from megatrain.errors import UserError

_ITEM_OVERHEAD_BYTES = 64


class Address(NamedTuple):
    """Where a window starts. Addresses of one team sort in reading order."""

    passes: int = 0
    group: int = 0
    window: int = 0
    cursors: tuple[tuple[int, ...], ...] = ()
    """After a group's first window: (place in the group, cursor, line) of each unit that has more."""


class Window(NamedTuple):
    address: Address
    items: list[Item]
    start: int
    """The stored bytes that it stands for, counted over the whole pass."""
    stop: int
    place: tuple[float, float]
    """The same, as shares of this team's part of the pass."""


class _OpenUnit:
    def __init__(self, unit: Unit, size: int, cursor: tuple[int, ...] | None) -> None:
        at, line = cursor or (unit.span.start, int(unit.span.start == 0))
        self.size = size
        self._items, self._progress = unit.part.read(unit.span, at, line)
        self.head = next(self._items, None)

    def take(self, quota: int, into: list[Item]) -> None:
        item = self.head
        while item is not None and quota > 0:
            into.append(item)
            quota -= item.size + _ITEM_OVERHEAD_BYTES
            item = next(self._items, None)
        self.head = item

    def bytes_left(self) -> int:
        return 0 if self.head is None else self.size - int(self.size * min(1.0, self._progress(self.head.at)))


def read_windows(layout: Layout, team: int, start: Address, end_pass: int | None) -> Iterator[Window]:
    address = start
    while end_pass is None or address.passes < end_pass:
        run = layout.run(team, address.passes)
        first, length = run.offsets[0], max(1, run.offsets[-1] - run.offsets[0])
        for group in range(address.group, len(run.groups)):
            begin, end = run.offsets[group : group + 2]
            for found, items, before, after in _group_windows(layout, run.groups[group], address):
                low, high = end - before if found.window else begin, end - after
                if layout.key:
                    order = permutation(len(items), layout.key, "items", team, *found[:3])
                    items = [items[index] for index in order.tolist()]
                yield Window(found, items, low, high, ((low - first) / length, (high - first) / length))
            address = Address(address.passes, group + 1)
        address = Address(address.passes + 1)


def _group_windows(
    layout: Layout, group: np.ndarray, address: Address
) -> Iterator[tuple[Address, list[Item], int, int]]:
    """Each window's address and items, and the group's bytes left before and after it."""
    cursors = {place: tuple(cursor) for place, *cursor in address.cursors}
    places = list(cursors) if address.window else range(len(group))
    sizes = layout.sizes[group].tolist()
    units: dict[int, _OpenUnit] = {}
    before = 0
    while True:
        # In proportion to their sizes, so that the units end together and none fills the last windows alone.
        total = sum(sizes[place] for place in places)
        items: list[Item] = []
        for place in places:
            if place not in units:
                units[place] = _OpenUnit(layout.units[group[place]], sizes[place], cursors.get(place))
                before += units[place].bytes_left()
            units[place].take(max(1, layout.window_bytes * sizes[place] // total), items)
            if units[place].head is None:
                del units[place]
        after = sum(unit.bytes_left() for unit in units.values())
        yield address, items, before, after
        if not units:
            return
        heads = tuple((place, unit.head.at, unit.head.line) for place, unit in units.items() if unit.head)
        address, places, before = (
            address._replace(window=address.window + 1, cursors=heads),
            list(units),
            after,
        )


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
