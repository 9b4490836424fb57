"""What the loop may ask of an engine. Every method is collective: all ranks call it, in one order."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor, nn

from megatrain.config.schema import FsdpConfig
from megatrain.distributed.mesh import Mesh
from megatrain.distributed.shards import Shard
from megatrain.engines.precision import Precision

T = TypeVar("T")

OptimizerFactory = Callable[[dict[str, Tensor], dict[str, tuple[int, ...]]], torch.optim.Optimizer]
"""Takes the tensors to update and their parameters' true shapes, both by name."""


@dataclass(frozen=True)
class EngineSettings:
    mesh: Mesh
    precision: Precision
    clip: float = 0.0
    """The largest gradient norm; 0 for no clipping."""
    fsdp: FsdpConfig | None = None
    ds_config: dict[str, Any] | None = None
    """Given for DeepSpeed; without it the engine is FSDP."""


@dataclass(frozen=True)
class Piece:
    """This rank's part of a parameter. On every engine it is one range of the flattened parameter."""

    shape: tuple[int, ...]
    start: int
    length: int
    holder: Tensor
    """The tensor that the optimizer updates, which may hold many pieces."""
    offset: int = 0
    """Where the piece begins in the flattened holder."""
    is_replica: bool = False

    def within(self, tensor: Tensor) -> Tensor:
        """The piece's range of the holder, or of a tensor like it: its gradient or optimizer state."""
        return tensor.detach().view(-1)[self.offset : self.offset + self.length]

    def shard_of(self, tensor: Tensor) -> Shard:
        shard = Shard.from_flat_range(self.shape, self.start, self.within(tensor))
        return Shard(shard.shape, shard.boxes, self.is_replica)


class Update(NamedTuple):
    grad_norm: float
    """Before clipping."""
    applied: bool
    """False where the gradient wasn't finite, and nothing changed but the loss scale."""


class LossScale(NamedTuple):
    scale: float
    good_steps: int
    """Updates since the scale last changed."""


class Engine(Protocol):
    """A sharded model. One made without an optimizer is frozen, and only infers."""

    module: nn.Module
    optimizer: torch.optim.Optimizer | None
    pieces: dict[str, Piece]
    """Of the trained parameters' master weights."""
    frozen_pieces: dict[str, Piece]
    layout: str
    """For people: `FSDP full`, `DeepSpeed ZeRO-3`."""

    def refresh(self) -> None:
        """Bring the working weights in line with pieces that were written to."""

    def infer(self, compute: Callable[[], T]) -> T:
        """Call `compute` without gradients, where it can run the module and read its weights."""

    def accumulate(self, compute: Callable[[], Tensor], last: bool) -> None:
        """Add the gradient of the scalar that `compute` returns. Gradients are summed over ranks."""

    def reduce(self, sums: Tensor) -> list[float]:
        """After the last `accumulate`: add `sums` over ranks and read them, waiting on the device."""

    def apply(self) -> Update:
        """After `reduce`: clip, update and clear the gradient."""

    def discard(self) -> None:
        """After `reduce`: clear the gradient, leaving weights and optimizer as they were."""

    def loss_scale(self) -> LossScale | None: ...

    def set_loss_scale(self, state: LossScale) -> None: ...

    def whole_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Each parameter gathered in the working precision. Read-only, and valid until the next update."""
