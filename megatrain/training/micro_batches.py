"""Dividing a rank's rows into forward passes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class MicroBatchLimits:
    rows: float = math.inf
    tokens: float = math.inf

    def split(self, row_tokens: Sequence[int]) -> list[slice]:
        """Consecutive rows, as many at a time as fit. A row over the token limit runs alone."""
        slices, start, tokens = [], 0, 0
        for index, count in enumerate(row_tokens):
            if index > start and (index - start >= self.rows or tokens + count > self.tokens):
                slices.append(slice(start, index))
                start, tokens = index, 0
            tokens += count
        return [*slices, slice(start, len(row_tokens))] if row_tokens else []
