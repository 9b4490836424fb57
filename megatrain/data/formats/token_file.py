"""Flat arrays of token ids: `.npy`, or `.bin` with or without llm.c's header. A cursor counts tokens."""

import io
import math
from collections.abc import Iterator
from functools import cached_property
from tokenize import TokenError
from typing import NamedTuple

import numpy as np

from megatrain.data.batch import Record
from megatrain.data.formats.part import Extent, Item, Reading, even_spans, span_progress
from megatrain.errors import UserError
from megatrain.io.storage import File, describe

_HEAD = 1 << 14
_LLM_C_TYPES = {20240520: "<u2", 20240801: "<u4"}
_LLM_C_HEADER_BYTES = 1024
_LARGEST_VOCABULARY = 1 << 21


class _Layout(NamedTuple):
    dtype: np.dtype
    offset: int
    tokens: int


class TokenFile:
    seekable = True

    def __init__(self, file: File, dtype: str | None, piece_tokens: int) -> None:
        self._file, self._dtype = file, dtype
        self.step = piece_tokens
        """How far apart the cursors of its pieces are."""
        self.name, self.size = file.name, file.size

    def spans(self, span_bytes: int) -> list[Extent]:
        pieces = math.ceil(span_bytes / (self.step * self._layout.dtype.itemsize))
        return even_spans(self._layout.tokens, pieces * self.step, self.size)

    def read(self, span: Extent, at: int, line: int) -> Reading:
        stop = self._layout.tokens if span.stop is None else span.stop
        return Reading(self._pieces(at, stop), span_progress(span, self._layout.tokens))

    def parse(self, item: Item) -> Record:
        return {"input_ids": item.payload}

    def locate(self, item: Item, exact: bool, excerpt: str = "") -> str:
        return f"{self.name} at token {item.at}"

    def _pieces(self, at: int, stop: int) -> Iterator[Item]:
        dtype, offset, _ = self._layout
        step = self.step
        block = step * math.ceil((1 << 16) / step)
        for first in range(at, stop, block):
            data = self._file.read(offset + first * dtype.itemsize, min(block, stop - first) * dtype.itemsize)
            ids = np.frombuffer(data, dtype)
            for start in range(0, len(ids), step):
                piece = ids[start : start + step].copy()
                yield Item(self, first + start, 0, piece, 4 * len(piece), opens=False, closes=False)

    @cached_property
    def _layout(self) -> _Layout:
        head = self._file.read(0, _HEAD)
        magic = int.from_bytes(head[:4], "little")
        if head.startswith(b"\x93NUMPY") or (self._file.label.lower().endswith(".npy") and not self._dtype):
            layout = self._npy_layout(head)
        elif magic in _LLM_C_TYPES:
            count = int.from_bytes(head[8:12], "little")
            layout = _Layout(np.dtype(_LLM_C_TYPES[magic]), _LLM_C_HEADER_BYTES, count)
        elif head.startswith((b"\x1f\x8b\x08", b"\x28\xb5\x2f\xfd", b"PK\x03\x04", b"\xfd7zXZ")):
            raise UserError(f"{self.name} is an archive, not an array of tokens; unpack it first")
        else:
            dtype = np.dtype(self._dtype or self._guess_dtype(head))
            layout = _Layout(dtype, 0, self.size // dtype.itemsize)
        if layout.offset + layout.tokens * layout.dtype.itemsize != self.size:
            raise UserError(
                f"{self.name} is truncated, or not an array of {layout.dtype}; fetch it again or set dtype"
            )
        return layout

    def _npy_layout(self, head: bytes) -> _Layout:
        stream, npy = io.BytesIO(head), np.lib.format
        try:
            is_first_version = npy.read_magic(stream) == (1, 0)
            read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
            shape, by_columns, dtype = read_header(stream)
        except (ValueError, SyntaxError, TypeError, TokenError) as error:
            raise UserError(
                f"{self.name} has no valid .npy header ({describe(error)}); if it is a raw array, set dtype"
            ) from None
        if dtype.kind not in "iu" or (by_columns and len(shape) > 1):
            raise UserError(f"{self.name} holds {dtype}; save the token ids as a flat array of integers")
        return _Layout(dtype, stream.tell(), math.prod(shape))

    def _guess_dtype(self, head: bytes) -> str:
        """Narrow ids read as a wider type give huge values, so the widest plausible type is the right one."""
        for name, width in (("<u8", 8), ("<u4", 4)):
            if self.size % width == 0 and np.frombuffer(head, name).max(initial=0) < _LARGEST_VOCABULARY:
                return name
        return "<u2"
