"""Every use of the attention libraries' private names: each one's forward and backward pass on ragged input.

They are called directly. PyTorch's own switch between FlashAttention's versions holds for the whole process,
and its adapter doesn't fit current releases of FlashAttention 4.

Shapes: T queries, S keys, H query heads, K key heads, D head size. A forward pass returns the output
(T, H, D) and the log of each softmax's sum (H, T). A sequence's last query sees its last key.
"""

import importlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

_aten = torch.ops.aten
# cuDNN makes a plan for each new shape, so sizes are rounded up to these.
_CUDNN_TOKENS, _CUDNN_SEQUENCES = 1024, 8
_CUDNN_MOST_PADDING = 8
_MASKED_QUERIES = 256


@dataclass(frozen=True)
class Call:
    """A kernel's arguments, apart from the tensors that it differentiates."""

    query_starts: Tensor
    """Each sequence's start, and the last one's end."""
    key_starts: Tensor
    lengths: NDArray[np.int32]
    """Each sequence's queries in the first row, and its keys in the second."""
    scale: float
    window: int
    softcap: float

    @property
    def longest(self) -> list[int]:
        # For one query, FlashAttention takes a path that is only for decoding.
        return self.lengths.max(1).clip(min=2).tolist()

    @property
    def ragged(self) -> tuple[Any, ...]:
        return self.query_starts, self.key_starts, *self.longest

    def flash_options(self, no_limit: int | None) -> dict[str, Any]:
        names = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")
        return dict(zip(names, self.ragged, strict=True)) | {
            "softmax_scale": self.scale,
            "softcap": self.softcap,
            "window_size_left": self.window - 1 if self.window else no_limit,
            "window_size_right": 0,
        }


class Library(NamedTuple):
    forward: Callable[..., Sequence[Tensor]]
    """Takes the call, query, key and value."""
    backward: Callable[..., Sequence[Tensor]]
    """Takes the call, the output's gradient, query, key, value, and both results of the forward pass."""


def _flash2_options(call: Call) -> dict[str, Any]:
    return {"scale": call.scale, "window_size_left": call.window - 1, "window_size_right": 0}


def _flash2(call: Call, *inputs: Tensor) -> Sequence[Tensor]:
    options = _flash2_options(call)
    return _aten._flash_attention_forward(*inputs, *call.ragged, 0.0, not call.window, False, **options)[:2]


def _flash2_backward(call: Call, *tensors: Tensor) -> Sequence[Tensor]:
    no_dropout = tensors[0].new_empty(2, dtype=torch.uint64), tensors[0].new_empty(0)
    return _aten._flash_attention_backward(
        *tensors, *call.ragged, 0.0, not call.window, *no_dropout, **_flash2_options(call)
    )


def _flash3(call: Call, *inputs: Tensor) -> Sequence[Tensor]:
    library = importlib.import_module("flash_attn_interface")
    return library._flash_attn_forward(*inputs, causal=not call.window, **call.flash_options(-1))[:2]


def _flash3_backward(call: Call, *tensors: Tensor) -> Sequence[Tensor]:
    dq, dk, dv = (each.new_empty(each.shape) for each in tensors[1:4])
    importlib.import_module("flash_attn_interface")._flash_attn_backward(
        *tensors, dq=dq, dk=dk, dv=dv, is_causal=not call.window, **call.flash_options(-1)
    )
    return dq, dk, dv


def _flash4(call: Call, *inputs: Tensor) -> Sequence[Tensor]:
    library = importlib.import_module("flash_attn.cute.interface")
    options = call.flash_options(None) | {"softcap": call.softcap or None}
    return library._flash_attn_fwd(*inputs, causal=not call.window, return_lse=True, **options)[:2]


def _flash4_backward(call: Call, grad: Tensor, *tensors: Tensor) -> Sequence[Tensor]:
    *inputs, output, log_sums = tensors
    return importlib.import_module("flash_attn.cute.interface")._flash_attn_bwd(
        *inputs, output, grad, log_sums, causal=not call.window, **call.flash_options(None)
    )


def _cudnn_sizes(call: Call, tokens: int) -> tuple[int, tuple[Any, ...]] | None:
    """The tokens to add and the rounded `ragged`; or None where FlashAttention 2 has to stand in."""
    count, longest = call.lengths.shape[1], 1 << (max(call.longest[0], 128) - 1).bit_length()
    more_tokens, more_sequences = -tokens % _CUDNN_TOKENS, -count % _CUDNN_SEQUENCES
    # Its backward pass may take memory as for sequences that are all as long as the longest.
    is_too_ragged = (count + more_sequences) * longest > _CUDNN_MOST_PADDING * (tokens + more_tokens)
    if call.window or (call.lengths[0] != call.lengths[1]).any() or is_too_ragged:
        return None
    starts = F.pad(call.query_starts, (0, more_sequences), value=tokens)
    return more_tokens, (starts, starts, longest, longest)


