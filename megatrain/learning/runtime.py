"""`Runtime`: what a task asks for its models."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from megatrain.building.build import build
from megatrain.building.setup import Setup
from megatrain.building.weights import StartingWeights
from megatrain.config.stages import Stage
from megatrain.learning.balancing import Balancer
from megatrain.learning.learner import AUTO_TOKENS, Learner, MicroBatchLimits, Own
from megatrain.models.spec import ModelSpec
from megatrain.monitor.metrics import MetricsLog
from megatrain.monitor.progress import Progress, RunLength


@dataclass(frozen=True)
class Runtime(Setup):
    auto_tokens: int | None = None
    """The planner's size for an automatic micro-batch."""
    stop_request: Callable[[], str | None] = field(default=lambda: None)
    """It gives this rank's reason to give up a long wait, such as a signal."""
    metrics: MetricsLog | None = None
    """The run's log, on the first rank."""
    specs: Mapping[int, ModelSpec] = field(default_factory=dict)
    """The models that had to be constructed to identify the run, by their task's `id`."""

    @property
    def limits(self) -> MicroBatchLimits:
        return MicroBatchLimits.of(self.config, self.auto_tokens or AUTO_TOKENS[self.mesh.device.type])

    def learner(self, task: Own, lr_scale: float = 1.0, stage: Stage | None = None) -> Learner[Own]:
        """Collective. The task's model, ready to train at `lr_scale` times the schedule's rate.

        With a `stage`, its experts are kept balanced as that stage does it.
        """
        with self.mesh.world.together():
            spec = self.specs.get(id(task)) or task.build_model_spec(self)
        is_random = isinstance(spec.weights, StartingWeights) and not spec.weights.source.has_weights
        balancer = Balancer.of(spec.module, stage, self, is_random) if stage else None
        return Learner(task, build(spec, self, lr_scale), self, self.limits, balancer)

    def samples_are_due(self, before: Progress, after: Progress) -> bool:
        length, every = RunLength(self.config.train), self.config.log.sample_every
        return length.is_due(every, before, after) or length.share(after.clock) >= 1
