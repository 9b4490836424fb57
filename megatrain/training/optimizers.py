"""Optimizers and their parameter groups."""

import torch
from torch import Tensor

from megatrain.config.schema import OptimConfig


def build_optimizer(
    config: OptimConfig, lr_scale: float, tensors: dict[str, Tensor], shapes: dict[str, tuple[int, ...]]
) -> torch.optim.Optimizer:
    """`tensors` may be flat shards, so their parameters' true shapes decide the groups."""
    by_decay: dict[float, list[Tensor]] = {}
    for name, tensor in tensors.items():
        by_decay.setdefault(config.weight_decay if is_decayed(name, shapes[name]) else 0.0, []).append(tensor)
    groups = [
        {"params": params, "weight_decay": decay, "lr_scale": lr_scale} for decay, params in by_decay.items()
    ]
    return torch.optim.AdamW(groups, lr=config.lr, betas=config.betas, eps=config.eps, fused=True)


def is_decayed(name: str, shape: tuple[int, ...]) -> bool:
    """Norms and biases aren't, even those that have a row for each head or expert."""
    *_, owner, attribute = ("." + name).split(".")
    return len(shape) > 1 and not attribute.endswith("bias") and "norm" not in owner.lower()


def set_learning_rate(optimizer: torch.optim.Optimizer, lr: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = lr * group["lr_scale"]
