"""A step under the guard: whether it makes its update, and what is at fault if it doesn't.

Skipping helps only if the batch is the cause of a spike. So the guard runs the last calm batch again. If
that is still calm, the new batch is at fault. If it isn't, the weights are: a small jolt is trained
through, and a large one means that the run has diverged.
"""

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from megatrain.config.schema import Config
from megatrain.health.attempts import Attempts
from megatrain.health.culprits import begins_at_output, most_grown, odd_documents, steep_rows
from megatrain.health.guard import DIVERGED, NO_UPDATE, Limits, SpikeGuard, loss_scale, norm_scale
from megatrain.health.replay import Replay
from megatrain.health.rollback import Diverged, LayerFigures, Rollbacks
from megatrain.learning.layers import layer_statistics
from megatrain.learning.learner import NOT_FINITE, TOO_LARGE, Learner
from megatrain.learning.step import GlobalBatch, StepResult
from megatrain.learning.task import Task, count_of

logger = logging.getLogger(__name__)

_OVER_SPREAD = "is far above the recent"


class Supervisor:
    def __init__(
        self,
        config: Config,
        guard: SpikeGuard,
        rollbacks: Rollbacks,
        learner: Learner[Task],
        first_batch: Callable[[int], GlobalBatch],
    ) -> None:
        """`first_batch` reads the data's first batch, which stands in until this launch has a calm one."""
        self._train, self._guard, self._rollbacks = config.train, guard, rollbacks
        self._learner, self._first_batch = learner, first_batch
        self._calm: GlobalBatch | None = None
        tolerance = 1e-3 if config.precision == "fp32" else 1e-2
        mesh = learner.engine.mesh
        self._replay = Replay(mesh, tolerance, rollbacks.record) if config.guard.replay else None

    def step(self, batch: GlobalBatch, lr: float, is_new_mix: bool) -> StepResult:
        """Collective. It raises `Diverged` or `FaultyDevice` where the run can't go on from here."""
        step, guard, size_at = batch.step, self._guard, self._train.batch_size_at
        if is_new_mix or size_at(step) < size_at(step - 1):
            guard.restart(step - 1)
        if any(first <= step <= last for first, last in self._train.skip_batches):
            return StepResult(math.nan, math.nan, "it is in train.skip_batches")
        if self._rollbacks.passes_over(step):
            return StepResult(math.nan, math.nan, "the run has gone back, and passes over it")
        result = self._judged(batch, lr)
        if result.skipped:
            guard.record_skip(step, batch.weight, result.loss, result.grad_norm)
        elif guard.record_update(step, batch.weight, result.loss, result.grad_norm) and guard.sigma:
            self._calm = replace(batch, take_more=lambda: None)
        if guard.has_given_up and _OVER_SPREAD in str(result.skipped):
            logger.warning("The data has changed level. The guard accepts that from step %d on.", step + 1)
            guard.restart(step)
        return result

    def check_last_update(self, step: int) -> None:
        """Collective. No later step would show that it did damage, so the calm batch has to."""
        guard, learner, calm = self._guard, self._learner, self._calm
        if calm is None or (limit := guard.divergence_limits(step).loss) == math.inf:
            return
        attempts = Attempts(learner, 0.0, lambda _: None)
        sums = learner.task.score_global_batch(learner, calm)
        if not sums["loss"] / max(1, sums.get(count_of("loss"), calm.weight)) <= limit:
            measure = partial(self._measure, attempts, calm)
            again, layers = measure()  # A task may have another loss in evaluation than in training.
            if not (loss := again.loss) <= limit:
                reason = f"the last update took the loss to {loss:.4g}, from about {guard.usual_loss:.4g}"
                raise Diverged(step, guard.sound_step, reason, layers, lambda: measure()[1])
        attempts.rewind()

    def _judged(self, batch: GlobalBatch, lr: float) -> StepResult:
        guard, learner = self._guard, self._learner
        if not batch.weight:
            advice = "Raise data.seq_len, or look at the rows with `megatrain data show`"
            return StepResult(math.nan, math.nan, "no row has a target", advice=advice)
        skip_reason = partial(guard.skip_reason, batch.step)
        if not (guard.sigma or self._replay):
            return learner.task.train_global_batch(learner, batch, lr, skip_reason)
        attempts, limits = Attempts(learner, lr, skip_reason), guard.spike_limits(batch.step, batch.weight)
        watched = limits.within(guard.divergence_limits(batch.step))
        result = self._run(attempts, batch, watched, trusted=guard.suspicious_limits())
        # Under a loss scale, the gradient overflows now and then by design.
        is_overflow = result.skipped == NOT_FINITE and learner.engine.loss_scale() is not None
        if not result.skipped or is_overflow or not attempts.can_repeat:
            return result
        calm_layers: LayerFigures = {}
        if guard.sigma and math.isfinite(guard.level.loss):
            calm = self._calm = self._calm or self._first_batch(max(1, guard.sound_step))
            again, calm_layers = self._measure(attempts, calm)
            if divergence := self._divergence(result, again):
                measure = partial(self._measure, attempts, calm)
                raise Diverged(batch.step, guard.sound_step, divergence, calm_layers, lambda: measure()[1])
            if result.skipped == TOO_LARGE and not self._is_due_to_batch(result, again, limits):
                return self._trained_through(result, attempts, batch, limits)
        return self._explained(result, attempts, batch, limits, calm_layers)

    def _trained_through(
        self, result: StepResult, attempts: Attempts, batch: GlobalBatch, limits: Limits
    ) -> StepResult:
        if not limits.allow(result.loss, result.grad_norm):
            logger.warning(
                "Step %d spikes, with a loss of %.4g and a gradient norm of %.3g. The weights are the cause, "
                "and not its batch, so the update is made.",
                *(batch.step, result.loss, result.grad_norm),
            )
        return self._run(attempts, batch, Limits())

    def _run(
        self, attempts: Attempts, batch: GlobalBatch, limits: Limits, trusted: Limits = NO_UPDATE
    ) -> StepResult:
        return (
            self._replay.run(attempts, batch, limits, trusted)
            if self._replay
            else attempts.run(batch, limits)
        )

    def _measure(self, attempts: Attempts, batch: GlobalBatch) -> tuple[StepResult, LayerFigures]:
        with layer_statistics(self._learner) as seen:
            result = self._run(attempts, batch, NO_UPDATE)
        return result, seen.figures

    def _divergence(self, result: StepResult, again: StepResult) -> str | None:
        """`again` is the calm batch under the present weights."""
        rise = self._guard.rise(result.loss)
        if rise > DIVERGED and self._guard.rise(again.loss) > min(rise / 2, DIVERGED):
            return (
                f"the loss rose to {result.loss:.4g}, from about {self._guard.usual_loss:.4g}, "
                f"and that of an earlier batch to {again.loss:.4g}"
            )
        is_broken = not (math.isfinite(result.grad_norm) or math.isfinite(again.grad_norm))
        if is_broken and self._learner.engine.loss_scale() is None:
            return "the gradient is not finite, even on an earlier batch"
        return None

    def _is_due_to_batch(self, result: StepResult, again: StepResult, limits: Limits) -> bool:
        """Whether a figure is over its limit, and the calm batch shows less than half of that rise."""
        figures = zip(
            (loss_scale, norm_scale),
            (result.loss, result.grad_norm),
            (again.loss, again.grad_norm),
            self._guard.level,
            limits,
            strict=True,
        )
        return any(
            now > limit and 2 * scale(calm) < min(scale(now), 2 * scale(limit) - scale(level)) + scale(level)
            for scale, now, calm, level, limit in figures
        )

    def _explained(
        self, result: StepResult, attempts: Attempts, batch: GlobalBatch, limits: Limits, calm: LayerFigures
    ) -> StepResult:
        level, reason = self._guard.level, result.skipped
        if reason == TOO_LARGE and result.loss > limits.loss:
            reason = f"the loss {result.loss:.4g} {_OVER_SPREAD} {level.loss:.4g}"
        elif reason == TOO_LARGE:
            reason = f"the gradient norm {result.grad_norm:.3g} {_OVER_SPREAD} {level.grad_norm:.3g}"
        size, is_steep = self._train.batch_size_at(batch.step), limits.grad_norm < result.grad_norm < math.inf
        steep = steep_rows(attempts, batch, size, level.grad_norm) if is_steep else set()
        layers = self._measure(attempts, batch)[1]  # Last, so that the step leaves what one run of it leaves.
        usual = level.loss if math.isfinite(level.loss) else 0
        documents, is_odd = odd_documents(self._learner, batch, usual, steep)
        if is_steep and result.skipped == TOO_LARGE and not (is_odd or begins_at_output(calm, layers)):
            wobble = self._guard.wobble_limits(batch.step, batch.weight)
            if wobble.allow(result.loss, result.grad_norm):
                return self._trained_through(result, attempts, batch, limits)
        findings = {"documents": documents, "layer": most_grown(calm, layers)}
        findings |= {"replayed": self._replay.place} if self._replay else {}
        return replace(result, skipped=reason, findings=findings)
