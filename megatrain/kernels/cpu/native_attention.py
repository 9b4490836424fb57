"""Our attention kernels for x86 CPUs, built on first use where there is a C++ compiler.

Shapes: T tokens, H query heads, K key heads, D head size.
"""

import ctypes
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatrain.kernels.cpu.build import load_native

_FLAGS = ["-fopenmp", "-fno-strict-aliasing", "-mfma"]
_BF16_FLAGS = [f"-mavx512{name}" for name in ("f", "bw", "dq", "vl", "bf16")]
_FP32_FLAGS = {"AVX2": ["-mavx2"], "AVX512": ["-mavx512f", "-mavx512dq"]}
_SIZES = ("tokens", "heads", "key_heads", "head_size", "window", "segment_count", "threads")
_TENSORS = (
    "segments",
    "query",
    "key",
    "value",
    "output",
    "log_sums",
    "grad_output",
    "grad_query",
    "grad_key",
    "grad_value",
)


class _Problem(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in _SIZES),
        ("scale", ctypes.c_float),
        *((name, ctypes.c_void_p) for name in _TENSORS),
    )


def native_source(dtype: torch.dtype) -> tuple[Path, list[str]] | None:
    """The file for this processor and type, and the compiler's flags."""
    if dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported():
        return Path(__file__).with_name("attention_bf16.cpp"), _FLAGS + _BF16_FLAGS
    if dtype == torch.float32 and (flags := _FP32_FLAGS.get(torch.backends.cpu.get_cpu_capability())):
        return Path(__file__).with_name("attention_fp32.cpp"), _FLAGS + flags
    return None


@cache
def native_library(dtype: torch.dtype) -> ctypes.CDLL:
    if not (source := native_source(dtype)) or not (library := load_native(*source)):
        raise RuntimeError(f"it can't be built for {dtype}")
    return library


def _run(scale: float, window: int, *tensors: Tensor) -> None:
    """The tensors come in the order of `_TENSORS`; those for backward make it run backward."""
    library, dense = native_library(tensors[1].dtype), [tensor.contiguous() for tensor in tensors]
    segments, query, key, *_ = dense
    tokens, heads, head_size = query.shape
    sizes = (tokens, heads, key.shape[1], head_size, window, len(segments), torch.get_num_threads())
    problem = _Problem(*sizes, scale, *(tensor.data_ptr() for tensor in dense))
    library.attention(ctypes.byref(problem), ctypes.c_bool(len(dense) == len(_TENSORS)))


def _new_outputs(query_THD: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    tokens, heads, _size = query_THD.shape
    return query_THD.new_empty(query_THD.shape), query_THD.new_empty(heads, tokens, dtype=torch.float32)


@torch.library.custom_op("megatrain::native_attention", mutates_args=())
def native_attention(
    query_THD: Tensor, key_TKD: Tensor, value_TKD: Tensor, segments: Tensor, scale: float, window: int
) -> tuple[Tensor, Tensor]:
    """The output, and what backward needs. Segments that share a prefix must directly follow it."""
    outputs = _new_outputs(query_THD)
    _run(scale, window, segments, query_THD, key_TKD, value_TKD, *outputs)
    return outputs


@torch.library.custom_op("megatrain::native_attention_backward", mutates_args=())
def _native_attention_backward(
    saved: list[Tensor], grad_THD: Tensor, scale: float, window: int
) -> list[Tensor]:
    gradients = _new_gradients(saved, grad_THD)
    _run(scale, window, *saved, grad_THD, *gradients)
    return gradients


def _new_gradients(saved: list[Tensor], grad_THD: Tensor, *_: Any) -> list[Tensor]:
    return [
        grad_THD.new_empty(grad_THD.shape, dtype=dtype)
        for dtype in (grad_THD.dtype, torch.float32, torch.float32)
    ]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    query, key, value, segments, *ctx.options = inputs
    ctx.save_for_backward(segments, query, key, value, *output)
    ctx.key_heads = key.shape[1]


def _differentiate(ctx: Any, grad_THD: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    by_query, *by_head = _native_attention_backward(list(ctx.saved_tensors), grad_THD, *ctx.options)
    shared = (part.unflatten(1, (ctx.key_heads, -1)).sum(2).to(by_query.dtype) for part in by_head)
    return by_query, *shared, None, None, None


native_attention.register_fake(_new_outputs)
_native_attention_backward.register_fake(_new_gradients)
native_attention.register_autograd(_differentiate, setup_context=_save)
