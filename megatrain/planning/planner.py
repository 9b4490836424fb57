"""Estimates for a run, and the search for the settings under which it fits."""

import bisect
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

from megatrain.config.schema import Config
from megatrain.engines.precision import Precision
from megatrain.errors import UserError
from megatrain.planning.footprint import Footprint
from megatrain.planning.hardware import Hardware
from megatrain.planning.layouts import every_layout, footprint, layout_name
from megatrain.planning.memory import Learning, Memory, step_memory
from megatrain.planning.models import planned_models
from megatrain.planning.rollout import SamplingCost
from megatrain.planning.rows import MOST_TOKENS, Rows, rows_per_rank
from megatrain.planning.timing import StepClock, step_seconds
from megatrain.planning.trace import Phase, Tracer
from megatrain.training.language_task import LanguageTask
from megatrain.training.learner import MicroBatchLimits, is_automatic

_CHECKPOINTING = ("none", "selective", "full")
# The times are too rough to change a user's settings for less.
_WORTH_CHANGING = 1.1


@dataclass(frozen=True)
class Estimate:
    config: Config
    layout: str
    rows: int
    """In a micro-batch."""
    memory: Memory
    step_s: float
    fits: bool


class Planner:
    def __init__(self, task: LanguageTask, config: Config, hardware: Hardware, precision: Precision) -> None:
        self.task, self.config, self.hardware, self.precision = task, config, hardware, precision
        self.models = models = planned_models(task, config, rows_per_rank(config, hardware.ranks))
        self.rows = Rows.of(models.step, models.policy.path.isolation == "packed")
        self._tracers = [Tracer(model, precision.working, hardware.device) for model in models.learners]
        teacher = models.policy.teacher
        self._scorer = Tracer(teacher, precision.working, hardware.device) if teacher else self._tracers[0]
        self._phases, self._inference = cache(self._trace_training), cache(self._trace_inference)
        self._footprints: dict[str, list[Footprint]] = {}
        width = precision.working.itemsize
        self.rollout = (
            SamplingCost.of(
                config, models.policy, self._tracers[0], hardware.ranks, width, models.step.per_prompt
            )
            if models.step.samples
            else None
        )

    @property
    def is_traced(self) -> bool:
        return not any(tracer.has_failed for tracer in self._tracers)

    def configured(self) -> Estimate:
        """The run as it is set, with the micro-batch that it would use."""
        train = self.config.train
        if is_automatic(train) and self.hardware.device == "cuda":
            return self.largest(self.config)
        limits = MicroBatchLimits.of(self.config, MOST_TOKENS[self.hardware.device])
        return self.estimate(self.config, self.rows.allowed_by(limits))

    def largest(self, config: Config) -> Estimate:
        """With the largest micro-batch that fits, or else with one row."""
        sizes = self.rows.sizes_worth_trying(self.hardware.device)
        if (largest := self.estimate(config, sizes[-1])).fits:
            return largest
        if not (smallest := self.estimate(config, sizes[0])).fits:
            return smallest
        too_large = bisect.bisect(sizes, False, lo=1, key=lambda rows: not self.estimate(config, rows).fits)
        return self.estimate(config, sizes[too_large - 1])

    def alternatives(self) -> list[Estimate]:
        """Each layout at its best; of the hybrid ones, the best group size."""
        by_kind: dict[object, list[Estimate]] = {}
        for config in every_layout(self.config, self.hardware):
            with suppress(UserError):  # This layout can't run in this precision.
                kind = config.ds_config, config.fsdp.sharding, config.fsdp.cpu_offload
                by_kind[kind] = [*by_kind.get(kind, []), self._best_checkpointing(config)]
        return [min(estimates, key=_merit) for estimates in by_kind.values()]

    def recommend(self, configured: Estimate, alternatives: list[Estimate]) -> Estimate:
        """The fastest that fits, or else the smallest. The run's own settings win if they come close."""
        own_layout = self._best_checkpointing(self.config)
        best = min([own_layout, *alternatives], key=_merit)
        close = (e for e in (configured, own_layout) if e.fits and e.step_s <= _WORTH_CHANGING * best.step_s)
        return next(close, best)

    def estimate(self, config: Config, rows: int) -> Estimate:
        """`config` may differ from the planner's in layout and checkpointing."""
        models, hardware, checkpointing = self.models, self.hardware, config.model.activation_checkpointing
        footprints = self._footprints_under(config)
        learners = [
            Learning(model, footprints[index], self._phases(index, rows, checkpointing))
            for index, model in enumerate(models.learners)
        ]
        frozen, rollout = footprints[len(learners) :], self.rollout
        memory = step_memory(
            learners,
            frozen,
            self.rows.micro_batches(rows),
            inference=self._inference(rows) if frozen or models.policy_is_reference else None,
            sampling=rollout.moment(footprints[0], hardware.device) if rollout else None,
            infers_between_micro_batches=rollout is None or models.policy.teacher is not None,
        )
        clock = StepClock(config, hardware, self.rows, rows)
        step_s = step_seconds(clock, models, learners, frozen, rollout)
        fits = memory.peak <= hardware.usable_memory
        return Estimate(config, layout_name(config, hardware), rows, memory, step_s, fits)

    def _best_checkpointing(self, config: Config) -> Estimate:
        estimates = []
        for mode in _CHECKPOINTING if self.models.policy.blocks else ("none",):
            model = config.model.model_copy(update={"activation_checkpointing": mode})
            estimates.append(self.largest(config.model_copy(update={"model": model})))
            if (
                estimates[-1].fits
                and estimates[-1].rows == self.rows.sizes_worth_trying(self.hardware.device)[-1]
            ):
                break
        return min(estimates, key=_merit)

    def _footprints_under(self, config: Config) -> list[Footprint]:
        key = config.model_dump_json(include={"engine", "ds_config", "fsdp"})
        if key not in self._footprints:
            models = [*self.models.learners, *self.models.frozen]
            self._footprints[key] = [
                footprint(each, config, self.precision, self.hardware) for each in models
            ]
        return self._footprints[key]

    def _trace_training(self, learner: int, rows: int, checkpointing: str) -> list[Phase]:
        return self._tracers[learner].training(self.rows.groups(rows), checkpointing)

    def _trace_inference(self, rows: int) -> float:
        return self._scorer.inference(self.rows.groups(rows))


def _merit(estimate: Estimate) -> tuple[bool, float]:
    return not estimate.fits, estimate.step_s if estimate.fits else estimate.memory.peak
