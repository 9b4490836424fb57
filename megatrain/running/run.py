"""A whole run: set-up, the loop, and its ending."""

import gc
import json
import logging
import os
import socket
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from megatrain.building.locations import configured, relocate
from megatrain.building.setup import Setup
from megatrain.checkpoint.export import export_together
from megatrain.checkpoint.older import adopt_older_run
from megatrain.checkpoint.reader import Checkpoint
from megatrain.checkpoint.recovery import Snapshot
from megatrain.checkpoint.snapshots import Snapshots
from megatrain.checkpoint.store import CheckpointStore
from megatrain.checkpoint.weights import ModelWeights
from megatrain.config.loading import differences
from megatrain.config.schema import Config
from megatrain.data.batch import LoaderPlan
from megatrain.data.catalog import Catalog
from megatrain.data.sources.sharing import adopt_listings, listing_once, listings_as_json
from megatrain.distributed.launcher import has_restarts_left, has_started_before, is_restart, note_start
from megatrain.distributed.mesh import Mesh, join_mesh
from megatrain.errors import UserError, in_lines
from megatrain.health.failure import memory_advice, record_failure, record_hang
from megatrain.health.rollback import Diverged, Rollbacks
from megatrain.health.stopping import STOP_FILE, StopWatcher
from megatrain.health.supervisor import Supervisor
from megatrain.health.watchdog import Watchdog
from megatrain.kernels.cpu.host_memory import keep_freed_memory
from megatrain.learning.hooks import call_hooks
from megatrain.learning.language_task import LanguageTask
from megatrain.learning.learner import MicroBatchLimits
from megatrain.learning.runtime import Runtime
from megatrain.learning.task import GlobalBatch, Identity, Task
from megatrain.monitor.console import messages_in_file, messages_on_terminal
from megatrain.monitor.metrics import MetricsLog
from megatrain.monitor.records import METRICS, last_figures
from megatrain.monitor.run_folder import RunFolder
from megatrain.monitor.trackers.background import check_trackers
from megatrain.optim.state import require_same_optimizer
from megatrain.parallel.splitting import most_sequence_ranks
from megatrain.running.resuming import (
    check_fresh_start,
    check_resume,
    find_start,
    own_run_id,
    require_grown_model,
    rotary_changes,
    with_fixed_date,
)
from megatrain.running.sources import Survey, compare_hosts
from megatrain.training.benchmarks import Benchmarks, check_benchmark_dir
from megatrain.training.best import Best
from megatrain.training.evaluation import Evaluator
from megatrain.training.intake import BAD_ROWS, BadRowBook, Intake
from megatrain.training.loop import Loop
from megatrain.training.mix_schedule import MixSchedule
from megatrain.training.reporting import SKIPPED, Reporter
from megatrain.training.run_state import DataStart, Learners, RunState
from megatrain.training.saving import Saver

logger = logging.getLogger(__name__)

MicroBatchFit = Callable[[Setup], int | None]
"""Collective. It gives the tokens in an automatic micro-batch, or None for the device's usual number."""


@dataclass(frozen=True)
class Outcome:
    finished: bool
    """If the run didn't finish, it stopped, and the same call resumes it."""
    step: int
    final: Path | None
    """The exported model of a finished run."""
    metrics: dict[str, Any] = field(default_factory=dict)
    """The last training figures and the last evaluation's, as in `metrics.jsonl`."""


def run_task(
    task: Task, config: Config, resume_command: str | None = None, fit: MicroBatchFit | None = None
) -> Outcome:
    """Collective. Train, or go on training, in `config.output_dir`."""
    mesh = join_mesh(config.device, config.distributed.timeout.amount).split(**config.parallel.degrees)
    # The launcher of a host that has just joined knows of no restart.
    goes_on = is_restart() or has_started_before(config.output_dir)
    if mesh.world.reduce_integers([goes_on], "max")[0] and config.resume == "never":
        config = config.model_copy(update={"resume": "auto"})
    if isinstance(task, LanguageTask) and task.chat:
        config = with_fixed_date(config, mesh.world)
    watcher = StopWatcher(
        RunFolder(config.output_dir) if mesh.world.is_first else None, config.train.time_limit
    )
    while True:
        with ExitStack() as stack:
            with Watchdog(mesh, config.distributed.timeout.amount).watching():  # A download may take long.
                stack.enter_context(configured(task.configure_run, config, mesh.world))
            if outcome := _Run(task, config, mesh, watcher, resume_command, fit).execute():
                return outcome
        # The run has gone back, and starts as any resume does. The models that it gave up must make room.
        if isinstance(task, LanguageTask):
            task.release_models()
        gc.collect()
        if config.resume in ("never", "required"):
            config = config.model_copy(update={"resume": "auto"})


