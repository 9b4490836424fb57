"""Attention on documents of one length, as a plain batch. cuDNN's kernel takes those, and is the fastest."""

import logging
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from megatrain.kernels.packing import Packed

logger = logging.getLogger(__name__)

# cuDNN makes a plan for each new shape, so lengths that are equal by chance must not count.
_LENGTH_STEP = 512
_BY_SPEED = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]


def even_length(packed: Packed) -> int | None:
    lengths = {segment.end - segment.start for segment in packed.segments}
    return min(lengths) if len(lengths) == 1 and min(lengths) % _LENGTH_STEP == 0 else None


def even_attention(
    query_THD: Tensor, key_TKD: Tensor, value_TKD: Tensor, length: int, scale: float
) -> Tensor:
    query, key, value = (
        each.unflatten(0, (-1, length)).transpose(1, 2) for each in (query_THD, key_TKD, value_TKD)
    )
    with sdpa_kernel(_BY_SPEED, set_priority=True):
        output = F.scaled_dot_product_attention(
            query, key, value, is_causal=True, scale=scale, enable_gqa=True
        )
    return output.transpose(1, 2).flatten(0, 1)


@cache
def has_cudnn_attention(device: torch.device, dtype: torch.dtype) -> bool:
    """From Hopper on, where it beats flash attention; and only if it passes a check on this GPU."""
    if not torch.backends.cudnn.is_available() or torch.cuda.get_device_capability(device) < (9, 0):
        return False
    return passes_check(device, dtype)


def passes_check(device: torch.device, dtype: torch.dtype) -> bool:
    """Its output and gradients against plain matrix products in fp32."""
    generator = torch.Generator().manual_seed(0)
    inputs = [
        torch.randn(2 * _LENGTH_STEP, heads, 64, generator=generator).to(device, dtype)
        for heads in (4, 2, 2, 4)
    ]
    try:
        # An engine's hooks on saved tensors may be active, and are not meant for this graph.
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
            actual = _results(even_attention, inputs)
            expected = _results(_plain_attention, [each.float() for each in inputs])
        error = max(float((a - e).norm() / e.norm()) for a, e in zip(actual, expected, strict=True))
        problem = None if error < 2 * torch.finfo(dtype).eps else f"is off by {error:.1e}"
    except RuntimeError as failure:
        problem = f"fails ({str(failure).splitlines()[0]})"
    if problem:
        logger.warning("cuDNN's attention %s on a test input, so this run uses flash attention.", problem)
    return problem is None


def _results(attend: Callable[..., Tensor], inputs: list[Tensor]) -> list[Tensor]:
    *leaves, gradient = (each.detach().requires_grad_() for each in inputs)
    output = attend(*leaves, _LENGTH_STEP, 0.125)
    return [output.detach(), *torch.autograd.grad(output, leaves, gradient)]


def _plain_attention(query: Tensor, key: Tensor, value: Tensor, length: int, scale: float) -> Tensor:
    key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    query, key, value = (each.unflatten(0, (-1, length)).transpose(1, 2) for each in (query, key, value))
    later = torch.ones(length, length, dtype=torch.bool, device=query.device).triu(1)
    return (
        ((query @ key.mT * scale).masked_fill(later, -torch.inf).softmax(-1) @ value)
        .transpose(1, 2)
        .flatten(0, 1)
    )
