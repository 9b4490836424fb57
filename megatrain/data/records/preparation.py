"""An item's way to a value that a loader can use: parse, shape, transform, hold out, encode."""

import itertools
import threading
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, replace
from typing import Any

from megatrain.config.data import DataConfig, EvalData
from megatrain.data.batch import BadRecord, Record
from megatrain.data.formats.part import Extent, Item
from megatrain.data.records.accounting import BAD_ROW, EVAL_COPY, HELD_OUT, fate_of
from megatrain.data.records.documents import DocumentEncoder
from megatrain.data.records.identity import Identify, content_key, document_content, held_out_place
from megatrain.data.records.shaping import Shaper, with_known_names
from megatrain.data.records.transform import TransformProcesses, apply_transform, load_transform
from megatrain.data.sources.source import Source
from megatrain.errors import UserError
from megatrain.io.storage import shown_path

_CHEAP_CURSOR = 1 << 20


@dataclass(slots=True)
class Prepared:
    """A value, a fault, or neither for a record that is left out."""

    value: Any = None
    fault: str | None = None
    events: tuple[str, ...] = ()
    """What to count."""
    fate: str | None = None
    """What becomes of the record; None for a later piece of one."""


@dataclass(frozen=True)
class Separation:
    """How evaluation data is kept apart from training data."""

    identify: Identify = document_content
    evaluated: Container[int] = frozenset()
    """The `content_key` of each record of `data.eval`."""
    older_place: Callable[[Record], float] | None = None
    """What chose the held-out records under an earlier data order."""


UNREAD = Prepared("unread")


