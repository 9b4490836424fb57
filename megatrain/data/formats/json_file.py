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
_BETWEEN_VALUES = re.compile(r"[ \t\r\n,]*")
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
            stream = self.text.open(max(0, at - 1), stop=span.stop)
            items = self._lines(stream, at, span.stop, line)
        else:
            stream = self.text.open(at)
            items = self._values(stream, at, line)
        return Reading(items, self.text.progress(stream, span))

    def parse(self, item: Item) -> Record:
        try:
            record = _DECODER.decode(utf8(item.payload))
        except (ValueError, RecursionError) as error:
            raise BadRecord(f"not valid JSON ({_cause(error)})") from None
        if not isinstance(record, dict):
            raise BadRecord(f'a record is an object such as {{"text": ...}}, not a {type(record).__name__}')
        if _is_too_deep(record):
            raise BadRecord(_TOO_DEEP)
        return _mended(record) if _SURROGATE_ESCAPE.search(item.payload) else record

    @cached_property
    def _layout(self) -> str:
        head = self.text.head.lstrip()
        if head.startswith(b"["):
            return "array"
        return "objects" if re.match(rb"\{\s*?\n\s*\"|\{[^\n]*[,\[{]\s*?\n[ \t]", head) else "lines"

    def _lines(self, stream: Stream, at: int, stop: int | None, line: int) -> Iterator[Item]:
        """A line belongs to the span in which it starts. The stream begins one byte before `at`."""
        if at:
            at += len(stream.readline(-1 if stop is None else stop - at + 1)) - 1
        while (stop is None or at < stop) and (raw := stream.readline(MAX_RECORD_BYTES + 1)):
            payload = raw.removeprefix(codecs.BOM_UTF8).strip()  # files joined by `cat` keep their marks
            item = _new_item((self, at, line, payload, len(payload), True, True, None, False))
            if len(raw) > MAX_RECORD_BYTES:
                raise too_large(self.locate(item, exact=True), "write one record on each line")
            if payload:
                yield item
            at += len(raw)
            line += line > 0

    def _values(self, stream: Stream, at: int, line: int) -> Iterator[Item]:
        """An array's elements, or indented objects. As Latin-1, the decoder's offsets are the bytes'."""
        text, index, is_whole = "", 0, False
        closing = "]" if self._layout == "array" else ""
        if closing and not at:
            opening = stream.read(self.text.head.index(b"[") + 1)
            at, line = len(opening), line + opening.count(b"\n")
        while True:
            start = _BETWEEN_VALUES.match(text, index).end()  # type: ignore[union-attr]
            try:
                end = _DECODER.raw_decode(text, start)[1]
            except (ValueError, RecursionError) as error:
                held, place = len(text) - index, getattr(error, "pos", start)
                cause = _cause(error)
                if not is_whole and (cause.startswith("Unterminated") or not text[place + 16 :].strip()):
                    if held > MAX_RECORD_BYTES:
                        raise too_large(f"{self.name}:{line}", "write one record on each line") from None
                    more = stream.read(max(1 << 16, min(held, MAX_RECORD_BYTES - held)))
                    text, index, is_whole = text[index:] + more.decode("latin-1"), 0, not more
                    continue
                if text[start:].strip() == closing:
                    return
                line += text.count("\n", index, place)
                cause = cause if start < len(text) else "the file ends early"
                raise UserError(f"{self.name}:{line}: not valid JSON ({cause}); repair the file") from None
            line += text.count("\n", index, start)
            yield Item(self, at + start - index, line, text[start:end].encode("latin-1"), end - start)
            at, line, index = at + end - index, line + text.count("\n", start, end), end


def _cause(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"{error.msg.removesuffix(' at')} at column {error.colno}"
    return _TOO_DEEP if isinstance(error, RecursionError) else "a number has thousands of digits"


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
