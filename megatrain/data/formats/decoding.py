"""A text file as a stream of UTF-8, whatever its compression and encoding."""

import bz2
import codecs
import io
import json
import lzma
import re
import threading
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import IO, Any, cast

from megatrain.data.batch import BadRecord
from megatrain.data.formats.part import Extent, Item, span_progress
from megatrain.errors import UserError
from megatrain.io.storage import File, FileReader, describe

_CHUNK = 64 << 10
_FIRST_REQUEST = 160 << 10  # a unit, and the end of its last line
_LARGEST_REQUEST = 1 << 20
_HEAD = 4 << 10
_FEED = 2 << 10
"""What a decompressor gets at a time. It sets a file's progress, and so its turns in a mix."""
_LAST_LINE = 8 << 10
_MOST_REMOTE_BYTES_FOR_A_LINE_NUMBER = 16 << 20
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or spreadsheet; unpack it or save it as CSV",
    b"PAR1\x15": "Parquet; rename it or set the source's format",
    b"version https://git-lfs": "a Git LFS pointer; run git lfs pull",
}

Stream = io.BufferedReader
Chunks = Iterator[tuple[bytes, int]]
"""Bytes, each with how far the stored file had been read when they came out."""


def _zstd() -> Any:
    import zstandard

    return zstandard.ZstdDecompressor(max_window_size=1 << 31).decompressobj()


_DECOMPRESSORS: dict[str, tuple[bytes, Callable[[], Any]]] = {
    "gzip": (rb"\x1f\x8b", lambda: zlib.decompressobj(zlib.MAX_WBITS | 16)),
    "bz2": (rb"BZh.(1AY&SY|\x17rE8P\x90)", bz2.BZ2Decompressor),
    "xz": (rb"\xfd7zXZ", lzma.LZMADecompressor),
    "zstd": (rb"\x28\xb5\x2f\xfd|.\x2a\x4d\x18", _zstd),
}


def decompressed(compression: str, stored: IO[bytes]) -> Iterator[bytes]:
    """An archive's content. Unlike `gzip.open`, this reads equally far ahead in every version of Python."""
    frame: Any = None
    pending = b""
    while data := pending or stored.read(_FEED):
        pending = b""
        if frame is None and not (data := data.lstrip(b"\0")):  # Zeros may pad a frame.
            continue
        frame = frame or _DECOMPRESSORS[compression][1]()
        if hasattr(frame, "needs_input"):  # A few bytes of bzip2 can hold gigabytes.
            yield frame.decompress(data, _LARGEST_REQUEST)
            while not (frame.needs_input or frame.eof):
                yield frame.decompress(b"", _LARGEST_REQUEST)
        else:
            yield frame.decompress(data)
        if frame.eof:
            frame, pending = None, frame.unused_data
    if frame is not None:
        raise EOFError("the file ends inside a frame")


def utf8(data: bytes) -> str:
    try:
        text = data.decode(errors="surrogatepass")
        return without_surrogates(text) if b"\xed" in data else text
    except UnicodeDecodeError as error:
        raise BadRecord(
            f"the byte 0x{data[error.start]:02x} is not UTF-8; if the file has another encoding, "
            "write the source as {path: ..., encoding: cp1252}, say"
        ) from None


