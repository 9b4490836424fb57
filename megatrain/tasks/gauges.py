"""The work in the stages' rows: their FLOPs, and the bytes of text that their targets spell."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from transformers import PreTrainedModel

from megatrain.data.batch import TokenRow
from megatrain.data.chat.rows import PairRow
from megatrain.kernels.packing import Ids
from megatrain.models.hf.flops import FlopCounter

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
        """As GPT-2's does, with a letter for each byte: this one is the space's."""
        return self._tokenizer.convert_tokens_to_string(["a", "\u0120", "a"]) == "a a"


class TokenRowGauge:
    def __init__(self, skeleton: PreTrainedModel, tokenizer: Any) -> None:
        self._counter, self._bytes = FlopCounter.of(skeleton), TokenBytes(tokenizer)

    def flops(self, rows: Sequence[TokenRow]) -> float:
        if not rows:
            return 0.0
        positions = np.concatenate([row.position_ids for row in rows])
        lengths = np.diff(np.flatnonzero(positions == 0), append=len(positions))
        return self._counter.count(lengths, sum(int(np.count_nonzero(row.loss_mask)) for row in rows))

    def target_bytes(self, rows: Sequence[TokenRow]) -> int:
        return (
            self._bytes.total(np.concatenate([row.input_ids[row.loss_mask] for row in rows])) if rows else 0
        )


class PairGauge:
    """A pair's prompt counts once. A reference model's pass doesn't count."""

    def __init__(self, skeleton: PreTrainedModel) -> None:
        self._counter = FlopCounter.of(skeleton)

    def flops(self, rows: Sequence[PairRow]) -> float:
        sequences = [len(row.prompt) + len(answer) for row in rows for answer in (row.chosen, row.rejected)]
        targets = sum(int(row.chosen_mask.sum() + row.rejected_mask.sum()) for row in rows)
        return self._counter.count(sequences, targets) - self._counter.count(
            [len(row.prompt) for row in rows], 0
        )

    def target_bytes(self, rows: Sequence[PairRow]) -> int:
        return 0
