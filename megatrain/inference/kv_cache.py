"""What the decoder asks of a KV cache, and the attention function that reads such caches.

Shapes: B live sequences, T packed tokens, H query heads, K key heads, D head size.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from megatrain.kernels.attention import packed_attention
from megatrain.kernels.packing import Ids

CACHED_ATTENTION = "megatrain_cached"

Past = list[Tensor]
"""One sequence's keys and then values in each layer, as (K, tokens, D), kept for its next turn."""


class Scoring(NamedTuple):
    """How a layer turns queries and keys into weights."""

    scale: float
    window: int | None = None
    softcap: float | None = None
    sinks_H: Tensor | None = None


class KvCache(ABC):
    """The keys and values of sequences that start together. Samples of one prompt share its tokens."""

    def __init__(
        self, lengths: Sequence[int], counts: Sequence[int], room: int, device: torch.device
    ) -> None:
        """The prompts have these lengths and numbers of samples, and `room` tokens may follow each."""
        self._room, self._device = room, device
        self._prompt_B = np.repeat(np.arange(len(counts)), counts)
        self._length = 0
        """Each sequence's tokens after its prompt."""
        self.next_layer = 0

    @property
    def rows(self) -> int:
        return len(self._prompt_B)

    @abstractmethod
    def store_prompts(self, key_KTD: Tensor, value_KTD: Tensor) -> None:
        """Add a layer, with the prompts' tokens end to end."""

    @abstractmethod
    def begin_token(self) -> None:
        """Make a place for each sequence's next token. This part is never captured in a CUDA graph."""

    @abstractmethod
    def fix_shapes(self, more_tokens: int) -> int:
        """Let the kernels that attend for this token serve at least so many more. Returns how many."""

    @abstractmethod
    def attend(self, query_BHD: Tensor, key_BKD: Tensor, value_BKD: Tensor, scoring: Scoring) -> Tensor:
        """Store each sequence's new token in the next layer, and give its attention, as (B, H, D)."""

    @abstractmethod
    def keep(self, kept: Ids) -> Ids:
        """Go on with these rising rows, and return them in their new order."""

    @abstractmethod
    def compact(self) -> None:
        """Free the memory of the sequences that have left."""

    @abstractmethod
    def past_of(self, row: int, own_tokens: int) -> Past:
        """A sequence's prompt, and so many of the tokens after it."""


class Prefill(NamedTuple):
    """The pass that fills a cache. It runs only the tokens `fresh_T`, if the rest are in `pasts`."""

    cache: KvCache
    pasts: Sequence[Past]
    fresh_T: Tensor
    fresh_counts: list[int]

    def joined(self, fresh_BKTD: Tensor) -> Tensor:
        """The whole prompts' keys, or values. Each call takes the next ones out of the pasts."""
        pairs = zip(self.pasts, fresh_BKTD[0].split(self.fresh_counts, 1), strict=True)
        return torch.cat([part for past, fresh in pairs for part in (past.pop(0), fresh)], 1)[None]


def cached_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    kv_caches: Sequence[KvCache] = (),
    prefill: Prefill | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if prefill is not None:
        if prefill.pasts:
            key, value = prefill.joined(key), prefill.joined(value)
            zeros = query.new_zeros(1, query.shape[1], key.shape[2], query.shape[3])
            query = zeros.index_copy_(2, prefill.fresh_T, query)
        prefill.cache.store_prompts(key[0], value[0])
        output, _ = packed_attention(module, query, key, value, attention_mask, **options)
        return output[:, prefill.fresh_T] if prefill.pasts else output, None
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    scoring = Scoring(scale, options.get("sliding_window"), options.get("softcap"), options.get("s_aux"))
    parts = (each[:, :, 0].split([cache.rows for cache in kv_caches]) for each in (query, key, value))
    outputs = [cache.attend(q, k, v, scoring) for cache, q, k, v in zip(kv_caches, *parts, strict=True)]
    return (outputs[0] if len(outputs) == 1 else torch.cat(outputs))[:, None], None


AttentionInterface.register(CACHED_ATTENTION, cached_attention)
