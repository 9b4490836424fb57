"""An item's way to a value that a loader can use: parse, shape, hold out, transform, encode."""

import hashlib
import itertools
import json
import threading
from dataclasses import dataclass, replace
from typing import Any

from megatrain.config.data import DataConfig, EvalData
from megatrain.data.batch import BadRecord, Record
from megatrain.data.formats.part import Extent, Item
from megatrain.data.records.documents import DocumentEncoder
from megatrain.data.records.shaping import Shaper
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


UNREAD = Prepared("unread")


class Preparer:
    """Gives `Document`s if there is an encoder, else records. Safe to call from several threads."""

    def __init__(
        self,
        source: Source,
        data: DataConfig,
        encoder: DocumentEncoder | None,
        processes: TransformProcesses | None = None,
    ) -> None:
        self.source = source
        self.leaves_unread = not (encoder or source.config.transform or data.held_out or data.max_bad_rows)
        """Every record gives a row or stops the run, so only the rank that gets it need parse it."""
        self._long_record: tuple[Item | None, Prepared] = (None, Prepared())
        self._cutting = threading.Lock()
        self._data, self._encoder, self._processes = data, encoder, processes
        self._shape = Shaper(source.config)
        self._transform = load_transform(source.config.transform) if source.config.transform else None
        # A held-out share may well miss a small source; `fingerprint` checks it as a whole.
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
        if self._encoder is not None:
            for outcome in outcomes:
                _keep_content(self._encoder, outcome)
        return outcomes

    def require_rows(self) -> None:
        """Looks through the source until a record gives a row. An empty lane alone proves nothing."""
        items, cause = self.source.items(), "each record is empty or dropped by the transform"
        while not self._has_rows and (some := list(itertools.islice(items, 32))):
            for item, outcome in zip(some, self._contents(some), strict=True):
                self._has_rows |= outcome.value is not None
                if outcome.fault is not None:
                    cause = f"{item.part.locate(item, exact=True)}: {outcome.fault}"
        if not self._has_rows:
            cause += ", or held out" if self._data.held_out else ""
            raise UserError(f"the source {shown_path(self.source.config.path)} gives no row: {cause}")

    def has_record(self) -> bool:
        """Whether any record is on this side of the held-out share."""
        return any(self._read(item).value is not None for item in self.source.items())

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
        return self._shape(item.part.parse(item))

    def _read(self, item: Item) -> Prepared:
        try:
            record = self.record_of(item)
        except BadRecord as error:
            return Prepared(fault=str(error))
        share = self._data.held_out
        if share and (_content_hash(record) < share) != isinstance(self._data, EvalData):
            return Prepared()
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


def _content_hash(record: Record) -> float:
    """From 0 to 1. Copies of a text fall on one side, whatever ids and dates they come with."""
    text = record.get("text")
    if not isinstance(text, str) or not text:
        text = json.dumps(record, sort_keys=True, default=_as_json)
    return (
        int.from_bytes(hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=6).digest()) / 2**48
    )


def _as_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else repr(value)
