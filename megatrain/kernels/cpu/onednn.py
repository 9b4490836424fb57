"""Every use of PyTorch's private oneDNN operators."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor, nn

_SMALLEST_WEIGHT = 2**16
_TYPICAL_ROWS = 16
# For fewer multiplications, making oneDNN's kernel for a new shape takes longer than it saves.
_SMALLEST_PRODUCT = 2**26


def matmul(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    """`torch.mm`. That uses MKL in fp32, which is slower than oneDNN on AMD's processors."""
    is_large = left.numel() * right.shape[1] >= _SMALLEST_PRODUCT
    is_dense = right.is_contiguous() or right.T.is_contiguous()
    if not (is_large and is_dense and left.is_cpu and left.dtype == torch.float32 and _is_amd()):
        return torch.mm(left, right, out=out)
    product = _linear(right.T, None, left)
    return product if out is None else out.copy_(product)


def use_in_compiled_code() -> None:
    from torch._inductor.select_algorithm import extern_kernels

    if _is_amd():
        vars(extern_kernels)["mm"] = matmul


@cache
def _is_amd() -> bool:
    return torch.backends.mkldnn.is_available() and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()


@contextmanager
def prepacked_linears(model: nn.Module) -> Iterator[None]:
    """A linear layer rearranges its weight on every call, which for a few rows costs as much as the product.

    A rollout's weights don't change, so they are rearranged once.
    """
    layers = [module for module in model.modules() if type(module) is nn.Linear and _gains(module.weight)]
    try:
        for layer in layers:
            packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), _TYPICAL_ROWS)
            layer.__dict__["forward"] = partial(_linear, packed, layer.bias)
        yield
    finally:
        for layer in layers:
            layer.__dict__.pop("forward", None)


def _gains(weight: Tensor) -> bool:
    if not weight.is_cpu or weight.numel() < _SMALLEST_WEIGHT or not torch.backends.mkldnn.is_available():
        return False
    if weight.dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return weight.dtype == torch.float32


def _linear(packed: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(inputs, packed, bias, "none", [], "")
