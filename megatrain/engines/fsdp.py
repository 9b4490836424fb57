"""The engine on PyTorch's FSDP2."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy
from torch.distributed.tensor import DTensor

from megatrain.config.schema import FsdpConfig
from megatrain.distributed import fingerprints
from megatrain.distributed.shards import LocalShard
from megatrain.engines.engine import EngineSettings, OptimizerFactory
from megatrain.engines.float8_gathers import gather_in_float8
from megatrain.engines.fsdp_units import Grid, Units, shard_axis
from megatrain.engines.model_parallel import counts_here, joined, sum_over_copies
from megatrain.engines.root import Slot, infer_through, run_backward_through
from megatrain.engines.updates import Updates, squared_norm
from megatrain.errors import UserError
from megatrain.models.spec import ModelSpec, attach_hooks, gradient_hooks, set_storage, stored_as
from megatrain.parallel.pipeline import PipelineStep
from megatrain.parallel.schedule import Pass

T = TypeVar("T")


class FsdpEngine(Updates):
    def __init__(
        self, spec: ModelSpec, settings: EngineSettings, make_optimizer: OptimizerFactory | None
    ) -> None:
        super().__init__(settings)
        self.module = spec.module
        self._config = settings.fsdp or FsdpConfig()
        neighbours = math.gcd(max(1, self.mesh.local_size // self.mesh.layer.size), self.mesh.shard.size)
        count = shard_count(self._config, self.mesh.shard.size, neighbours)
        dense = self.mesh.without_experts()
        spread = 1 if self._config.sharding == "replicate" else dense.shard.size // self.mesh.shard.size
        self._dense, self._of_experts = Grid.of(dense, count * spread), Grid.of(self.mesh, count)
        self._placements, self._stages = spec.placements, spec.stages
        self._queued: list[Callable[[], Tensor]] = []
        self._is_sharded = self._dense.shards > 1 or self._config.cpu_offload
        self.layout = f"FSDP {self._config.sharding}" + (" with offload" if self._config.cpu_offload else "")
        shapes = spec.shapes
        self._slice_shapes = {name: tuple(each.shape) for name, each in self.module.named_parameters()}
        scalars = _scalar_slots(self.module)
        hooks = {name: gradient_hooks(p) for name, p in self.module.named_parameters() if gradient_hooks(p)}
        self._shard(spec, trains=make_optimizer is not None)
        for unit in self._units.all if hooks else ():
            unit.register_forward_pre_hook(partial(_restore_gradient_hooks, self.module, hooks))
        run_backward_through(spec.blocks)
        for owner, name in scalars:
            _show_as_scalar(owner, name)

        self._parameters: dict[str, Any] = dict(self.module.named_parameters())
        shards = {name: self._local_shard(name, shape) for name, shape in shapes.items()}
        trained = {name for name, parameter in self._parameters.items() if parameter.requires_grad}
        trained |= {name for name, at in self._placements.items() if at.is_trained and make_optimizer}
        self.shards = {name: shard for name, shard in shards.items() if name in trained}
        self.frozen_shards = {name: shard for name, shard in shards.items() if name not in self.shards}
        # The optimizer gets the plain local tensors: it then pays nothing for DTensor's dispatch.
        holders = {name: shard.holder for name, shard in self.shards.items()}
        self.optimizer = make_optimizer(holders, shapes) if make_optimizer else None

    def _shard(self, spec: ModelSpec, trains: bool) -> None:
        precision, device = self._settings.precision, self.mesh.device
        for parameter in self.module.parameters():
            dtype = precision.master if parameter.requires_grad else stored_as(parameter, precision.working)
            # FSDP can't shard a scalar, so it gets one dimension.
            set_storage(parameter, torch.empty(parameter.shape or (1,), dtype=dtype, device="meta"))
        offload = (
            CPUOffloadPolicy(pin_memory=device.type == "cuda")
            if self._config.cpu_offload
            else OffloadPolicy()
        )
        # A pipeline has many small micro-batches, and would spend its time gathering.
        self._reshards = self._is_sharded and self._config.reshard_after_forward and self._stages is None
        policy = MixedPrecisionPolicy(precision.working, precision.master, cast_forward_inputs=False)
        self._units = Units(
            spec,
            self._dense,
            self._of_experts,
            self._reshards,
            trains,
            mp_policy=policy,
            offload_policy=offload,
        )
        self._root: Any = self._units.root

        buffers = [
            (owner, name, buffer)
            for owner in self.module.modules()
            for name, buffer in owner.named_buffers(recurse=False, remove_duplicate=False)
        ]
        self._root.to_empty(device="cpu" if self._config.cpu_offload else device)
        for owner, name, buffer in buffers:
            setattr(owner, name, buffer.to(device))
        if self._is_sharded and not self._config.cpu_offload:
            gather_in_float8(self._root, self._dense.mesh["shard"])

    def _grid_of(self, name: str) -> Grid:
        return self._of_experts if self._placements and self._placements[name].is_expert else self._dense

    def _local_shard(self, name: str, shape: tuple[int, ...]) -> LocalShard:
        if (parameter := self._parameters.get(name)) is None:  # Another stage's.
            device = "cpu" if self._config.cpu_offload else self.mesh.device
            nothing = torch.empty(0, dtype=self._settings.precision.master, device=device)
            return LocalShard.of_range(shape, 0, 0, nothing)
        local, own_shape, grid = parameter.to_local().detach(), self._slice_shapes[name], self._grid_of(name)
        place, is_replica = grid.mesh.get_local_rank("shard"), not grid.replicas.is_first
        if shard_axis(own_shape, grid.shards):
            shard = LocalShard.of_box(own_shape, (0, place * local.shape[1], 0), local, is_replica)
        else:
            start = place * -(-parameter.shape[0] // grid.shards) * math.prod(own_shape[1:])
            shard = LocalShard.of_range(own_shape, start, local.numel(), local, is_replica=is_replica)
        return shard.placed(self._placements.get(name))

    def refresh(self) -> None:
        for unit in self._units.all:
            unit.reshard()

    def infer(self, compute: Callable[[], T]) -> T:
        result = infer_through(self._root, partial(self._units.inferring, compute))
        self.refresh()
        return result

    def accumulate(self, compute: Callable[[], Tensor], last: bool) -> None:
        if self._stages is not None:
            self._queued.append(compute)
            if last:
                self._run_pipeline()
            return
        # Within a group each micro-batch is reduced, which keeps gradients sharded; across groups, the sum.
        self._root.set_requires_all_reduce(last)
        self._root.set_reshard_after_backward(last or self._reshards)
        self._backward(self._units.training(compute))

    def _backward(self, loss: Tensor) -> None:
        with fingerprints.of_backward(loss):
            self._scaler.scale(loss * self._dense.mesh.size()).backward()

    def _run_pipeline(self) -> None:
        """Weights are gathered once for the step, and gradients are reduced once.

        The first rank does both beside its passes. The others do them while they wait for their first input
        and after their last output, so that no stage holds up the next.
        """
        computes, self._queued, stages = self._queued, [], self._stages

        def reduce_in_next_backward(units: list[Any], is_last: bool) -> None:
            for unit in units:
                unit.set_requires_gradient_sync(True)
            if is_last:
                self._root.set_requires_gradient_sync(True)
                self._root.set_is_last_backward(True)

        def backward(loss: Tensor, own: Pass) -> None:
            if stages.ranks.is_first and own.micro_batch == len(computes) - 1:
                units = [
                    unit for block in stages.blocks_of(own.stage) for unit in self._units.of_block[block]
                ]
                reduce_in_next_backward(units, own.stage == 0)
            self._backward(loss)

        self._root.set_requires_gradient_sync(False)
        self._root.set_reshard_after_backward(False)
        self._root.set_is_last_backward(False)
        if not stages.ranks.is_first:
            infer_through(self._root, lambda: [unit.unshard() for unit in self._units.all])
        PipelineStep(stages, computes, self.mesh.device).run(self._root, backward)
        if not stages.ranks.is_first:  # At its end, FSDP reduces the units that a backward pass didn't reach.
            reduce_in_next_backward([], is_last=True)
            self._root(lambda: torch.zeros((), device=self.mesh.device, requires_grad=True) * 0).backward()
        self.refresh()

    def reduce(self, sums: Tensor) -> list[float]:
        assert self.optimizer is not None
        gradients = {name: self._take_gradient(name) for name in self.shards}
        sum_over_copies(gradients, self._placements, self.mesh.device)
        self._scaler.unscale_(self.optimizer)
        share = torch.zeros((), dtype=torch.double, device=sums.device)
        for grid in (self._dense, self._of_experts):
            names = (name for name in gradients if self._grid_of(name) is grid)
            counted = [gradients[name] for name in names if counts_here(self._placements.get(name))]
            share += squared_norm(counted, sums.device) / grid.replicas.size
        own_sums = (
            sums.double() if self.mesh.sequence.is_first else torch.zeros_like(sums, dtype=torch.double)
        )
        *values, squared = self.mesh.world.all_reduce(torch.cat([own_sums, share[None]])).tolist()
        self._grad_norm = math.sqrt(squared)
        return values

    def _take_gradient(self, name: str) -> Tensor:
        """Move the gradient from FSDP's parameter to the optimizer's tensor."""
        holder, parameter = self.shards[name].holder, self._parameters.get(name)
        if parameter is None or parameter.grad is None:
            holder.grad = torch.zeros_like(holder)
        else:
            holder.grad, parameter.grad = parameter.grad.to_local(), None
            # The loss was scaled to undo a mean over all ranks, and experts have theirs over fewer.
            if (excess := self._dense.mesh.size() // self._grid_of(name).mesh.size()) > 1:
                holder.grad.div_(excess)
        return holder.grad

    def whole_weights(self) -> Iterator[tuple[str, Tensor]]:
        device, dtype = self.mesh.device, self._settings.precision.working

        def slices() -> Iterator[tuple[str, Tensor]]:
            for name, each in self._parameters.items():
                gathered = each.detach().to(device, stored_as(each, dtype)).full_tensor()
                yield name, gathered.view(self._slice_shapes[name])

        return joined(slices(), self._placements, self.mesh, dtype)


def _restore_gradient_hooks(module: nn.Module, waiting: dict[str, Any], *_: Any) -> None:
    """FSDP computes with parameters of its own, which exist from their first all-gather on."""
    for name, parameter in module.named_parameters() if waiting else ():
        if not isinstance(parameter, DTensor):
            attach_hooks(parameter, waiting.pop(name, {}))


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
