"""Everything that a resume restores, and how it goes into and out of a checkpoint."""

from collections import ChainMap, Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

from megatrain.checkpoint.older import generators_in
from megatrain.checkpoint.reader import Checkpoint
from megatrain.config.data import listed
from megatrain.config.durations import EPOCH
from megatrain.config.loading import flatten
from megatrain.config.schema import Config
from megatrain.data.batch import Position
from megatrain.data.catalog import Catalog
from megatrain.data.stream.layout import ORDER_VERSION
from megatrain.data.stream.mix import SKIPS
from megatrain.distributed.mesh import Mesh
from megatrain.distributed.seeds import capture_generators, restore_generators, seed_generators
from megatrain.distributed.shards import Shard
from megatrain.engines.engine import LossScale
from megatrain.engines.loading import weight_shards
from megatrain.health.guard import SpikeGuard
from megatrain.health.rollback import Rollbacks
from megatrain.learning.learner import Learner
from megatrain.monitor.progress import Progress, RunLength
from megatrain.optim.average import MovingAverage
from megatrain.optim.optimizers import check_patterns
from megatrain.optim.schedule import Schedule
from megatrain.optim.state import describe_optimizer, load_optimizer, optimizer_shards
from megatrain.training.intake import BadRowBook, BatchTotals

Learners = Mapping[str, Learner]
"""A run's learners, by their prefix in a checkpoint."""
_SHAPE_OF_SCHEDULE = (
    *("optim.schedule", "optim.warmup", "optim.decay"),
    *("train.max_steps", "train.max_tokens", "train.epochs"),
)
_WEIGHTS_IN_THE_LOSS = ("mtp.weight", "train.z_loss", "moe.loss_weight", "moe.z_loss")


@dataclass(frozen=True)
class DataStart:
    catalog: Catalog
    is_afresh: bool = True
    """The data is read from its start."""
    has_changed: bool = False
    skips: dict[str, Any] = field(default_factory=dict)


