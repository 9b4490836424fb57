"""Plain text: a file is one document, unless a separator is set."""

import math
import re
from collections.abc import Iterator

from megatrain.data.batch import Record
from megatrain.data.formats.decoding import Decoded, Stream, TextFile, utf8
from megatrain.data.formats.part import MAX_RECORD_BYTES, Extent, Item, Reading, even_spans, too_large

# Where to cut, best first. Tokenizers merge runs of white space, but nothing across a lone line end.
_CUTS = [
    re.compile(pattern)
    for pattern in (rb"\S\r?\n(?=\S)", rb"\n(?=\S)", rb"\n", rb"\S(?= \S)", rb"(?=[^\x80-\xbf])", rb"")
]
_MOST_BYTES_TO_READ_AGAIN = 4 << 20


class WholeText(TextFile):
    """A long document comes in pieces, cut just after their cursors: the multiples of `piece_bytes`."""

    def __init__(self, text: Decoded, piece_bytes: int | None) -> None:
        super().__init__(text)
        self.step = piece_bytes
        """How far apart the cursors of its pieces are."""

    def spans(self, span_bytes: int) -> list[Extent]:
        if self.step is None or not self.seekable or self.size <= span_bytes:
            return [Extent(0, None, self.size)]
        return even_spans(self.size, math.ceil(span_bytes / self.step) * self.step, self.size)

    def read(self, span: Extent, at: int, line: int) -> Reading:
        # Where it costs little, CRLF goes first, so that the cuts fall as in a file without it.
        from_start = span.stop is None and (self.size <= _MOST_BYTES_TO_READ_AGAIN or not self.seekable)
        stream = self.text.open(at, line_feeds=from_start)
        if self.step is None:
            items = self._whole(stream)
        else:
            items = self._pieces(stream, at, span.stop, line, self.step)
        return Reading(items, self.text.progress(stream, span))

    def parse(self, item: Item) -> Record:
        return {"text": utf8(item.payload[1]).replace("\r\n", "\n")}

    def locate(self, item: Item, exact: bool, excerpt: str = "") -> str:
        """The line where the excerpt or the piece starts, or that of its first byte that isn't UTF-8."""
        lines_before_cut, piece = item.payload
        if not exact:
            return self.text.locate(item, exact, lines_before_cut)
        piece = piece.replace(b"\r\n", b"\n")
        try:
            piece.decode()
            at = max(0, piece.find(excerpt.encode()))
        except UnicodeDecodeError as error:
            at = error.start
        return self.text.locate(item, exact, lines_before_cut + piece.count(b"\n", 0, at))

    def _whole(self, stream: Stream) -> Iterator[Item]:
        content = b""
        while more := stream.read(max(1 << 16, len(content))):
            if len(content := content + more) > MAX_RECORD_BYTES:
                raise too_large(self.name, "set the source's separator")
        if content.strip():
            yield Item(self, 0, 1, (0, content), len(content))

    def _pieces(self, stream: Stream, at: int, stop: int | None, line: int, step: int) -> Iterator[Item]:
        reach = step // 2
        held = stream.read(reach + 1)
        if at and len(held) <= reach:
            return  # the piece before took this short end
        while stop is None or at < stop:
            held += stream.read(step)
            closes = len(held) <= step + reach
            start = _cut(held[:reach]) if at else 0
            piece = held[start:] if closes else held[start : step + _cut(held[step : step + reach])]
            if at or not closes or piece.strip():
                payload = (held.count(b"\n", 0, start), piece)
                yield Item(self, at, line, payload, len(piece), opens=at == 0, closes=closes)
            if closes:
                return
            at, line, held = at + step, line and line + held.count(b"\n", 0, step), held[step:]


def _cut(text: bytes) -> int:
    return next(found for pattern in _CUTS if (found := pattern.search(text))).end()


class SeparatedText(TextFile):
    """Documents between separators, without the line ends next to those."""

    def __init__(self, text: Decoded, separator: str) -> None:
        super().__init__(text)
        separator = separator.replace("\r\n", "\n")
        self._pattern = re.compile(rb"\r?\n".join(map(re.escape, separator.encode().split(b"\n"))))
        self._longest = 2 * len(separator.encode())
        # A separator that can overlap itself is found in different places depending on where the search
        # begins. For line ends that does no harm, since they are trimmed.
        overlaps = any(separator.startswith(separator[cut:]) for cut in range(1, len(separator)))
        self._found_from_anywhere = not overlaps or not separator.strip("\n")
        if not separator.strip("\n"):
            self._pattern = re.compile(rb"(?:\r?\n){%d,}" % len(separator))

    def spans(self, span_bytes: int) -> list[Extent]:
        if self.seekable and self._found_from_anywhere:
            return even_spans(self.size, span_bytes, self.size)
        return [Extent(0, None, self.size)]

    def read(self, span: Extent, at: int, line: int) -> Reading:
        searching = at == span.start and at > 0 and span.stop is not None
        begin = max(0, at - self._longest) if searching else at
        stream = self.text.open(begin)
        return Reading(self._documents(stream, begin, at, span.stop, line), self.text.progress(stream, span))

    def parse(self, item: Item) -> Record:
        return {"text": utf8(item.payload).replace("\r\n", "\n").strip("\n")}

    def locate(self, item: Item, exact: bool, excerpt: str = "") -> str:
        """Its first line with text, though the item starts on the separator's."""
        blank = len(item.payload) - len(item.payload.lstrip())
        return self.text.locate(item, exact, item.payload.count(b"\n", 0, blank))

    def _documents(self, stream: Stream, at: int, start: int, stop: int | None, line: int) -> Iterator[Item]:
        """The documents that start from `start` up to `stop`. The stream begins at `at`."""
        held, index, ended = b"", 0, False
        while (stop is None or at < stop) and not (ended and index == len(held)):
            found = self._pattern.search(held, index)
            if not ended and (found is None or found.end() + 2 > len(held)):
                if at < start and stop is not None and at + len(held) - index > stop + self._longest:
                    return  # a document from an earlier span covers all of this one
                if len(held) - index > MAX_RECORD_BYTES:
                    raise too_large(self.locate(Item(self, at, line, b"", 0), True), "check the separator")
                more = stream.read(max(1 << 16, len(held) - index))
                held, index, ended = held[index:] + more, 0, not more
                continue
            end, after = found.span() if found else (len(held), len(held))
            if at >= start and (payload := held[index:end]).strip():
                yield Item(self, at, line, payload, len(payload.strip()) - payload.strip().count(b"\r"))
            at, line, index = at + after - index, line and line + held.count(b"\n", index, after), after
