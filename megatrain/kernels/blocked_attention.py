"""Attention over packed segments as matrix products on blocks of queries.

This is the fallback on any device, for all that the kernels can't take. Backward recomputes each block's
weights, so memory is linear in length. It is a custom operator so that a compiled block has one graph for
every arrangement of documents.

Shapes: T tokens, H query heads, K key heads, G = H / K, D head size; Q and S are a block's queries and keys.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

QUERY_BLOCK = 128


@torch.library.custom_op("megatrain::blocked_attention", mutates_args=())
def blocked_attention(
    query_THD: Tensor,
    key_TKD: Tensor,
    value_TKD: Tensor,
    segments: Tensor,
    scale: float,
    window: int,
    softcap: float,
    dropout: float,
    seed: Tensor | None,
    sinks_H: Tensor | None,
) -> Tensor:
    """`segments` has a `Segment` in each row and is on the host. A `window` or `softcap` of 0 means none.

    A sink is one more score in each softmax of its head, with no value.
    """
    query = _by_key_head(query_THD, key_TKD.shape[1])
    output = query.new_empty(*query.shape[:-1], value_TKD.shape[-1])
    scores = _Scores(scale, window, softcap, dropout, seed, sinks_H, query)
    for start, end, prefix_start, prefix_end in segments.tolist():
        key, value = (_visible(part, start, end, prefix_start, prefix_end) for part in (key_TKD, value_TKD))
        for queries, keys in _blocks(start, end, prefix_end - prefix_start, window):
            weights, *_ = scores.weights(query[:, queries].flatten(1, 2), key[:, keys])
            if dropout:
                weights *= scores.dropout_mask(weights)
            output[:, queries] = torch.bmm(weights, value[:, keys]).unflatten(1, (-1, query.shape[2]))
    return _by_token(output)


@torch.library.custom_op("megatrain::blocked_attention_backward", mutates_args=())
def _blocked_attention_backward(
    grad_THD: Tensor,
    query_THD: Tensor,
    key_TKD: Tensor,
    value_TKD: Tensor,
    segments: Tensor,
    scale: float,
    window: int,
    softcap: float,
    dropout: float,
    seed: Tensor | None,
    sinks_H: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    query, grad = (_by_key_head(part, key_TKD.shape[1]) for part in (query_THD, grad_THD))
    grad_query = torch.empty_like(query)
    grad_key_TKD, grad_value_TKD = (
        part.new_zeros(part.shape, dtype=torch.float32) for part in (key_TKD, value_TKD)
    )
    grad_sinks_KG = query.new_zeros(len(query), query.shape[2], dtype=torch.float32)
    scores = _Scores(scale, window, softcap, dropout, seed, sinks_H, query)
    for start, end, prefix_start, prefix_end in segments.tolist():
        key, value = (_visible(part, start, end, prefix_start, prefix_end) for part in (key_TKD, value_TKD))
        grad_key, grad_value = (torch.zeros_like(part, dtype=torch.float32) for part in (key, value))
        prefix = prefix_end - prefix_start
        for queries, keys in _blocks(start, end, prefix, window):
            query_KQD, grad_KQD = query[:, queries].flatten(1, 2), grad[:, queries].flatten(1, 2)
            weights, capped, sunk_KQ = scores.weights(query_KQD, key[:, keys])
            grad_weights, kept = torch.bmm(grad_KQD, value[:, keys].mT), weights
            if dropout:
                mask = scores.dropout_mask(weights)
                grad_weights, kept = grad_weights * mask, weights * mask
            grad_scores = torch._softmax_backward_data(grad_weights, weights, -1, weights.dtype)
            if sunk_KQ is not None:
                by_query_KQ = sunk_KQ * (weights * grad_weights).sum(-1, dtype=torch.float32)
                grad_sinks_KG -= by_query_KQ.unflatten(1, (-1, query.shape[2])).sum(1)
            if capped is not None:
                grad_scores *= 1 - capped.square()
            grad_value[:, keys] += torch.bmm(kept.mT, grad_KQD)
            grad_key[:, keys] += torch.bmm(grad_scores.mT, query_KQD)
            grad_query[:, queries] = torch.bmm(grad_scores, key[:, keys]).unflatten(1, (-1, query.shape[2]))
        for total, part in ((grad_key_TKD, grad_key), (grad_value_TKD, grad_value)):
            total[prefix_start:prefix_end] += part[:, :prefix].transpose(0, 1)
            total[start:end] += part[:, prefix:].transpose(0, 1)
    grad_key_TKD, grad_value_TKD = grad_key_TKD.mul_(scale).to(query.dtype), grad_value_TKD.to(query.dtype)
    return _by_token(grad_query).mul_(scale), grad_key_TKD, grad_value_TKD, grad_sinks_KG.flatten()


class _Scores:
    def __init__(
        self,
        scale: float,
        window: int,
        softcap: float,
        dropout: float,
        seed: Tensor | None,
        sinks_H: Tensor | None,
        query_KTGD: Tensor,
    ) -> None:
        self._scale, self._window, self._softcap, self._dropout = scale, window, softcap, dropout
        self._group = query_KTGD.shape[2]
        self._sinks_KG = None if sinks_H is None else sinks_H.float().view(-1, self._group)
        self._generator = None if seed is None else torch.Generator(query_KTGD.device).manual_seed(int(seed))

    def weights(self, query_KQD: Tensor, key_KSD: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The softmax, the soft cap's tanh and the sinks' share. The last query sees the last key."""
        alpha = self._scale / (self._softcap or 1)
        scores = torch.baddbmm(query_KQD.new_empty(()), query_KQD, key_KSD.mT, beta=0, alpha=alpha)
        capped = None
        if self._softcap:
            capped = scores.tanh_()
            scores = capped * self._softcap
        queries, keys = scores.shape[1] // self._group, scores.shape[2]
        future, past = _edge_biases(self._group, scores.dtype, scores.device)
        scores[..., keys - queries :] += future[: scores.shape[1], :queries]
        if self._window and keys > self._window:
            hidden = keys - self._window  # keys that the last query no longer sees
            scores[..., :hidden] += past[: scores.shape[1], queries - 1 - hidden : queries - 1]
        if self._sinks_KG is None:
            return scores.softmax(-1), capped, None
        lead_KQ = scores.float().logsumexp(-1) - self._sinks_KG.repeat(1, queries)
        return scores.softmax(-1).mul_(lead_KQ.sigmoid()[..., None]), capped, (-lead_KQ).sigmoid()

    def dropout_mask(self, weights: Tensor) -> Tensor:
        keep = 1 - self._dropout
        return torch.empty_like(weights).bernoulli_(keep, generator=self._generator).div_(keep)


