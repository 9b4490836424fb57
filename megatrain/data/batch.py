"""What the data layer hands to the loop."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

Row = TypeVar("Row")
Record = dict[str, Any]
Position = dict[str, Any]
"""A place in the data, as JSON. Each rank knows some of its keys; the union over ranks is the whole."""


@dataclass(frozen=True)
class RowImage:
    """An image as the model's processor gives it."""

    inputs: Mapping[str, Any]
    """The model's arguments for it alone."""
    text: str
    """What stands for it in a row; `ids` are its tokens."""
    ids: NDArray[np.int64]
    token_id: int
    """The id of those tokens that the model replaces with the image's features."""
    digest: bytes

    @property
    def tokens(self) -> int:
        return int(np.count_nonzero(self.ids == self.token_id))


@dataclass(frozen=True)
class TokenRow:
    """Documents laid end to end without padding. The three arrays have one length."""

    input_ids: NDArray[np.int64]
    position_ids: NDArray[np.int64]
    """Positions count from 0 in each document; a 0 starts a document that attends to nothing before it."""
    loss_mask: NDArray[np.bool_]
    """True where the token is a target, predicted from the one before it; never at position 0."""
    extras: Mapping[str, Any] = field(default_factory=dict)
    """Whatever else a task keeps with the row."""
    images: tuple[RowImage, ...] = ()
    """The images, in the order of their tokens."""


@dataclass(frozen=True)
class Encoded(Generic[Row]):
    """What an encoder made of one record: a row, or None to leave the record out."""

    row: Row | None
    counts: dict[str, int] = field(default_factory=dict)
    """Events to add up and log, such as `truncated`."""


class BadRecord(Exception):
    """Raised by an encoder with the cause alone; the loader adds `file:line`."""


@dataclass(frozen=True)
class BadRow:
    origin: str
    cause: str


class DocumentSpan(NamedTuple):
    """The part of a row that one record gave."""

    item: Any
    """The reader's `Item`, which can tell its file and line."""
    tokens: slice = slice(None)


@dataclass(frozen=True)
class Batch(Generic[Row]):
    """One rank's share of a global batch, which may be no rows at all."""

    rows: list[Row]
    indices: list[int]
    """Each row's place in the global batch."""
    origins: list[str]
    """Where each row came from, for people to read."""
    position: Position
    """This rank's part of the position after the batch."""
    epoch: int | None
    """Whole epochs behind this rank's slowest stream after the batch; None on a rank that reads nothing."""
    consumed: int
    """The data consumed after the batch, in units of `EPOCH`, once it is summed over ranks."""
    last: bool
    """This rank has no row left after the batch. The data has ended when that holds on every rank."""
    counts: dict[str, int] = field(default_factory=dict)
    """Events in this batch. Each is counted on one rank only, so sums over ranks are exact."""
    source_epochs: dict[str, int] = field(default_factory=dict)
    """The whole passes over each source of a mix."""
    bad_rows: list[BadRow] = field(default_factory=list)
    """Rows skipped on the way to this batch, each reported by one rank only."""
    digests: list[bytes] = field(default_factory=list)
    """Each row's digest, if the plan asks for them."""
    documents: list[list[DocumentSpan]] = field(default_factory=list, compare=False, repr=False)
    """Each row's documents. A loader of a task's own may give none."""


@dataclass(frozen=True)
class LoaderPlan:
    """Which batches a loader delivers, and which share of them."""

    seed: int
    batch_size_at: Callable[[int], int]
    """Rows in the global batch of a step."""
    rank: int = 0
    ranks: int = 1
    epochs: int | None = None
    """End after this many passes; None goes on for ever."""
    first_step: int = 1
    position: Position | None = None
    """The whole position to go on from; None starts at the beginning."""
    digest: Callable[[Any], bytes] | None = None
    """It digests each row in the background, since a row of images takes long."""
    catalog: Any = None
    """The files that the order was laid out over; by default those that are there now."""
    order: int | None = None
    """The order's version; by default the position's, or the newest."""
    most_rows: int | None = None
    """No more than this will be asked for."""
    exact_lines: bool = False
    """Name skipped rows by their line, even if that means reading a file twice."""


class Loader(Protocol[Row]):
    """Batches, prepared in the background. Past the data's end they are empty and `last`."""

    def __iter__(self) -> Iterator[Batch[Row]]: ...

    def __next__(self) -> Batch[Row]: ...

    def close(self) -> None: ...
