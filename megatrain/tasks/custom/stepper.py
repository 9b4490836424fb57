"""A user's loss as an objective, and the steps that it takes."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from megatrain.errors import UserError, listed
from megatrain.models.spec import ModelSpec
from megatrain.tasks.custom.autocast import autocast, fit_norms
from megatrain.tasks.custom.block_calls import BlockCalls
from megatrain.tasks.custom.building import StartingWeights
from megatrain.tasks.custom.rows import map_tensors
from megatrain.tasks.custom.task import Step, Task
from megatrain.training.learner import Learner
from megatrain.training.runtime import Runtime
from megatrain.training.task import Loss, RowSize, Share, SkipCheck, StepResult, Workload

logger = logging.getLogger(__name__)

_CHECKED_STEPS = 20
_TAKEN_NAMES = (
    *("step", "grad_norm", "lr", "tokens", "tokens_per_s", "skipped", "batch_hash", "epoch", "data_wait"),
    "weight",
)


@dataclass(frozen=True)
class Row:
    value: Any
    weight: int
    digest: bytes

    @property
    def size(self) -> RowSize:
        return RowSize(self.weight, tokens=max(1, self.weight), targets=self.weight)


@dataclass(frozen=True)
class _MicroBatch:
    batch: Any
    step: Step
    is_real: bool


class CustomStepper:
    """Its own objective, so that it can add up parts whose names only the user's loss knows."""

    parts: Sequence[str] = ()

    def __init__(
        self, task: Task, spec: ModelSpec, weights: StartingWeights, filler: Row, runtime: Runtime
    ) -> None:
        self._task, self._module, self._weights, self._runtime = task, spec.module, weights, runtime
        self._filler, self._mesh = replace(filler), runtime.mesh
        fit_norms(spec.module, runtime.precision.working)
        self.learner = runtime.learner(spec, self)
        self.learner.saves_frozen = True
        self._block_calls = BlockCalls(spec, self._mesh.world)
        self._is_training = True
        self._part_sums: dict[str, Tensor] = {}
        self._buffers_are_checked = False

    @property
    def learners(self) -> Mapping[str, Learner[Any]]:
        return self.learner.learners

    def workload(self, rows: Sequence[Row]) -> Workload:
        return self.learner.workload(rows)

    def train(self, share: Share[Row], agreed: Workload, lr: float, skip_reason: SkipCheck) -> StepResult:
        self._is_training = True
        self._weights.release()
        buffers = {} if self._buffers_are_checked else self._copy_buffers()
        result = self.learner.train(share, agreed, lr, skip_reason)
        self._warn_of_changes(buffers)
        return replace(
            result, metrics={name: total / agreed.weight for name, total in self._take_parts().items()}
        )

    def score(self, share: Share[Row], agreed: Workload) -> dict[str, float]:
        self._is_training = False
        return self.learner.score(share, agreed) | self._take_parts()

    def measure(self, row: Row) -> RowSize:
        return row.size

    def filler(self) -> Row:
        return self._filler

    def collate(self, share: Share[Row]) -> _MicroBatch:
        seed, device = self._runtime.config.seed, self._mesh.device
        keys = [
            (seed, share.step if self._is_training else row.digest.hex(), index)
            for row, index in zip(share.rows, share.indices, strict=True)
        ]
        step = Step(number=share.step, training=self._is_training, device=device, _row_keys=keys)
        batch = map_tensors(
            lambda tensor: tensor.to(device), self._task.collate([r.value for r in share.rows])
        )
        return _MicroBatch(batch, step, is_real=share.rows[0] is not self._filler)

    def loss(self, micro_batch: _MicroBatch) -> Loss:
        is_checked = micro_batch.step.number < self._runtime.first_step + _CHECKED_STEPS
        with (
            self._block_calls.checked() if is_checked else nullcontext(),
            autocast(self._mesh.device, self._runtime.precision.working),
        ):
            sums = _summed(self._task.loss(self._module, micro_batch.batch, micro_batch.step))
        total = sums.pop("loss")
        for name, part in sums.items() if micro_batch.is_real else ():
            self._part_sums[name] = self._part_sums.get(name, 0) + part.detach().double()
        return Loss(total)

    def _take_parts(self) -> dict[str, float]:
        """Collective: each part's sum over all ranks since the last call."""
        totals = self._mesh.world.add_up({name: float(total) for name, total in self._part_sums.items()})
        self._part_sums = {}
        return dict(sorted(totals.items()))

    def _copy_buffers(self) -> dict[str, Tensor]:
        return {name: buffer.clone() for name, buffer in self._module.named_buffers()}

    def _warn_of_changes(self, before: dict[str, Tensor]) -> None:
        if not before:
            return
        self._buffers_are_checked = True
        now = dict(self._module.named_buffers())
        mine = [name for name in before if name not in now or not _is_same(before[name], now[name])]
        if changed := sorted({name for names in self._mesh.world.gather(mine) for name in names}):
            logger.warning(
                "Training changes the buffers %s. Each rank has its own, and a checkpoint keeps rank 0's, so "
                "the result may depend on the layout and on resuming.",
                listed(changed),
            )


def _is_same(before: Tensor, after: Tensor) -> bool:
    return before.shape == after.shape and bool(((before == after) | (before.isnan() & after.isnan())).all())


def _summed(returned: Any) -> dict[str, Tensor]:
    named = returned if isinstance(returned, Mapping) else {"loss": returned}
    if "loss" not in named or not all(isinstance(k, str) and torch.is_tensor(v) for k, v in named.items()):
        kinds = {name: type(value).__name__ for name, value in named.items()}
        raise UserError(
            f'the task\'s loss() must return a tensor, or tensors by name with one called "loss"; got {kinds}'
        )
    if taken := [name for name in named if name in _TAKEN_NAMES or name.startswith("eval_")]:
        raise UserError(
            f"the task's loss() has a part called {taken[0]!r}, as the run's own log does; rename it"
        )
    return {name: value.sum(dtype=torch.float32) for name, value in named.items()}
