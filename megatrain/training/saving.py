"""When a run saves a checkpoint or takes a snapshot, and what it puts in them."""

import logging
import math
from collections.abc import Callable, Mapping
from typing import Any

from megatrain.checkpoint.reader import Checkpoint
from megatrain.checkpoint.recovery import Snapshot
from megatrain.checkpoint.snapshots import Snapshots
from megatrain.checkpoint.store import CheckpointStore
from megatrain.checkpoint.writer import Contents
from megatrain.config.schema import Config
from megatrain.distributed.agreement import Ranks
from megatrain.distributed.shards import Shard
from megatrain.errors import UserError, without_secrets
from megatrain.health.stopping import REASONS
from megatrain.learning.task import Identity
from megatrain.monitor.progress import Progress
from megatrain.training.best import Best
from megatrain.training.run_state import Learners, RunState

logger = logging.getLogger(__name__)

_MARKS = ("eval_loss", "best", "permanent")
"""What pruning goes by."""


class Saver:
    def __init__(
        self,
        config: Config,
        store: CheckpointStore,
        snapshots: Snapshots,
        state: RunState,
        learners: Learners,
        identity: Identity,
        constants: dict[str, Any],
        best: Best,
        ranks: Ranks,
        urgent_request: Callable[[], str | None],
    ) -> None:
        """`constants` go into every checkpoint's state."""
        self._config, self._store, self._state, self._learners = config, store, state, learners
        self._identity, self._constants, self._best = identity, constants, best
        self._snapshots, self._ranks, self._urgent_request = snapshots, ranks, urgent_request
        self.saved_step: int | None = None
        self._best_eval_loss: float | None = None
        self._marks: dict[str, Any] = {}
        """Those of the last save."""
        self._must_check_room, self._has_heard_stop = bool(config.checkpoint.snapshot_every), False

    def go_on_from(self, own: Checkpoint) -> None:
        """Collective. `own` is one of this run's own checkpoints or snapshots."""
        self.saved_step, self._best_eval_loss = self._state.progress.step, own.state.get("best_eval_loss")
        self._best.load(own.state)
        if isinstance(own, Snapshot):
            # It may stand for a save that was cut short, and a part of it may have no copy left.
            marks = {key: own.state[key] for key in _MARKS}
            if self._config.checkpoint.snapshot_every:
                self._snapshot(marks, self._config.checkpoint.background)
            self._save(marks)

    def settle(self) -> None:
        """Collective, after each update and before it is logged."""
        self._snapshots.after_update()
        # Only now does the optimizer have its state.
        if self._must_check_room and self._state.progress.updates:
            self._must_check_room, lack = False, self._snapshots.lack_of_room(self._tensors())
            if lack and not self._snapshots.leftovers.launches:
                raise UserError(f"checkpoint.snapshot_every: {lack}")
            if lack:  # Fewer hosts hold more each, and it is better to go on without snapshots.
                logger.warning("%s.", lack)

    def save_if_due(self, before: Progress, logged: dict[str, Any], evaluation: dict[str, Any]) -> None:
        """Collective, after each step, with its figures if it was logged or evaluated."""
        state, settings, eval_loss = self._state, self._config.checkpoint, evaluation.get("eval_loss")
        if eval_loss is not None and not math.isfinite(eval_loss):
            eval_loss = None
        if eval_loss is not None and (self._best_eval_loss is None or eval_loss < self._best_eval_loss):
            self._best_eval_loss = eval_loss
        is_best = self._best.note(logged, evaluation)
        permanent = state.length.is_due(settings.permanent_every, before, state.progress)
        rolling = state.length.is_due(settings.every, before, state.progress)
        is_last = state.is_finished or state.progress.step == self._config.train.stop_after
        marks = {"eval_loss": eval_loss, "permanent": permanent}
        if state.length.is_due(settings.snapshot_every, before, state.progress):
            self._snapshot(marks, settings.background)
        if permanent or rolling or is_last or is_best:
            self._save(marks)

    def save_now(self) -> None:
        """Collective. On return this step's checkpoint is complete."""
        if self.saved_step != self._state.progress.step:
            self._save({})
        self._outrun_kill()
        self._store.wait(self._outrun_kill)
        self._snapshots.settle()
        self._snapshots.take_back()

    def forget_snapshots(self) -> None:
        """Collective. No restart will go on from a snapshot taken so far."""
        self._snapshots.forget()

    def failure(self) -> Exception | None:
        return self._store.failure()

    def _save(self, marks: dict[str, Any]) -> None:
        step, self._marks = self._state.progress.step, marks
        self._outrun_kill()
        logger.info("Saving %s", self._store.path_of(step))
        self._store.save(step, *self._contents(marks), self._outrun_kill)
        self.saved_step = step

    def _snapshot(self, marks: dict[str, Any], in_background: bool) -> None:
        contents = Contents.of(self._ranks.rank, *self._contents(marks))
        self._snapshots.take(self._state.progress.step, contents, self._constants["run"], in_background)

    def _outrun_kill(self) -> None:
        """Collective. After a stop signal the state goes to memory first, as a launcher won't wait long."""
        step, request = self._state.progress.step, self._urgent_request()
        if self._has_heard_stop or self._store.completed_step == step:
            return
        (reason,) = self._ranks.reduce_integers([REASONS.index(request) if request else -1], "max")
        if reason < 0:
            return
        self._has_heard_stop = True
        self._snapshots.settle()
        if self._snapshots.step != step:
            try:
                if lack := self._snapshots.lack_of_room(self._tensors()):
                    raise UserError(lack)
                self._snapshot(self._marks, in_background=False)
            except UserError as error:  # Trouble in /dev/shm mustn't cost the save itself.
                logger.warning("This save is lost if the launcher doesn't wait for it: %s.", error)
        if self._snapshots.step == step:
            self._snapshots.hand_over(REASONS[reason])
            logger.info("Step %d is in memory, so a kill won't lose it.", step)

    def _tensors(self) -> dict[str, Shard]:
        return self._state.tensors(self._learners) | self._identity.tensors

    def _contents(
        self, marks: dict[str, Any]
    ) -> tuple[dict[str, Shard], dict[str, Any], Mapping[str, bytes], dict[str, Any]]:
        """Collective. The tensors, the state, the model's files and this rank's own entries."""
        state = self._state.gather(self._learners)
        state["data"]["fingerprint"] = self._identity.data
        state |= {
            "stage": self._identity.model["stage"],
            "model": self._identity.model,
            "origins": self._identity.origins,
            "base": self._identity.base,
            "reference": self._identity.reference,
            **self._constants,
            "config": self._config.model_dump(mode="json"),
            "metadata": without_secrets(self._config.checkpoint.metadata),
            "eval_loss": None,
            "best_eval_loss": self._best_eval_loss,
            "best": self._best.state(),
            "permanent": False,
            **marks,
        }
        return self._tensors(), state, self._identity.files, self._state.own_entries()
