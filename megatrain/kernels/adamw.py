"""Clipping, AdamW's update and the 16-bit copy of the weights, in one pass over memory."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from megatrain.kernels.packing import to_device
from megatrain.kernels.trials import Kernel, Operation, Unavailable

_EXAMPLE_SIZES = {"cpu": 2**22, "cuda": 2**25}


class Settings(NamedTuple):
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    divisor: float
    """What the gradient is divided by: the clipping factor, times any loss scale."""


def in_one_pass(
    weights: Sequence[Tensor],
    gradients: Sequence[Tensor],
    means: Sequence[Tensor],
    squares: Sequence[Tensor],
    steps: Sequence[Tensor],
    copies: Sequence[Tensor],
    settings: Settings,
) -> None:
    """The tensors are one parameter group's, which all have had the same number of steps."""
    torch._foreach_add_(list(steps), 1)
    lr, beta1, beta2, eps, decay, divisor = settings
    fixed = [1 / divisor, 1 - lr * decay, 1 - beta1, beta2, 1 - beta2, eps, lr, beta1]
    numbers = to_device(np.array(fixed), weights[0].device)
    step_size, correction = numbers[6] / (1 - numbers[7] ** steps[0]), (1 - numbers[3] ** steps[0]).rsqrt()
    factors = torch.cat([numbers[:6], step_size[None], correction[None]]).float()
    for tensors in zip(weights, gradients, means, squares, copies, strict=True):
        flat = [tensor.view(-1).detach() for tensor in tensors]
        # The compiler would build another kernel for a size of 0 or 1.
        update: Callable[..., None] = _compiled() if len(flat[0]) > 1 else _update
        update(*flat, factors)


def _update(
    weight: Tensor, grad: Tensor, mean: Tensor, square: Tensor, copy: Tensor, factors: Tensor
) -> None:
    scale, kept, mean_rate, beta2, square_rate, eps, step_size, correction = (factors[i] for i in range(8))
    grad = grad * scale
    mean.add_((grad - mean) * mean_rate)
    square.mul_(beta2).add_(grad * grad * square_rate)
    weight.mul_(kept).sub_(step_size * mean / (square.sqrt() * correction + eps))
    copy.copy_(weight)


@cache
def _compiled() -> Callable[..., None]:
    return torch.compile(_update, dynamic=True)


def update_operation(device: torch.device, dtype: torch.dtype, size: int, obstacle: str | None) -> Operation:
    """`size` counts the trained parameters. `obstacle` is why this run can't use one pass, if it can't."""
    length = min(size, _EXAMPLE_SIZES[device.type])
    settings = Settings(0.5, 0.9, 0.95, 1e-8, 0.1, 2.0)

    def example() -> list[Any]:
        weight, grad, mean, square = torch.randn(4, max(2, length), device=device)
        return [weight, grad, mean, square.abs() + 1, torch.ones((), device=device), weight.to(dtype)]

    def one_pass(*tensors: Tensor) -> list[Tensor]:
        weight, grad, mean, square, step, copy = tensors
        in_one_pass([weight], [grad], [mean], [square], [step], [copy], settings)
        return [weight, mean, square, copy]

    def plain(*tensors: Tensor) -> list[Tensor]:
        weight, grad, mean, square, step, copy = tensors
        lr, beta1, beta2, eps, decay, divisor = settings
        optimizer: Any = torch.optim.AdamW([weight], lr, (beta1, beta2), eps, decay, fused=True)
        optimizer.state[weight] = {"exp_avg": mean, "exp_avg_sq": square, "step": step}
        weight.grad, optimizer.grad_scale = grad, torch.full((), divisor, device=device)
        optimizer.step()
        return [weight, mean, square, copy.copy_(weight)]

    candidates: dict[str, Kernel | Unavailable] = {
        "one_pass": Unavailable(obstacle) if obstacle else one_pass,
        "plain": plain,
    }
    is_small = length < _EXAMPLE_SIZES[device.type]
    return Operation("update", candidates, plain, example, f"{length} weights", dtype, is_small)
