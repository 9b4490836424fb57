"""CSV and TSV with a header line. Every value is text."""

import csv
from collections import deque
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from megatrain.data.batch import BadRecord, Record
from megatrain.data.formats.decoding import Decoded, Stream, TextFile, utf8
from megatrain.data.formats.part import MAX_RECORD_BYTES, Extent, Item, Reading, too_large
from megatrain.errors import UserError

_DELIMITERS = ",;\t|"


class _Header(NamedTuple):
    names: list[str]
    delimiter: str
    spaced: bool
    """A space follows each delimiter."""
    at: int
    """Where the line after it starts."""
    line: int


class CsvFile(TextFile):
    """A cell may hold line ends, so the file can only be read in order; but it can from any row."""

    def __init__(self, text: Decoded, delimiter: str | None, usual: str) -> None:
        """Without a delimiter the header tells it, and `usual` wins a tie."""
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
        stream = self._text.open(at)
        return Reading(self._rows(_Lines(stream, self.name, at, line)), self._text.progress(stream, span))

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
        lines, delimiter = _Lines(self._text.open(0), self.name, 0, 1), self._delimiter
        for text in lines:
            if text.lower().startswith("sep=") and len(text.rstrip("\n")) == 5 and text[4] not in '"\r':
                delimiter = text[4]  # Excel's hint
            elif text.strip(_DELIMITERS + ' \n"'):
                # The commonest outside quotes: csv.Sniffer would take the comma in `id;price, net;text`.
                unquoted = "_".join(text.split('"')[::2])
                delimiter = delimiter or max(self._usual + _DELIMITERS, key=unquoted.count)
                spaced = 0 < unquoted.count(delimiter) == unquoted.count(delimiter + " ")
                names = self._names(text, delimiter, lines.line - 1)
                return _Header(names, delimiter, spaced, lines.at, lines.line)
        return _Header([], self._usual, False, lines.at, lines.line)

    def _names(self, text: str, delimiter: str, line: int) -> list[str]:
        try:
            cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))
            names = [utf8(cell.encode("latin-1")).strip() for cell in cells]
        except (csv.Error, BadRecord) as error:
            cause = str(error).partition(" - ")[0]
            raise UserError(f"{self.name}:{line}: can't read the header: {cause}") from None
        while names and not names[-1]:
            names.pop()
        if len(set(names) - {""}) < len(names) - names.count(""):
            raise UserError(f"{self.name}:{line}: the header names a column twice: {repr(names)[:200]}")
        return names

    def _rows(self, lines: "_Lines") -> Iterator[Item]:
        delimiter = self._header.delimiter
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=self._header.spaced, strict=True)
        while True:
            at, line = lines.begin_row()
            cells: list[str] | str | None
            try:
                cells = next(reader, None)
            except csv.Error as error:
                first = lines.keep_first()
                # Most TSV isn't quoted at all, so there a stray quote is just text.
                cells = (
                    first.rstrip("\n").split("\t") if delimiter == "\t" else str(error).partition(" - ")[0]
                )
            if cells is None:
                return
            if any(cell.strip(" \t\n") for cell in cells):
                yield Item(self, at, line, cells, sum(map(len, cells)))


class _Lines:
    """Lines as Latin-1, which leaves decoding errors to the row that has them."""

    def __init__(self, stream: Stream, name: str, at: int, line: int) -> None:
        self._stream, self._name = stream, name
        self.at, self.line = at, line
        self._row_start = (at, line)
        self._row: list[bytes] = []
        self._returned: deque[bytes] = deque()

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        raw = self._returned.popleft() if self._returned else self._stream.readline(MAX_RECORD_BYTES + 1)
        if not raw:
            raise StopIteration
        self._row.append(raw)
        self.at, self.line = self.at + len(raw), self.line + 1
        if self.at - self._row_start[0] > MAX_RECORD_BYTES:
            raise too_large(f"{self._name}:{self._row_start[1]}", "look for a quote that is never closed")
        return raw.replace(b"\r\n", b"\n").decode("latin-1")

    def begin_row(self) -> tuple[int, int]:
        self._row, self._row_start = [], (self.at, self.line)
        return self._row_start

    def keep_first(self) -> str:
        """Gives back the lines that an open quote swallowed, and returns the one with the quote."""
        first, *rest = self._row
        self._returned.extendleft(reversed(rest))
        self.at, self.line = self._row_start[0] + len(first), self._row_start[1] + 1
        return first.replace(b"\r\n", b"\n").decode("latin-1")
