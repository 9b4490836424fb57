"""Calling a user's hooks after a step."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import Tensor

from megatrain.distributed.seeds import capture_generators, restore_generators, seed_generators
from megatrain.engines.engine import Engine
from megatrain.errors import UserError
from megatrain.models.spec import evaluating
from megatrain.monitor.progress import Progress
from megatrain.tasks.custom.autocast import autocast
from megatrain.tasks.custom.task import Event, Task
from megatrain.training.runtime import Runtime
from megatrain.training.task import StepResult


class Hooks:
    def __init__(self, task: Task, engine: Engine, runtime: Runtime) -> None:
        self._task, self._engine, self._runtime = task, engine, runtime

    def after_step(self, before: Progress, after: Progress, result: StepResult) -> None:
        runtime = self._runtime
        event = Event(
            step=after.step,
            epoch=after.epoch,
            metrics={"loss": result.loss, "grad_norm": result.grad_norm, **result.metrics},
            skipped=result.skipped is not None,
            rank=runtime.mesh.world.rank,
            device=runtime.mesh.device,
            output_dir=Path(runtime.config.output_dir),
            tensorboard=runtime.metrics and runtime.metrics.tensorboard,
            _weights=self._engine.whole_weights,
        )
        self._task.on_step_end(event)
        if after.epoch > before.epoch:
            self._task.on_epoch_end(event)
        if runtime.samples_are_due(before, after) and type(self._task).sample is not Task.sample:
            self._engine.infer(partial(self._sample, replace(event, _weights=_no_weights)))

    def _sample(self, event: Event) -> None:
        module, generators = self._engine.module, capture_generators(event.device)
        seed_generators(self._runtime.config.seed, "sample")
        with evaluating(module), autocast(event.device, self._runtime.precision.working):
            self._task.sample(module, event)
        restore_generators(generators, event.device)


def _no_weights() -> Iterator[tuple[str, Tensor]]:
    raise UserError(
        "event.weights() can't be used in sample(), where the model is running; use on_step_end()"
    )
