"""The NF4 format of bitsandbytes, in blocks along a weight's last axis, and a linear layer on it.

A block is its 64 values' four-bit codes and then their fp32 scale. So any rows, and any whole blocks of
them, are a packed weight of their own, and engines shard one like any other parameter.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from megatrain.kernels.bitsandbytes_internals import load_bitsandbytes as load_bitsandbytes

BLOCK = 64
BLOCK_BYTES = 36
_CODE_BYTES = BLOCK // 2
_BLOCKS_AT_ONCE = 2**16


def quantize(weight: Tensor) -> Tensor:
    """Its operations round exactly, so every device gives the bits of bitsandbytes' CPU kernel."""
    levels = load_bitsandbytes().get_4bit_type("nf4", device=weight.device)
    bounds, parts = (levels[:-1] + levels[1:]) / 2, []
    for blocks in weight.reshape(-1, BLOCK).split(_BLOCKS_AT_ONCE):
        blocks = blocks.float()
        scales = blocks.abs().amax(1, keepdim=True)
        scaled = blocks * scales.clamp(min=1e-38).reciprocal()
        codes = torch.bucketize(scaled, bounds, out_int32=True).to(torch.uint8)
        parts.append(torch.cat([codes[:, ::2] << 4 | codes[:, 1::2], scales.view(torch.uint8)], 1))
    return torch.cat(parts).view(*weight.shape[:-1], -1)


def round_stochastically(weight: Tensor) -> Tensor:
    """Values in fp32 that `quantize` keeps as they are, and whose expectation is the weight."""
    levels, parts = load_bitsandbytes().get_4bit_type("nf4", device=weight.device), []
    for blocks in weight.reshape(-1, BLOCK).split(_BLOCKS_AT_ONCE):
        scales = blocks.float().abs().amax(1, keepdim=True)
        scaled = blocks / scales.clamp(min=1e-38)
        upper = torch.bucketize(scaled, levels).clamp(1, len(levels) - 1)
        low, high = levels[upper - 1], levels[upper]
        parts.append(torch.where(torch.rand_like(scaled) * (high - low) < scaled - low, high, low) * scales)
    return torch.cat(parts).view(weight.shape)


@torch.library.custom_op("megatrain::dequantize_nf4", mutates_args=())
def dequantize(packed: Tensor, like: Tensor) -> Tensor:
    """The result has `like`'s type. Without that input, the compiler would keep it for backward."""
    load_bitsandbytes()
    blocks = packed.reshape(-1, BLOCK_BYTES)
    codes = blocks[:, :_CODE_BYTES].contiguous()
    scales = blocks[:, _CODE_BYTES:].flatten().clone().view(torch.float32)
    return torch.ops.bitsandbytes.dequantize_4bit(codes, scales, BLOCK, "nf4", _shape(packed), like.dtype)


@dequantize.register_fake
def _(packed: Tensor, like: Tensor) -> Tensor:
    return like.new_empty(_shape(packed))


def _shape(packed: Tensor) -> list[int]:
    return [*packed.shape[:-1], packed.shape[-1] // BLOCK_BYTES * BLOCK]


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, packed: Tensor) -> Tensor:
        ctx.save_for_backward(packed)
        return F.linear(inputs, dequantize(packed, inputs))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad @ dequantize(ctx.saved_tensors[0], grad), None


def linear(inputs: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
    """The weight is whole only during each matrix product."""
    outputs = _Linear.apply(inputs, packed)
    return outputs if bias is None else outputs + bias
