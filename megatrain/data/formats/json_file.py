"""JSON lines, a JSON array, or indented objects one after another. The content tells which."""

import codecs
import json
import re
from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any

from megatrain.data.batch import BadRecord, Record
from megatrain.data.formats.decoding import Stream, TextFile, utf8, without_surrogates
from megatrain.data.formats.part import (
    MAX_NESTING,
    MAX_RECORD_BYTES,
    Extent,
    Item,
    Reading,
    even_spans,
    too_large,
)
from megatrain.errors import UserError

_DECODER = json.JSONDecoder(strict=False)  # a raw form feed or tab in a string is harmless
_SURROGATE_ESCAPE = re.compile(rb"\\u[dD][89a-fA-F]")
_NOT_SPACE = re.compile(r"[^ \t\r\n]")
_TOO_DEEP = f"the record is nested deeper than the limit of {MAX_NESTING} levels"
# Every rank makes an item of every line, and this is twice as fast as `Item(...)`.
_new_item = partial(tuple.__new__, Item)


class JsonFile(TextFile):
    def spans(self, span_bytes: int) -> list[Extent]:
        if self.seekable and self._layout == "lines":
            return even_spans(self.size, span_bytes, self.size)
        return [Extent(0, None, self.size)]

    def read(self, span: Extent, at: int, line: int) -> Reading:
        if self._layout == "lines":
            stream = self._text.open(max(0, at - 1), stop=span.stop)
            items = self._lines(stream, at, span.stop, line)
        else:
            stream = self._text.open(at)
            items = self._values(_Scanner(stream, self.name, at, line), at)
        return Reading(items, self._text.progress(stream, span))

    def parse(self, item: Item) -> Record:
        try:
            record = _DECODER.decode(utf8(item.payload))
        except json.JSONDecodeError as error:
            cause = error.msg.removesuffix(" at")
            raise BadRecord(f"not valid JSON ({cause} at column {error.colno})") from None
        except RecursionError:
            raise BadRecord(_TOO_DEEP) from None
        except ValueError:
            raise BadRecord("a number has thousands of digits") from None
        if not isinstance(record, dict):
            raise BadRecord(f'a record is an object such as {{"text": ...}}, not a {type(record).__name__}')
        if _is_too_deep(record):
            raise BadRecord(_TOO_DEEP)
        return _mended(record) if _SURROGATE_ESCAPE.search(item.payload) else record

    @cached_property
    def _layout(self) -> str:
        head = self._text.head.lstrip()
        if head.startswith(b"["):
            return "array"
        return "objects" if re.match(rb"\{\s*?\n\s*\"|\{[^\n]*[,\[{]\s*?\n[ \t]", head) else "lines"

    def _lines(self, stream: Stream, at: int, stop: int | None, line: int) -> Iterator[Item]:
        """A line belongs to the span in which it starts. The stream begins one byte before `at`."""
        if at:
            at += len(stream.readline(-1 if stop is None else stop - at + 1)) - 1
        while (stop is None or at < stop) and (raw := stream.readline(MAX_RECORD_BYTES + 1)):
            payload = raw.removeprefix(codecs.BOM_UTF8).strip()  # files joined by `cat` keep their marks
            item = _new_item((self, at, line, payload, len(payload), True, True, None))
            if len(raw) > MAX_RECORD_BYTES:
                raise too_large(self.locate(item, exact=True), "write one record on each line")
            if payload:
                yield item
            at += len(raw)
            line += line > 0

    def _values(self, scanner: "_Scanner", at: int) -> Iterator[Item]:
        in_array = self._layout == "array"
        if in_array and at == 0:
            scanner.expect("[")
        while scanner.peek() != ("]" if in_array else ""):
            start, line = scanner.offset, scanner.line
            payload = scanner.value()
            yield Item(self, start, line, payload, len(payload))
            if in_array and scanner.peek() != "]":
                scanner.expect(",")
        if in_array:
            scanner.expect("]")
            if scanner.peek():
                raise scanner.error("more follows the array; a record is an object, not a list")


class _Scanner:
    """Finds where values end. It reads bytes as Latin-1, so that its offsets are the stream's.

    Streaming parsers such as ijson tell no offsets, which resuming needs.
    """

    def __init__(self, stream: Stream, name: str, offset: int, line: int) -> None:
        self._stream, self._name = stream, name
        self._text, self._index = "", 0
        self.offset, self.line = offset, line

    def peek(self) -> str:
        while (found := _NOT_SPACE.search(self._text, self._index)) is None:
            self._advance(len(self._text))
            if not self._read_more():
                return ""
        self._advance(found.start())
        return found[0]

    def expect(self, mark: str) -> None:
        if (found := self.peek()) != mark:
            raise self.error(f"expected '{mark}'" if found else "the file ends early")
        self._advance(self._index + 1)

    def value(self) -> bytes:
        while True:
            try:
                end = _DECODER.raw_decode(self._text, self._index)[1]
            except json.JSONDecodeError as error:
                maybe_cut = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if maybe_cut and self._read_more():
                    continue
                self._advance(error.pos)
                raise self.error(error.msg.removesuffix(" at")) from None
            except RecursionError:
                raise self.error(_TOO_DEEP) from None
            except ValueError:
                raise self.error("a number has thousands of digits") from None
            if end < len(self._text) - 2 or not self._read_more():  # a number may go on in the next chunk
                payload = self._text[self._index : end].encode("latin-1")
                self._advance(end)
                return payload

    def error(self, cause: str) -> UserError:
        return UserError(f"{self._name}:{self.line}: not valid JSON ({cause}); repair the file")

    def _advance(self, index: int) -> None:
        self.line += self._text.count("\n", self._index, index)
        self.offset += index - self._index
        self._index = index

    def _read_more(self) -> bool:
        held = len(self._text) - self._index
        if held > MAX_RECORD_BYTES:
            raise too_large(f"{self._name}:{self.line}", "put the records in an array, or one on each line")
        if more := self._stream.read(max(1 << 16, min(held, MAX_RECORD_BYTES - held))):
            self._text, self._index = self._text[self._index :] + more.decode("latin-1"), 0
        return bool(more)


def _is_too_deep(record: Record) -> bool:
    level: list[Any] = [record]
    for _ in range(MAX_NESTING):
        members = [each.values() if isinstance(each, dict) else each for each in level]
        level = [value for each in members for value in each if isinstance(value, (dict, list))]
        if not level:
            return False
    return True


def _mended(value: Any) -> Any:
    if isinstance(value, str):
        return without_surrogates(value)
    if isinstance(value, dict):
        return {without_surrogates(key): _mended(member) for key, member in value.items()}
    return [_mended(member) for member in value] if isinstance(value, list) else value
