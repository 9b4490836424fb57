"""One model's update from a global batch, the same however ranks and micro-batches divide it."""

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch import Tensor, nn

from megatrain.building.build import Built
from megatrain.building.setup import Setup
from megatrain.checkpoint.reader import Checkpoint
from megatrain.config.data import DataConfig
from megatrain.config.schema import Config, ParallelConfig, TrainConfig
from megatrain.data.batch import Loader, LoaderPlan
from megatrain.data.collate import map_tensors
from megatrain.data.loaders import eval_sets
from megatrain.distributed.seeds import capture_generators, restore_generators
from megatrain.distributed.shards import Box, Shard
from megatrain.engines.loading import weight_shards
from megatrain.errors import UserError
from megatrain.kernels.packing import to_device
from megatrain.learning.balancing import Balancer
from megatrain.learning.compile_check import check_compiled_blocks
from megatrain.learning.module_checks import ModuleChecks
from megatrain.learning.step import GlobalBatch, RowSize, SkipCheck, Step, StepResult
from megatrain.models.plain import autocast
from megatrain.models.spec import ModelSpec, evaluating
from megatrain.optim.optimizers import set_learning_rate
from megatrain.parallel.stages import results_on_last_stage

NOT_FINITE = "the gradient is not finite"
TOO_LARGE = "the loss or the gradient is too large"
_TAKEN_NAMES = (
    *("step", "grad_norm", "lr", "tokens", "tokens_per_s", "skipped", "batch_hash", "epoch", "data_wait"),
    "weight",
)
AUTO_TOKENS = {"cpu": 4096, "cuda": 8192}
"""The tokens in an automatic micro-batch. On a GPU, language tasks plan their own number."""
# Its ranks then wait for less than a fifth of a step.
_MICRO_BATCHES_PER_PIPELINE_RANK = 4


class Objective(Protocol):
    """The part of a `Task` that a learner calls."""

    def build_model_spec(self, setup: Setup) -> ModelSpec: ...
    def open_data_loader(self, data: DataConfig, plan: LoaderPlan) -> Loader[Any]: ...
    def weight(self, row: Any) -> int: ...
    def measure_row(self, row: Any) -> RowSize: ...
    def digest_row(self, row: Any) -> bytes: ...
    def filler_row(self) -> Any: ...
    def collate(self, rows: list[Any]) -> Any: ...
    def loss(self, model: Any, batch: Any, step: Step) -> Tensor | Mapping[str, Tensor]: ...


class Observer(Protocol):
    """What a learner tells about each of its updates, whether that is applied or not."""

    def before_update(self, batch: GlobalBatch) -> None: ...
    def after_update(self, grad_norm: float) -> None: ...


Own = TypeVar("Own", bound=Objective)


def weight_of(task: Objective, row: Any) -> int:
    weight = task.weight(row)
    with suppress(TypeError):
        if operator.index(weight) >= 0:
            return operator.index(weight)
    raise UserError(f"the task's weight() must return a whole number from 0 up, not {weight!r}")


def is_automatic(config: TrainConfig) -> bool:
    return config.micro_batch_size == "auto" and not config.micro_batch_tokens


