"""A step of RL: one rollout, and the updates on it."""

import logging
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from megatrain.data.chat.rows import PromptRow
from megatrain.distributed.seeds import derive_seed
from megatrain.tasks.rl.episodes import Episode
from megatrain.tasks.rl.rollout import Rollout, Rollouts
from megatrain.tasks.rl.summary import example_completions, rollout_sums
from megatrain.training.learner import Learner
from megatrain.training.runtime import Runtime
from megatrain.training.task import Share, SkipCheck, StepResult, Workload, count_of, means_of

logger = logging.getLogger(__name__)


class Algorithm(Protocol):
    """Both methods are collective."""

    learners: Mapping[str, Learner[Episode]]

    def prepare(self, rollout: Rollout) -> list[Episode]:
        """The completions with their advantages, and all else that stays fixed during the step's updates."""

    def learn(self, episodes: list[Episode], lr: float, skip_reason: SkipCheck) -> StepResult:
        """One update."""


class RlStepper:
    def __init__(self, algorithm: Algorithm, rollouts: Rollouts, runtime: Runtime) -> None:
        self._algorithm, self._rollouts, self.learners = algorithm, rollouts, algorithm.learners
        self._seed, self._config, self._ranks = runtime.config.seed, runtime.config.rl, runtime.mesh.world
        self._warnings: set[str] = set()

    def workload(self, rows: Sequence[PromptRow]) -> Workload:
        return Workload(weight=len(rows), passes=0)

    def train(
        self, share: Share[PromptRow], agreed: Workload, lr: float, skip_reason: SkipCheck
    ) -> StepResult:
        rollout = self._rollouts.for_training(share)
        episodes = self._algorithm.prepare(rollout)
        updates = _merged(
            [self._algorithm.learn(part, lr, skip_reason) for part in self._minibatches(episodes, share)]
        )
        sums = rollout_sums(rollout, self._ranks)
        metrics = means_of(sums, agreed.weight)
        self._warn_if_idle(metrics)
        return replace(
            updates,
            metrics=metrics | dict(updates.metrics),
            generated_tokens=round(sums["length"]),
            samples=example_completions(rollout, self._config.log_completions, self._ranks),
        )

    def score(self, share: Share[PromptRow], agreed: Workload) -> dict[str, float]:
        """The loss is minus the reward, so that the best checkpoint is the one with the highest."""
        sums = rollout_sums(self._rollouts.for_evaluation(share), self._ranks)
        del (
            sums["entropy"],
            sums[count_of("entropy")],
        )  # The estimate needs samples, not the likeliest tokens.
        loss = {"loss": -sums["reward"], count_of("loss"): sums[count_of("reward")]}
        return loss | sums | {"tokens": sums["length"]}

    def _minibatches(self, episodes: list[Episode], share: Share[PromptRow]) -> Iterator[list[Episode]]:
        """Each pass deals the global batch's prompts anew, whichever ranks hold them."""
        prompts = sorted(index for indices in self._ranks.gather(share.indices) for index in indices)
        generator = np.random.default_rng(derive_seed(self._seed, "minibatches", share.step))
        for _ in range(self._config.epochs):
            for part in np.array_split(
                generator.permutation(prompts), min(self._config.minibatches, len(prompts))
            ):
                chosen = set(part.tolist())
                yield [episode for episode in episodes if episode.prompt_index in chosen]

    def _warn_if_idle(self, metrics: dict[str, float]) -> None:
        if metrics["reward_missing"] == 1:
            warning = "No completion of this step got a reward; check that rl.reward fits the data."
        elif metrics["truncated"] == 1 and self._config.mask_truncated:
            warning = "Every completion of this step was cut off and so is masked; raise rl.max_new_tokens."
        else:
            return
        if warning not in self._warnings:
            self._warnings.add(warning)
            logger.warning(warning)


def _merged(results: list[StepResult]) -> StepResult:
    """The mean over the updates that were applied. The step counts as skipped if none was."""
    applied = [result for result in results if not result.skipped]
    if not applied:
        return results[-1]
    names = dict.fromkeys(name for result in applied for name in result.metrics)
    metrics = {
        name: statistics.fmean(r.metrics[name] for r in applied if name in r.metrics) for name in names
    }
    if len(applied) < len(results):
        metrics["updates_skipped"] = len(results) - len(applied)
        logger.warning(
            "%d of this step's %d updates weren't finite, and were skipped.",
            len(results) - len(applied),
            len(results),
        )
    loss, grad_norm = (
        statistics.fmean(r.loss for r in applied),
        statistics.fmean(r.grad_norm for r in applied),
    )
    return StepResult(loss, grad_norm, metrics=metrics)
