"""Every use of PyTorch's private oneDNN operators."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

_SMALLEST_WEIGHT = 2**16
_TYPICAL_ROWS = 16
# For fewer multiplications, making oneDNN's kernel for a new shape takes longer than it saves.
_SMALLEST_PRODUCT = 2**26


def matmul(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    """An fp32 product. `torch.mm` takes those through MKL, which is slower on some of AMD's processors."""
    is_large = left.numel() * right.shape[1] >= _SMALLEST_PRODUCT
    is_dense = right.is_contiguous() or right.T.is_contiguous()
    if not (is_large and is_dense):
        return torch.mm(left, right, out=out)
    product = _linear(right.T, None, left)
    return product if out is None else out.copy_(product)


@contextmanager
def prepacked_linears(model: nn.Module) -> Iterator[None]:
    """A linear layer rearranges its weight on every call, which for a few rows costs as much as the product.

    A rollout's weights don't change, so they are rearranged once.
    """
    layers = [module for module in model.modules() if type(module) is nn.Linear and _gains(module.weight)]
    try:
        for layer in layers:
            packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), _TYPICAL_ROWS)
            layer.__class__, vars(layer)["packed"] = _Prepacked, packed
        yield
    finally:
        for layer in layers:
            layer.__class__ = nn.Linear
            vars(layer).pop("packed", None)


class _Prepacked(nn.Linear):
    packed: Tensor

    def forward(self, inputs: Tensor) -> Tensor:
        return _linear(self.packed, self.bias, inputs)


def _gains(weight: Tensor) -> bool:
    if not weight.is_cpu or weight.numel() < _SMALLEST_WEIGHT or not torch.backends.mkldnn.is_available():
        return False
    if weight.dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return weight.dtype == torch.float32


def _linear(packed: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(inputs, packed, bias, "none", [], "")
