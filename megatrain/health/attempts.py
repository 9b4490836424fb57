"""Running a step several times from one state, of which at most the last makes an update."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from megatrain.distributed.seeds import capture_generators, restore_generators
from megatrain.health.guard import Limits
from megatrain.learning.learner import TOO_LARGE, Learner
from megatrain.learning.step import GlobalBatch, SkipCheck, StepResult
from megatrain.learning.task import Task
from megatrain.models.extending import replacing


class Attempts:
    """A withheld update changes no weight, optimizer or expert's bias. This puts back what it does change."""

    def __init__(self, learner: Learner[Task], lr: float, skip_reason: SkipCheck) -> None:
        self.learner, self._lr, self._skip_reason = learner, lr, skip_reason
        engine = learner.engine
        self.generators, self._scale = capture_generators(engine.mesh.device), engine.loss_scale()
        # A plain module may keep statistics in them, as a batch norm does.
        self._buffers = [(each, each.clone()) for each in engine.module.buffers()] if learner.is_plain else []
        self._has_run = False
        self.can_repeat = True
        """It can't once the task has made several updates in the step, or has taken more data."""

    def run(
        self,
        batch: GlobalBatch,
        limits: Limits,
        is_right: Callable[[], bool] = lambda: True,
        generators: dict[str, Any] | None = None,
    ) -> StepResult:
        """Collective. `is_right` is asked after the backward pass. `generators` replace this rank's."""
        if self._has_run:
            self.rewind(generators)
        self._has_run, losses = True, list[float]()

        def skip_reason(loss: float) -> str | None:
            self.can_repeat &= not losses
            losses.append(loss)
            is_held = not is_right() or loss > limits.loss
            return self._skip_reason(loss) or (TOO_LARGE if is_held else None)

        def take_more() -> GlobalBatch | None:
            self.can_repeat = False
            return batch.take_more()

        learner, given = self.learner, replace(batch, take_more=take_more)
        with replacing(learner, "most_grad_norm", limits.grad_norm):
            return learner.task.train_global_batch(learner, given, self._lr, skip_reason)

    def rewind(self, generators: dict[str, Any] | None = None) -> None:
        engine = self.learner.engine
        restore_generators(generators or self.generators, engine.mesh.device)
        if self._scale:
            engine.set_loss_scale(self._scale)
        for buffer, values in self._buffers:
            buffer.copy_(values)
