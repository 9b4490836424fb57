"""How long an operator's kernels take on an H100, from its arithmetic or from the memory that it moves."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

# Two thirds of the peak in bf16, FlashAttention 3 forward and backward, and five sixths of the peak.
MATMUL_FLOPS_PER_S, ATTENTION_FLOPS_PER_S, MEMORY_BYTES_PER_S = 650e12, 450e12, 2.8e12
KERNEL_S, LAUNCH_S = 2e-6, 5e-6
"""The least that a kernel takes on the device, and what the host takes to launch one."""

# The place of the left factor among the arguments.
_MATMULS = {"mm": 0, "bmm": 0, "_grouped_mm": 0, "_scaled_mm": 0, "addmm": 1, "addmm_": 1, "baddbmm": 1}
_READING_SOME = ("embedding", "index", "index_select", "gather")
_WITHOUT_KERNEL = ("empty", "new_empty", "_unsafe_view", "set_", "resize", "record_stream", "unsafe_split")


def has_kernel(operator: Any) -> bool:
    is_hint = operator.namespace in ("profiler", "prim", "inductor")
    return not (is_hint or operator.is_view or operator._opname.startswith(_WITHOUT_KERNEL))


def kernel_s(operator: Any, args: Any, kwargs: Any, result: Any) -> tuple[float, bool]:
    """The seconds, and whether they are a matmul's or attention's, which no compiler can fuse away."""
    name = operator._opname
    moved = _bytes(result) * 2 if name in _READING_SOME else _bytes((args, result))
    if name.endswith("_like") or name.startswith("new_"):
        moved = _bytes(result)
    arithmetic = 0.0
    if name in _MATMULS:
        left, right = args[_MATMULS[name] :][:2]
        speed = MATMUL_FLOPS_PER_S * {1: 2, 2: 1, 4: 1 / 2}[left.element_size()]
        arithmetic = 2 * left.numel() * right.shape[-1] / speed
    elif name == "varlen_attention":
        arithmetic = _attention_flops(args[0], args[6], args[10]) / ATTENTION_FLOPS_PER_S
    elif name == "varlen_attention_backward":
        arithmetic = 2.5 * _attention_flops(args[0][1], args[3], args[7]) / ATTENTION_FLOPS_PER_S
    return max(KERNEL_S, arithmetic, moved / MEMORY_BYTES_PER_S), bool(arithmetic)


def _attention_flops(query_THD: Tensor, starts: Tensor, window: int) -> float:
    with torch._C._DisableTorchDispatch():
        lengths = np.diff(starts[:, 0].tolist()).astype(float)
    seen = np.minimum(lengths, window or math.inf)
    return 4 * float((seen * (lengths - seen / 2)).sum()) * query_THD.shape[1] * query_THD.shape[2]


def _bytes(values: Any) -> int:
    """An expanded tensor counts what lies behind it."""
    tensors = (each for each in tree_leaves(values) if isinstance(each, Tensor))
    return sum(
        each.element_size() * math.prod(n for n, step in zip(each.shape, each.stride(), strict=True) if step)
        for each in tensors
    )
