"""What a stage supplies to the loop. None of it knows which engine runs it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Protocol, TypeVar

from torch import Tensor

from megatrain.config.data import DataConfig
from megatrain.data.batch import Loader, LoaderPlan

if TYPE_CHECKING:
    from megatrain.monitor.progress import Progress
    from megatrain.training.learner import Learner
    from megatrain.training.runtime import Runtime

Row = TypeVar("Row")
MicroBatch = TypeVar("MicroBatch")

_COUNT = "count of "


class RowSize(NamedTuple):
    weight: int
    """The row's part of the number that the summed loss is divided by: its targets, or 1 for a pair."""
    tokens: int
    targets: int


@dataclass(frozen=True)
class Share(Generic[Row]):
    """Rows of a step's global batch, with their places in it."""

    rows: list[Row]
    indices: list[int]
    step: int
    origins: Sequence[str] = ()
    """Where each row came from, for people to read. A micro-batch has none."""


class Workload(NamedTuple):
    """Of one rank; or, once agreed, the sum of all ranks' weights and the most passes that any needs."""

    weight: int
    passes: int


@dataclass(frozen=True)
class Loss:
    """Sums over a micro-batch, not means: the loop divides by the global weight, once."""

    total: Tensor
    parts: Mapping[str, Tensor] = field(default_factory=dict)
    without_auxiliary: Tensor | None = None
    """What evaluation reports, if not `total`."""


class Objective(Protocol[Row, MicroBatch]):
    """A loss over rows."""

    @property
    def parts(self) -> Sequence[str]:
        """The names that `Loss.parts` may have."""

    def measure(self, row: Row) -> RowSize: ...

    def filler(self) -> Row:
        """A small valid row, which a rank that is short of rows runs at weight zero."""

    def collate(self, share: Share[Row]) -> MicroBatch:
        """Runs before the model's forward pass and on every rank alike, so it may consult frozen models."""

    def loss(self, micro_batch: MicroBatch) -> Loss:
        """Runs inside the model's forward pass, where its weights can be read."""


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


AfterStep = Callable[["Progress", "Progress", StepResult], None]
"""Takes the progress before and after a step, and its result."""

SkipCheck = Callable[[float], str | None]
"""Takes a step's loss, and gives the reason to skip its update, if any."""


class Stepper(Protocol[Row]):
    """Turns batches into updates. A `Learner` is the usual one; RL brings its own."""

    @property
    def learners(self) -> Mapping[str, "Learner[Any]"]:
        """By their prefix in a checkpoint; the main model's is empty."""

    def workload(self, rows: Sequence[Row]) -> Workload: ...

    def train(self, share: Share[Row], agreed: Workload, lr: float, skip_reason: SkipCheck) -> StepResult: ...

    def score(self, share: Share[Row], agreed: Workload) -> dict[str, float]:
        """Sums over all ranks' rows of `loss` and other figures. Evaluation reports `means_of` them."""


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


class Task(Protocol[Row]):
    def open_loader(self, data: DataConfig, plan: LoaderPlan) -> Loader[Row]: ...

    def measure(self, row: Row) -> RowSize: ...

    def content(self, row: Row) -> bytes:
        """What `batch_hash` digests."""

    def identify(self, runtime: "Runtime") -> Identity:
        """Collective, and before `start`, so that a resume can be refused before any model is built."""

    def start(self, runtime: "Runtime") -> Stepper[Row]:
        """Collective. Build the models through `runtime`; the loop loads the learners' weights."""
