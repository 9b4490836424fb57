"""A paged KV cache, which FlashAttention reads in one kernel.

A prompt's whole pages are shared by its samples. Each sample has its own copy of the rest, and goes on there.

Shapes: B live sequences of up to M pages, L slots in all pages, T packed tokens, H query heads, K key heads,
D head size.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import current_flash_attention_impl
from torch.nn.attention.varlen import varlen_attn

from megatrain.inference.kv_cache import KvCache, Past, Scoring
from megatrain.kernels.packing import Ids, to_device

PAGE = 256
"""FlashAttention 2 takes no smaller page."""


class PagedCache(KvCache):
    def __init__(
        self, lengths: Sequence[int], counts: Sequence[int], room: int, device: torch.device
    ) -> None:
        super().__init__(lengths, counts, room, device)
        self._starts_B = np.repeat(lengths, counts)
        pages = np.arange(-(-(max(lengths) + room) // PAGE))
        # The sequence that owns each page: its prompt's first, for a page that the prompt fills.
        firsts_B, is_shared_BM = (
            np.searchsorted(self._prompt_B, self._prompt_B),
            pages < self._starts_B[:, None] // PAGE,
        )
        owners_BM = np.where(is_shared_BM, firsts_B[:, None], np.arange(self.rows)[:, None])
        # Past a sequence's last page, its row of the table repeats that page.
        last_B = (self._starts_B + room - 1) // PAGE
        self._table_BM = owners_BM * len(pages) + np.minimum(pages, last_B[:, None])
        self._pages = len(self._renumber())
        offsets_B = (np.cumsum(lengths) - lengths)[self._prompt_B]
        skipped_B = np.where(firsts_B == np.arange(self.rows), 0, self._starts_B // PAGE * PAGE)
        rows = np.repeat(np.arange(self.rows), self._starts_B - skipped_B)
        positions = np.concatenate(list(map(np.arange, skipped_B, self._starts_B)))
        self._copies = [
            to_device(each, device) for each in (self._slots(rows, positions), offsets_B[rows] + positions)
        ]
        self._pools_LKD: list[Tensor] = []
        """Each layer's keys and then its values."""
        self._upload()

    def store_prompts(self, key_KTD: Tensor, value_KTD: Tensor) -> None:
        slots, tokens = self._copies
        for part in (key_KTD, value_KTD):
            # Zeros, since a kernel may load a whole page and weigh its empty slots by zero.
            pool = part.new_zeros(self._pages * PAGE, len(part), part.shape[-1])
            self._pools_LKD.append(pool.index_copy_(0, slots, part.transpose(0, 1)[tokens]))

    def begin_token(self) -> None:
        self._length += 1
        pages_B = self._pages_BM.gather(1, self._used_B[:, None].long() // PAGE)[:, 0]
        self._slots_B.copy_(pages_B.long() * PAGE + self._used_B % PAGE)
        self._used_B += 1

    def fix_shapes(self, more_tokens: int) -> int:
        return self._room

    def attend(self, query_BHD: Tensor, key_BKD: Tensor, value_BKD: Tensor, scoring: Scoring) -> Tensor:
        assert not scoring.softcap and scoring.sinks_H is None
        pools = self._pools_LKD[2 * self.next_layer : 2 * self.next_layer + 2]
        self.next_layer += 1
        keys, values = (
            pool.index_copy_(0, self._slots_B, new.to(pool.dtype)).unflatten(0, (-1, PAGE))
            for pool, new in zip(pools, (key_BKD, value_BKD), strict=True)
        )
        output: Any = varlen_attn(
            query_BHD.contiguous(),
            keys,
            values,
            self._query_ends,
            # FlashAttention 2 insists on the keys' ends, and later versions refuse them beside a table.
            None if current_flash_attention_impl() else self._key_ends,
            1,
            self._pages_BM.shape[1] * PAGE,
            scale=scoring.scale,
            window_size=(scoring.window - 1, 0) if scoring.window else (-1, -1),
            enable_gqa=True,
            seqused_k=self._used_B,
            block_table=self._pages_BM,
            num_splits=1,  # FlashAttention 2 leaves rows unwritten when it splits a paged cache.
        )
        return output

    def keep(self, kept: Ids) -> Ids:
        self._prompt_B, self._starts_B = self._prompt_B[kept], self._starts_B[kept]
        self._table_BM = self._table_BM[kept]
        self._upload()
        return kept

    def compact(self) -> None:
        if len(pages := self._renumber()) < self._pages:
            self._pages, live = len(pages), to_device(pages, self._device)
            for index, pool in enumerate(self._pools_LKD):
                self._pools_LKD[index] = pool.unflatten(0, (-1, PAGE))[live].flatten(0, 1)
            self._upload()

    def past_of(self, row: int, own_tokens: int) -> Past:
        slots = to_device(self._slots(row, np.arange(self._starts_B[row] + own_tokens)), self._device)
        return [pool[slots].transpose(0, 1) for pool in self._pools_LKD]

    def _slots(self, rows: Ids | int, positions: Ids) -> Ids:
        return self._table_BM[rows, positions // PAGE] * PAGE + positions % PAGE

    def _renumber(self) -> Ids:
        """Number the table's pages from 0 without gaps, and return their old numbers."""
        old, self._table_BM = np.unique(self._table_BM, return_inverse=True)
        return old

    def _upload(self) -> None:
        """Make the tensors that a CUDA graph reads. Only their values change until the rows do."""
        ends = np.arange(self.rows + 1)
        arrays = self._table_BM, self._starts_B + self._length, ends, ends * self._table_BM.shape[1] * PAGE
        self._pages_BM, self._used_B, self._query_ends, self._key_ends = (
            to_device(each.astype(np.int32), self._device) for each in arrays
        )
        self._slots_B = torch.zeros(self.rows, dtype=torch.int64, device=self._device)
