"""A KV cache that is read by batched matrix products, on any device and with any scoring.

Prompts are padded on the left, so a key's distance from the query is the same in every row. The queries of
one prompt's samples meet its keys in one matrix product.

Shapes: P prompts of S tokens with up to M samples each, B live sequences of up to N new tokens, T packed
tokens, H query heads, K key heads, G = H / K, D head size.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megatrain.inference.kv_cache import KvCache, Past, Scoring
from megatrain.kernels.packing import Ids, to_device


class _Grid(NamedTuple):
    """The way between the order of the sequences, (B, K), and a grid by prompt, (P, K, M)."""

    into: Tensor
    back: Tensor
    padding_bias: Tensor

    def multiply(self, left: Tensor, right: Tensor) -> Tensor:
        """Each sequence's matrix, (B·K, G, X), by its prompt's, (P·K, X, Y)."""
        places, group = len(self.into), left.shape[1]
        grid = left.index_select(0, self.into).view(len(right), places // len(right) * group, left.shape[2])
        return torch.bmm(grid, right).view(places, group, right.shape[2]).index_select(0, self.back)


class SharedCache(KvCache):
    def __init__(
        self, lengths: Sequence[int], counts: Sequence[int], room: int, device: torch.device
    ) -> None:
        super().__init__(lengths, counts, room, device)
        self._width = max(counts)
        self._real_PS = np.arange(max(lengths))[::-1] < np.array(lengths)[:, None]
        self._sample_B = np.concatenate([np.arange(count) for count in counts])
        # Padding repeats some real token's keys; the bias hides them.
        self._token_PS = to_device(np.maximum(self._real_PS.cumsum() - 1, 0), device).view(len(lengths), -1)
        # Both lists hold each layer's keys and then its values.
        self._prompts_PKSD: list[Tensor] = []
        self._own_BKND: list[Tensor] = []
        self._grids: dict[int, _Grid] = {}
        self._horizon = 0
        """The length that attention's shapes are for. Where that lies ahead, `_place` says what is filled."""
        self._place: Tensor | None = None

    def store_prompts(self, key_KTD: Tensor, value_KTD: Tensor) -> None:
        for part in (key_KTD, value_KTD):
            self._prompts_PKSD.append(part[:, self._token_PS].transpose(0, 1).contiguous())
            self._own_BKND.append(part.new_empty(self.rows, len(part), self._room, part.shape[-1]))

    def begin_token(self) -> None:
        self._length += 1
        if self._place is not None:
            self._place.fill_(self._length - 1)

    def fix_shapes(self, more_tokens: int) -> int:
        self._horizon, self._place = min(self._room, self._length + more_tokens), None
        if self._horizon > self._length:
            self._place = torch.full((1,), self._length - 1, device=self._device)
            for part in self._own_BKND:  # A weight of zero wouldn't hide a NaN in unwritten memory.
                part[: self.rows, :, self._length - 1 : self._horizon] = 0
        return more_tokens

    def attend(self, query_BHD: Tensor, key_BKD: Tensor, value_BKD: Tensor, scoring: Scoring) -> Tensor:
        scale, window, softcap, sinks_H = scoring
        layer, (rows, key_heads, _) = slice(2 * self.next_layer, 2 * self.next_layer + 2), key_BKD.shape
        self.next_layer += 1
        if key_heads not in self._grids:
            self._grids[key_heads] = self._grid(key_heads, query_BHD.dtype)
        grid, (prompts, prompt_length) = self._grids[key_heads], self._real_PS.shape
        own = [part[:rows, :, : self._horizon] for part in self._own_BKND[layer]]
        for part, new in zip(own, (key_BKD, value_BKD), strict=True):
            if self._place is None:
                part[:, :, -1] = new
            else:
                part.index_copy_(2, self._place, new[:, :, None].to(part.dtype))
        oldest = max(0, self._length - window) if window else 0
        keys, values = (part[:, :, oldest:].flatten(0, 1) for part in own)
        first = min(prompt_length, max(0, prompt_length + self._length - window)) if window else 0
        prompt_keys, prompt_values = (
            part[:prompts, :, first:].flatten(0, 1) for part in self._prompts_PKSD[layer]
        )

        query = (query_BHD * scale).reshape(rows * key_heads, -1, query_BHD.shape[-1])
        scores = [grid.multiply(query, prompt_keys.mT), torch.bmm(query, keys.mT)]
        if softcap:
            scores = [torch.tanh(part / softcap) * softcap for part in scores]
        scores[0] += grid.padding_bias[..., first:]
        if self._place is not None:
            for part, end in zip(scores, (0, self._horizon), strict=True):
                ages = self._place - torch.arange(end - part.shape[-1], end, device=self._device)
                part.masked_fill_((ages < 0) | (ages >= window) if window else ages < 0, -torch.inf)
        if sinks_H is not None:
            scores.append(sinks_H.to(query.dtype).view(key_heads, -1, 1).repeat(rows, 1, 1))
        prompt_weights, weights, *_ = (
            torch.cat(scores, -1).softmax(-1).split([part.shape[-1] for part in scores], -1)
        )
        output = torch.baddbmm(grid.multiply(prompt_weights, prompt_values), weights, values)
        return output.view(rows, -1, output.shape[-1])

    def keep(self, kept: Ids) -> Ids:
        """The new order is the one that moves the fewest rows."""
        if len(kept) == self.rows:
            return kept
        rows = _filling_gaps(kept)
        prompts = _filling_gaps(np.unique(self._prompt_B[rows]))
        self._move(rows, [part[:, :, : self._length] for part in self._own_BKND])
        self._move(prompts, self._prompts_PKSD)
        new_place = np.empty(len(self._real_PS), dtype=np.int64)
        new_place[prompts] = np.arange(len(prompts))
        self._prompt_B, self._sample_B = new_place[self._prompt_B[rows]], self._sample_B[rows]
        self._real_PS = self._real_PS[prompts]
        self._grids.clear()
        return rows

    def compact(self) -> None:
        for index, old in enumerate(self._own_BKND if len(self._own_BKND[0]) > self.rows else ()):
            self._prompts_PKSD[index] = self._prompts_PKSD[index][: len(self._real_PS)].clone()
            self._own_BKND[index] = new = old.new_empty(self.rows, *old.shape[1:])
            new[:, :, : self._length] = old[: self.rows, :, : self._length]

    def past_of(self, row: int, own_tokens: int) -> Past:
        prompt = self._prompt_B[row]
        start = int(self._real_PS[prompt].argmax())
        return [
            torch.cat([shared[prompt, :, start:], own[row, :, :own_tokens]], 1)
            for shared, own in zip(self._prompts_PKSD, self._own_BKND, strict=True)
        ]

    def _grid(self, key_heads: int, dtype: torch.dtype) -> _Grid:
        heads = self._prompt_B[:, None] * key_heads + np.arange(key_heads)
        back = (heads * self._width + self._sample_B[:, None]).ravel()
        into = np.zeros(len(self._real_PS) * key_heads * self._width, dtype=np.int64)
        into[back] = np.arange(len(back))
        bias = np.where(self._real_PS[self._prompt_B.repeat(key_heads), None], 0, -np.inf).astype(np.float32)
        device = self._device
        return _Grid(to_device(into, device), to_device(back, device), to_device(bias, device).to(dtype))

    def _move(self, order: Ids, tensors: list[Tensor]) -> None:
        places = np.flatnonzero(order != np.arange(len(order)))
        if len(places):
            targets, sources = to_device(places, self._device), to_device(order[places], self._device)
            for tensor in tensors:
                tensor[targets] = tensor[sources]


def _filling_gaps(kept: Ids) -> Ids:
    """Those rising indices, ordered so that as many as possible stay where they are."""
    order = np.arange(len(kept))
    order[np.setdiff1d(order, kept)] = kept[kept >= len(kept)]
    return order
