"""`Task`, which says what is trained, and what it is handed. It knows no engine and no layout."""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from megatrain.building.setup import Setup
from megatrain.config.data import DataConfig
from megatrain.config.schema import Config
from megatrain.config.stages import CUSTOM, Stage
from megatrain.data.batch import BadRecord, Encoded, Loader, LoaderPlan, Record
from megatrain.data.collate import collate, digest
from megatrain.data.loaders import open_record_loader
from megatrain.data.stream.dealt import Prepare
from megatrain.distributed.agreement import describe
from megatrain.distributed.shards import Shard
from megatrain.errors import UserError
from megatrain.learning.learner import Learner, weight_of
from megatrain.learning.runtime import Runtime
from megatrain.learning.step import GlobalBatch, RowSize, SkipCheck, Step, StepResult
from megatrain.models.plain import construct_spec
from megatrain.models.spec import ModelSpec
from megatrain.monitor.progress import Progress

_COUNT = "count of "
# Each open loader has a thread, and a user's code needn't be safe for two.
_ENCODING = threading.Lock()


def count_of(name: str) -> str:
    """The key under which sums say how many terms a figure has, if that isn't the rows' weight."""
    return _COUNT + name


def means_of(sums: Mapping[str, float], weight: float) -> dict[str, float]:
    counts = {name: sums.get(count_of(name), weight) for name in sums if not name.startswith(_COUNT)}
    return {name: sums[name] / count if count else math.nan for name, count in counts.items()}


@dataclass(frozen=True)
class Identity:
    """What a checkpoint records about a task, and a resume compares."""

    model: dict[str, Any]
    """A resume is refused if these differ."""
    data: dict[str, Any]
    """The settings that decide the rows, beside the sources. A resume with others needs `new_data`."""
    files: dict[str, bytes] = field(default_factory=dict)
    """The config and tokenizer of a Hugging Face folder."""
    base: dict[str, Any] | None = None
    """The place of the frozen weights, if the checkpoint leaves some out."""
    reference: dict[str, Any] | None = None
    """The place of the reference model's weights, if it has its own."""
    origins: dict[str, Any] = field(default_factory=dict)
    """The models that the run started from or keeps frozen, by the setting that names each."""
    spec: ModelSpec | None = None
    """The task's model, if it had to be constructed to be described."""
    tensors: dict[str, Shard] = field(default_factory=dict)
    """This rank's share of the source's tensors that the model doesn't hold exactly."""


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
        """It runs after each step, and after that step's evaluation and checkpoint."""
        return

    def on_epoch_end(self, event: Event) -> None:
        """It runs after the step that completes a pass over the data."""
        return

    def sample(self, model: Any, event: Event) -> None:
        """It runs every `log.sample_every` on every rank alike, seeded, in eval mode, without gradients."""
        return

    # The built-in stages use what follows, and most tasks need none of it.

    def describe_stage(self) -> Stage:
        """The settings' defaults, and the keys that are refused."""
        return CUSTOM

    def configure_run(self, config: Config) -> None:
        """It is given the resolved settings before anything is built, and needs no other rank."""
        return

    def open_data_loader(self, data: DataConfig, plan: LoaderPlan) -> Loader[Any]:
        # A model of the user's may learn from a small space of samples, where equal records are no leak.
        identify = None if type(self).identify_record is Task.identify_record else self.identify_record
        return open_record_loader(data, partial(_encoded, self), plan, self.record_preparer(), identify)

    def identify_record(self, record: Record) -> Any:
        """What of a record reaches its row, as JSON values. Records that agree in it are copies."""
        return record

    def record_preparer(self) -> Prepare | None:
        """What the data's workers do to each record before `encode`."""
        return None

    def measure_row(self, row: Any) -> RowSize:
        weight = weight_of(self, row)
        return RowSize(weight, tokens=max(1, weight), targets=weight)

    def digest_row(self, row: Any) -> bytes:
        """What `batch_hash` is made from."""
        return digest(row)

    def filler_row(self) -> Any:
        """What a rank that is short of rows runs at weight zero. None takes the data's first row."""
        return None

    def count_row_flops(self, rows: Sequence[Any]) -> float | None:
        """The FLOPs of training on the rows, or None if they aren't known."""
        return None

    def count_target_bytes(self, rows: Sequence[Any]) -> int:
        """The length of the targets' text; 0 where the loss is no cross-entropy per target."""
        return 0

    def build_model_spec(self, setup: Setup) -> ModelSpec:
        return construct_spec(self.model, self.blocks, setup.config.seed, setup.precision.working)

    def identify_run(self, setup: Setup) -> Identity:
        """Collective. It runs before any engine is made, so that a resume can be refused early."""
        with setup.mesh.world.together():
            spec = self.build_model_spec(setup)
        parameters = {
            name: f"{list(parameter.shape)}{'' if parameter.requires_grad else ' frozen'}"
            for name, parameter in spec.module.named_parameters()
        }
        return Identity({"stage": CUSTOM.name, "parameters": parameters}, {}, spec=spec)

    def build_learners(self, runtime: Runtime) -> dict[str, Learner]:
        """Collective. The trained models by their prefix in a checkpoint; the main one's is empty."""
        return {"": runtime.learner(self)}

    def train_global_batch(
        self, learner: Learner, batch: GlobalBatch, lr: float, skip_reason: SkipCheck
    ) -> StepResult:
        """Collective. It takes one step."""
        return learner.train(batch, lr, skip_reason)

    def score_global_batch(self, learner: Learner, batch: GlobalBatch) -> dict[str, float]:
        """Collective. Sums over all ranks' rows of `loss` and other figures, reported as means."""
        return learner.score(batch)

    def has_loss_by_row(self) -> bool:
        """Whether `loss` takes the data's rows as they are. A task with its own step may rewrite them."""
        return type(self).train_global_batch is Task.train_global_batch

    def score_rows(self, learner: Learner, batch: GlobalBatch) -> list[tuple[np.ndarray, np.ndarray]]:
        """Collective. The summed loss and the weight of each of this rank's rows: whole, or by token."""
        losses = learner.infer_losses(batch, [slice(at, at + 1) for at in range(len(batch.rows))])
        weights = [self.measure_row(row).weight for row in batch.rows]
        return [(np.array([float(loss)]), np.array([n])) for loss, n in zip(losses, weights, strict=True)]

    def follow_logged_step(self, before: Progress, after: Progress) -> None:
        """Collective. It runs once a step is logged and saved, before the hooks."""
        return

    def extra_checkpoint_shards(self) -> dict[str, Shard]:
        """Tensors to save beside the learners'. A resume finds them in `runtime.resumed`."""
        return {}

    def release_run_resources(self) -> None:
        """It runs when the run ends, however that happens, and needs no other rank."""
        return


def _encoded(task: Task, record: Record) -> Encoded[Any]:
    try:
        with _ENCODING:
            row = task.encode(record)
    except (UserError, BadRecord, MemoryError, SystemError):  # The last two aren't the record's fault.
        raise
    except Exception as error:
        raise BadRecord(f"the task's encode() raised {describe(error)}") from error
    return row if isinstance(row, Encoded) else Encoded(row, {"left_out": 1} if row is None else {})
