"""When a run saves, and what it puts in a checkpoint."""

import logging
import math
from typing import Any

from megatrain.checkpoint.store import CheckpointStore
from megatrain.config.schema import Config
from megatrain.errors import without_secrets
from megatrain.learning.task import Identity
from megatrain.monitor.progress import Progress
from megatrain.training.best import Best
from megatrain.training.run_state import Learners, RunState

logger = logging.getLogger(__name__)


class Saver:
    def __init__(
        self,
        config: Config,
        store: CheckpointStore,
        state: RunState,
        learners: Learners,
        identity: Identity,
        constants: dict[str, Any],
        best: Best,
    ) -> None:
        """`constants` go into every checkpoint's state."""
        self._config, self._store, self._state, self._learners = config, store, state, learners
        self._identity, self._constants, self._best = identity, constants, best
        self.saved_step: int | None = None
        self._best_eval_loss: float | None = None

    def go_on_from(self, saved: dict[str, Any]) -> None:
        """`saved` is the state of one of this run's own checkpoints."""
        self.saved_step, self._best_eval_loss = self._state.progress.step, saved.get("best_eval_loss")
        self._best.load(saved)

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
        if permanent or rolling or is_last or is_best:
            self._save(eval_loss, permanent)

    def save_now(self) -> None:
        """Collective. On return this step's checkpoint is complete."""
        if self.saved_step != self._state.progress.step:
            self._save(None, permanent=False)
        self._store.wait()

    def failure(self) -> Exception | None:
        return self._store.failure()

    def _save(self, eval_loss: float | None, permanent: bool) -> None:
        step, state = self._state.progress.step, self._state.gather(self._learners)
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
            "eval_loss": eval_loss,
            "best_eval_loss": self._best_eval_loss,
            "best": self._best.state(),
            "permanent": permanent,
        }
        logger.info("Saving %s", self._store.path_of(step))
        tensors = self._state.tensors(self._learners) | self._identity.tensors
        self._store.save(step, tensors, state, self._identity.files, self._state.own_entries())
        self.saved_step = step
