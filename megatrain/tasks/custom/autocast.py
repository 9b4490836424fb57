"""Running code that was written for fp32 on an engine's 16-bit weights."""

from typing import Any

import torch
from torch import Tensor, nn

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_NORMS = (nn.LayerNorm, nn.GroupNorm, nn.RMSNorm, *BATCH_NORMS)


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    # A cast that was cached under no_grad would cut the gradient of a later call.
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False)


def fit_norms(module: nn.Module, dtype: torch.dtype) -> None:
    """On the CPU autocast leaves norms alone, and with 16-bit weights they refuse anything in fp32."""
    if dtype == torch.float32:
        return

    def cast(norm: nn.Module, inputs: tuple[Tensor, ...]) -> Any:
        return tuple(each.to(dtype) for each in inputs)

    for inner in module.modules():
        if isinstance(inner, _NORMS):
            inner.register_forward_pre_hook(cast)
        if (
            isinstance(inner, BATCH_NORMS)
            and inner.running_mean is not None
            and inner.running_var is not None
        ):
            inner.running_mean, inner.running_var = inner.running_mean.to(dtype), inner.running_var.to(dtype)
