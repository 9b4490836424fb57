"""What a user writes, and what it is handed. These names are public."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from megatrain.distributed.seeds import derive_seed
from megatrain.tasks.custom.rows import collate


@dataclass(frozen=True, kw_only=True)
class Step:
    """When a loss is computed, and random numbers for its rows that are the same on every layout."""

    number: int
    """From 1. In an evaluation, the step after which it runs."""
    training: bool
    device: torch.device
    _row_keys: Sequence[tuple[int | str, ...]] = field(repr=False)

    def uniform(self, name: str, shape: Sequence[int] = ()) -> Tensor:
        """`[rows, *shape]`, from 0 to below 1. Each name gives other numbers."""
        return self._draw(name, lambda generator: generator.random(tuple(shape), np.float32))

    def normal(self, name: str, shape: Sequence[int] = ()) -> Tensor:
        """`[rows, *shape]`, from the standard normal distribution."""
        return self._draw(name, lambda generator: generator.standard_normal(tuple(shape), np.float32))

    def _draw(self, name: str, draw: Callable[[np.random.Generator], Any]) -> Tensor:
        # Unlike PyTorch's, NumPy's first numbers don't depend on how many follow, and so not on padding.
        rows = [draw(np.random.default_rng(derive_seed(*key, name))) for key in self._row_keys]
        return torch.from_numpy(np.stack(rows)).to(self.device)


@dataclass(frozen=True, kw_only=True)
class Event:
    """What a hook is told. Hooks run on every rank."""

    step: int
    epoch: int
    """Whole passes over the data so far."""
    metrics: Mapping[str, float]
    """This step's `loss`, `grad_norm` and named parts, over the global batch."""
    skipped: bool
    rank: int
    device: torch.device
    output_dir: Path
    tensorboard: Any
    """The run's `SummaryWriter` on rank 0; None on the others, or if `log.tensorboard` is off."""
    _weights: Callable[[], Iterator[tuple[str, Tensor]]] = field(repr=False)

    def weights(self) -> dict[str, Tensor]:
        """A copy of the whole parameters on the CPU, in the working precision. Every rank must call it."""
        return {name: whole.detach().to("cpu", copy=True) for name, whole in self._weights()}


class Task(ABC):
    """A model and its loss. Only `model` and `loss` have to be written."""

    @abstractmethod
    def model(self) -> nn.Module:
        """Build the module on the CPU, with its starting weights. The random generators are seeded."""

    @abstractmethod
    def loss(self, model: Any, batch: Any, step: Step) -> Tensor | Mapping[str, Tensor]:
        """The loss, or a mapping of `"loss"` and parts to log. Each is summed here: never take a mean."""

    def encode(self, record: dict[str, Any]) -> Any:
        """A record's row, or None to leave it out. An exception makes it a bad row."""
        return record

    def weight(self, row: Any) -> int:
        """The row's part of the number that the summed loss is divided by, such as its count of targets."""
        return 1

    def collate(self, rows: list[Any]) -> Any:
        """A micro-batch, whose tensors are then moved to the device."""
        return collate(rows)

    def blocks(self, model: Any) -> Sequence[nn.Module]:
        """The modules to gather one at a time. In a step, every batch must call them in the same way."""
        lists = (getattr(model, name, None) for name in ("blocks", "layers"))
        return next((list(each) for each in lists if isinstance(each, nn.ModuleList | nn.Sequential)), [])

    def on_step_end(self, event: Event) -> None:
        """After each step, and after its evaluation and checkpoint."""
        return

    def on_epoch_end(self, event: Event) -> None:
        """After the step that completes a pass over the data."""
        return

    def sample(self, model: Any, event: Event) -> None:
        """Every `log.sample_every`, on every rank alike: in evaluation mode, without gradients, seeded."""
        return
