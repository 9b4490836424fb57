"""Pretraining batches: global row `g` is packed from the documents of lane `g mod lanes`."""

import itertools
from collections.abc import Iterator

import numpy as np

from megatrain.config.data import DataConfig, EvalData
from megatrain.data.batch import Batch, DocumentSpan, LoaderPlan, Position, TokenRow
from megatrain.data.formats.part import Item
from megatrain.data.records.documents import DocumentEncoder
from megatrain.data.records.identity import document_content
from megatrain.data.sources.source import Source, open_sources
from megatrain.data.stream.cursor import Cursor, Events
from megatrain.data.stream.layout import BYTES_PER_TOKEN
from megatrain.data.stream.mix import Mix, order_of

_EVALUATION_ROWS_PER_LANE = 32
_MOST_EVALUATION_LANES = 4096


def _lane_count(data: DataConfig, plan: LoaderPlan, sources: list[Source]) -> int:
    if not isinstance(data, EvalData):
        return data.lanes or plan.batch_size_at(plan.first_step)
    if order_of(plan) == 1:
        return 1
    # By the set's size, so that its figures depend on neither the batch size nor the ranks.
    rows = sum(source.size for source in sources) * (data.held_out or 1) / (BYTES_PER_TOKEN * data.seq_len)
    lanes = min(int(rows) // _EVALUATION_ROWS_PER_LANE, _MOST_EVALUATION_LANES)
    return max(1, min(lanes, plan.most_rows or lanes))


def _own_lanes(lanes: int, plan: LoaderPlan) -> list[int]:
    """A lane's team is its low bits, so sorting by those gives a rank the lanes of few teams."""
    if plan.batch_size_at(plan.first_step) % lanes:  # In turn, a part of a round is spread most evenly.
        return list(range(plan.rank % lanes, lanes, plan.ranks))
    by_team, ranks = sorted(range(lanes), key=lambda lane: f"{lane:032b}"[::-1]), min(plan.ranks, lanes)
    first, end = (-(-lanes * (plan.rank % lanes + each) // ranks) for each in (0, 1))
    return sorted(by_team[first:end])


def _note_documents(spans: list[DocumentSpan], cursor: Cursor, starts: np.ndarray, taken: slice) -> None:
    """Adds the documents of the tokens just taken. The first may go on from the one before."""
    item, bounds, is_flat = cursor.item, [taken.start, taken.stop], cursor.value.holds_several
    if is_flat:
        bounds[1:1] = (np.flatnonzero(starts[taken][1:]) + taken.start + 1).tolist()
    for start, stop in itertools.pairwise(bounds):
        if not starts[start]:
            spans[-1] = DocumentSpan(spans[-1].item, slice(spans[-1].tokens.start, stop))
        else:
            own = item._replace(at=item.at + cursor.tokens + start - taken.start) if is_flat else item
            spans.append(DocumentSpan(own, slice(start, stop)))


def _origins(spans: list[DocumentSpan]) -> str:
    return ", ".join(dict.fromkeys(span.item.part.locate(span.item, exact=False) for span in spans))


class PackedBatches:
    """A rank's batches. If ranks outnumber lanes, several pack the same lane and keep its rows in turn."""

    def __init__(self, data: DataConfig, encoder: DocumentEncoder, plan: LoaderPlan) -> None:
        self._data, self._plan, self._end_id = data, plan, encoder.end_id
        stored = plan.position or {}
        sources = open_sources(data, packed=True)
        self._lanes: int = stored.get("lanes") or _lane_count(data, plan, sources)
        self._row: int = stored.get("row", 0)
        self._turn, first_lane = divmod(plan.rank, self._lanes)
        self._turns = len(range(first_lane, plan.ranks, self._lanes))
        self._mix = Mix(
            data, plan, sources, self._lanes, _own_lanes(self._lanes, plan), encoder, document_content
        )

    def __iter__(self) -> Iterator[Batch[TokenRow]]:
        self._mix.start(events := Events(self._plan.exact_lines))
        for step in itertools.count(self._plan.first_step):
            yield self._batch(step, events)
            events = Events(self._plan.exact_lines)

    def close(self) -> None:
        self._mix.close()

    def _batch(self, step: int, events: Events) -> Batch[TokenRow]:
        mix, size = self._mix, self._plan.batch_size_at(step)
        rows, indices, documents = [], [], []
        places = (range((lane - self._row) % self._lanes, size, self._lanes) for lane in mix.cursors)
        for index in sorted(itertools.chain(*places)):
            turn, lane = divmod(self._row + index, self._lanes)
            packed = self._pack(lane, self._row + index, step, events)
            if packed is not None and turn % self._turns == self._turn:
                rows.append(packed[0])
                documents.append(packed[1])
                indices.append(index)
        self._row += size
        position: Position = {"lanes": self._lanes, "row": self._row}
        reports = self._turn == 0
        for lane in mix.cursors if reports else ():
            position |= mix.position(lane)
        epoch, source_epochs = mix.epochs()
        return Batch(
            rows,
            indices,
            list(map(_origins, documents)),
            position,
            epoch=epoch,
            consumed=mix.consumed() if reports else 0,
            last=mix.ended(),
            counts=dict(events.counts) if reports else {},
            source_epochs=source_epochs,
            bad_rows=events.bad_rows if reports else [],
            documents=documents,
        )

    def _pack(
        self, lane: int, row: int, step: int, events: Events
    ) -> tuple[TokenRow, list[DocumentSpan]] | None:
        length = self._data.seq_len
        ids, starts = np.empty(length, np.int64), np.zeros(length + 1, np.bool_)
        targets = np.ones(length, np.bool_)
        filled, previous, last = 0, None, None
        spans: list[DocumentSpan] = []
        while filled < length and (source := self._mix.choose(lane, row, step)) is not None:
            cursor = self._mix.cursors[lane][source]
            document = cursor.value
            if not cursor.tokens:
                events.settle(cursor.fate)
            taken = document.ids[cursor.tokens : cursor.tokens + length - filled]
            ids[filled : filled + len(taken)] = taken
            if document.targets is not None:
                targets[filled : filled + len(taken)] = document.targets[cursor.tokens :][: len(taken)]
            starts[filled] |= source != previous or not self._goes_on(cursor, last)
            if document.holds_several:
                starts[filled + 1 : filled + len(taken) + 1] = taken == self._end_id
            _note_documents(spans, cursor, starts, slice(filled, filled + len(taken)))
            self._mix.count(events, source, len(taken))
            filled, previous, last = filled + len(taken), source, cursor.item
            cursor.tokens += len(taken)
            if cursor.tokens >= len(document.ids):
                cursor.advance(events)
        if not filled:
            return None
        return self._row_of(ids[:filled], starts[:filled], targets[:filled]), spans

    def _goes_on(self, cursor: Cursor, last: Item | None) -> bool:
        """Whether this is a later piece of a record or file, and the lane has just had the one before."""
        item, previous = cursor.item, cursor.previous_item
        if item.is_joined:  # The piece before may have been held out.
            return previous is last
        if item.cut and item.cut[0]:
            is_same = previous is not None and previous.payload is item.payload
            return bool(is_same and previous and previous.cut and previous.cut[1] == item.cut[0])
        in_order = not (self._data.shuffle or self._data.held_out)
        return in_order and not item.opens and item.at > 0 and (self._lanes == 1 or previous is not None)

    def _row_of(self, ids: np.ndarray, starts: np.ndarray, targets: np.ndarray) -> TokenRow:
        positions = np.arange(len(ids), dtype=np.int64)
        if self._data.isolate_documents:
            positions -= np.maximum.accumulate(positions * starts)
        return TokenRow(ids, positions, targets & (positions > 0))
