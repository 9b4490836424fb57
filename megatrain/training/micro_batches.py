"""Dividing a rank's rows into forward passes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from megatrain.config.schema import TrainConfig

AUTO_TOKENS = {"cpu": 4096, "cuda": 8192}
"""In an automatic micro-batch. On a GPU, the built-in stages plan their own number."""


def is_automatic(config: TrainConfig) -> bool:
    return config.micro_batch_size == "auto" and not config.micro_batch_tokens


@dataclass(frozen=True)
class MicroBatchLimits:
    rows: float = math.inf
    tokens: float = math.inf

    @classmethod
    def of(cls, config: TrainConfig, auto_tokens: int) -> "MicroBatchLimits":
        if config.micro_batch_size != "auto":
            return cls(config.micro_batch_size, config.micro_batch_tokens or math.inf)
        return cls(tokens=config.micro_batch_tokens or auto_tokens)

    def split(self, row_tokens: Sequence[int]) -> list[slice]:
        """Consecutive rows, as many at a time as fit. A row over the token limit runs alone."""
        slices, start, tokens = [], 0, 0
        for index, count in enumerate(row_tokens):
            if index > start and (index - start >= self.rows or tokens + count > self.tokens):
                slices.append(slice(start, index))
                start, tokens = index, 0
            tokens += count
        return [*slices, slice(start, len(row_tokens))] if row_tokens else []
