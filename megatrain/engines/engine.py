"""What the loop may ask of an engine. Every method is collective: all ranks call it, in one order."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor, nn

from megatrain.config.ds_config import offloads, zero_stage
from megatrain.config.schema import FsdpConfig
from megatrain.distributed.mesh import Mesh
from megatrain.distributed.shards import LocalShard
from megatrain.engines.precision import Precision

T = TypeVar("T")


class Optimizer(torch.optim.Optimizer):
    observers: Sequence[Callable[[list[Tensor]], None]] = ()

    def show_gradients(self) -> None:
        """An engine calls it when the groups' tensors have their finished gradients, all times one factor."""
        for observer in self.observers:
            observer([holder for group in self.param_groups for holder in group["params"]])

    def step(  # type: ignore[override]
        self, closure: None = None, divisor: float = 1.0, copies: Mapping[Tensor, Tensor] | None = None
    ) -> None:
        """Update by the gradient over `divisor`, and renew each tensor's 16-bit copy if it has one.

        A fused kernel does both as it goes, which saves two passes over memory.
        """
        raise NotImplementedError


OptimizerFactory = Callable[[dict[str, Tensor], dict[str, tuple[int, ...]]], Optimizer]
"""Takes the tensors to update and their parameters' true shapes, both by name."""


@dataclass(frozen=True)
class EngineSettings:
    mesh: Mesh
    precision: Precision
    clip: float = 0.0
    """The largest gradient norm; 0 for no clipping."""
    fsdp: FsdpConfig | None = None
    ds_config: dict[str, Any] | None = None
    """It is given for DeepSpeed; without it the engine is FSDP."""

    @property
    def is_single_device(self) -> bool:
        """Whether there is nothing to gather, reduce or offload, so that no library's engine is needed."""
        is_offloaded = self.fsdp is not None and self.fsdp.cpu_offload
        return self.ds_config is None and self.mesh.world.size == 1 and not is_offloaded

    @property
    def updates_working_weights(self) -> bool:
        """Whether the engine leaves it to the optimizer to write the 16-bit copy of the weights."""
        if self.ds_config is None:
            return self.is_single_device
        is_offloaded = offloads(self.ds_config, "optimizer") or offloads(self.ds_config, "param")
        return zero_stage(self.ds_config) == 3 and not is_offloaded


class Update(NamedTuple):
    grad_norm: float
    """The norm before clipping."""
    applied: bool
    """Whether the gradient was finite and small enough. Otherwise nothing changed but the loss scale."""


class LossScale(NamedTuple):
    scale: float
    good_steps: int
    """Updates since the scale last changed."""


class Engine(Protocol):
    """A sharded model. One made without an optimizer is frozen, and only infers."""

    module: nn.Module
    mesh: Mesh
    optimizer: Optimizer | None
    shards: dict[str, LocalShard]
    """The shards of the trained parameters' master weights."""
    frozen_shards: dict[str, LocalShard]
    layout: str
    """A name for people: `FSDP full`, `DeepSpeed ZeRO-3`."""

    def refresh(self) -> None:
        """Bring the working weights in line with shards that were written to."""

    def infer(self, compute: Callable[[], T]) -> T:
        """Call `compute` without gradients, where it can run the module and read its weights."""

    def accumulate(self, compute: Callable[[], Tensor], last: bool) -> None:
        """Add the gradient of the scalar that `compute` returns. Gradients are summed over ranks."""

    def reduce(self, sums: Tensor) -> list[float]:
        """Add `sums` over the loss group and read them, which waits. It follows the last `accumulate`."""

    def apply(self, most_norm: float = math.inf) -> Update:
        """Clip, update and clear the gradient, or over that norm only clear it. It follows `reduce`."""

    def discard(self) -> float:
        """Clear the gradient and give its norm, with no update. It follows `reduce`."""

    def close(self) -> None:
        """Undo what would keep the engine's memory alive once nothing refers to it."""

    def loss_scale(self) -> LossScale | None: ...

    def set_loss_scale(self, state: LossScale) -> None: ...

    def whole_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Each parameter gathered in the working precision. Read-only, and valid until the next update."""
