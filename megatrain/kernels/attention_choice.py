"""Packed attention as an operation: which kernels can serve a run, and the example that they are tried on."""

import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from megatrain.kernels.attention import (
    KERNELS,
    AttentionLayout,
    attention_layout,
    fits_kernels,
    packed_attention,
)
from megatrain.kernels.choice import package_version
from megatrain.kernels.cpu.build import has_compiler
from megatrain.kernels.cpu.native_attention import native_source
from megatrain.kernels.packing import Group, Packed, pack_groups
from megatrain.kernels.trials import Kernel, Operation, Unavailable

_EXAMPLE_TOKENS = {"cpu": 2048, "cuda": 16384}
_FLOPS_WORTH_TIMING = {"cpu": 1e9, "cuda": 1e10}
_FLASH3 = (
    "pip install --no-build-isolation 'git+https://github.com/Dao-AILab/flash-attention#subdirectory=hopper'"
)
# Asking PyTorch for cuDNN's version raises where that is the wrong one, which most kernels don't mind.
_CUDNN = ("nvidia-cudnn-cu12", "nvidia-cudnn-cu13")
_FLASH4 = "pip install 'megatrain[flash4]'"


class Layer(NamedTuple):
    """One rank's share of a kind of attention layer."""

    heads: int
    key_heads: int
    head_size: int
    window: int = 0


@dataclass(frozen=True)
class Workload:
    layers: Sequence[Layer]
    length: int
    """The tokens in a row."""
    softcap: float = 0.0
    sinks: bool = False
    shares_prompts: bool = False
    whole_rows: bool = False
    """Each row is one sequence of that length."""

    def __str__(self) -> str:
        layers = [
            f"{heads}/{key_heads} heads of {size}" + (f" in a window of {window}" if window else "")
            for heads, key_heads, size, window in self.layers
        ]
        traits = [name.replace("_", " ") for name, value in list(vars(self).items())[2:] if value]
        return ", ".join([*layers, f"{self.length} tokens", *traits])


def attention_operation(
    work: Workload, device: torch.device, dtype: torch.dtype, compiled: bool
) -> Operation:
    typical = _typical(work, _EXAMPLE_TOKENS[device.type])
    # Any run may meet these in an evaluation: a shared prompt, and sequences of one token.
    unusual = [(7, [1, 12]), (1, [0])]
    cases = [(rows, layer) for layer in work.layers for rows in (typical, unusual)]
    scores = sum((prompt + answer) ** 2 for prompt, answers in typical for answer in answers) / 2
    flops = 14 * scores * sum(layer.heads * layer.head_size for layer in work.layers)

    def inputs(rows: _Rows, layer: Layer) -> list[Tensor]:
        tokens = sum(prompt + sum(answers) for prompt, answers in rows)
        shapes = [(1, tokens, heads, layer.head_size) for heads in (layer.heads, *[layer.key_heads] * 2)]
        tensors = [torch.randn(shape, device=device, dtype=dtype).transpose(1, 2) for shape in shapes]
        sinks = [torch.randn(layer.heads, device=device, dtype=dtype)] if work.sinks else []
        return [each.requires_grad_() for each in (*tensors, *sinks)]

    def candidate(kernel: str) -> Kernel:
        layouts: list[AttentionLayout] = []

        def attend(*arguments: list[Tensor]) -> list[Any]:
            if not layouts:  # A run makes them once for all its layers, so they aren't timed.
                layouts.extend(
                    [attention_layout(_packed(rows, device), kernel, each.window) for rows, each in cases]
                )
            outputs = []
            for (query, key, value, *sinks), layout, (_, layer) in zip(
                arguments, layouts, cases, strict=True
            ):
                # A cap that random scores reach, so that a kernel which ignores it differs.
                options: dict[str, Any] = {"softcap": min(work.softcap, 2.0), "sliding_window": layer.window}
                options |= {"attention_layout": layout, "s_aux": sinks[0] if sinks else None}
                outputs.append(packed_attention(None, query, key, value, None, **options)[0])
            return outputs

        return attend

    return Operation(
        "attention",
        {name: _obstacle(name, work, device, dtype) or candidate(name) for name in KERNELS},
        reference=candidate("plain"),
        example=lambda: [inputs(*case) for case in cases],
        shapes=f"{work}, {str(dtype).removeprefix('torch.')}",
        dtype=dtype,
        is_small=flops < _FLOPS_WORTH_TIMING[device.type],
        compiled=compiled,
        libraries=("flash-attn-3", "flash-attn-4", "nvidia-cutlass-dsl", "triton", *_CUDNN),
    )


