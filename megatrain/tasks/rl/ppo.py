"""PPO: a token's baseline comes from a value model, which trains beside the policy."""

import logging
import math
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from megatrain.building.checks import require_weights
from megatrain.building.setup import Setup
from megatrain.building.start import StartingModel
from megatrain.config.schema import Config
from megatrain.kernels.packing import Packed
from megatrain.learning.language_task import FrozenModel
from megatrain.learning.runtime import Runtime
from megatrain.learning.task import SkipCheck, Step, StepResult
from megatrain.models.hf.architecture import is_classifier
from megatrain.models.language_model import LanguageModel
from megatrain.models.spec import ModelSpec, Weights
from megatrain.tasks.rl.advantages import generalized_advantages, whiten
from megatrain.tasks.rl.episodes import Episode, EpisodeTask, episodes_of, mask
from megatrain.tasks.rl.losses import clipped_value_loss
from megatrain.tasks.rl.policy import Policy
from megatrain.tasks.rl.rollout import Rollout

logger = logging.getLogger(__name__)


class ValueModel(EpisodeTask):
    scalar_head = True

    def __init__(self, config: Config, start: StartingModel) -> None:
        self.config, self.start = config, start

    def build_model_spec(self, setup: Setup) -> ModelSpec:
        if self.config.rl.ppo.value_model and not setup.resumed:
            require_weights(self.start)
        spec = super().build_model_spec(setup)
        if is_classifier(self.start.architecture):
            return spec
        return replace(spec, weights=partial(_with_zero_head, spec.weights))

    def record_values(self, episodes: list[Episode]) -> None:
        self.annotate(episodes, "old_values", FrozenModel.of(self.learner).values)

    def loss(self, model: LanguageModel, batch: Packed, step: Step) -> Tensor:
        old, returns, weights = (
            self.joined(batch, name) for name in ("old_values", "returns", "token_weight")
        )
        clip = self.config.rl.ppo.value_clip
        return (clipped_value_loss(model.values(batch, batch.sources_N), old, returns, clip) * weights).sum()


class Ppo:
    def __init__(self, policy: Policy, value: ValueModel, runtime: Runtime) -> None:
        self._policy, self._value = policy, value
        self._config, self._ranks = runtime.config.rl, runtime.mesh.data

    def prepare(self, rollout: Rollout) -> list[Episode]:
        episodes, scored = episodes_of(rollout, self._config), []
        for episode, reward in zip(episodes, rollout.scores.total, strict=True):
            if math.isnan(reward):
                mask(episode, self._config)
            if episode.token_weight:
                scored.append((episode, reward))
        active = [episode for episode, _ in scored]
        self._policy.record_log_probs(active)
        self._value.record_values(active)
        for episode, reward in scored:
            self._estimate(episode, reward)
        if self._config.normalize_advantages:
            self._whiten(active)
        return episodes

    def learn(self, episodes: list[Episode], lr: float, skip_reason: SkipCheck) -> StepResult:
        result = self._policy.learn(episodes, lr, skip_reason)
        if result.skipped:
            return result
        active = [episode for episode in episodes if episode.token_weight]
        value = self._value.update(episodes, active, lr, skip_reason)
        if value.skipped:
            logger.warning("The value model skipped an update: %s.", value.skipped)
        return replace(
            result, metrics={**result.metrics, "value_loss": value.loss, "value_grad_norm": value.grad_norm}
        )

    def _estimate(self, episode: Episode, reward: float) -> None:
        ppo, rewards = self._config.ppo, -self._policy.kl_penalties(episode)
        rewards[-1] += reward
        episode.advantages = generalized_advantages(rewards, episode.old_values, ppo.gamma, ppo.gae_lambda)
        episode.returns = episode.advantages + episode.old_values

    def _whiten(self, episodes: list[Episode]) -> None:
        """It normalizes the advantages over the tokens of all ranks."""
        own = np.concatenate([np.zeros(0), *(episode.advantages for episode in episodes)])
        sums = np.sum(self._ranks.gather([len(own), own.sum(), np.square(own).sum()]), axis=0)
        for episode in episodes:
            episode.advantages = whiten(episode.advantages, *sums)


def _with_zero_head(weights: Weights, names: Collection[str]) -> Iterator[tuple[str, Tensor]]:
    """A random head's values would drown the first rewards."""
    for name, tensor in weights(names):
        yield name, torch.zeros_like(tensor) if name.startswith("score.") else tensor
