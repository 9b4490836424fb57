"""A key-value cache that holds each prompt once, and the attention function that reads it.

Prompts are padded on the left, so a key's distance from the query is the same in every row. The queries of
one prompt's samples meet its keys in one matrix product.

Shapes: P prompts of S tokens with up to M samples each, B live sequences of up to N new tokens, T packed
tokens, H query heads, K key heads, G = H / K, D head size.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from megatrain.kernels.attention import packed_attention
from megatrain.kernels.packing import Ids, to_device

SHARED_ATTENTION = "megatrain_shared_prompt"


@dataclass(frozen=True)
class _Layer:
    prompt_keys_PKSD: Tensor
    prompt_values_PKSD: Tensor
    keys_BKND: Tensor
    values_BKND: Tensor


Past = list[tuple[Tensor, Tensor]]
"""One sequence's keys and values in each layer, as (K, tokens, D), kept for its next turn."""


@dataclass(frozen=True)
class _Seating:
    """The way between the order of the sequences, (B, K), and a grid by prompt, (P, K, M)."""

    prompts: int
    to_grid: Tensor
    from_grid: Tensor
    padding_bias: Tensor


class SharedCache:
    def __init__(
        self, lengths: Sequence[int], counts: Sequence[int], room: int, device: torch.device
    ) -> None:
        """For prompts of these lengths, with so many samples each, and room for so many tokens after them."""
        self._room, self._device, self._width = room, device, max(counts)
        self._real_PS = np.arange(max(lengths))[::-1] < np.array(lengths)[:, None]
        self._prompt_B = np.repeat(np.arange(len(counts)), counts)
        self._seat_B = np.concatenate([np.arange(count) for count in counts])
        # Padding repeats some real token's keys; the bias hides them.
        self._token_PS = to_device(np.maximum(self._real_PS.cumsum() - 1, 0), device).view(len(lengths), -1)
        self._layers: list[_Layer] = []
        self._seatings: dict[int, _Seating] = {}
        self.next_layer, self._length = 0, 0
        self._horizon = 0
        """The length that attention's shapes are for. Where that lies ahead, `_place` says what is filled."""
        self._place: Tensor | None = None
        self.pasts: Sequence[Past] = ()
        """What is known of each prompt. The first pass then runs `fresh_T`, the other tokens, alone."""
        self.fresh_T = torch.empty(0)

    @property
    def rows(self) -> int:
        return len(self._prompt_B)

    def past_of(self, row: int, own_tokens: int) -> Past:
        prompt = self._prompt_B[row]
        start = int(self._real_PS[prompt].argmax())
        return [
            (
                torch.cat(
                    [layer.prompt_keys_PKSD[prompt, :, start:], layer.keys_BKND[row, :, :own_tokens]], 1
                ),
                torch.cat(
                    [layer.prompt_values_PKSD[prompt, :, start:], layer.values_BKND[row, :, :own_tokens]], 1
                ),
            )
            for layer in self._layers
        ]

    def with_pasts(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Of the whole prompts, with zeros for the queries that aren't needed. Frees this layer's pasts."""
        known, lengths = [past.pop(0) for past in self.pasts], self._real_PS.sum(1)
        sizes = [int(length) - keys.shape[1] for length, (keys, _) in zip(lengths, known, strict=True)]
        key, value = (
            torch.cat([part for pair in zip(old, new[0].split(sizes, 1), strict=True) for part in pair], 1)[
                None
            ]
            for old, new in zip(zip(*known, strict=True), (key, value), strict=True)
        )
        zeros = query.new_zeros(1, query.shape[1], key.shape[2], query.shape[3])
        return zeros.index_copy_(2, self.fresh_T, query), key, value

    def store_prompts(self, key_BKTD: Tensor, value_BKTD: Tensor) -> None:
        parts = (key_BKTD[0], value_BKTD[0])
        prompts = [part[:, self._token_PS].transpose(0, 1).contiguous() for part in parts]
        own = [part.new_empty(len(self._prompt_B), len(part), self._room, part.shape[-1]) for part in parts]
        self._layers.append(_Layer(*prompts, *own))

    def begin_token(self) -> None:
        self._length += 1
        if self._place is not None:
            self._place.fill_(self._length - 1)

    def fix_shapes(self, more_tokens: int) -> None:
        """Let the kernels that attend for this token serve so many more, as they are."""
        self._horizon, self._place = min(self._room, self._length + more_tokens), None
        if self._horizon > self._length:
            self._place = torch.full((1,), self._length - 1, device=self._device)
            # A weight of zero wouldn't hide a NaN in memory that was never written.
            for layer in self._layers:
                for part in _own_parts(layer, self._horizon):
                    part[: self.rows, :, self._length - 1 :] = 0

    def compact(self) -> None:
        """Free the places of the sequences and prompts that have left."""
        if len(self._layers[0].keys_BKND) == self.rows:
            return
        for index, layer in enumerate(self._layers):
            prompts = [part[: len(self._real_PS)].clone() for part in _prompt_parts(layer)]
            own = [part.new_empty(self.rows, *part.shape[1:]) for part in _own_parts(layer, self._room)]
            for part, old in zip(own, _own_parts(layer, self._length), strict=True):
                part[:, :, : self._length] = old[: self.rows]
            self._layers[index] = _Layer(*prompts, *own)

    def keep(self, kept: Ids) -> Ids:
        """Go on with these rising rows, and return them in the order that moves the fewest."""
        if len(kept) == self.rows:
            return kept
        rows = fill_gaps(kept)
        prompts = fill_gaps(np.unique(self._prompt_B[rows]))
        self._move(rows, [part for layer in self._layers for part in _own_parts(layer, self._length)])
        self._move(prompts, [part for layer in self._layers for part in _prompt_parts(layer)])
        new_place = np.empty(len(self._real_PS), dtype=np.int64)
        new_place[prompts] = np.arange(len(prompts))
        self._prompt_B, self._seat_B = new_place[self._prompt_B[rows]], self._seat_B[rows]
        self._real_PS = self._real_PS[prompts]
        self._seatings.clear()
        return rows

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
        softcap: float | None,
        sinks_H: Tensor | None,
    ) -> Tensor:
        """One new token for each sequence, as (B, heads, 1, D). The result is (B, 1, H, D)."""
        layer, length = self._layers[self.next_layer], self._length
        self.next_layer += 1
        rows, key_heads = key.shape[:2]
        if key_heads not in self._seatings:
            self._seatings[key_heads] = self._seat(key_heads, query.dtype)
        seating = self._seatings[key_heads]
        own = [part[:rows] for part in _own_parts(layer, self._horizon)]
        for part, new in zip(own, (key, value), strict=True):
            if self._place is None:
                part[:, :, -1:] = new
            else:
                part.index_copy_(2, self._place, new.to(part.dtype))
        oldest = max(0, length - window) if window else 0
        keys, values = (part[:, :, oldest:].flatten(0, 1) for part in own)
        prompt_length = self._real_PS.shape[1]
        first = min(prompt_length, max(0, prompt_length + length - window)) if window else 0
        prompt_keys, prompt_values = (
            part[: seating.prompts, :, first:].flatten(0, 1) for part in _prompt_parts(layer)
        )

        query = (query * scale).reshape(rows * key_heads, -1, query.shape[-1])
        scores = [_by_prompt(query, prompt_keys.mT, seating), torch.bmm(query, keys.mT)]
        if softcap:
            scores = [torch.tanh(part / softcap) * softcap for part in scores]
        scores[0] += seating.padding_bias[..., first:]
        if self._place is not None:
            for part, end in zip(scores, (0, self._horizon), strict=True):
                ages = self._place - torch.arange(end - part.shape[-1], end, device=self._device)
                part.masked_fill_((ages < 0) | (ages >= window) if window else ages < 0, -torch.inf)
        if sinks_H is not None:
            scores.append(sinks_H.to(query.dtype).view(key_heads, -1, 1).repeat(rows, 1, 1))
        prompt_weights, weights, *_ = (
            torch.cat(scores, -1).softmax(-1).split([part.shape[-1] for part in scores], -1)
        )
        output = torch.baddbmm(_by_prompt(prompt_weights, prompt_values, seating), weights, values)
        return output.view(rows, 1, -1, output.shape[-1])

    def _seat(self, key_heads: int, dtype: torch.dtype) -> _Seating:
        heads = self._prompt_B[:, None] * key_heads + np.arange(key_heads)
        from_grid = (heads * self._width + self._seat_B[:, None]).ravel()
        to_grid = np.zeros(len(self._real_PS) * key_heads * self._width, dtype=np.int64)
        to_grid[from_grid] = np.arange(len(from_grid))
        bias = np.where(self._real_PS[self._prompt_B.repeat(key_heads), None], 0, -np.inf).astype(np.float32)
        indices = (to_device(index, self._device) for index in (to_grid, from_grid))
        return _Seating(
            len(self._real_PS), next(indices), next(indices), to_device(bias, self._device).to(dtype)
        )

    def _move(self, order: Ids, tensors: list[Tensor]) -> None:
        places = np.flatnonzero(order != np.arange(len(order)))
        if len(places):
            targets, sources = to_device(places, self._device), to_device(order[places], self._device)
            for tensor in tensors:
                tensor[targets] = tensor[sources]


def fill_gaps(kept: Ids) -> Ids:
    """Those rising indices, ordered so that as many as possible stay where they are."""
    order = np.arange(len(kept))
    order[np.setdiff1d(order, kept)] = kept[kept >= len(kept)]
    return order


def _own_parts(layer: _Layer, length: int) -> tuple[Tensor, Tensor]:
    return layer.keys_BKND[:, :, :length], layer.values_BKND[:, :, :length]


def _prompt_parts(layer: _Layer) -> tuple[Tensor, Tensor]:
    return layer.prompt_keys_PKSD, layer.prompt_values_PKSD


def _by_prompt(left: Tensor, right: Tensor, seating: _Seating) -> Tensor:
    """Multiply each sequence's matrix, (B·K, G, X), by its prompt's, (P·K, X, Y)."""
    seats, group = len(seating.to_grid), left.shape[1]
    grid = left.index_select(0, seating.to_grid).view(len(right), seats // len(right) * group, left.shape[2])
    return torch.bmm(grid, right).view(seats, group, right.shape[2]).index_select(0, seating.from_grid)


def shared_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    shared_caches: Sequence[SharedCache],
    **options: Any,
) -> tuple[Tensor, None]:
    if "attention_layout" in options:
        newest = shared_caches[-1]
        if newest.pasts:
            query, key, value = newest.with_pasts(query, key, value)
        newest.store_prompts(key, value)
        output, _ = packed_attention(module, query, key, value, attention_mask, **options)
        return output[:, newest.fresh_T] if newest.pasts else output, None
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    traits = options.get("sliding_window"), options.get("softcap"), options.get("s_aux")
    if len(shared_caches) == 1:
        return shared_caches[0].attend(query, key, value, scale, *traits), None
    queries, keys, values = (
        each.split([cache.rows for cache in shared_caches]) for each in (query, key, value)
    )
    parts = zip(shared_caches, queries, keys, values, strict=True)
    return torch.cat([cache.attend(q, k, v, scale, *traits) for cache, q, k, v in parts]), None


AttentionInterface.register(SHARED_ATTENTION, shared_attention)