def check_data(config: Config) -> Survey:
    """Find what is wrong with the sources, trackers and benchmarks before a model loads."""
    check_trackers(config)
    check_benchmark_dir(config.eval)
    return Survey(config)


def _splittable_heads(task: Task) -> int:
    forward = getattr(task, "forward", None) if isinstance(task, LanguageTask) else None
    return most_sequence_ranks(forward) if forward else 0


class _Run:
    def __init__(
        self,
        task: Task,
        config: Config,
        mesh: Mesh,
        watcher: StopWatcher,
        resume_command: str | None,
        fit: MicroBatchFit | None,
    ) -> None:
        self._task, self._config, self._mesh, self._ranks = task, config, mesh, mesh.world
        self._resume_command, self._fit = resume_command, fit
        self._limits = MicroBatchLimits()
        self._folder = RunFolder(config.output_dir)
        bad_rows = BadRowBook(config.data.max_bad_rows, self._folder if mesh.world.is_first else None)
        self._state = RunState(config, mesh, bad_rows, Rollbacks(config, self._folder, mesh.world))
        self._watcher = watcher
        self._store = CheckpointStore(config.checkpoint, str(self._folder.path), mesh.world)
        self._snapshots = Snapshots(config.checkpoint, self._store, mesh.world)
        self._watchdog = Watchdog(mesh, config.distributed.timeout.amount)
        self._cleanup, self._records = ExitStack(), ExitStack()
        self._owns_status, self._run_id = False, ""
        self._survey: Survey | None = None

    def execute(self) -> Outcome | None:
        """None means that the run has diverged, and is to start again from before that."""
        with self._cleanup as cleanup, self._watchdog.watching(self._record_hang):
            cleanup.enter_context(self._watcher.catching_signals())
            cleanup.enter_context(messages_on_terminal(self._ranks.is_first))
            cleanup.enter_context(listing_once())
            sources, listings = self._ranks.on_rank_zero(self._survey_data)
            with self._ranks.together():
                adopt_listings(listings)
            compare_hosts(self._config, self._mesh, self._survey)
            cleanup.enter_context(self._snapshots.kept())
            cleanup.callback(self._folder.unlock)
            self._ranks.on_rank_zero(self._take_folder)
            cleanup.callback(self._store.close)
            check_fresh_start(self._config, self._store)
            self._ranks.on_rank_zero(self._open_log)
            note_start(self._config.output_dir)
            try:
                return self._train(sources)
            except Exception as error:
                # A refused resume leaves the run that is in the folder as it was.
                if isinstance(error, UserError) and not self._owns_status and self._folder.has_run():
                    raise
                heads, step = _splittable_heads(self._task), self._state.progress.step
                advice = memory_advice(error, self._config, self._mesh, self._limits, heads)
                finding = self._watchdog.finding
                raise record_failure(error, self._folder, self._ranks, step, advice, finding) from None

    def _record_hang(self, reason: str) -> None:
        record_hang(reason, self._folder if self._owns_status else None, self._state.progress.step)

    def _survey_data(self) -> list[dict[str, Any]]:
        self._survey = check_data(self._config)
        return [self._survey.fingerprint, listings_as_json()]

    def _require_same_model(self, identity: Identity) -> None:
        own = {"model": identity.model, "rows": identity.data}
        first = self._ranks.broadcast(own)
        with self._ranks.together():
            if not self._ranks.is_first and (changed := differences(first, json.loads(json.dumps(own)))):
                raise UserError(
                    f"the model or tokenizer on {socket.gethostname()} (rank {self._ranks.rank}) differs "
                    f"from the first rank's:{in_lines(changed.values())}\nGive every host the same files."
                )

    def _start_data(self, checkpoint: Checkpoint | None, identity: Identity) -> DataStart:
        def decide() -> dict[str, Any]:
            assert self._survey is not None
            start = self._survey.start(checkpoint, identity.data)
            return vars(start) | {"catalog": start.catalog.as_json()}

        start = self._ranks.on_rank_zero(decide)
        return DataStart(Catalog.from_json(start.pop("catalog")), **start)

    def _take_folder(self) -> None:
        self._folder.lock(self._snapshots.launch, self._snapshots.leftovers.launches)
        if not self._folder.is_half_moved():
            adopt_older_run(self._folder)
            self._folder.refuse_if_taken()

    def _open_log(self) -> None:
        moves = self._config.resume == "never" or self._folder.is_half_moved()
        aside = self._folder.set_earlier_run_aside() if moves else None
        self._cleanup.enter_context(messages_in_file(self._folder.log_file()))
        if aside:
            logger.info("Starting afresh; the earlier run is now in %s", aside)

    def _train(self, sources: dict[str, Any]) -> Outcome | None:
        config, state = self._config, self._state
        if self._mesh.device.type == "cpu":
            keep_freed_memory()
        checkpoint = find_start(config, self._store, self._snapshots, self._ranks)
        if relocate(config, self._ranks):  # It starts from its own folder's result, which is now set aside.
            with self._ranks.patiently():
                self._task.configure_run(config)
        # Beside a grown model lies only a place in a run. All else starts as in a new one.
        trained = None if checkpoint and "grown" in checkpoint.state else checkpoint
        setup = Runtime.of(config, self._mesh, self._folder, trained)
        is_snapshot = isinstance(checkpoint, Snapshot)
        own = checkpoint if checkpoint and (is_snapshot or self._store.holds(checkpoint)) else None
        self._run_id = self._ranks.on_rank_zero(lambda: own_run_id(config, self._store, own))
        identity = self._task.identify_run(setup)
        identity = replace(identity, data=identity.data | sources)
        self._require_same_model(identity)
        if checkpoint:
            check_resume(checkpoint, config, identity.model)
        if checkpoint and not trained:
            require_grown_model(checkpoint, identity.origins)
        start = self._start_data(checkpoint, identity)
        state.catalog = start.catalog
        state.rollbacks.load(checkpoint, is_own=own is not None)
        if checkpoint:
            state.restore(checkpoint, start)
            if rotary_changes(checkpoint, identity.model) or not trained:
                state.guard.restart(state.progress.step)
        if own:
            require_same_optimizer(own, config.optim)
        if checkpoint and state.is_finished and not is_snapshot:
            if not own:
                raise UserError(
                    f"resume: {checkpoint.path} is already at this run's end; raise train.max_steps"
                )
            return self._finish(was_finished=True)
        benchmarks = Benchmarks(self._task, config, self._mesh) if config.eval.benchmarks else None
        best = Best(config, self._ranks, benchmarks.higher_is_better if benchmarks else {})
        self._owns_status = True
        with self._ranks.together():
            metrics = self._open_records() if self._ranks.is_first else None
        runtime = replace(
            setup,
            auto_tokens=self._fit(setup) if self._fit else None,
            stop_request=self._watcher.urgent_request,
            metrics=metrics,
            specs={id(self._task): identity.spec} if identity.spec else {},
        )
        self._limits = runtime.limits

        # Opened before the models, so that the queue fills while they load.
        with self._ranks.together():
            mix = MixSchedule(config.data, self._task.open_data_loader, self._loader_plan, state, self._mesh)
            self._cleanup.callback(mix.close)
        self._cleanup.callback(self._task.release_run_resources)
        learners = self._task.build_learners(runtime)
        runtime.kernels.warn_of_unused()
        if benchmarks:
            benchmarks.attach(learners[""])
        state.start_training(learners, trained)
        loop = self._build_loop(runtime, learners, identity, benchmarks, best)
        if checkpoint:
            logger.info("Resuming from %s", checkpoint.path)
        if own:
            loop.saver.go_on_from(own)
        with closing(loop.reporter):
            try:
                reason = loop.run(mix.loader)
            except Diverged as diverged:
                loop.saver.forget_snapshots()
                with self._watchdog.paused():
                    state.rollbacks.go_back(diverged, self._store, learners[""].engine)
                for learner in learners.values():
                    learner.engine.close()
                return None
            loop.reporter.records()
        loop.saver.save_now()
        return self._stop(reason) if reason else self._finish(was_finished=False)

    def _loader_plan(self) -> LoaderPlan:
        state, mesh = self._state, self._mesh
        return LoaderPlan(
            seed=self._config.seed,
            batch_size_at=self._config.train.batch_size_at,
            rank=mesh.data.rank,
            ranks=mesh.data.size,
            epochs=state.length.whole_epochs,
            first_step=state.progress.step + 1,
            position=state.position,
            digest=self._task.digest_row,
            catalog=state.catalog,
        )

    def _first_batch(self, intake: Intake, step: int) -> GlobalBatch:
        """Collective. The batch that the data would begin with under the present mix."""
        plan = replace(self._loader_plan(), position=None, order=self._state.catalog.order)
        data = self._config.data.by_step(self._state.weight_starts).model_copy(update={"queue_size": 1})
        with self._ranks.together():
            loader = self._task.open_data_loader(data, plan)
        with closing(loader):
            return intake.take(loader, step)[1]

    def _open_records(self) -> MetricsLog:
        step = self._state.progress.step
        self._folder.write_status("running", step)
        self._folder.set_run_id(self._run_id)
        self._folder.write_config(self._config.model_dump(mode="json"))
        for name in (SKIPPED, BAD_ROWS):
            self._folder.forget_after(name, step)
        metrics = MetricsLog(self._folder, step, self._config)
        self._cleanup.enter_context(self._records).callback(metrics.close)
        return metrics

    def _build_loop(
        self,
        runtime: Runtime,
        learners: Learners,
        identity: Identity,
        benchmarks: Benchmarks | None,
        best: Best,
    ) -> Loop:
        config, state, ranks = self._config, self._state, self._ranks
        learner = learners[""]
        engine = learner.engine
        layout = {"engine": engine.layout, "ranks": ranks.size, "precision": runtime.precision.name}
        splits = {axis: degree for axis, degree in config.parallel.degrees.items() if degree > 1}
        layout |= {"parallel": splits} if splits else {}
        split = f" ({', '.join(f'{axis} {degree}' for axis, degree in splits.items())})" if splits else ""
        trained = sum(torch.Size(shard.shape).numel() for shard in engine.shards.values())
        logger.info(
            f"Training {trained:,} parameters with {engine.layout} on {ranks.size} {self._mesh.device.type} "
            f"rank{'s' * (ranks.size > 1)}{split} in {runtime.precision.name}, into {self._folder.path}"
        )
        intake = Intake(learner, self._mesh, state.bad_rows)
        intake.on_meeting = self._watchdog.met
        evaluator = Evaluator(
            learner, intake, config, self._mesh, benchmarks, state.catalog.order, state.catalog.first_seq_len
        )
        reporter = Reporter(runtime, state, self._folder, learner)
        constants = {"layout": layout, "kernels": runtime.kernels.chosen, "run": self._run_id}
        constants |= {"folder": os.path.abspath(self._folder.path), "saved_in": self._store.place}
        places = self._store, self._snapshots
        saver = Saver(
            config, *places, state, learners, identity, constants, best, ranks, runtime.stop_request
        )
        hooks = partial(call_hooks, learner, runtime)
        watchers = self._watcher, self._watchdog
        supervisor = Supervisor(
            config, state.guard, state.rollbacks, learner, partial(self._first_batch, intake)
        )
        return Loop(config, state, supervisor, intake, evaluator, reporter, saver, *watchers, hooks)

    def _stop(self, reason: str) -> Outcome:
        step = self._state.progress.step
        if self._ranks.is_first:
            if reason == STOP_FILE:
                self._folder.clear_stop_request()
            self._folder.write_status("stopped", step, reason)
        is_left_behind = self._watcher.is_stopped_from_another_host(reason)
        if is_left_behind and self._config.checkpoint.snapshot_every and has_restarts_left():
            logger.info("Saved step %d, as another host is leaving. torchrun goes on without it.", step)
            raise SystemExit(1)
        hint = f"To resume: {self._resume_command}" if self._resume_command else "Run it again to resume."
        logger.info("Stopped at step %d by %s, and saved. %s", step, reason, hint)
        return Outcome(False, step, None, self._last_metrics())

    def _finish(self, was_finished: bool) -> Outcome:
        """No rank leaves before the end, since a launcher kills those that stay behind."""
        step, folder, ranks = self._state.progress.step, self._folder, self._ranks
        metrics, status = self._last_metrics(), folder.status()
        was_finished &= (status.get("status"), status.get("step")) == ("finished", step)
        if ranks.broadcast(was_finished and any(folder.final.glob("*.safetensors"))):
            logger.info(
                "This run finished at step %d, and its model is in %s. Raise train.max_steps (or epochs) "
                "to extend it; to start afresh, pass --resume never or another --output_dir.",
                *(step, folder.final),
            )
            return Outcome(True, step, folder.final, metrics)
        self._owns_status, model = True, self._config.model

        def open_weights() -> ModelWeights:
            checkpoint = self._store.open(step)
            return ModelWeights.of(checkpoint, model.trust_remote_code, model.allow_pickle)

        def conclude() -> None:
            folder.clear_stop_request()
            folder.write_status("finished", step, "reached the run's length")
            logger.info("Finished at step %d. The model is in %s", step, folder.final)
            self._records.close()  # Trackers upload the model as they close.

        ranks.on_rank_zero(lambda: folder.write_status("running", step))  # A kill may leave half a model.
        export_together(open_weights, folder.final, ranks, is_wanted=ranks.is_first)
        ranks.on_rank_zero(conclude)
        return Outcome(True, step, folder.final, metrics)

    def _last_metrics(self) -> dict[str, Any]:
        """Collective. The figures come from the folder, since an earlier launch may have logged them."""
        return self._ranks.on_rank_zero(lambda: last_figures(self._folder.path / METRICS))
