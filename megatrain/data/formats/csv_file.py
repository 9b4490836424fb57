"""CSV and TSV with a header line. Every value is text."""

import csv
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from megatrain.data.batch import BadRecord, Record
from megatrain.data.formats.decoding import Decoded, Stream, TextFile, utf8
from megatrain.data.formats.part import MAX_RECORD_BYTES, Extent, Item, Reading, too_large
from megatrain.data.records.shaping import KNOWN_FIELDS
from megatrain.errors import UserError

_DELIMITERS = ",;\t|"
_MOST_TITLE_LINES = 8


class _Header(NamedTuple):
    names: list[str]
    delimiter: str
    spaced: bool
    """A space follows each delimiter."""
    at: int
    """The offset of the line after it."""
    line: int


class CsvFile(TextFile):
    """A cell may hold line ends, so the file can only be read in order; but it can from any row."""

    def __init__(self, text: Decoded, delimiter: str | None, usual: str) -> None:
        """The header tells the delimiter if none is given, and `usual` wins a tie."""
        super().__init__(text)
        self._delimiter, self._usual = delimiter, usual
        if delimiter is not None and (len(delimiter) > 1 or not delimiter.isascii() or delimiter in '"\r\n'):
            raise UserError(f"{self.name}: the separator of CSV cells is one character, not {delimiter!r}")
        csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_RECORD_BYTES))

    def spans(self, span_bytes: int) -> list[Extent]:
        return [Extent(0, None, self.size)]

    def read(self, span: Extent, at: int, line: int) -> Reading:
        if at == 0:
            at, line = self._header.at, self._header.line
        stream = self.text.open(at)
        return Reading(self._rows(stream, at, line), self.text.progress(stream, span))

    def parse(self, item: Item) -> Record:
        names, cells = self._header.names, item.payload
        if isinstance(cells, str):
            raise BadRecord(f"not valid CSV ({cells}); quote the cell, and double the quotes inside it")
        if len(cells) < len(names) or any(cell.strip() for cell in cells[len(names) :]):
            raise BadRecord(
                f"the row has {len(cells)} cells, but the header on line {self._header.line - 1} has "
                f"{len(names)}: {repr(names)[:200]}; check the header, the quotes and the source's separator"
            )
        return {name: utf8(cell.encode("latin-1")) for name, cell in zip(names, cells, strict=False) if name}

    @cached_property
    def _header(self) -> _Header:
        """The first line with content, unless it is a title above a line that names a known field."""
        first, *later = [*islice(self._lines_as_headers(), _MOST_TITLE_LINES)] or [
            _Header([], ",", False, 0, 1)
        ]
        header = first
        for above, below in zip([first, *later], later, strict=False):
            if not KNOWN_FIELDS.isdisjoint(map(str.lower, above.names)):
                break
            is_apart = len(above.names) < len(below.names) or below.line > above.line + 1
            if is_apart and len(below.names) > 1 and KNOWN_FIELDS.intersection(map(str.lower, below.names)):
                header = below
                break
        names = list(filter(None, header.names))
        try:
            if len(set(names)) < len(names):
                raise BadRecord(f"the header names a column twice: {repr(names)[:200]}")
            return header._replace(names=[utf8(name.encode("latin-1")).strip() for name in header.names])
        except BadRecord as error:
            raise UserError(f"{self.name}:{header.line - 1}: {error}") from None

    def _lines_as_headers(self) -> Iterator[_Header]:
        stream, at, line, given = self.text.open(0), 0, 1, self._delimiter
        while raw := stream.readline(MAX_RECORD_BYTES):
            text, at, line = raw.decode("latin-1").rstrip("\r\n"), at + len(raw), line + 1
            if text[:4].lower() == "sep=" and len(text) == 5 and text[4] != '"':
                given = text[4]  # Excel's hint
            elif text.strip(_DELIMITERS + ' "'):
                # The commonest outside quotes: csv.Sniffer would take the comma in `id;price, net;text`.
                unquoted = "_".join(text.split('"')[::2])
                delimiter = given or max(self._usual + _DELIMITERS, key=unquoted.count)
                spaced = 0 < unquoted.count(delimiter) == unquoted.count(delimiter + " ")
                text = text.replace("\r", " ").rstrip(delimiter + " ")
                cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))
                while cells and not cells[-1]:
                    cells.pop()
                yield _Header([cell.strip(" \t") for cell in cells], delimiter, spaced, at, line)

    def _rows(self, stream: Stream, at: int, line: int) -> Iterator[Item]:
        """Cells are Latin-1 until `parse`, which leaves a decoding error to the row that has it."""
        row: list[bytes] = []
        again: list[bytes] = []

        def lines() -> Iterator[str]:
            size = 0
            while raw := again.pop() if again else stream.readline(MAX_RECORD_BYTES + 1):
                if (size := len(raw) + size * bool(row)) > MAX_RECORD_BYTES:
                    raise too_large(f"{self.name}:{line}", "look for a quote that is never closed")
                row.append(raw)
                yield raw.replace(b"\r\n", b"\n").decode("latin-1")

        delimiter, spaced = self._header.delimiter, self._header.spaced
        while True:
            cells: list[str] | str | None
            try:
                cells = next(
                    csv.reader(lines(), delimiter=delimiter, skipinitialspace=spaced, strict=True), None
                )
            except csv.Error as error:
                # The row is its first line alone. Most TSV isn't quoted at all, so there a quote is text.
                again += reversed(row[1:])
                del row[1:]
                plain = row[0].decode("latin-1").rstrip("\r\n").split("\t")
                cells = plain if delimiter == "\t" else str(error).partition(" - ")[0]
            if cells is None:
                return
            if any(cell.strip(" \t\n") for cell in cells):
                yield Item(self, at, line, cells, sum(map(len, cells)))
            at, line = at + sum(map(len, row)), line + len(row)
            row.clear()