def without_surrogates(text: str) -> str:
    """No tokenizer takes half a surrogate pair, so it becomes U+FFFD."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


class Decoded:
    """Offsets count the UTF-8 bytes after any byte order mark."""

    def __init__(self, file: File, encoding: str | None, is_table: bool = False) -> None:
        """A table's line end is its header's, whichever the cells hold."""
        self.file, self._is_table = file, is_table
        self.name, self.decompress = file.name, decompressed
        self._given_encoding = encoding
        self._line_counts = [0]
        self._counting = threading.Lock()

    @property
    def head(self) -> bytes:
        return self.open(0).read(_HEAD)

    @cached_property
    def seekable(self) -> bool:
        return self._compression is None and self._encoding == "utf-8" and not self._ends_lines_with_cr

    def open(self, offset: int, line_feeds: bool = False, stop: int | None = None) -> Stream:
        """A stream from `offset` to about `stop`.

        `line_feeds` makes CRLF an LF before offsets are counted, at the price of seeking.
        """
        if self.seekable and not line_feeds:
            mark = len(codecs.BOM_UTF8) if self._stored_head.startswith(codecs.BOM_UTF8) else 0
            return Stream(
                _ChunkReader(self._stored(offset + mark, stop), offset, offset, marked=False), _CHUNK
            )
        chunks = self._as_utf8(self._unpacked())
        if line_feeds or self._ends_lines_with_cr:
            chunks = _with_line_feeds(chunks, self._ends_lines_with_cr)
        return Stream(_ChunkReader(chunks, 0, offset, marked=not self.seekable), _CHUNK)

    def progress(self, stream: Stream, span: Extent) -> Callable[[int], float]:
        if self.seekable:
            return span_progress(span, self.file.size)
        return lambda at: cast(_ChunkReader, stream.raw).stored_before(at) / self.file.size

    def locate(self, item: Item, exact: bool, lines_after: int = 0) -> str:
        too_far = self.file.remote is not None and item.at > _MOST_REMOTE_BYTES_FOR_A_LINE_NUMBER
        if item.line or (exact and not too_far):
            return f"{self.name}:{(item.line or self._line_at(item.at)) + lines_after}"
        return f"{self.name} at byte {item.at}"

    def _line_at(self, offset: int) -> int:
        block, rest = divmod(offset, _CHUNK)
        with self._counting:
            stream = self.open((len(self._line_counts) - 1) * _CHUNK)
            while len(self._line_counts) <= block:
                self._line_counts.append(self._line_counts[-1] + stream.read(_CHUNK).count(b"\n"))
        return 1 + self._line_counts[block] + self.open(block * _CHUNK).read(rest).count(b"\n")

    @cached_property
    def _stored_head(self) -> bytes:
        return self.file.read(0, 16)

    @cached_property
    def _compression(self) -> str | None:
        head = self._stored_head
        for name, (magic, _) in _DECOMPRESSORS.items():
            if re.match(magic, head, re.DOTALL):
                return name
        if len(head) < 4 and self.file.label.lower().endswith((".gz", ".zst", ".zstd", ".bz2", ".xz")):
            raise UserError(f"{self.name} is truncated to {len(head)} bytes; fetch it again")
        return None

    @cached_property
    def _sniffed(self) -> tuple[bytes, bool]:
        """The first unpacked bytes, and whether lines end in CR alone. Little is kept: files may be many."""
        head = b""
        for chunk, _ in self._unpacked():
            if len(head := head + chunk[:_CHUNK]) >= _CHUNK:
                break
        telling = head.partition(b"\n")[0].rstrip(b"\r\0") if self._is_table else head
        return head[:512], b"\r" in telling and b"\n" not in telling

    @cached_property
    def _encoding(self) -> str:
        head = self._sniffed[0]
        for magic, kind in _NOT_TEXT.items():
            if head.startswith(magic):
                raise UserError(f"{self.name} is {kind}")
        # A byte order mark outranks the setting.
        found, given = json.detect_encoding(head), self._given_encoding or ""
        if found in ("utf-8-sig", "utf-16", "utf-32") or found.startswith(given):
            encoding = found.removesuffix("-sig")
        else:
            unmarked = {"utf-8-sig": "utf-8", "utf-16": "utf-16-le", "utf-32": "utf-32-le"}
            encoding = unmarked.get(given, given)
        if encoding == "utf-8" and head.count(0) > len(head) / 16:
            raise UserError(
                f"{self.name} isn't UTF-8 text; set the source's format, or its encoding, such as utf-16-le"
            )
        return encoding

    @property
    def _ends_lines_with_cr(self) -> bool:
        return self._sniffed[1]

    def _stored(self, offset: int, stop: int | None = None) -> Chunks:
        length, longest = (_FIRST_REQUEST, _LARGEST_REQUEST) if self.file.remote else (_CHUNK, _CHUNK)
        if stop is not None and stop - offset < _FIRST_REQUEST and not self.file.remote:
            length = max(0, stop - offset) + _LAST_LINE
        while chunk := self.file.read(offset, length):
            offset, length = offset + len(chunk), min(2 * length, longest)
            yield chunk, offset

    def _unpacked(self) -> Chunks:
        if self._compression is None:
            yield from self._stored(0)
            return
        stored = io.BufferedReader(FileReader(self.file), _LARGEST_REQUEST if self.file.remote else _CHUNK)
        try:
            for chunk in self.decompress(self._compression, stored):
                yield chunk, stored.tell()
        except UserError:
            raise
        except Exception as error:  # Each decompressor has an error class of its own.
            raise UserError(
                f"{self.name} is truncated or damaged ({describe(error)}); fetch it again"
            ) from error

    def _as_utf8(self, chunks: Chunks) -> Chunks:
        if self._encoding == "utf-8":
            for index, (chunk, stored) in enumerate(chunks):
                yield chunk if index else chunk.removeprefix(codecs.BOM_UTF8), stored
            return
        errors = "surrogatepass" if self._encoding.startswith("utf") else "strict"
        decoder, line = codecs.getincrementaldecoder(self._encoding)(errors), 1
        try:
            for chunk, stored in chunks:
                text = decoder.decode(chunk)
                line += text.count("\n")
                yield text.encode(errors="surrogatepass"), stored
            yield decoder.decode(b"", final=True).encode(errors="surrogatepass"), self.file.size
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):
                line += error.object[: error.start].count(b"\n")
            raise UserError(
                f"{self.name}:{line}: this is not valid {self._encoding}; check the source's encoding"
            ) from error


class TextFile:
    """What the readers of text formats share."""

    def __init__(self, text: Decoded) -> None:
        self.text = text
        self.name, self.size = text.name, text.file.size

    @property
    def seekable(self) -> bool:
        return self.text.seekable

    def locate(self, item: Item, exact: bool, excerpt: str = "") -> str:
        return self.text.locate(item, exact)


def _with_line_feeds(chunks: Chunks, lone_returns_too: bool) -> Chunks:
    held, stored = b"", 0
    for chunk, stored in chunks:
        chunk = held + chunk
        chunk, held = (chunk[:-1], b"\r") if chunk.endswith(b"\r") else (chunk, b"")
        chunk = chunk.replace(b"\r\n", b"\n")
        yield chunk.replace(b"\r", b"\n") if lone_returns_too else chunk, stored
    yield held.replace(b"\r", b"\n") if lone_returns_too else held, stored


class _ChunkReader(io.RawIOBase):
    """Chunks that begin at `offset`, read from `start` on. If `marked`, it can tell its progress."""

    def __init__(self, chunks: Chunks, offset: int, start: int, marked: bool) -> None:
        self._chunks, self._offset, self._start = chunks, offset, start
        self._pending = memoryview(b"")
        self._marks: deque[tuple[int, int]] = deque(maxlen=None if marked else 0)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._pending:
            chunk, stored = next(self._chunks, (None, 0))
            if chunk is None:
                return 0
            self._pending = memoryview(chunk)[max(0, self._start - self._offset) :]
            self._offset += len(chunk)
            if self._pending:
                self._marks.append((self._offset, stored))
        count = min(len(buffer), len(self._pending))
        buffer[:count], self._pending = self._pending[:count], self._pending[count:]
        return count

    def stored_before(self, offset: int) -> int:
        while len(self._marks) > 1 and self._marks[0][0] <= offset:
            self._marks.popleft()
        return self._marks[0][1]
