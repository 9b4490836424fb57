"""A team's reading of a source: windows of records that can be read again from a few integers."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from megatrain.data.formats.part import Item
from megatrain.data.stream.layout import Layout, Unit, permutation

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
