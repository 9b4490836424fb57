"""The engine on PyTorch's FSDP2."""

import math
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.tensor import DTensor

from megatrain.config.schema import FsdpConfig
from megatrain.distributed.shards import LocalShard
from megatrain.engines.engine import EngineSettings, LossScale, OptimizerFactory, Update
from megatrain.engines.gradients import clip, squared_norm
from megatrain.engines.root import Root, Slot, infer_through, run_backward_through
from megatrain.errors import UserError
from megatrain.models.spec import ModelSpec, set_storage

T = TypeVar("T")


class _GradScaler(ShardedGradScaler):
    def _unscale_grads_(
        self, optimizer: torch.optim.Optimizer, inv_scale: Tensor, found_inf: Tensor, allow_fp16: bool = True
    ) -> dict[torch.device, Tensor]:
        """For offloaded gradients PyTorch copies these two to the host, and reads them without waiting."""
        device = next(holder.device for group in optimizer.param_groups for holder in group["params"])
        return super()._unscale_grads_(optimizer, inv_scale.to(device), found_inf.to(device), allow_fp16)


class FsdpEngine:
    def __init__(
        self, spec: ModelSpec, settings: EngineSettings, make_optimizer: OptimizerFactory | None
    ) -> None:
        self.module, self.mesh, self._settings = spec.module, settings.mesh, settings
        self._config = settings.fsdp or FsdpConfig()
        self._grid = self.mesh.sharding(shard_count(self._config, self.mesh.shard.size, self.mesh.local_size))
        self._is_sharded = self._grid["shard"].size() > 1 or self._config.cpu_offload
        self.layout = f"FSDP {self._config.sharding}" + (" with offload" if self._config.cpu_offload else "")
        shapes = {name: tuple(parameter.shape) for name, parameter in self.module.named_parameters()}
        scalars = _scalar_slots(self.module)
        self._shard(spec)
        run_backward_through(spec.blocks)
        for owner, name in scalars:
            _show_as_scalar(owner, name)

        self._parameters: dict[str, Any] = dict(self.module.named_parameters())
        shards = {
            name: self._local_shard(parameter, shapes[name]) for name, parameter in self._parameters.items()
        }
        self.shards = {name: shard for name, shard in shards.items() if self._parameters[name].requires_grad}
        self.frozen_shards = {name: shard for name, shard in shards.items() if name not in self.shards}
        # The optimizer gets the plain local tensors: it then pays nothing for DTensor's dispatch.
        holders = {name: shard.holder for name, shard in self.shards.items()}
        self.optimizer = make_optimizer(holders, shapes) if make_optimizer else None
        self._scaler = _GradScaler(settings.mesh.device.type, enabled=settings.precision.scales_loss)
        self._grad_norm = math.nan

    def _shard(self, spec: ModelSpec) -> None:
        precision, device = self._settings.precision, self.mesh.device
        for parameter in self.module.parameters():
            dtype = precision.master if parameter.requires_grad else precision.working
            # FSDP can't shard a scalar, so it gets one dimension.
            set_storage(parameter, torch.empty(parameter.shape or (1,), dtype=dtype, device="meta"))
        offload = (
            CPUOffloadPolicy(pin_memory=device.type == "cuda")
            if self._config.cpu_offload
            else OffloadPolicy()
        )
        options: dict[str, Any] = {
            "mesh": self._grid if self._grid["replicate"].size() > 1 else self._grid["shard"],
            "mp_policy": MixedPrecisionPolicy(precision.working, precision.master, cast_forward_inputs=False),
            "offload_policy": offload,
        }
        self._root: Any = Root(self.module, spec.blocks)
        self._root.model = self.module
        reshard = self._is_sharded and self._config.reshard_after_forward
        self._units: list[Any] = [
            fully_shard(b, reshard_after_forward=reshard, **options) for b in spec.blocks
        ]
        self._units.append(fully_shard(self._root, reshard_after_forward=False, **options))
        if device.type == "cuda":
            for block, following in zip(self._units[:-2], self._units[1:-1], strict=True):
                block.set_modules_to_forward_prefetch([following])

        buffers = [
            (owner, name, buffer)
            for owner in self.module.modules()
            for name, buffer in owner.named_buffers(recurse=False, remove_duplicate=False)
        ]
        self._root.to_empty(device="cpu" if self._config.cpu_offload else device)
        for owner, name, buffer in buffers:
            setattr(owner, name, buffer.to(device))

    def _local_shard(self, parameter: Any, shape: tuple[int, ...]) -> LocalShard:
        local = parameter.to_local().detach()
        rows = -(-parameter.shape[0] // self._grid["shard"].size())
        start = self._grid.get_local_rank("shard") * rows * math.prod(shape[1:])
        return LocalShard.of_range(
            shape, start, local.numel(), local, is_replica=self._grid.get_local_rank("replicate") > 0
        )

    def refresh(self) -> None:
        for unit in self._units:
            unit.reshard()

    def infer(self, compute: Callable[[], T]) -> T:
        result = infer_through(self._root, compute)
        self.refresh()
        return result

    def accumulate(self, compute: Callable[[], Tensor], last: bool) -> None:
        # Within a group each micro-batch is reduced, which keeps gradients sharded; across groups, the sum.
        self._root.set_requires_all_reduce(last)
        self._root.set_reshard_after_backward(last or self._is_sharded)
        self._scaler.scale(self._root(compute) * self._grid.size()).backward()

    def reduce(self, sums: Tensor) -> list[float]:
        assert self.optimizer is not None
        for name, shard in self.shards.items():
            parameter = self._parameters[name]
            grad = torch.zeros_like(shard.holder) if parameter.grad is None else parameter.grad.to_local()
            shard.holder.grad, parameter.grad = grad, None
        self._scaler.unscale_(self.optimizer)
        share = squared_norm(self._gradients()) / self._grid["replicate"].size()
        totals = torch.cat([sums.double(), share.to(sums.device)[None]])
        *values, squared = self.mesh.shard.all_reduce(totals).tolist()
        self._grad_norm = math.sqrt(squared)
        return values

    def apply(self) -> Update:
        assert self.optimizer is not None
        finite = math.isfinite(self._grad_norm)
        if finite:
            clip(self._gradients(), self._grad_norm, self._settings.clip)
            self.optimizer.step()
        self.discard()
        return Update(self._grad_norm, finite)

    def discard(self) -> None:
        self._scaler.update()
        for shard in self.shards.values():
            shard.holder.grad = None

    def _gradients(self) -> list[Tensor]:
        return [shard.holder.grad for shard in self.shards.values() if shard.holder.grad is not None]

    def loss_scale(self) -> LossScale | None:
        state = self._scaler.state_dict()
        return LossScale(state["scale"], state["_growth_tracker"]) if state else None

    def set_loss_scale(self, state: LossScale) -> None:
        self._scaler.load_state_dict(
            self._scaler.state_dict() | {"scale": state.scale, "_growth_tracker": state.good_steps}
        )

    def whole_weights(self) -> Iterator[tuple[str, Tensor]]:
        shards = self.shards | self.frozen_shards
        for name, parameter in self._parameters.items():
            working = parameter.detach().to(self.mesh.device, self._settings.precision.working)
            yield name, working.full_tensor().view(shards[name].shape)


def _scalar_slots(module: nn.Module) -> list[Slot]:
    return [
        (owner, name)
        for owner in module.modules()
        for name, parameter in owner.named_parameters(recurse=False, remove_duplicate=False)
        if parameter.ndim == 0
    ]


def _show_as_scalar(owner: nn.Module, name: str) -> None:
    """Hide from the model's code the dimension that sharding gave a scalar."""

    def read(module: nn.Module) -> Any:
        parameter: Any = nn.Module.__getattr__(module, name)
        return parameter if isinstance(parameter, DTensor) else parameter.view(())

    owner.__class__ = type(type(owner).__name__, (type(owner),), {name: property(read)})


def shard_count(config: FsdpConfig, ranks: int, ranks_per_host: int) -> int:
    if config.shard_size and config.sharding != "hybrid":
        raise UserError("fsdp.shard_size applies to fsdp.sharding: hybrid only; set that, or remove it")
    sizes = {"full": ranks, "replicate": 1, "hybrid": config.shard_size or ranks_per_host}
    shards = sizes[config.sharding]
    if ranks % shards:
        raise UserError(f"fsdp.shard_size: {shards} doesn't divide the {ranks} ranks; pick one that does")
    return shards