@dataclass(frozen=True)
class MicroBatchLimits:
    rows: float = math.inf
    tokens: float = math.inf
    fewest: int = 1
    """The least number of micro-batches, where there are so many rows."""

    @classmethod
    def of(cls, config: Config, auto_tokens: int) -> "MicroBatchLimits":
        train = config.train
        if is_automatic(train):
            return cls.automatic(config.parallel, auto_tokens)
        rows = math.inf if train.micro_batch_size == "auto" else train.micro_batch_size
        return cls(rows, train.micro_batch_tokens or math.inf)

    @classmethod
    def automatic(cls, parallel: ParallelConfig, tokens: int) -> "MicroBatchLimits":
        pipeline = parallel.pipeline
        return cls(tokens=tokens, fewest=_MICRO_BATCHES_PER_PIPELINE_RANK * pipeline if pipeline > 1 else 1)

    def most_rows(self, of: int) -> float:
        return min(self.rows, max(1, of // self.fewest))

    def split(self, row_tokens: Sequence[int]) -> list[slice]:
        """Consecutive rows, as many at a time as fit. A row over the token limit runs alone."""
        slices, start, tokens, rows = [], 0, 0, self.most_rows(len(row_tokens))
        for index, count in enumerate(row_tokens):
            if index > start and (index - start >= rows or tokens + count > self.tokens):
                slices.append(slice(start, index))
                start, tokens = index, 0
            tokens += count
        return [*slices, slice(start, len(row_tokens))] if row_tokens else []


class Learner(Generic[Own]):
    """A task's model on an engine. Its public methods are collective."""

    def __init__(
        self, task: Own, built: Built, setup: Setup, limits: MicroBatchLimits, balancer: Balancer | None
    ) -> None:
        spec, self.engine, self.parameters, self._restores_frozen = built
        self.task, self.limits, self.balancer = task, limits, balancer
        self.is_plain = spec.forward is None
        """No source holds a plain module's frozen weights, so checkpoints do."""
        self.model: Any = spec.module if self.is_plain else spec.forward
        if balancer:
            self.model.routing = balancer.routing
        self._setup, self._mesh, self._part_names = setup, setup.mesh, ["loss"]
        self.stages, self.placements, self._own_blocks = spec.stages, spec.placements, spec.blocks
        self.observers: Sequence[Observer] = ()
        self.most_grad_norm = math.inf
        """A larger gradient makes no update. The guard sets it for a step."""
        self._unchecked_blocks = spec.blocks if spec.compiled and setup.has_values else None
        self._checks = ModuleChecks(spec, self._mesh.shard, setup.first_step) if self.is_plain else None
        with self._mesh.world.together():
            self._filler = filler if (filler := task.filler_row()) is not None else self._first_row()

    @cached_property
    def blocks(self) -> list[str]:
        """The names of the whole model's blocks, in its order."""
        paths = {module: path for path, module in self.engine.module.named_modules()}
        parts = self._mesh.pipeline.gather([paths[block] for block in self._own_blocks])
        names = {name for part in parts for name in part}
        return [path for path in paths.values() if path in names]

    def batch_of(self, rows: list[Any], indices: list[int], step: int) -> GlobalBatch:
        """A global batch of rows that the task made itself."""
        sizes = [self.task.measure_row(row) for row in rows]
        own = [sum(size.weight for size in sizes), len(self.limits.split([size.tokens for size in sizes]))]
        weights, counts = zip(*self._mesh.data.gather_integers(own), strict=True)
        return GlobalBatch(step, rows, indices, sum(weights), max(counts))

    def gather(self, batch: GlobalBatch, values: Sequence[Any]) -> dict[int, Any]:
        """It takes a JSON value for each of this rank's rows, and gives all ranks' by their places."""
        parts = self._mesh.data.gather(list(zip(batch.indices, values, strict=True)))
        return dict(sorted((pair for part in parts for pair in part), key=lambda pair: pair[0]))

    def add_up(self, counts: Mapping[str, int]) -> dict[str, int]:
        """It turns counts over this rank's rows into counts over the global batch."""
        return self._mesh.data.add_up(counts)

    def restore_weights(self, checkpoint: Checkpoint, prefix: str) -> None:
        """It loads what the builder has left to the resumed checkpoint, which must hold exactly that."""
        shards, section = weight_shards(self.engine, self._restores_frozen), f"{prefix}model/"
        with self._mesh.world.patiently():
            checkpoint.load_into({section + name: shard for name, shard in shards.items()}, section)
        self.engine.refresh()

    def copy_weights(self) -> dict[str, Shard]:
        """A copy on the CPU of this rank's part of all that training changes."""
        return {
            name: replace(
                shard, boxes=tuple(Box(box.offsets, box.values.to("cpu", copy=True)) for box in shard.boxes)
            )
            for name, shard in weight_shards(self.engine).items()
        }

    @contextmanager
    def with_weights(self, copy: Mapping[str, Shard]) -> Iterator[None]:
        """Within the block, the model has the weights of an earlier `copy_weights`."""
        own = self.copy_weights()
        self._put_weights(copy)
        try:
            yield
        finally:
            self._put_weights(own)

    def _put_weights(self, copy: Mapping[str, Shard]) -> None:
        for name, live in weight_shards(self.engine).items():
            for box, source in zip(live.boxes, copy[name].boxes, strict=True):
                box.values.copy_(source.values)
        self.engine.refresh()

    def train(self, batch: GlobalBatch, lr: float, skip_reason: SkipCheck) -> StepResult:
        assert self.engine.optimizer is not None
        if self._unchecked_blocks is not None:  # A pipeline stage with no block takes part too.
            self._check_compiled_blocks(batch, self._unchecked_blocks)
        for observer in self.observers:
            observer.before_update(batch)
        sums: dict[str, Tensor] = {}
        with self._checks.same_buffers() if self._checks else nullcontext():
            for index, (collated, step, is_real) in enumerate(self._micro_batches(batch, training=True)):
                compute = partial(self._loss, collated, step, is_real / batch.weight, sums)
                self.engine.accumulate(compute, last=index + 1 == batch.micro_batches)
        if self.balancer:
            self.balancer.collect()
        parts = {
            name: total / batch.weight for name, total in self._reduced(sums, self.engine.reduce).items()
        }
        loss = parts.pop("loss")
        parts |= self.balancer.metrics() if self.balancer else {}
        if reason := skip_reason(loss):
            self._after_update(grad_norm := self.engine.discard())
            return StepResult(loss, grad_norm, reason, parts)
        set_learning_rate(self.engine.optimizer, lr)
        update = self.engine.apply(self.most_grad_norm)
        self._after_update(update.grad_norm)
        if self.balancer and update.applied:
            self.balancer.after_update()
        reason = TOO_LARGE if math.isfinite(update.grad_norm) else NOT_FINITE
        return StepResult(loss, update.grad_norm, None if update.applied else reason, parts)

    def _after_update(self, grad_norm: float) -> None:
        for observer in self.observers:
            observer.after_update(grad_norm)

    def infer_losses(
        self,
        batch: GlobalBatch,
        slices: list[slice] | None = None,
        watching: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> list[Tensor]:
        """The loss of each micro-batch of a training step, in evaluation mode. It leaves no trace.

        `slices` gives other micro-batches of the rows. A pipeline has the losses on its last stage.
        """
        if slices is not None:
            batch = replace(batch, micro_batches=self._mesh.data.reduce_integers([len(slices)], "max")[0])
        generators, scale = capture_generators(self._mesh.device), self.engine.loss_scale()
        losses: list[Tensor] = []

        def compute(collated: Any, step: Step, is_real: bool) -> Tensor:
            with results_on_last_stage(self.stages), watching() if is_real else nullcontext():
                loss = self._loss(collated, replace(step, training=False), 1.0, {})
            losses.extend([loss.detach()] * is_real)
            return loss * 0

        with evaluating(self.engine.module):
            for index, micro_batch in enumerate(self._micro_batches(batch, True, slices), 1):
                if self.is_plain:  # Its loss may use autograd, as a gradient penalty does.
                    self.engine.accumulate(partial(compute, *micro_batch), last=index == batch.micro_batches)
                else:
                    self.engine.infer(partial(compute, *micro_batch))
        if self.is_plain:
            self.engine.reduce(torch.zeros(1, dtype=torch.float64, device=self._mesh.device))
            self.engine.discard()
            if scale:
                self.engine.set_loss_scale(scale)
        restore_generators(generators, self._mesh.device)
        return losses

    def score(self, batch: GlobalBatch) -> dict[str, float]:
        """The loss and its parts in evaluation mode, summed over all ranks' rows."""
        sums: dict[str, Tensor] = {}
        with evaluating(self.engine.module):
            for collated, step, is_real in self._micro_batches(batch, training=False):
                with results_on_last_stage(self.stages):
                    self.engine.infer(partial(self._loss, collated, step, is_real, sums))
        return self._reduced(sums, lambda own: self._mesh.loss.all_reduce(own).tolist())

    def map(self, batch: GlobalBatch, compute: Callable[[Any], Tensor]) -> list[Tensor]:
        """`compute` of each of this rank's micro-batches. Fillers run too, but have no result."""
        results = [(compute(each), is_real) for each, _, is_real in self._micro_batches(batch, training=True)]
        return [result for result, is_real in results if is_real]

    def _check_compiled_blocks(self, batch: GlobalBatch, blocks: Sequence[nn.Module]) -> None:
        def first_loss() -> Callable[[], Tensor]:
            collated, step, _ = next(self._micro_batches(batch, training=True))
            # At weight 0, so that it counts for nothing. The check supplies the blocks' gradients.
            return partial(self._loss, collated, step, 0.0, {})

        check_compiled_blocks(self.engine, blocks, first_loss, self._setup)
        self._unchecked_blocks = None

    def _micro_batches(
        self, batch: GlobalBatch, training: bool, slices: list[slice] | None = None
    ) -> Iterator[tuple[Any, Step, bool]]:
        """The agreed number on every rank, each with whether it is real or a filler."""
        task, seed, device = self.task, self._setup.config.seed, self._mesh.device
        slices = slices or self.limits.split([task.measure_row(row).tokens for row in batch.rows])
        for part in slices + [None] * (batch.micro_batches - len(slices)):
            rows, indices = (batch.rows[part], batch.indices[part]) if part else ([self._filler], [0])
            keys = [
                (seed, batch.step if training else task.digest_row(row).hex(), index)
                for row, index in zip(rows, indices, strict=True)
            ]
            step = Step(number=batch.step, training=training, device=device, _row_keys=keys)
            yield map_tensors(lambda tensor: tensor.to(device), task.collate(rows)), step, part is not None

    def _loss(self, collated: Any, step: Step, factor: float, sums: dict[str, Tensor]) -> Tensor:
        if self.balancer:
            self.balancer.routing.is_counting = step.training and bool(factor)
        with ExitStack() as stack:
            if self._checks:
                stack.enter_context(self._checks.same_block_calls(step.number))
                stack.enter_context(autocast(self._mesh.device, self._setup.precision.working))
            named = _summed(self.task.loss(self.model, collated, step))
        is_counted = factor and (self.stages is None or self.stages.has_loss)
        for name, value in named.items() if is_counted else ():
            sums[name] = sums.get(name, 0) + value.detach().double()
        return named["loss"].float() * factor

    def _reduced(self, sums: dict[str, Tensor], reduce: Callable[[Tensor], list[float]]) -> dict[str, float]:
        """Each part that any rank has. Only a name that is met for the first time costs another exchange."""
        known, device = self._part_names, self._mesh.device
        new = {name: total for name, total in sums.items() if name not in known}
        zero = torch.zeros((), dtype=torch.float64, device=device)
        marks = to_device([len(new), 1, *(name in sums for name in known[1:])], device)
        totals = reduce(torch.cat([torch.stack([sums.get(name, zero) for name in known]), marks]))
        any_new, *seen = totals[len(known) :]
        parts = {name: total for name, total, is_seen in zip(known, totals, seen, strict=False) if is_seen}
        added = self._mesh.loss.add_up({name: float(total) for name, total in new.items()}) if any_new else {}
        known += added
        return parts | added

    def _first_row(self) -> Any:
        """A rank may run a filler before it has been dealt any row, so it reads one for itself."""
        config = self._setup.config
        data = config.data if self._setup.folder else next(iter(eval_sets(config.data).values()))
        # An earlier data order may train on `data.eval`'s files, which the present one would refuse.
        position = self._setup.resumed.data_position() if self._setup.resumed else None
        plan = LoaderPlan(
            config.seed, lambda _: 1, epochs=1, order=position.get("order", 1) if position else None
        )
        with closing(self.task.open_data_loader(data.model_copy(update={"queue_size": 1}), plan)) as loader:
            while not ((batch := next(loader)).rows and weight_of(self.task, batch.rows[0])):
                if batch.last:
                    raise UserError(
                        "data.train gives no row: the task leaves out every record, or weighs it 0"
                    )
        return batch.rows[0]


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
    return {name: value.sum(dtype=torch.float32) if value.ndim else value for name, value in named.items()}
