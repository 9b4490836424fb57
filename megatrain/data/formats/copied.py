"""A temporary copy of a file that can only be read in order, so that it can be shuffled like any other."""

import logging
import os
import pickle
import tempfile
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from megatrain.data.batch import Record
from megatrain.data.formats.part import Extent, Item, Part, Reading, all_items
from megatrain.io.storage import storage_errors

logger = logging.getLogger(__name__)

_STRIDE = 1 << 28
"""A cursor is its span's number times this, plus the items before it in the span."""


def copied_spans(size: int, count: int) -> list[Extent]:
    """Equal shares of a file's records, which can be laid out before the file is read."""
    return [
        Extent(n * _STRIDE, (n + 1) * _STRIDE, (n + 1) * size // count - n * size // count)
        for n in range(count)
    ]


class _Scratch:
    """One temporary file for all of a process's copies. It has no name, so nothing is left after a crash."""

    def __init__(self) -> None:
        with storage_errors("write to the temporary folder", "Set TMPDIR"):
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self.lock = threading.Lock()
        self.blocks: dict[str, list[tuple[int, int]]] = {}
        """Each copy's blocks, as an offset and a length."""

    def write(self, rows: list[Any]) -> tuple[int, int]:
        import zstandard

        data, offset = zstandard.compress(pickle.dumps(rows), 1), self._file.tell()
        with storage_errors(f"write to {tempfile.gettempdir()}", "Set TMPDIR to a larger disk"):
            self._file.write(data)
            self._file.flush()
        return offset, len(data)

    def read(self, offset: int, length: int) -> list[Any]:
        import zstandard

        # No other process can open the file, so this loads only what `write` has stored.
        return pickle.loads(zstandard.decompress(os.pread(self._file.fileno(), length, offset)))


_scratches: "weakref.WeakValueDictionary[int, _Scratch]" = weakref.WeakValueDictionary()


class CopiedPart:
    """The first read copies the whole part. Loaders that are open together share a copy by its `key`."""

    seekable = True
    step = 1
    """How far apart the cursors of neighbours are."""

    def __init__(self, part: Part, span_count: int, block_bytes: int, key: str) -> None:
        self._part, self._span_count, self._block_bytes, self._key = part, span_count, block_bytes, key
        self.name, self.size = part.name, part.size
        self._scratch = _scratches.get(os.getpid()) or _scratches.setdefault(os.getpid(), _Scratch())

    def spans(self, span_bytes: int) -> list[Extent]:
        return copied_spans(self.size, self._span_count)

    def read(self, span: Extent, at: int, line: int) -> Reading:
        first = at // _STRIDE
        end = self._span_count if span.stop is None else span.stop // _STRIDE
        behind = [0.0]
        return Reading(self._items(range(first, end), at, behind), lambda _: behind[0])

    def parse(self, item: Item) -> Record:
        return self._part.parse(item)

    def locate(self, item: Item, exact: bool, excerpt: str = "") -> str:
        return self._part.locate(item, exact, excerpt)

    def _items(self, spans: range, at: int, behind: list[float]) -> Iterator[Item]:
        """`behind` is kept at the share of the span before the newest item."""
        blocks, count = self._blocks(), self._span_count
        for span in spans:
            own = blocks[span * len(blocks) // count : (span + 1) * len(blocks) // count]
            cursor = span * _STRIDE
            for number, block in enumerate(own):
                rows = self._scratch.read(*block)
                for index, row in enumerate(rows):
                    if cursor + index >= at:
                        behind[0] = (number + index / len(rows)) / len(own)
                        yield Item(self, cursor + index, *row)
                cursor += len(rows)

    def _blocks(self) -> list[tuple[int, int]]:
        scratch = self._scratch
        with scratch.lock:
            if self._key not in scratch.blocks:
                logger.info(
                    "%s can only be read in order; copying it to a temporary file to shuffle it", self.name
                )
                blocks, rows, size = [], [], 0
                for item in all_items(self._part):
                    rows.append(item[2:])
                    if (size := size + item.size + 1) >= self._block_bytes:
                        blocks.append(scratch.write(rows))
                        rows, size = [], 0
                scratch.blocks[self._key] = blocks + ([scratch.write(rows)] if rows else [])
            return scratch.blocks[self._key]