def _padded(tensors: Sequence[Tensor], tokens: int) -> list[Tensor]:
    return [F.pad(each, (0, 0, 0, 0, 0, tokens)) if tokens else each.contiguous() for each in tensors]


def _cudnn(call: Call, *inputs: Tensor) -> Sequence[Tensor]:
    if not (sizes := _cudnn_sizes(call, tokens := len(inputs[0]))):
        return _flash2(call, *inputs)
    output, log_sums, *_ = _aten._cudnn_attention_forward(
        *_padded(inputs, sizes[0]), None, *sizes[1], True, 0.0, True, False, scale=call.scale
    )
    return output[:tokens], log_sums[:, :tokens]


def _cudnn_backward(call: Call, *tensors: Tensor) -> Sequence[Tensor]:
    if not (sizes := _cudnn_sizes(call, tokens := len(tensors[0]))):
        return _flash2_backward(call, *tensors)
    padded = *_padded(tensors[:-1], sizes[0]), F.pad(tensors[-1], (0, sizes[0]))
    seed = tensors[0].new_empty((), dtype=torch.int64)
    gradients = _aten._cudnn_attention_backward(
        *padded, seed, seed, None, *sizes[1], 0.0, True, scale=call.scale
    )
    return [each[:tokens] for each in gradients]


class _Batch(NamedTuple):
    """Sequences of one length, or some queries of one sequence with their mask."""

    queries: slice
    keys: slice
    size: int = 1
    mask: Tensor | None = None

    def of(self, *tensors: Tensor, keys: bool = False) -> list[Tensor]:
        """Views of shape (size, H, length, ...)."""
        tokens = self.keys if keys else self.queries
        return [each[tokens].unflatten(0, (self.size, -1)).transpose(1, 2) for each in tensors]


def _batches(call: Call, dtype: torch.dtype) -> Iterator[_Batch]:
    query = key = 0
    for (queries, keys), equals in groupby(call.lengths.T.tolist()):
        count = len(list(equals))
        if queries == keys and not 0 < call.window < keys:
            yield _Batch(slice(query, query + count * queries), slice(key, key + count * keys), count)
            query, key = query + count * queries, key + count * keys
            continue
        for _ in range(count):
            for first in range(0, queries, _MASKED_QUERIES):
                rows, own = min(_MASKED_QUERIES, queries - first), keys - queries + first
                oldest = max(0, own - call.window + 1) if call.window else 0
                hidden = torch.full((rows, own + rows - oldest), -torch.inf, dtype=dtype)
                mask = hidden.triu(own - oldest + 1) + hidden.tril(own - oldest - (call.window or keys))
                yield _Batch(
                    slice(query + first, query + first + rows), slice(key + oldest, key + own + rows), 1, mask
                )
            query, key = query + queries, key + keys


def _sdpa(call: Call, query: Tensor, key: Tensor, value: Tensor) -> Sequence[Tensor]:
    output, log_sums = query.new_empty(query.shape), query.new_empty(query.shape[1::-1], dtype=torch.float32)
    for batch in _batches(call, query.dtype):
        inputs = *batch.of(query), *batch.of(key, value, keys=True)
        results = _aten._scaled_dot_product_flash_attention_for_cpu(
            *inputs, 0.0, batch.mask is None, attn_mask=batch.mask, scale=call.scale
        )
        for whole, part in zip(batch.of(output, log_sums.T), results, strict=True):
            whole.copy_(part)
    return output, log_sums


def _sdpa_backward(call: Call, *tensors: Tensor) -> Sequence[Tensor]:
    grad, query, key, value, output, log_sums = tensors
    group = query.shape[1] // key.shape[1]
    totals = [torch.zeros(each.shape, dtype=torch.float32) for each in (key, value)]
    grad_query = query.new_empty(query.shape)
    for batch in _batches(call, query.dtype):
        inputs = batch.of(key, value, keys=True)
        # Its threads divide the key heads, so where those are too few each query head gets a copy.
        copies = group if batch.size * key.shape[1] % torch.get_num_threads() else 1
        inputs = [each.repeat_interleave(copies, 1) for each in inputs] if copies > 1 else inputs
        inputs = [*batch.of(grad, query), *inputs, *batch.of(output, log_sums.T)]
        by_query, *by_key = _aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *inputs, 0.0, batch.mask is None, attn_mask=batch.mask, scale=call.scale
        )
        batch.of(grad_query)[0].copy_(by_query)
        for total, part in zip(batch.of(*totals, keys=True), by_key, strict=True):
            total += part.unflatten(1, (-1, copies)).sum(2, dtype=torch.float32) if copies > 1 else part
    return grad_query, *totals


LIBRARIES = {
    "flash4": Library(_flash4, _flash4_backward),
    "flash3": Library(_flash3, _flash3_backward),
    "cudnn": Library(_cudnn, _cudnn_backward),
    "flash2": Library(_flash2, _flash2_backward),
    "sdpa": Library(_sdpa, _sdpa_backward),
}