class Preparer:
    """Gives `Document`s if there is an encoder, else records. Safe to call from several threads."""

    def __init__(
        self,
        source: Source,
        data: DataConfig,
        encoder: DocumentEncoder | None = None,
        processes: TransformProcesses | None = None,
        separation: Separation | None = None,
    ) -> None:
        self.source, self._separation = source, separation or Separation()
        self.leaves_unread = not (encoder or source.config.transform or data.held_out or data.max_bad_rows)
        """Every record gives a row or stops the run, so only the rank that gets it need parse it."""
        self._long_record: tuple[Item | None, Prepared] = (None, Prepared())
        self._cutting = threading.Lock()
        self._data, self._encoder, self._processes = data, encoder, processes
        self._shape = Shaper(source.config)
        self._transform = load_transform(source.config.transform) if source.config.transform else None
        # A held-out share may well miss a small source; `require_held_out` checks it as a whole.
        self._has_rows = isinstance(data, EvalData) and data.held_out > 0

    def __call__(self, items: list[Item]) -> list[Prepared]:
        wholes = iter(self._contents([item for item in items if item.cut is None]))
        outcomes = [self._piece(item) if item.cut else next(wholes) for item in items]
        if self._encoder is not None:
            kept = [index for index, outcome in enumerate(outcomes) if outcome.value is not None]
            documents = self._encoder.documents([outcomes[i].value for i in kept], [items[i] for i in kept])
            for index, document in zip(kept, documents, strict=True):
                outcomes[index].value = document
        return outcomes

    def _piece(self, item: Item) -> Prepared:
        """A record's first piece speaks for it. Its pieces tend to come together, and share one parsing."""
        with self._cutting:
            known, whole = self._long_record
            if known is None or known.payload is not item.payload:
                self._long_record = _, whole = item, self._contents([item])[0]
        return replace(whole) if item.cut and item.cut[0] == 0 else Prepared(whole.value)

    def _contents(self, items: list[Item]) -> list[Prepared]:
        outcomes = [self._read(item) for item in items]
        if self._transform is not None:
            self._apply_transform([outcome for outcome in outcomes if outcome.value is not None])
        for item, outcome in zip(items, outcomes, strict=True):
            if outcome.value is not None:
                self._separate(item, outcome)
            if self._encoder is not None:
                _keep_content(self._encoder, outcome)
            if outcome.fate is None:
                outcome.fate = (
                    BAD_ROW if outcome.fault else fate_of(outcome.value is not None, outcome.events)
                )
        return outcomes

    def _separate(self, item: Item, outcome: Prepared) -> None:
        separation = self._separation
        outcome.value = self._named(outcome.value)
        is_held_out = self._data.held_out and not separation.older_place
        if is_held_out and self._is_on_other_side(held_out_place(outcome.value, separation.identify)):
            outcome.value, outcome.fate = None, HELD_OUT
        elif self._encoder is not None and self.is_evaluated(item, outcome.value):
            outcome.value, outcome.fate = None, EVAL_COPY

    def _named(self, record: Record) -> Record:
        return record if self._separation.older_place else with_known_names(record)

    def _is_on_other_side(self, place: float) -> bool:
        return (place < self._data.held_out) != isinstance(self._data, EvalData)

    def is_evaluated(self, item: Item, record: Record) -> bool:
        keys = self._separation.evaluated
        return bool(keys) and content_key(record, self._separation.identify, item.folder) in keys

    def records(self) -> Iterator[tuple[Item, Prepared]]:
        """The whole source in its own order, not yet tokenized."""
        items = self.source.items()
        while some := list(itertools.islice(items, 32)):
            yield from zip(some, self._contents(some), strict=True)

    def require_rows(self) -> None:
        """Looks through the source until a record gives a row. An empty lane alone proves nothing."""
        cause = "each record is empty, dropped by the transform, held out or in data.eval"
        for item, outcome in () if self._has_rows else self.records():
            if outcome.value is not None:
                self._has_rows = True
                break
            if outcome.fault is not None:
                cause = f"{item.part.locate(item, exact=True)}: {outcome.fault}"
        if not self._has_rows:
            raise UserError(f"the source {shown_path(self.source.config.path)} gives no row: {cause}")

    def starts_bad_run(self, item: Item, length: int) -> bool:
        """Whether that many records from this one on are bad in the file's order, which shuffling hides."""
        part = item.part
        if not part.seekable and item.at > _CHEAP_CURSOR:
            return False
        following = part.read(Extent(0, None, part.size), item.at, item.line).items
        return (
            sum(1 for _ in itertools.takewhile(self._is_bad, itertools.islice(following, length))) == length
        )

    def _is_bad(self, item: Item) -> bool:
        outcome = self._read(item)
        if self._encoder is not None and self._transform is None:
            _keep_content(self._encoder, outcome)
        return outcome.fault is not None

    def record_of(self, item: Item) -> Record:
        """The record of an item that was left unread."""
        return self._named(self._shape(item.part.parse(item)))

    def _read(self, item: Item) -> Prepared:
        try:
            record = self._shape(item.part.parse(item))
        except BadRecord as error:
            return Prepared(fault=str(error))
        place = self._separation.older_place
        if place and self._data.held_out and self._is_on_other_side(place(record)):
            return Prepared(fate=HELD_OUT)
        return Prepared(record)

    def _apply_transform(self, outcomes: list[Prepared]) -> None:
        assert self._transform is not None and self.source.config.transform is not None
        records = [outcome.value for outcome in outcomes]
        if self._processes is None:
            results = apply_transform(self._transform, records)
        else:
            results = self._processes.apply(self.source.config.transform, records)
        for outcome, result in zip(outcomes, results, strict=True):
            if not isinstance(result, BadRecord):
                outcome.value, outcome.events = result, ("dropped_by_transform",) if result is None else ()
            elif self._data.strict_transform:
                outcome.value, outcome.fault = None, str(result)
            else:
                outcome.events = ("transform_failed",)


def _keep_content(encoder: DocumentEncoder, outcome: Prepared) -> None:
    if outcome.value is None:
        return
    try:
        outcome.value, events = encoder.content(outcome.value)
        outcome.events += events
    except BadRecord as error:
        outcome.value, outcome.fault = None, str(error)
