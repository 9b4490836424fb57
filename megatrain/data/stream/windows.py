"""A team reads its units in windows, which a few integers find again."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from megatrain.data.formats.copied import CopiedPart
from megatrain.data.formats.part import Extent, Item, Part, Reading
from megatrain.data.formats.text_file import WholeText
from megatrain.data.formats.token_file import TokenFile
from megatrain.data.stream.layout import Layout, Run, keyed_hashes, keyed_number

ITEM_OVERHEAD_BYTES = 64
SLICES_PER_ROW = 4
_LEAST_LONG_BYTES = 1 << 10


class Address(NamedTuple):
    """The start of a window. Addresses of one team sort in reading order."""

    passes: int = 0
    group: int = 0
    window: int = 0
    cursors: tuple[tuple[int, ...], ...] = ()
    """The place in the group, cursor and line of each unit that has more after the group's first window."""
    turn: int = 0
    """How far dealing has gone round the team in this pass."""


class Window(NamedTuple):
    address: Address
    items: list[Item]
    takes: list[tuple[int, int]]
    """Each unit that gave items, and how many."""
    start: int
    """The stored bytes that it stands for, counted over the whole pass."""
    stop: int
    place: tuple[float, float]
    """The same, as shares of this team's part of the pass."""


def long_bytes(layout: Layout) -> float:
    """The size from which a record may be cut."""
    if layout.row_bytes is None:
        return math.inf
    return max(2 * layout.row_bytes, _LEAST_LONG_BYTES)


def slices_of(item: Item, layout: Layout) -> tuple[int, int, int]:
    if item.cut or item.size < long_bytes(layout):
        return item.cut or (0, 1, 1)
    count = item.size * SLICES_PER_ROW // (layout.row_bytes or 1)
    return 0, count, count


def piece(item: Item, slices: tuple[int, int, int], first: int, end: int) -> Item:
    if (first, end) == slices[:2]:
        return item
    return item._replace(
        cut=(first, end, slices[2]), size=item.size * (end - first) // (slices[1] - slices[0])
    )


class _Neighbours(list[Item]):
    """Pieces that follow each other in a file, as the payload of the item that is dealt in their place."""


def joined(window: Window, most_bytes: int) -> Window:
    """The window with neighbours joined up to that size, so that a lane gets them together."""
    items, takes, rest = list[Item](), [], iter(window.items)
    for unit, count in window.takes:
        runs, size = list[_Neighbours](), 0
        for item in islice(rest, count):
            if runs and size + item.size <= most_bytes and _follows(runs[-1][-1], item):
                runs[-1].append(item)
                size += item.size
            else:
                runs.append(_Neighbours([item]))
                size = item.size
        items += map(_as_one, runs)
        takes.append((unit, len(runs)))
    return window._replace(items=items, takes=takes)


def _follows(before: Item, item: Item) -> bool:
    if item.opens or item.cut or before.cut or not isinstance(item.part, WholeText | TokenFile | CopiedPart):
        return False
    return item.at - before.at == item.part.step


def _as_one(pieces: _Neighbours) -> Item:
    first = pieces[0]
    return first._replace(payload=pieces, size=sum(each.size for each in pieces)) if pieces[1:] else first


def taken_apart(item: Item) -> list[Item]:
    """The pieces in a dealt item. Each stays a record, since its content decides whether it is held out."""
    if not isinstance(pieces := item.payload, _Neighbours):
        return [item]
    first, end, count = item.cut or (0, 1, 1)
    low, high = first * len(pieces), end * len(pieces)  # Each piece has `count` of these steps.
    found: list[Item] = []
    for start in range(low - low % count, high, count):
        own = piece(pieces[start // count], (0, count, count), max(0, low - start), min(count, high - start))
        found.append(own._replace(is_joined=bool(found)))
    return found


class _OpenUnit:
    def __init__(
        self, layout: Layout, parts: Sequence[Part], run: Run, unit: int, cursor: tuple[int, ...] | None
    ) -> None:
        part, start, stop, size = layout.units[unit].tolist()
        at, line = cursor or (start, int(start == 0))
        self._layout, self._range, self._phase = layout, run.shared.get(unit), keyed_number(layout.key, unit)
        low, high = self._range or (0, 1)
        self._size = int(max(1, size) * (high - low))
        span = Extent(start, None if stop < 0 else stop, size)
        reading = parts[part].read(span, at, line) if part >= 0 else Reading(iter([]), float)
        self._items, self._progress = reading.items, reading.progress
        self.head = next(self._items, None)

    def take(self, quota: int) -> list[Item]:
        item, taken = self.head, []
        while item is not None and quota > 0:
            taken.append(item)
            quota -= item.size + ITEM_OVERHEAD_BYTES
            item = next(self._items, None)
        self.head = item
        return list(self._own(taken, *self._range)) if self._range else taken

    def _own(self, items: list[Item], low: float, high: float) -> Iterator[Item]:
        for item, draw in zip(
            items, keyed_hashes([item.at for item in items], self._phase) >> 40, strict=True
        ):
            slices = slices_of(item, self._layout)
            first, end = (math.ceil(bound * slices[2] - int(draw) / 2**24) for bound in (low, high))
            if first < end:
                yield piece(item, slices, first, end)

    def bytes_left(self) -> int:
        if self.head is None:
            return 0
        return self._size - int(self._size * min(1.0, self._progress(self.head.at)))


def read_windows(
    layout: Layout, parts: Sequence[Part], team: int, start: Address, end_pass: int | None
) -> Iterator[Window]:
    address = start
    while end_pass is None or address.passes < end_pass:
        run = layout.run(team, address.passes)
        first, length = run.offsets[0], max(1, run.offsets[-1] - run.offsets[0])
        for group in range(address.group, len(run.groups)):
            begin, end = run.offsets[group : group + 2]
            for found, items, takes, before, after in _group_windows(layout, parts, run, address):
                low, high = end - before if found.window else begin, end - after
                yield Window(
                    found, items, takes, low, high, ((low - first) / length, (high - first) / length)
                )
            address = Address(address.passes, group + 1)
        address = Address(address.passes + 1)


def _group_windows(
    layout: Layout, parts: Sequence[Part], run: Run, address: Address
) -> Iterator[tuple[Address, list[Item], list[tuple[int, int]], int, int]]:
    """Each window's address, items and takes, and the group's bytes left before and after it."""
    group = run.groups[address.group].tolist()
    cursors = {place: tuple(cursor) for place, *cursor in address.cursors}
    places = list(cursors) if address.window else range(len(group))
    sizes = layout.sizes[np.array(group, np.intp)].tolist()
    units: dict[int, _OpenUnit] = {}
    before = 0
    while True:
        # In proportion to their sizes, so that the units end together and none fills the last windows alone.
        total = sum(sizes[place] for place in places)
        items: list[Item] = []
        takes = []
        for place in places:
            if place not in units:
                units[place] = _OpenUnit(layout, parts, run, group[place], cursors.get(place))
                before += units[place].bytes_left()
            taken = units[place].take(max(1, layout.window_bytes * sizes[place] // total))
            items += taken
            takes.append((group[place], len(taken)))
            if units[place].head is None:
                del units[place]
        after = sum(unit.bytes_left() for unit in units.values())
        yield address, items, takes, before, after
        if not units:
            return
        heads = tuple((place, unit.head.at, unit.head.line) for place, unit in units.items() if unit.head)
        address = address._replace(window=address.window + 1, cursors=heads)
        places, before = list(units), after