def _obstacle(name: str, work: Workload, device: torch.device, dtype: torch.dtype) -> Unavailable | None:
    if name == "plain":
        return None
    on_cpu = name in ("native", "sdpa")
    if on_cpu != (device.type == "cpu"):
        return Unavailable(f"needs a {'CPU' if on_cpu else 'GPU'}")
    if not any(fits_kernels(layer.head_size) for layer in work.layers):
        return Unavailable("needs a head size that is a multiple of 16, up to 256")
    if work.softcap and not KERNELS[name].has_softcap:
        return Unavailable("has no soft cap")
    if name == "native":
        if work.sinks or not native_source(dtype):
            return Unavailable(
                "has no sinks" if work.sinks else "isn't written for this processor and precision"
            )
        return None if has_compiler() else Unavailable("needs a C++ compiler", "apt install g++")
    return None if on_cpu else _gpu_obstacle(name, work, torch.cuda.get_device_capability(device)[0], dtype)


def _gpu_obstacle(name: str, work: Workload, generation: int, dtype: torch.dtype) -> Unavailable | None:
    if dtype == torch.float32 or generation < 8:
        return Unavailable("needs 16-bit precision on an Ampere GPU or later")
    if name == "flash3" and generation != 9:
        return Unavailable("needs a Hopper GPU")
    if name in ("flash4", "cudnn", "cudnn_dense") and generation < 9:
        return Unavailable("needs a Hopper GPU or later")
    if name == "flash3" and not importlib.util.find_spec("flash_attn_interface"):
        return Unavailable("isn't installed", _FLASH3)
    if name == "flash4" and not package_version("flash-attn-4"):
        return Unavailable("isn't installed", _FLASH4)
    if name == "cudnn_dense" and not (work.whole_rows and work.length % 512 == 0):
        return Unavailable("needs rows that are one sequence each, of a multiple of 512 tokens")
    has_only_windows = all(0 < layer.window < work.length for layer in work.layers)
    if name.startswith("cudnn") and (work.shares_prompts or has_only_windows):
        return Unavailable("takes neither shared prompts nor sliding windows")
    if name == "flex" and not (work.softcap or work.shares_prompts):
        return Unavailable("is only for soft caps and shared prompts")
    return None


_Rows = Sequence[tuple[int, Sequence[int]]]
"""The length of each prompt, and of its answers. A document is a prompt with one empty answer."""


def _typical(work: Workload, most_tokens: int) -> _Rows:
    length = min(max(work.length, 16), most_tokens)
    rows: _Rows = [(length // 2, [length // 2, length // 4 + 1])]
    if not work.shares_prompts:
        cut = [length] if work.whole_rows else [length // 2 + 1, length // 4, length // 4 - 1]
        rows = [(each, [0]) for each in (length, *cut)]
    return [*rows] * min(8, max(1, most_tokens // (2 * length)))


def _packed(rows: _Rows, device: torch.device) -> Packed:
    groups = [
        Group(np.zeros(prompt, np.int64), [np.zeros(n, np.int64) for n in each]) for prompt, each in rows
    ]
    packed = pack_groups(groups, device, share_prompts=True)
    packed.segments[:] = [each for each in packed.segments if each.end > each.start]
    return packed
