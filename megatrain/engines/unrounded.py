"""Parameters that stay in fp32 under a 16-bit precision, on engines that have one type for all."""

import math
from collections.abc import Collection, Iterator
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from megatrain.engines.engine import Engine, Update
from megatrain.models.extending import extend
from megatrain.models.spec import ModelSpec


class WithUnrounded:
    """An engine whose model computes with whole fp32 copies of some small parameters.

    Gradients go to the engine's own parameters, and the copies follow their master weights. It is the copies
    that are loaded and saved.
    """

    def __init__(self, engine: Engine, spec: ModelSpec, names: Collection[str], master: torch.dtype) -> None:
        self._engine, self._master, device = engine, master, engine.mesh.device
        shards = engine.shards | engine.frozen_shards
        self._shards = {name: shards[name].shard_of(shards[name].holder) for name in names}
        self.unrounded = {name: torch.zeros(shards[name].shape, device=device) for name in names}
        for name, _ in list(spec.module.named_parameters()):
            if name in names:
                place = spec.placements.get(name)
                _compute_with(spec.module, name, self.unrounded[name][place.slices if place else ...])

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def refresh(self) -> None:
        for name, shard in self._shards.items():
            shard.fill_from(self.unrounded[name])
        self._engine.refresh()

    def apply(self, most_norm: float = math.inf) -> Update:
        update = self._engine.apply(most_norm)
        trained = {name: each for name, each in self.unrounded.items() if name in self._engine.shards}
        if not (trained and update.applied):
            return update
        sizes = [each.numel() for each in trained.values()]
        flat = torch.zeros(sum(sizes), device=self._engine.mesh.device)
        for name, part in zip(trained, flat.split(sizes), strict=True):
            for box in () if self._shards[name].is_replica else self._shards[name].boxes:
                part.view_as(trained[name])[box.slices] = box.values
        masters = self._engine.mesh.world.all_reduce(flat).split(sizes)
        for (name, values), master in zip(trained.items(), masters, strict=True):
            # A 16-bit master weight lacks the copy's low bits, which stay as they were.
            values.sub_(values.to(self._master)).add_(master.view_as(values))
            if self._master != values.dtype:
                self._shards[name].fill_from(values)
        return update

    def whole_weights(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, self.unrounded.get(name, each)) for name, each in self._engine.whole_weights())


def _compute_with(model: nn.Module, name: str, values: Tensor) -> None:
    path, _, attribute = name.rpartition(".")
    owner, outer = model.get_submodule(path), model.get_submodule(path.partition(".base_layer")[0])
    if hasattr(outer, "parameter_name"):
        # peft takes this frozen parameter out of its module to add an adapter, so a property won't do.
        swap = partial(_swap, owner, attribute, [nn.Parameter(values, requires_grad=False)])
        outer.register_forward_pre_hook(swap)
        outer.register_forward_hook(swap, always_call=True)
        return
    extend(owner, _reading_unrounded(attribute), **{f"_unrounded_{attribute}": values})
    if isinstance(owner, nn.Linear):
        extend(owner, _WidensInputs)


class _WidensInputs:
    """Some models list a linear layer, and still give it 16-bit inputs."""

    def forward(self, inputs: Tensor) -> Tensor:
        return super().forward(inputs.float()).to(inputs.dtype)  # type: ignore[misc]


@cache
def _reading_unrounded(attribute: str) -> type:
    key = f"_unrounded_{attribute}"

    def read(module: Any) -> Tensor:
        values, parameter = getattr(module, key), module._parameters[attribute]
        if isinstance(parameter, DTensor) or parameter.numel() != values.numel():
            return parameter  # It is sharded, so it is the engine that asks.
        if not (parameter.requires_grad and torch.is_grad_enabled()):
            return values
        return values + (parameter - parameter.detach()).view_as(values)

    return type("Unrounded", (), {attribute: property(read)})


def _swap(owner: nn.Module, attribute: str, spare: list[Any], *_: Any) -> None:
    owner._parameters[attribute], spare[0] = spare[0], owner._parameters[attribute]