class RunState:
    def __init__(self, config: Config, mesh: Mesh, bad_rows: BadRowBook, rollbacks: Rollbacks) -> None:
        self._config, self._mesh = config, mesh
        self.length = RunLength(config.train)
        self.progress = Progress()
        self.schedule = Schedule(config.optim, self.length)
        self.guard, self.rollbacks = SpikeGuard(config.guard, config.train.batch_size_at), rollbacks
        self.average: MovingAverage | None = None
        self.bad_rows = bad_rows
        self.catalog = Catalog(ORDER_VERSION, [])
        self.position: Position | None = None
        """The place after the last batch: all of it just after a resume, and then this rank's part."""
        self._restored: Position | None = None
        self.weight_starts: dict[str, int] = {}
        """The first step after each duration in the sources' weights that the run has reached."""
        self._weight_steps = {
            step for source in listed(config.data.train) for step in source.steps if step > 1
        }
        self.counts: Counter[str] = Counter()
        """This rank's part of the data's events so far."""

    @property
    def is_finished(self) -> bool:
        return self.length.share(self.progress.clock) >= 1

    def is_new_mix(self, step: int) -> bool:
        """Whether a source's weight changes at this step."""
        return step in self._weight_steps or step in self.weight_starts.values()

    def with_exact_end(self, totals: BatchTotals) -> BatchTotals:
        """Over changed data the share consumed is an estimate, but the last epoch ends when the data does."""
        if not (self.catalog.is_revised and (epochs := self.length.whole_epochs)):
            return totals
        return replace(
            totals, consumed=epochs * EPOCH if totals.last else min(totals.consumed, epochs * EPOCH - 1)
        )

    def gather_counts(self) -> dict[str, int]:
        return self._mesh.data.reduce_counts(+self.counts, "sum")

    def gather(self, learners: Learners) -> dict[str, Any]:
        """Collective: the state that all ranks share, as JSON."""
        position = self.position and {
            key: self.position[key] for key in self.position if not key.startswith("lane ")
        }
        is_guarded = self.guard.sigma and self.progress.step >= self._config.guard.start
        may_go_back = is_guarded and not self.is_finished
        state: dict[str, Any] = {
            "progress": asdict(self.progress),
            "schedule": self.schedule.state(),
            "guard": self.guard.state(),
            "rollbacks": self.rollbacks.state(self.guard.sound_step if may_go_back else None),
            "data": {
                "position": position,
                "weight_starts": self.weight_starts,
                "counts": self.gather_counts(),
                "bad_rows": sorted(self.bad_rows.origins),
            },
        }
        for prefix, learner in learners.items():
            scale = learner.engine.loss_scale()
            state[f"{prefix}optimizer"] = describe_optimizer(learner.engine, self._config.optim)
            state[f"{prefix}scaler"] = scale and scale._asdict()
            if learner.balancer:
                state[f"{prefix}moe"] = learner.balancer.state()
        return state | (self.average.state() if self.average else {})

    def own_entries(self) -> dict[str, Any]:
        """What each rank saves by itself, so that none has to hold or parse the others'."""
        mesh, ranks = self._mesh, self._mesh.activations
        reports = mesh.world.is_first if self.position is self._restored else mesh.replica.is_first
        position = self.position if reports and self.position else {}
        entries = {f"position/{key}": value for key, value in position.items()}
        entries[f"random/{ranks.rank}"] = capture_generators(mesh.device)
        return entries | ({"data/catalog": self.catalog.as_json()} if mesh.world.is_first else {})

    def tensors(self, learners: Learners) -> dict[str, Shard]:
        tensors: dict[str, Shard] = {}
        for prefix, learner in learners.items():
            # Adapters have a base to name. Any other model is stored whole, or it couldn't be exported.
            weights = weight_shards(learner.engine, learner.is_plain or not self._config.lora.rank)
            tensors |= _keyed(f"{prefix}model/", weights)
            tensors |= _keyed(f"{prefix}optimizer/", optimizer_shards(learner.engine))
            tensors |= _keyed(prefix, learner.task.extra_checkpoint_shards())
        return tensors | (self.average.tensors() if self.average else {})

    def restore(self, checkpoint: Checkpoint, start: DataStart) -> None:
        """An imported checkpoint lacks most of this, which then starts afresh."""
        saved = checkpoint.state
        known = {field.name for field in fields(Progress)}
        self.progress = Progress(**{key: value for key, value in saved["progress"].items() if key in known})
        if "schedule" not in saved:
            self.schedule.jump_to(self.progress.step)
            self.guard.sound_step = self.progress.step
            self.guard.restart(self.progress.step)
            return
        before, now = flatten(saved.get("config") or {}), flatten(self._config.model_dump(mode="json"))
        is_same = all(before.get(key) == now[key] for key in _SHAPE_OF_SCHEDULE)
        self.schedule.load(saved["schedule"], self.progress.clock, is_same)
        if saved["data"].get("fingerprint", {}).get("data.seq_len") not in (None, self._config.data.seq_len):
            self.schedule.change_pace()
        self.guard.load(saved["guard"], self.progress.step)
        self.weight_starts = saved.get("data", {}).get("weight_starts", {})
        if start.is_afresh:
            self.weight_starts = {key: at for key, at in self.weight_starts.items() if "epochs" not in key}
            self.progress = self.progress.at_start_of_data()
            self.schedule.restart_epochs()
            self.guard.restart(self.progress.step)
            return
        is_other_loss = any(before.get(key, now[key]) != now[key] for key in _WEIGHTS_IN_THE_LOSS)
        if start.has_changed or is_other_loss or now["train.batch_size"] < before.get("train.batch_size", 0):
            self.guard.restart(self.progress.step)
        if stored := checkpoint.data_position():
            skips = {SKIPS: stored.get(SKIPS, {}) | start.skips} if start.skips else {}
            # A loader of the task's own gets a plain dictionary.
            whole: Any = ChainMap(skips, stored) if "lanes" in stored else dict(stored) | skips  # type: ignore[arg-type]
            self.position = self._restored = whole
        self.bad_rows.origins = set(saved["data"]["bad_rows"])
        if self._mesh.data.is_first:
            self.counts = Counter(saved["data"]["counts"])

    def start_training(self, learners: Learners, checkpoint: Checkpoint | None) -> None:
        """Collective. It restores the learners, and comes last in start-up as it also sets the generators."""
        check_patterns(self._config.optim, [learner.engine for learner in learners.values()])
        if checkpoint:
            for prefix, learner in learners.items():
                self._restore_learner(learner, checkpoint, prefix)
        if duration := self._config.optim.average:
            self.average = MovingAverage(learners[""].engine, duration, self.length)
            if checkpoint:
                with self._mesh.world.patiently():
                    self.average.load(checkpoint)
        ranks = self._mesh.activations
        seed_generators(self._config.seed, self.progress.step, ranks.rank)
        if checkpoint:
            saved = checkpoint.entries("random/") or generators_in(checkpoint.state)
            if len(saved) == ranks.size:
                restore_generators(saved[str(ranks.rank)], self._mesh.device)

    def _restore_learner(self, learner: Learner, checkpoint: Checkpoint, prefix: str) -> None:
        learner.restore_weights(checkpoint, prefix)
        with self._mesh.world.patiently():
            load_optimizer(learner.engine, self._config.optim, checkpoint, f"{prefix}optimizer")
            if scaler := checkpoint.state.get(f"{prefix}scaler"):
                learner.engine.set_loss_scale(LossScale(**scaler))


def _keyed(prefix: str, shards: dict[str, Shard]) -> dict[str, Shard]:
    return {prefix + name: shard for name, shard in shards.items()}
