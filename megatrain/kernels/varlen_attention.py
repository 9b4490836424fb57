"""Attention by a library's kernel for sequences of varying length, with shared prompts and sinks added to it.

An answer to a shared prompt becomes a sequence whose keys are the prompt's and then its own. Those copies
exist only during a call. It is a custom operator so that a compiled block has one graph for all batches.

Shapes: T tokens, S keys with those copies, H query heads, K key heads, D head size.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from megatrain.kernels.attention_internals import LIBRARIES, Call
from megatrain.kernels.packing import Packed, to_device, varying


class Sequences(NamedTuple):
    query_starts: Tensor
    key_starts: Tensor
    host_starts: Tensor
    """Both of those as columns, to be read without waiting for the device."""
    keys_S: Tensor | None
    """The token that each key is a copy of, if a prompt is shared."""

    @classmethod
    def of(cls, packed: Packed) -> "Sequences":
        device, (start, end, prefix_start, prefix_end) = (
            packed.input_ids_T.device,
            np.array(packed.segments).T,
        )
        lengths = np.stack([end - start, end - start + prefix_end - prefix_start], 1)[end > start]
        starts = np.pad(lengths.cumsum(0), ((1, 0), (0, 0))).astype(np.int32)
        on_host, by_query = varying(torch.tensor(starts)), varying(to_device(starts[:, 0].copy(), device))
        if not prefix_end.any():
            return cls(by_query, by_query, on_host, None)
        keys = [
            np.r_[slice(*each[2:]), slice(*each[:2])] for each in packed.segments if each.end > each.start
        ]
        by_key, keys_S = (
            varying(to_device(each, device)) for each in (starts[:, 1].copy(), np.concatenate(keys))
        )
        return cls(by_query, by_key, on_host, keys_S)


@torch.library.custom_op("megatrain::varlen_attention", mutates_args=())
def varlen_attention(
    query_THD: Tensor,
    key_TKD: Tensor,
    value_TKD: Tensor,
    sinks_H: Tensor | None,
    query_starts: Tensor,
    key_starts: Tensor,
    host_starts: Tensor,
    keys_S: Tensor | None,
    library: str,
    scale: float,
    window: int,
    softcap: float,
) -> tuple[Tensor, Tensor]:
    """Returns the output, and the log of each softmax's sum for the backward pass."""
    call = _call(query_starts, key_starts, host_starts, scale, window, softcap)
    output_THD, log_sums_HT = LIBRARIES[library].forward(
        call, *_inputs(query_THD, key_TKD, value_TKD, keys_S)
    )
    if sinks_H is not None:
        # A sink is a key with no value. Given these two results, the kernel's own backward pass is right.
        with_sinks_HT = torch.logaddexp(log_sums_HT, sinks_H.float()[:, None])
        output_THD.mul_((log_sums_HT - with_sinks_HT).exp().T.unsqueeze(2))
        log_sums_HT = with_sinks_HT
    return output_THD.contiguous(), log_sums_HT.contiguous()


@torch.library.custom_op("megatrain::varlen_attention_backward", mutates_args=())
def _backward(
    tensors: list[Tensor],
    query_starts: Tensor,
    key_starts: Tensor,
    host_starts: Tensor,
    keys_S: Tensor | None,
    library: str,
    scale: float,
    window: int,
    softcap: float,
) -> list[Tensor]:
    grad, query, key, value, *results = tensors
    call = _call(query_starts, key_starts, host_starts, scale, window, softcap)
    inputs = _inputs(query, key, value, keys_S)
    by_query, *by_key = LIBRARIES[library].backward(call, grad.contiguous(), *inputs, *results)
    if keys_S is not None:
        by_key = [
            key.new_zeros(key.shape, dtype=torch.float32).index_add_(0, keys_S, each.float())
            for each in by_key
        ]
    return [each.to(query.dtype).contiguous() for each in (by_query, *by_key)]


def _call(
    queries: Tensor, keys: Tensor, host_starts: Tensor, scale: float, window: int, softcap: float
) -> Call:
    lengths = np.diff(host_starts.tolist(), axis=0).T
    return Call(queries, keys, lengths, scale, window if window < lengths.max() else 0, softcap)


def _inputs(query: Tensor, key: Tensor, value: Tensor, keys_S: Tensor | None) -> list[Tensor]:
    if keys_S is not None:
        key, value = key.index_select(0, keys_S), value.index_select(0, keys_S)
    return [each if each.stride(-1) == 1 else each.contiguous() for each in (query, key, value)]


@varlen_attention.register_fake
def _(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), query.new_empty(query.shape[1::-1], dtype=torch.float32)


@_backward.register_fake
def _(tensors: list[Tensor], *_: Any) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in tensors[1:4]]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:8])
    ctx.options = inputs[8:]


def _differentiate(ctx: Any, grad_THD: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    output_THD, log_sums_HT, query, key, value, sinks_H, *sequences = ctx.saved_tensors
    gradients = _backward([grad_THD, query, key, value, output_THD, log_sums_HT], *sequences, *ctx.options)
    by_sink_H = None
    if sinks_H is not None:
        shares_HT = (sinks_H.float()[:, None] - log_sums_HT).exp()
        by_sink_H = -(shares_HT * (grad_THD.float() * output_THD).sum(2).T).sum(1).to(sinks_H.dtype)
    return *gradients, by_sink_H, *[None] * 8


varlen_attention.register_autograd(_differentiate, setup_context=_save)
