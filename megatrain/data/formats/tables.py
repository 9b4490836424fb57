"""Parquet and Arrow. A cursor is the number of rows before."""

import contextlib
import tempfile
from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

from megatrain.data.batch import Record
from megatrain.data.formats.part import (
    MAX_RECORD_BYTES,
    Extent,
    Item,
    Part,
    Reading,
    even_spans,
    span_progress,
    too_large,
    value_size,
)
from megatrain.errors import UserError
from megatrain.io.storage import File, FileReader, describe, storage_errors

_ROWS_AT_ONCE = 128
_ROWS_IN_A_PAGE = 1024
"""Writers look at a page's size only after so many rows."""
_MOST_PAGE_BYTES = 8 << 20
_BYTES_AT_ONCE = 256 << 10


class Table:
    """A part whose items are parsed already."""

    name: str

    def parse(self, item: Item) -> Record:
        return item.payload

    def locate(self, item: Item, exact: bool, excerpt: str = "") -> str:
        return f"{self.name}:{item.line}"


class ParquetFile(Table):
    seekable = False  # a row group is decoded from its start

    def __init__(self, file: File) -> None:
        self._file = file
        self.name, self.size = file.name, file.size
        self._footer: Any = None

    def spans(self, span_bytes: int) -> list[Extent]:
        bounds, rows = self._group_bounds, self._group_bounds[-1]
        if rows == 0:
            return [Extent(0, None, self.size)]
        cuts = [0]
        for bound in bounds:
            if bound > cuts[-1] and (bound == rows or (bound - cuts[-1]) * self.size >= span_bytes * rows):
                cuts.append(bound)
        return [Extent(a, b, b * self.size // rows - a * self.size // rows) for a, b in pairwise(cuts)]

    def read(self, span: Extent, at: int, line: int) -> Reading:
        return Reading(self._items(at, span.stop), span_progress(span, self._group_bounds[-1]))

    @cached_property
    def _group_bounds(self) -> list[int]:
        with _damage_reported(self.name, "Parquet"):
            metadata = self._open().metadata
            return [0, *accumulate(metadata.row_group(i).num_rows for i in range(metadata.num_row_groups))]

    def _open(self) -> Any:
        import pyarrow.parquet

        return pyarrow.parquet.ParquetFile(
            FileReader(self._file),
            metadata=self._footer,
            buffer_size=1 << 20,
            pre_buffer=False,
            page_checksum_verification=True,
        )

    def _items(self, at: int, stop: int | None) -> Iterator[Item]:
        with _damage_reported(self.name, "Parquet"):
            table = self._open()
            if stop is not None:  # kept only for a file that each of its spans will open
                self._footer = table.metadata
            for group, (first, end) in enumerate(pairwise(self._group_bounds)):
                if end > max(at, first) and (stop is None or first < stop):
                    row_bytes = table.metadata.row_group(group).total_byte_size // (end - first) + 1
                    at_once = min(_ROWS_AT_ONCE, _BYTES_AT_ONCE // row_bytes + 1)
                    batches = table.iter_batches(at_once, row_groups=[group], use_threads=False)
                    if row_bytes * min(end - first, _ROWS_IN_A_PAGE) > _MOST_PAGE_BYTES:
                        batches = _through_a_file(batches, table.schema_arrow)
                    yield from _rows(self, batches, first, at, stop)


class ArrowFile(Table):
    """An Arrow stream, as `datasets` writes it, or an Arrow file, which is also Feather."""

    def __init__(self, file: File) -> None:
        self._file = file
        self.name, self.size = file.name, file.size
        self.seekable = file.remote is None

    def spans(self, span_bytes: int) -> list[Extent]:
        if not self.seekable:
            return [Extent(0, None, self.size)]
        rows = self._row_count
        return even_spans(rows, max(_ROWS_AT_ONCE, rows * span_bytes // max(1, self.size)), self.size)

    def read(self, span: Extent, at: int, line: int) -> Reading:
        if self.seekable:
            return Reading(self._items(at, span.stop, None), span_progress(span, self._row_count))
        stored = FileReader(self._file)
        return Reading(self._items(at, span.stop, stored), lambda _: stored.tell() / self.size)

    @cached_property
    def _row_count(self) -> int:
        with _damage_reported(self.name, "Arrow"):
            return sum(batch.num_rows for batch in self._batches(None))

    def _batches(self, stored: FileReader | None) -> Iterator[Any]:
        """A local file is mapped, so the batches that are passed over are never read."""
        import pyarrow

        source = pyarrow.memory_map(self._file.path) if stored is None else stored
        if self._file.read(0, 6) == b"ARROW1":
            reader = pyarrow.ipc.open_file(source)
            return map(reader.get_batch, range(reader.num_record_batches))
        if self._file.read(max(0, self.size - 4), 4) != bytes(4):
            raise OSError("it has no end mark")
        return iter(pyarrow.ipc.open_stream(source))

    def _items(self, at: int, stop: int | None, stored: FileReader | None) -> Iterator[Item]:
        with _damage_reported(self.name, "Arrow"):
            yield from _rows(self, self._batches(stored), 0, at, stop)


def _through_a_file(batches: Iterator[Any], schema: Any) -> Iterator[Any]:
    """A reader holds its page twice over, and dozens are open. With books, a page is the whole row group."""
    import pyarrow

    with storage_errors("write to the temporary folder", "Set TMPDIR"):
        aside = tempfile.TemporaryFile()  # noqa: SIM115
    with aside:
        with pyarrow.ipc.new_stream(aside, schema) as writer:
            for batch in batches:
                with storage_errors(f"write to {tempfile.gettempdir()}", "Set TMPDIR to a larger disk"):
                    writer.write_batch(batch)
        aside.seek(0)
        pyarrow.default_memory_pool().release_unused()
        yield from pyarrow.ipc.open_stream(aside)


def _rows(part: Part, batches: Iterator[Any], first: int, at: int, stop: int | None) -> Iterator[Item]:
    for batch in batches:
        end = first + batch.num_rows if stop is None else min(stop, first + batch.num_rows)
        at_once = 1
        if end > at:
            batch.validate(full=True)  # damaged offsets would otherwise crash the process
            at_once = min(_ROWS_AT_ONCE, _BYTES_AT_ONCE * batch.num_rows // (batch.nbytes + 1) + 1)
        for start in range(max(at, first), end, at_once):
            records = batch.slice(start - first, min(at_once, end - start)).to_pylist()
            for row, record in enumerate(records, start):
                if (size := value_size(record)) > MAX_RECORD_BYTES:
                    raise too_large(f"{part.name}:{row + 1}", "split it or leave out the large column")
                yield Item(part, row, row + 1, record, size)
        if (first := first + batch.num_rows) >= (stop or float("inf")):
            return


@contextlib.contextmanager
def _damage_reported(name: str, kind: str) -> Iterator[None]:
    import pyarrow

    try:
        yield
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise UserError(
            f"{name} is truncated, damaged or not {kind} ({describe(error)}); fetch it again"
        ) from error
