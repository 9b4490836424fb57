"""Gradient norms and clipping on local tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor


def squared_norm(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """In fp64, on that device."""
    if not (tensors := [tensor for tensor in tensors if tensor.numel()]):
        return torch.zeros((), dtype=torch.float64, device=device)
    if tensors[0].device.type == "cuda":
        return torch.stack(torch._foreach_norm(tensors, dtype=torch.float32)).double().square().sum()
    # On the CPU a dot product is several times faster than `norm`, and in short runs as exact.
    parts = (part.float() for tensor in tensors for part in tensor.reshape(-1).split(2**20))
    return torch.stack([torch.dot(part, part) for part in parts]).double().sum().to(device)


def excess_over(norm: float, limit: float) -> float:
    """What clipping divides the gradient by."""
    return max(1.0, (norm + 1e-6) / limit) if limit else 1.0
