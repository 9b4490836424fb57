"""Batches of whole records: every rank reads the one stream, and encodes the records dealt to it."""

import heapq
import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Generic, NamedTuple

import numpy as np
from numpy.typing import NDArray

from megatrain.config.data import DataConfig
from megatrain.data.batch import BadRecord, Batch, DocumentSpan, Encoded, LoaderPlan, Record, Row
from megatrain.data.evaluation_sets import evaluation_records
from megatrain.data.formats.part import Item
from megatrain.data.records.accounting import BAD_ROW, EVAL_COPY, LOST_BY_SOURCE, fate_of, is_loss
from megatrain.data.records.identity import Identify
from megatrain.data.sources.source import open_sources
from megatrain.data.stream.cursor import MOST_BAD_ROWS_IN_A_ROW, Events, bad_row_error, cheap_origin
from megatrain.data.stream.mix import Mix
from megatrain.errors import UserError
from megatrain.io.storage import describe

_BYTES_PER_TOKEN = 5

Prepare = Callable[[Record, str], Record]
"""Slow work on a record, given its file's folder. It is done for a rank's own records, in several threads."""


class _Drawn(NamedTuple):
    """Records that follow each other in one file set."""

    items: list[Item]
    record: Record | None
    """The record, for a lone item that is parsed already."""
    file_set: int
    passes: int


def deal(lengths: NDArray[np.int64], ranks: int, rank: int) -> list[int]:
    """A rank's indices: the longest first, each to the rank that has least so far."""
    order = np.argsort(-lengths, kind="stable")
    own, steps = order[rank : rank + 1].tolist(), lengths[order] * ranks
    loads = np.sort(steps[:ranks] + np.arange(len(steps[:ranks]))).tolist()  # A load and its rank in one.
    for index, step in zip(order[ranks:].tolist(), steps[ranks:].tolist(), strict=True):
        if heapq.heapreplace(loads, loads[0] + step) % ranks == rank:
            own.append(index)
    return sorted(own)


def _row_key(row: object) -> bytes | None:
    from megatrain.data.collate import whole_digest  # Reading records alone needn't import torch.

    return whole_digest(row)


class DealtBatches(Generic[Row]):
    def __init__(
        self,
        data: DataConfig,
        encode: Callable[[Record], Encoded[Row]],
        plan: LoaderPlan,
        prepare: Prepare | None,
        identify: Identify | None,
    ) -> None:
        self._prepare, self._pool = prepare, ThreadPoolExecutor(data.workers, "megatrain-images")
        self._data, self._encode, self._plan, self._identify = data, encode, plan, identify
        self._row: int = (plan.position or {}).get("row", 0)
        self._mix = Mix(data, plan, open_sources(data, packed=False), 1, [0], None, identify)
        self._bad_in_a_row = 0

    def __iter__(self) -> Iterator[Batch[Row]]:
        self._mix.start(events := Events(self._plan.exact_lines))
        self._evaluated = set(self._evaluated_rows()) if self._mix.order >= 3 else set()
        for step in itertools.count(self._plan.first_step):
            drawn = self._draw(step, events)
            # Every rank saw the same events while drawing, and one reports them.
            yield self._batch(drawn, events if self._plan.rank == 0 else Events(self._plan.exact_lines))
            events = Events(self._plan.exact_lines)

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._mix.close()

    def _evaluated_rows(self) -> Iterator[bytes]:
        """The digests of `data.eval`'s rows, if only `encode` knows which fields reach a row."""
        for record, folder in evaluation_records(self._data, packed=False):
            with suppress(BadRecord):  # Evaluation reports it.
                if self._identify is None or self._identify(record) is not record:
                    return
                row = self._encode(self._prepare(record, folder) if self._prepare else record).row
                if row is not None and (key := _row_key(row)):
                    yield key

    def _draw(self, step: int, events: Events) -> list[_Drawn]:
        drawn: list[_Drawn] = []
        mix, end = self._mix, self._row + self._plan.batch_size_at(step)
        while self._row < end and (number := mix.choose(0, self._row, step)) is not None:
            cursor = mix.cursors[0][number]
            passes = cursor.passes
            if mix.preparers[number].leaves_unread:
                most = end - self._row if len(mix.source_of) == 1 else 1
                drawn.append(_Drawn(cursor.take_unread(most, events), None, number, passes))
            else:
                record = cursor.value
                drawn.append(_Drawn([cursor.item], record, number, passes))
                cursor.advance(events)
            self._row += len(drawn[-1].items)
        return drawn

    def _batch(self, drawn: list[_Drawn], events: Events) -> Batch[Row]:
        mix, plan, longest = self._mix, self._plan, _BYTES_PER_TOKEN * self._data.seq_len
        items = list(itertools.chain.from_iterable(each.items for each in drawn))
        runs = list(itertools.chain.from_iterable([each] * len(each.items) for each in drawn))
        lengths = np.array([item.size for item in items], np.int64).clip(1, longest)
        rows, indices, origins = [], [], []
        own = {
            index: self._reader(items[index], runs[index]) for index in deal(lengths, plan.ranks, plan.rank)
        }
        for index, read in own.items():
            item = items[index]
            if (row := self._encoded(item, runs[index], read, events)) is not None:
                rows.append(row)
                indices.append(index)
                origins.append(item.part.locate(item, exact=True) if plan.exact_lines else cheap_origin(item))
                mix.count(events, runs[index].file_set, 1)
        epoch, source_epochs = mix.epochs()
        return Batch(
            rows,
            indices,
            origins,
            position={"row": self._row} | mix.position(0),
            epoch=epoch,
            consumed=mix.consumed() if plan.rank == 0 else 0,
            last=mix.ended(),
            counts=dict(events.counts),
            source_epochs=source_epochs,
            bad_rows=events.bad_rows,
            documents=[[DocumentSpan(items[index])] for index in indices],
        )

    def _reader(self, item: Item, drawn: _Drawn) -> Callable[[], Record | None]:
        """It gives None for a copy of an evaluation record."""
        preparer, prepare = self._mix.preparers[drawn.file_set], self._prepare

        def read() -> Record | None:
            record = preparer.record_of(item) if drawn.record is None else drawn.record
            if preparer.is_evaluated(item, record):
                return None
            return prepare(record, item.folder) if prepare else record

        return self._pool.submit(read).result if prepare else read

    def _encoded(
        self, item: Item, drawn: _Drawn, read: Callable[[], Record | None], events: Events
    ) -> Row | None:
        try:
            encoded = None if (record := read()) is None else self._encode(record)
        except BadRecord as error:
            self._bad_in_a_row += 1
            in_a_row = self._bad_in_a_row >= MOST_BAD_ROWS_IN_A_ROW
            if in_a_row or self._data.max_bad_rows == 0:
                raise bad_row_error(item, str(error), in_a_row) from None
            events.skip(item, str(error), drawn.passes)
            events.settle(BAD_ROW)
            return None
        except UserError:
            raise
        except Exception as error:
            origin = item.part.locate(item, exact=True)
            raise UserError(f"{origin}: encoding this record failed with {describe(error)}") from error
        self._bad_in_a_row = 0
        if encoded is None or (self._evaluated and _row_key(encoded.row) in self._evaluated):
            row, fate = None, EVAL_COPY
        else:
            row, fate = encoded.row, fate_of(encoded.row is not None, encoded.counts)
            events.counts.update(encoded.counts)
        events.settle(fate)
        if is_loss(fate):
            self._mix.count(events, drawn.file_set, 1, LOST_BY_SOURCE)
        return row
