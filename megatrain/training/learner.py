"""One model's update from a global batch, the same however ranks and micro-batches divide it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from megatrain.distributed.mesh import Mesh
from megatrain.engines.engine import Engine
from megatrain.models.spec import Weights, evaluating
from megatrain.optim.optimizers import set_learning_rate
from megatrain.training.micro_batches import MicroBatchLimits
from megatrain.training.task import Objective, Share, SkipCheck, StepResult, Workload

Row = TypeVar("Row")

NOT_FINITE = "the gradient is not finite"


class Learner(Generic[Row]):
    def __init__(
        self,
        engine: Engine,
        objective: Objective[Row, Any],
        initial_weights: Weights,
        limits: MicroBatchLimits,
        mesh: Mesh,
    ) -> None:
        self.engine, self.objective, self.initial_weights = engine, objective, initial_weights
        self._limits, self._mesh = limits, mesh
        self.saves_frozen = False
        """Checkpoints hold the frozen weights too, where there is no source to record for them."""

    @property
    def learners(self) -> Mapping[str, "Learner[Any]"]:
        return {"": self}

    def workload(self, rows: Sequence[Row]) -> Workload:
        sizes = [self.objective.measure(row) for row in rows]
        return Workload(
            sum(size.weight for size in sizes), len(self._limits.split([s.tokens for s in sizes]))
        )

    def agree(self, rows: Sequence[Row]) -> Workload:
        """Collective. For rows that a stepper made itself; the loop agrees on a batch's workload for it."""
        weights, passes = zip(*self._mesh.world.gather_integers(self.workload(rows)), strict=True)
        return Workload(sum(weights), max(passes))

    def train(self, share: Share[Row], agreed: Workload, lr: float, skip_reason: SkipCheck) -> StepResult:
        assert self.engine.optimizer is not None
        sums = self._zero_sums()
        for index, (rows, is_real) in enumerate(self.passes(share, agreed)):
            micro_batch = self.objective.collate(rows)
            compute = partial(self._weighted_loss, micro_batch, is_real / agreed.weight, sums)
            self.engine.accumulate(compute, last=index + 1 == agreed.passes)
        loss, _, *parts = (total / agreed.weight for total in self.engine.reduce(sums))
        metrics = dict(zip(self.objective.parts, parts, strict=True))
        if reason := skip_reason(loss):
            self.engine.discard()
            return StepResult(loss, math.nan, reason, metrics)
        set_learning_rate(self.engine.optimizer, lr)
        update = self.engine.apply()
        return StepResult(loss, update.grad_norm, None if update.applied else NOT_FINITE, metrics)

    def score(self, share: Share[Row], agreed: Workload) -> dict[str, float]:
        sums = self._zero_sums()
        with evaluating(self.engine.module):
            for rows, is_real in self.passes(share, agreed):
                self.engine.infer(partial(self._weighted_loss, self.objective.collate(rows), is_real, sums))
        torch.distributed.all_reduce(sums)
        return dict(zip(["loss", *self.objective.parts], sums.tolist()[1:], strict=True))

    def passes(self, share: Share[Row], agreed: Workload) -> Iterator[tuple[Share[Row], bool]]:
        """The agreed number of micro-batches on every rank, each with whether it is real or a filler."""
        slices = self._limits.split([self.objective.measure(row).tokens for row in share.rows])
        for part in slices:
            yield Share(share.rows[part], share.indices[part], share.step), True
        for _ in range(agreed.passes - len(slices)):
            yield Share([self.objective.filler()], [0], share.step), False

    def _zero_sums(self) -> Tensor:
        """For the loss, the loss without auxiliary terms, and each part."""
        return torch.zeros(2 + len(self.objective.parts), dtype=torch.float64, device=self._mesh.device)

    def _weighted_loss(self, micro_batch: Any, factor: float, sums: Tensor) -> Tensor:
        loss = self.objective.loss(micro_batch)
        if factor:
            main = loss.total if loss.without_auxiliary is None else loss.without_auxiliary
            parts = [loss.parts.get(name, sums.new_zeros(())) for name in self.objective.parts]
            sums += torch.stack([value.detach().double() for value in (loss.total, main, *parts)])
        return loss.total.float() * factor
