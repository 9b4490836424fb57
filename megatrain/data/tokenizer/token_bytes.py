"""The bytes of text that tokens spell, for bits per byte."""

import re
from functools import cached_property
from typing import Any

import numpy as np

from megatrain.kernels.packing import Ids

_BYTE_PIECE = re.compile(r"<0x[0-9A-F]{2}>")


class TokenBytes:
    """Each token's length in UTF-8, looked up when first met. Special tokens have none."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._lengths: dict[int, int] = {}

    def total(self, ids: Ids) -> int:
        tokens, counts = (each.tolist() for each in np.unique(ids, return_counts=True))
        self._lengths |= {token: self._length(token) for token in tokens if token not in self._lengths}
        return sum(self._lengths[token] * count for token, count in zip(tokens, counts, strict=True))

    def _length(self, token: int) -> int:
        # From the piece, since decoding a token alone loses a leading space and breaks partial characters.
        if added := self._added.get(token):
            return 0 if added.special else len(added.content.encode())
        piece = self._tokenizer.convert_ids_to_tokens(token) or ""
        if self._spells_bytes:
            return len(piece)
        return 1 if _BYTE_PIECE.fullmatch(piece) else len(piece.replace("\u2581", " ").encode())

    @cached_property
    def _added(self) -> dict[int, Any]:
        return dict(self._tokenizer.added_tokens_decoder)

    @cached_property
    def _spells_bytes(self) -> bool:
        """Whether pieces have a letter for each byte, as GPT-2's do. This letter is the space's."""
        return self._tokenizer.convert_tokens_to_string(["a", "\u0120", "a"]) == "a a"
