"""The life of a step: take a batch, accumulate, guard, update, log, evaluate, save, stop."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from megatrain.config.schema import Config
from megatrain.data.batch import Batch
from megatrain.data.records.accounting import as_skipped
from megatrain.distributed.agreement import describe
from megatrain.errors import UserError
from megatrain.health.replay import FaultyDevice
from megatrain.health.rollback import Diverged
from megatrain.health.stopping import StopAgreed, StopWatcher
from megatrain.health.supervisor import Supervisor
from megatrain.health.watchdog import Watchdog
from megatrain.learning.learner import NOT_FINITE
from megatrain.learning.task import GlobalBatch, StepResult
from megatrain.monitor.progress import Clock, Progress
from megatrain.training.evaluation import Evaluator
from megatrain.training.intake import BatchTotals, Intake, StepData
from megatrain.training.reporting import Reporter
from megatrain.training.run_state import RunState
from megatrain.training.saving import Saver

logger = logging.getLogger(__name__)


@dataclass
class Loop:
    config: Config
    state: RunState
    supervisor: Supervisor
    intake: Intake
    evaluator: Evaluator
    reporter: Reporter
    saver: Saver
    watcher: StopWatcher
    watchdog: Watchdog
    after_step: Callable[[Progress, Progress, StepResult], None]

    def run(self, loader: Callable[[], Iterator[Batch[Any]]]) -> str | None:
        """Train to the end and return None, or until something stops the run and return that."""
        state, stop_after = self.state, self.config.train.stop_after
        earlier_s = state.progress.seconds
        while not state.is_finished:
            before = state.progress
            if stop_after is not None and before.step >= stop_after:
                return "train.stop_after"
            try:
                if not before.step:
                    self.evaluator.check_data(self.watcher.urgent_request)
                data = self._take(loader(), before.step + 1)
                lr = state.schedule.rate(_covered(before, state.with_exact_end(data.totals)))
                expected = _advanced(before, data.totals, StepResult(math.nan, math.nan), earlier_s)
                self.reporter.positions.record(data)  # First, since a step that crashes is one to look at.
                with self.reporter.layers.measuring(expected):
                    result = self._update(data.agreed, lr)
                if data.batches > 1:
                    self.reporter.positions.record(data)
            except StopAgreed as reason:  # A task may raise it too, before it has changed anything.
                return str(reason)

            totals = state.with_exact_end(data.totals)
            self._commit(data.batch, totals, result, earlier_s)
            self.watchdog.after_update(totals.elapsed_s)
            self.saver.settle()
            logged = self.reporter.step(before, data.batch, totals, result, lr)
            if state.guard.has_given_up or (state.is_finished and result.advice and not before.updates):
                self._give_up(result)
            with self.reporter.paused(), self.watchdog.paused():
                if state.is_finished:
                    with suppress(StopAgreed):
                        self.supervisor.check_last_update(state.progress.step)
                self.saver.save_if_due(before, logged, self._evaluate_if_due(before))
                if state.rollbacks.wants_checkpoint(state.progress.step):
                    self.saver.save_now()
                self.after_step(before, state.progress, result)
        return None

    def _take(self, loader: Iterator[Batch[Any]], step: int) -> StepData:
        # A run that an earlier version began goes on as it did.
        limit = self.config.data.max_left_out if self.state.catalog.order >= 3 else 1
        try:
            first = self.intake.take(
                loader, step, self.watcher.stop_request, self.saver.failure(), self.state.counts, limit
            )
            return StepData(
                partial(self.intake.take, loader, step), first, self.config.train.batch_size_at(step)
            )
        except UserError:
            # Keep the steps made. But a first checkpoint would only make the run refuse the repaired data.
            if self.saver.saved_step is not None:
                self.saver.save_now()
            raise

    def _update(self, batch: GlobalBatch, lr: float) -> StepResult:
        try:
            return self.supervisor.step(batch, lr, self.state.is_new_mix(batch.step))
        except FaultyDevice:
            self.saver.save_now()
            raise
        except (StopAgreed, Diverged):
            raise
        except Exception as error:
            with suppress(UserError):
                self.reporter.crash(batch, describe(error))
            raise

    def _commit(self, batch: Batch[Any], totals: BatchTotals, result: StepResult, earlier_s: float) -> None:
        state, before = self.state, self.state.progress
        covered = _covered(before, totals) + Clock(tokens=result.generated_tokens)
        state.schedule.advance(covered, is_skipped=bool(result.skipped))
        if state.average and not result.skipped:
            state.average.update(covered)
        state.progress = _advanced(before, totals, result, earlier_s)
        state.position = batch.position
        state.counts.update(as_skipped(batch.counts) if result.skipped else batch.counts)

    def _evaluate_if_due(self, before: Progress) -> dict[str, Any]:
        state = self.state
        is_due = state.is_finished or state.length.is_due(self.config.eval.every, before, state.progress)
        if not (is_due and (self.evaluator.sets or self.config.eval.benchmarks)):
            return {}
        try:
            metrics = self.evaluator.run(state.progress.step, self.watcher.urgent_request)
            if state.average and self.evaluator.sets:
                metrics |= self.evaluator.run_averaged(
                    state.average.weights(), state.progress.step, self.watcher.urgent_request
                )
        except StopAgreed as reason:
            logger.warning("The evaluation of step %d was cut short by %s.", state.progress.step, reason)
            return {}
        except UserError:
            self.saver.save_now()  # The steps so far aren't at fault.
            raise
        self.reporter.evaluation(metrics)
        return metrics

    def _give_up(self, result: StepResult) -> None:
        step, skips = self.state.progress.step, self.state.guard.skips_in_a_row
        if result.advice:
            advice = result.advice
        elif result.skipped == NOT_FINITE or not math.isfinite(result.loss):
            advice = (
                "Lower optim.lr, use amp_bf16 or fp32, or pass over these steps with train.skip_batches; "
                "the run resumes from its last checkpoint"
            )
        else:
            self.state.guard.restart(step)
            self.saver.save_now()
            advice = (
                "The loss has changed level. This step is saved, and running again accepts the new level; "
                "if the model has diverged, branch from an earlier checkpoint instead"
            )
        raise UserError(f"{skips} steps in a row, up to {step}, made no update: {result.skipped}. {advice}")


def _covered(before: Progress, totals: BatchTotals) -> Clock:
    return Clock(1, totals.tokens, totals.consumed - before.consumed)


def _advanced(before: Progress, totals: BatchTotals, result: StepResult, earlier_s: float) -> Progress:
    # A checkpoint of an earlier version or of another trainer has no count, so its tokens cost as these do.
    flops = before.flops or totals.flops * before.tokens // max(1, totals.tokens)
    return Progress(
        step=before.step + 1,
        updates=before.updates + (not result.skipped),
        samples=before.samples + totals.rows,
        tokens=before.tokens + totals.tokens + result.generated_tokens,
        epoch=totals.epoch,
        batch_offset=before.batch_offset + 1 if totals.epoch == before.epoch else 0,
        consumed=totals.consumed,
        seconds=earlier_s + totals.elapsed_s,
        flops=flops + totals.flops,
    )
