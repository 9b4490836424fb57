"""Batches of whole records: every rank reads the one stream, and encodes the records dealt to it."""

import heapq
import itertools
from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple

from megatrain.config.data import DataConfig
from megatrain.data.batch import BadRecord, Batch, Encoded, LoaderPlan, Record, Row
from megatrain.data.events import NEWLY_BAD, NewlyBadRecord
from megatrain.data.formats.part import Item
from megatrain.data.stream.cursor import MOST_BAD_ROWS_IN_A_ROW, Events, bad_row_error
from megatrain.data.stream.mix import Mix
from megatrain.errors import UserError
from megatrain.io.storage import describe

_BYTES_PER_TOKEN = 5
_MOST_BYTES_TO_COUNT_LINES_IN = 256 << 20


class _Drawn(NamedTuple):
    record: Record
    item: Item
    source: int
    passes: int


def deal(lengths: list[int], ranks: int) -> list[list[int]]:
    """Each rank's indices: the longest first, each to the rank that has least so far."""
    loads = [(0, rank) for rank in range(ranks)]
    hands: list[list[int]] = [[] for _ in range(ranks)]
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        load, rank = loads[0]
        hands[rank].append(index)
        heapq.heapreplace(loads, (load + max(1, lengths[index]), rank))
    return [sorted(hand) for hand in hands]


class DealtBatches(Generic[Row]):
    def __init__(self, data: DataConfig, encode: Callable[[Record], Encoded[Row]], plan: LoaderPlan) -> None:
        self._data, self._encode, self._plan = data, encode, plan
        self._row: int = (plan.position or {}).get("row", 0)
        self._mix = Mix(data, plan, lanes=1, own=[0], encoder=None)
        self._exact_origins = (
            sum(source.size for source in self._mix.sources) <= _MOST_BYTES_TO_COUNT_LINES_IN
        )
        self._bad_in_a_row = 0

    def __iter__(self) -> Iterator[Batch[Row]]:
        self._mix.start()
        events = Events()
        self._mix.skip_to_row(events)
        for step in itertools.count(self._plan.first_step):
            drawn = self._draw(step, events)
            # Every rank saw the same events while drawing, and one reports them.
            yield self._batch(drawn, events if self._plan.rank == 0 else Events())
            events = Events()

    def close(self) -> None:
        self._mix.close()

    def _draw(self, step: int, events: Events) -> list[_Drawn]:
        drawn: list[_Drawn] = []
        size = self._plan.batch_size_at(step)
        while len(drawn) < size and (source := self._mix.choose(0, self._row, step)) is not None:
            cursor = self._mix.cursors[0][source]
            drawn.append(_Drawn(cursor.value, cursor.item, source, cursor.passes))
            cursor.advance(events)
            self._row += 1
        return drawn

    def _batch(self, drawn: list[_Drawn], events: Events) -> Batch[Row]:
        mix, plan = self._mix, self._plan
        lengths = [min(each.item.size, _BYTES_PER_TOKEN * self._data.seq_len) for each in drawn]
        rows, indices, origins = [], [], []
        for index in deal(lengths, plan.ranks)[plan.rank]:
            if (row := self._encoded(drawn[index], events)) is not None:
                item = drawn[index].item
                rows.append(row)
                indices.append(index)
                origins.append(item.part.locate(item, self._exact_origins))
                mix.count(events, drawn[index].source, 1)
        return Batch(
            rows,
            indices,
            origins,
            position={"row": self._row} | mix.position(0),
            epoch=mix.epoch(),
            consumed=mix.consumed() if plan.rank == 0 else 0,
            last=mix.ended(),
            counts=mix.reported(events),
            source_epochs=mix.source_epochs(),
            bad_rows=events.bad_rows,
        )

    def _encoded(self, drawn: _Drawn, events: Events) -> Row | None:
        item = drawn.item
        try:
            encoded = self._encode(drawn.record)
        except BadRecord as error:
            self._bad_in_a_row += 1
            in_a_row = self._bad_in_a_row >= MOST_BAD_ROWS_IN_A_ROW
            if isinstance(error, NewlyBadRecord) and self._mix.has_older_rules and not in_a_row:
                events.counts[NEWLY_BAD] += 1
                return None
            if in_a_row or self._data.max_bad_rows == 0:
                raise bad_row_error(item, str(error), in_a_row) from None
            events.skip(item, str(error), drawn.passes)
            return None
        except UserError:
            raise
        except Exception as error:
            origin = item.part.locate(item, exact=True)
            raise UserError(f"{origin}: encoding this record failed with {describe(error)}") from error
        self._bad_in_a_row = 0
        events.counts.update(encoded.counts)
        return encoded.row
