"""What every reader offers: items that can be read again from any one of them, and parsed later."""

import posixpath
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

from megatrain.data.batch import Record
from megatrain.errors import UserError

MAX_RECORD_BYTES = 64 << 20
MAX_NESTING = 100


class Extent(NamedTuple):
    """The items of a part whose cursor is from `start` up to `stop`, or to the end."""

    start: int
    stop: int | None
    size: int
    """Its share of the part's stored bytes."""


class Item(NamedTuple):
    """A record not yet parsed, so that a rank pays little for those of other ranks."""

    part: "Part"
    at: int
    """The cursor from which `Part.read` gives this item first."""
    line: int
    """Its line or row from 1, or 0 where finding out would mean reading all before it."""
    payload: Any
    size: int
    opens: bool = True
    """Whether it starts a record, and doesn't go on from the item before."""
    closes: bool = True
    cut: tuple[int, int, int] | None = None
    """The first and the end slice of a piece of a long record, and the record's number of slices."""
    is_joined: bool = False
    """It was dealt together with the piece that comes before it in the file."""

    @property
    def folder(self) -> str:
        """The folder from which the record's relative paths start."""
        return posixpath.dirname(self.part.name)


class Reading(NamedTuple):
    items: Iterator[Item]
    progress: Callable[[int], float]
    """The share of the span before the newest item's cursor, wherever reading began."""


class Part(Protocol):
    """A file or dataset shard."""

    name: str
    size: int

    @property
    def seekable(self) -> bool:
        """Whether reading from a late cursor is cheap."""

    def spans(self, span_bytes: int) -> list[Extent]:
        """Cuts the part into spans of about this size, as far as its format allows."""

    def read(self, span: Extent, at: int, line: int) -> Reading:
        """Damage that can't be skipped raises `UserError`."""

    def parse(self, item: Item) -> Record:
        """Raises `BadRecord`."""

    def locate(self, item: Item, exact: bool, excerpt: str = "") -> str:
        """`file:line`, or without `exact` whatever is quick to tell.

        A file that is one document gives the line of the `excerpt`, and any other that of the record.
        """


def all_items(part: Part) -> Iterator[Item]:
    return part.read(Extent(0, None, part.size), 0, 1).items


def even_spans(length: int, step: int, size: int) -> list[Extent]:
    """Cuts `length` cursor positions, which take `size` bytes, at multiples of `step`."""
    bounds = [*range(0, length, step), length]
    spans = [
        Extent(start, stop, stop * size // length - start * size // length)
        for start, stop in pairwise(bounds)
    ]
    return spans or [Extent(0, None, size)]


def span_progress(span: Extent, length: int) -> Callable[[int], float]:
    return lambda at: (at - span.start) / max(1, (length if span.stop is None else span.stop) - span.start)


def value_size(value: Any) -> int:
    """The approximate size of a parsed value, in bytes."""
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, dict):
        return sum(map(value_size, value.values()))
    if isinstance(value, list | tuple):
        return 4 * len(value) if value and isinstance(value[0], int | float) else sum(map(value_size, value))
    return 4


def too_large(origin: str, advice: str) -> UserError:
    return UserError(f"{origin}: a record is larger than the limit of {MAX_RECORD_BYTES >> 20} MB; {advice}")
