"""What `engine: fsdp` is on one rank, where there is nothing to gather or reduce."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from megatrain.config.schema import FsdpConfig
from megatrain.distributed.shards import LocalShard
from megatrain.engines.engine import EngineSettings, OptimizerFactory
from megatrain.engines.fsdp import shard_count
from megatrain.engines.updates import Updates, squared_norm
from megatrain.kernels.linear import summing_into
from megatrain.models.spec import ModelSpec, move_buffers, set_storage, stored_as

T = TypeVar("T")


class SingleDeviceEngine(Updates):
    """The model runs on the master weights themselves, or on a 16-bit copy that each update renews."""

    def __init__(
        self, spec: ModelSpec, settings: EngineSettings, make_optimizer: OptimizerFactory | None
    ) -> None:
        super().__init__(settings)
        config, precision, device = settings.fsdp or FsdpConfig(), settings.precision, settings.mesh.device
        shard_count(config, 1, 1)
        self.module, self.layout = spec.module, "a single device"
        self._parameters = dict(self.module.named_parameters())
        self.shards: dict[str, LocalShard] = {}
        self.frozen_shards: dict[str, LocalShard] = {}
        for name, parameter in self._parameters.items():
            dtype = stored_as(parameter, precision.working)
            set_storage(parameter, torch.empty(parameter.shape, dtype=dtype, device=device))
            holder = parameter.detach().view(parameter.shape or (1,))
            if parameter.requires_grad and dtype != precision.master:
                working, holder = holder, torch.empty_like(holder, dtype=precision.master)
                self._copies[holder] = working
                parameter.register_post_accumulate_grad_hook(partial(_add_gradient, holder))
            shards = self.shards if parameter.requires_grad else self.frozen_shards
            shards[name] = LocalShard.of_range(tuple(parameter.shape), 0, parameter.numel(), holder)
        move_buffers(self.module, device)
        holders = {name: shard.holder for name, shard in self.shards.items()}
        self._masters = {self._parameters[name].data_ptr(): holder for name, holder in holders.items()}
        self.optimizer = make_optimizer(holders, spec.shapes) if make_optimizer else None

    def refresh(self) -> None:
        if self._copies:
            torch._foreach_copy_(list(self._copies.values()), list(self._copies))

    def infer(self, compute: Callable[[], T]) -> T:
        with torch.no_grad():
            return compute()

    def accumulate(self, compute: Callable[[], Tensor], last: bool) -> None:
        loss = self._scaler.scale(compute())
        if loss.requires_grad:
            with summing_into(self._masters):
                loss.backward()

    def reduce(self, sums: Tensor) -> list[float]:
        assert self.optimizer is not None
        gradients = []
        for name, shard in self.shards.items():
            if self._parameters[name].grad is not None:
                _add_gradient(shard.holder, self._parameters[name])
            if shard.holder.grad is None:
                shard.holder.grad = torch.zeros_like(shard.holder)
            gradients.append(shard.holder.grad)
        self._scaler.unscale_(self.optimizer)
        *values, squared = torch.cat([sums.double(), squared_norm(gradients, sums.device)[None]]).tolist()
        self._grad_norm = math.sqrt(squared)
        return values

    def whole_weights(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, parameter.detach()) for name, parameter in self._parameters.items())


def _add_gradient(holder: Tensor, parameter: Tensor) -> None:
    """The sum is in the master weights' precision, so it doesn't depend on the number of micro-batches."""
    assert parameter.grad is not None
    gradient, parameter.grad = parameter.grad.to_dense().view_as(holder), None
    holder.grad = gradient.to(holder.dtype) if holder.grad is None else holder.grad.add_(gradient)
