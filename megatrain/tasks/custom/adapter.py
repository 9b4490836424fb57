"""A user's task as the loop's `Task`."""

import operator
import threading
from contextlib import closing

from megatrain.config.data import DataConfig
from megatrain.config.schema import Config
from megatrain.data.batch import BadRecord, Encoded, Loader, LoaderPlan, Record
from megatrain.data.loaders import open_record_loader
from megatrain.distributed.agreement import describe
from megatrain.errors import UserError
from megatrain.tasks.custom.building import build_spec
from megatrain.tasks.custom.hooks import Hooks
from megatrain.tasks.custom.rows import digest
from megatrain.tasks.custom.stepper import CustomStepper, Row
from megatrain.tasks.custom.task import Task
from megatrain.training.runtime import Runtime
from megatrain.training.task import Identity, RowSize, Stepper


class CustomTask:
    def __init__(self, task: Task, config: Config) -> None:
        self._task, self._config = task, config
        # Each open loader has a thread, and a user's code needn't be safe for two.
        self._encoding = threading.Lock()

    def open_loader(self, data: DataConfig, plan: LoaderPlan) -> Loader[Row]:
        return open_record_loader(data, self._encode, plan)

    def measure(self, row: Row) -> RowSize:
        return row.size

    def content(self, row: Row) -> bytes:
        return row.digest

    def identify(self, runtime: Runtime) -> Identity:
        """Only the built module tells what a user's model is."""
        with runtime.mesh.world.together():
            self._spec, self._weights = build_spec(self._task, self._config.seed)
        parameters = {
            name: f"{list(parameter.shape)}{'' if parameter.requires_grad else ' frozen'}"
            for name, parameter in self._spec.module.named_parameters()
        }
        return Identity({"stage": "custom", "parameters": parameters}, {})

    def start(self, runtime: Runtime) -> Stepper[Row]:
        with runtime.mesh.world.together():
            filler = self._first_row()
        stepper = CustomStepper(self._task, self._spec, self._weights, filler, runtime)
        runtime.after_step.append(Hooks(self._task, stepper.learner.engine, runtime).after_step)
        return stepper

    def _encode(self, record: Record) -> Encoded[Row]:
        try:
            with self._encoding:
                value = self._task.encode(record)
        except (UserError, BadRecord, MemoryError, SystemError):  # The last two aren't the record's fault.
            raise
        except Exception as error:
            raise BadRecord(f"the task's encode() raised {describe(error)}") from error
        if value is None:
            return Encoded(None, {"left_out": 1})
        return Encoded(Row(value, self._weight_of(value), digest(value)))

    def _weight_of(self, value: object) -> int:
        weight = self._task.weight(value)
        try:
            if operator.index(weight) >= 0:
                return operator.index(weight)
        except TypeError:
            pass
        raise UserError(f"the task's weight() must return a whole number from 0 up, not {weight!r}")

    def _first_row(self) -> Row:
        """A rank may run a filler before it has been dealt any row, so it reads one for itself."""
        data = self._config.data.model_copy(update={"queue_size": 1})
        with closing(self.open_loader(data, LoaderPlan(self._config.seed, lambda _: 1, epochs=1))) as loader:
            while True:
                batch = next(loader)
                if batch.rows and batch.rows[0].weight:
                    return batch.rows[0]
                if batch.last:
                    raise UserError(
                        "data.train gives no row: the task leaves out every record, or weighs it 0"
                    )
