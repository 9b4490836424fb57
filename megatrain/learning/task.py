"""`Task`, which says what is trained, and what it is handed. It knows no engine and no layout."""

import math
import operator
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from megatrain.config.data import DataConfig
from megatrain.config.schema import Config
from megatrain.config.stages import CUSTOM, Stage
from megatrain.data.batch import BadRecord, Encoded, Loader, LoaderPlan, Record
from megatrain.data.collate import collate, digest
from megatrain.data.loaders import open_record_loader
from megatrain.data.stream.dealt import Prepare
from megatrain.distributed.agreement import describe
from megatrain.distributed.seeds import derive_seed
from megatrain.distributed.shards import Shard
from megatrain.errors import UserError
from megatrain.models.plain import construct_spec
from megatrain.models.spec import ModelSpec

if TYPE_CHECKING:
    from megatrain.learning.learner import Learner
    from megatrain.learning.runtime import Runtime

_COUNT = "count of "
# Each open loader has a thread, and a user's code needn't be safe for two.
_ENCODING = threading.Lock()

SkipCheck = Callable[[float], str | None]
"""Takes a step's loss, and gives the reason to skip its update, if any."""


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
    """Of all ranks' rows."""
    micro_batches: int
    """The most that any rank needs."""
    origins: Sequence[str] = ()
    """Where each row came from, for people to read."""
    take_more: Callable[[], "GlobalBatch | None"] = lambda: None
    """Collective. The data's next batch as a further part of this step; None where the data has ended."""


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


def count_of(name: str) -> str:
    """Among sums, the key for how many terms a figure has, where that isn't the rows' weight."""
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
    """Beside the sources, what decides the rows. If these differ, a resume needs `new_data`."""
    files: dict[str, bytes] = field(default_factory=dict)
    """The config and tokenizer of a Hugging Face folder."""
    base: dict[str, Any] | None = None
    """Where the frozen weights are, if the checkpoint leaves some out."""
    reference: dict[str, Any] | None = None
    """Where the reference model's weights are, if it has its own."""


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

    # What follows has long names, and `Task` no attributes, so as not to meet a subclass's own.

    def describe_stage(self) -> Stage:
        """The settings' defaults, and the keys that are refused."""
        return CUSTOM

    def configure_run(self, config: Config) -> None:
        """Given the resolved settings, before anything is built. It needs no other rank."""
        return

    def open_data_loader(self, data: DataConfig, plan: LoaderPlan) -> Loader[Any]:
        return open_record_loader(data, partial(_encoded, self), plan, self.record_preparer())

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
        """Of training on them; None if it isn't known."""
        return None

    def count_target_bytes(self, rows: Sequence[Any]) -> int:
        """The length of the targets' text; 0 where the loss is no cross-entropy per target."""
        return 0

    def build_model_spec(self, runtime: "Runtime") -> ModelSpec:
        return construct_spec(self.model, self.blocks, runtime.config.seed, runtime.precision.working)

    def identify_run(self, runtime: "Runtime") -> Identity:
        """Collective, and before any engine is made, so that a resume can be refused early."""
        parameters = {
            name: f"{list(parameter.shape)}{'' if parameter.requires_grad else ' frozen'}"
            for name, parameter in runtime.spec_of(self).module.named_parameters()
        }
        return Identity({"stage": CUSTOM.name, "parameters": parameters}, {})

    def split_model_spec(self, spec: ModelSpec) -> ModelSpec:
        """Collective. This rank's part of the model. A plain module is never split."""
        return spec

    def build_learners(self, runtime: "Runtime") -> dict[str, "Learner"]:
        """Collective. The trained models by their prefix in a checkpoint; the main one's is empty."""
        return {"": runtime.learner(self)}

    def train_global_batch(
        self, learner: "Learner", batch: GlobalBatch, lr: float, skip_reason: SkipCheck
    ) -> StepResult:
        """Collective. A step."""
        return learner.train(batch, lr, skip_reason)

    def score_global_batch(self, learner: "Learner", batch: GlobalBatch) -> dict[str, float]:
        """Collective. Sums over all ranks' rows of `loss` and other figures, reported as means."""
        return learner.score(batch)

    def extra_checkpoint_shards(self) -> dict[str, Shard]:
        """Tensors to save beside the learners'. A resume finds them in `runtime.resumed`."""
        return {}

    def release_run_resources(self) -> None:
        """When the run ends, however it does. It needs no other rank."""
        return


def weight_of(task: Task, row: Any) -> int:
    weight = task.weight(row)
    with suppress(TypeError):
        if operator.index(weight) >= 0:
            return operator.index(weight)
    raise UserError(f"the task's weight() must return a whole number from 0 up, not {weight!r}")


def _encoded(task: Task, record: Record) -> Encoded[Any]:
    try:
        with _ENCODING:
            row = task.encode(record)
    except (UserError, BadRecord, MemoryError, SystemError):  # The last two aren't the record's fault.
        raise
    except Exception as error:
        raise BadRecord(f"the task's encode() raised {describe(error)}") from error
    return row if isinstance(row, Encoded) else Encoded(row, {"left_out": 1} if row is None else {})
