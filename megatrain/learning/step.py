"""What a step takes and gives: its global batch, what its loss is told, and its result."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from megatrain.data.batch import DocumentSpan
from megatrain.distributed.seeds import derive_seed

SkipCheck = Callable[[float], str | None]
"""A function that takes a step's loss, and gives the reason to skip its update, if any."""


class RowSize(NamedTuple):
    weight: int
    tokens: int
    targets: int


@dataclass(frozen=True)
class GlobalBatch:
    """This rank's rows of a step, and what all ranks have agreed on about the whole."""

    step: int
    rows: list[Any]
    indices: list[int]
    """Each row's place among all ranks' rows."""
    weight: int
    """The sum of all ranks' rows' weights."""
    micro_batches: int
    """The most that any rank needs."""
    origins: Sequence[str] = ()
    """Each row's file and line, for people to read."""
    take_more: Callable[[], "GlobalBatch | None"] = lambda: None
    """Collective. The data's next batch as a further part of this step; None where the data has ended."""
    documents: Sequence[Sequence[DocumentSpan]] = ()
    """Each row's documents, where the loader names them."""


@dataclass(frozen=True)
class StepResult:
    loss: float
    grad_norm: float
    skipped: str | None = None
    """Why there was no update."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    generated_tokens: int = 0
    """Tokens that the step made itself, over all ranks, on top of the batch's own."""
    samples: Sequence[Mapping[str, Any]] = ()
    """Examples of what the model wrote, which are recorded if the step is logged."""
    advice: str = ""
    """The way out, if the step had nothing to learn from. A run that has only such steps fails with it."""
    findings: Mapping[str, Any] = field(default_factory=dict)
    """What the guard has found out about a step that it skipped, for `skipped.jsonl`."""


@dataclass(frozen=True, kw_only=True)
class Step:
    """The step that a loss is computed in, with random numbers by row that are the same on every layout."""

    number: int
    """The step, counted from 1. In an evaluation, it is the step after which that runs."""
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