@lru_cache
def _edge_biases(group: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    blocked = torch.full((QUERY_BLOCK, QUERY_BLOCK), -torch.inf, dtype=dtype, device=device)
    return blocked.triu(1).repeat_interleave(group, 0), blocked.tril(-1).repeat_interleave(group, 0)


def _blocks(start: int, end: int, prefix: int, window: int) -> Iterator[tuple[slice, slice]]:
    """Each block's queries among all tokens, and its keys among those that the segment sees."""
    for first in range(start, end, QUERY_BLOCK):
        last = min(first + QUERY_BLOCK, end)
        oldest = max(0, first - start + prefix - window + 1) if window else 0
        yield slice(first, last), slice(oldest, last - start + prefix)


def _visible(part_TKD: Tensor, start: int, end: int, prefix_start: int, prefix_end: int) -> Tensor:
    by_head = part_TKD.transpose(0, 1)
    return torch.cat([by_head[:, prefix_start:prefix_end], by_head[:, start:end]], dim=1)


def _by_key_head(part_THD: Tensor, key_heads: int) -> Tensor:
    """The result is K, T, G, D: the heads that share a key become rows of one matrix product."""
    return part_THD.unflatten(1, (key_heads, -1)).transpose(0, 1).contiguous()


def _by_token(part_KTGD: Tensor) -> Tensor:
    return part_KTGD.transpose(0, 1).flatten(1, 2).contiguous()


@blocked_attention.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    return query.new_empty(*query.shape[:-1], value.shape[-1])


@_blocked_attention_backward.register_fake
def _(grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, ...]:
    by_head = query.new_empty(query.shape[1], dtype=torch.float32)
    return query.new_empty(query.shape), key.new_empty(key.shape), value.new_empty(value.shape), by_head


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4], *inputs[-2:])
    ctx.options = inputs[4:-2]


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    *tensors, seed, sinks = ctx.saved_tensors
    *gradients, grad_sinks = _blocked_attention_backward(grad, *tensors, *ctx.options, seed, sinks)
    return *gradients, *[None] * 6, None if sinks is None else grad_sinks.to(sinks.dtype)


blocked_attention.register_autograd(_differentiate, setup_context=_save)
