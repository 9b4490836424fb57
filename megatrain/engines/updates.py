"""The gradient's norm and clipping, and the loss scale and optimizer step of the engines on plain PyTorch."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

from megatrain.distributed.shards import LocalShard
from megatrain.engines.engine import EngineSettings, LossScale, Optimizer, Update


class _GradScaler(ShardedGradScaler):
    def _unscale_grads_(
        self, optimizer: torch.optim.Optimizer, inv_scale: Tensor, found_inf: Tensor, allow_fp16: bool = True
    ) -> dict[torch.device, Tensor]:
        """PyTorch would copy these two to offloaded gradients' host, and read them without waiting."""
        device = next(holder.device for group in optimizer.param_groups for holder in group["params"])
        return super()._unscale_grads_(optimizer, inv_scale.to(device), found_inf.to(device), allow_fp16)


class Updates:
    """A subclass's `reduce` gives the holders their gradients, and sets `_grad_norm`."""

    optimizer: Optimizer | None
    shards: dict[str, LocalShard]

    def __init__(self, settings: EngineSettings) -> None:
        self.mesh, self._settings = settings.mesh, settings
        self._scaler = _GradScaler(settings.mesh.device.type, enabled=settings.precision.scales_loss)
        self._grad_norm = math.nan
        self._copies: dict[Tensor, Tensor] = {}
        """The 16-bit working weights by their master weights, where an update has to renew them."""

    def apply(self, most_norm: float = math.inf) -> Update:
        assert self.optimizer is not None
        self.optimizer.show_gradients()
        if applied := is_within(self._grad_norm, most_norm):
            divisor = excess_over(self._grad_norm, self._settings.clip)
            self.optimizer.step(divisor=divisor, copies=self._copies)
        self._clear()
        return Update(self._grad_norm, applied)

    def discard(self) -> float:
        assert self.optimizer is not None
        self.optimizer.show_gradients()
        self._clear()
        return self._grad_norm

    def _clear(self) -> None:
        self._scaler.update()
        for shard in self.shards.values():
            shard.holder.grad = None

    def close(self) -> None:
        return

    def loss_scale(self) -> LossScale | None:
        state = self._scaler.state_dict()
        return LossScale(state["scale"], state["_growth_tracker"]) if state else None

    def set_loss_scale(self, state: LossScale) -> None:
        self._scaler.load_state_dict(
            self._scaler.state_dict() | {"scale": state.scale, "_growth_tracker": state.good_steps}
        )


def squared_norm(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """The tensors' sum of squares, in fp64 on that device."""
    if not (tensors := [tensor for tensor in tensors if tensor.numel()]):
        return torch.zeros((), dtype=torch.float64, device=device)
    if tensors[0].device.type == "cuda":
        return torch.stack(torch._foreach_norm(tensors, dtype=torch.float32)).double().square().sum()
    # On the CPU a dot product is several times faster than `norm`, and in short runs as exact.
    parts = (part.float() for tensor in tensors for part in tensor.reshape(-1).split(2**20))
    return torch.stack([torch.dot(part, part) for part in parts]).double().sum().to(device)


def is_within(norm: float, most: float) -> bool:
    return math.isfinite(norm) and norm <= most


def excess_over(norm: float, limit: float) -> float:
    """What clipping divides the gradient by."""
    return max(1.0, (norm + 1e-6) / limit) if limit else 1.0
