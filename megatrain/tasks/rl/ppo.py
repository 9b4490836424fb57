"""PPO: a token's baseline comes from a value model, which trains beside the policy."""

import logging
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from megatrain.checkpoint.architecture import is_classifier
from megatrain.checkpoint.starting_model import StartingModel
from megatrain.kernels.packing import Packed
from megatrain.models.spec import Weights
from megatrain.tasks.rl.advantages import generalized_advantages, whiten
from megatrain.tasks.rl.episodes import Episode, EpisodeRows, episodes_of, mask
from megatrain.tasks.rl.losses import clipped_value_loss
from megatrain.tasks.rl.policy import Policy
from megatrain.tasks.rl.rollout import Rollout
from megatrain.training.learner import Learner
from megatrain.training.runtime import Runtime
from megatrain.training.task import Loss, SkipCheck, StepResult

logger = logging.getLogger(__name__)


class ValueModel(EpisodeRows):
    parts = ()

    def __init__(self, model: StartingModel, runtime: Runtime) -> None:
        built, config = model.build(runtime, scalar_head=True, dropout=False), runtime.config
        super().__init__(built.forward, runtime.mesh.device)
        spec, self._clip = built.spec, config.rl.ppo.value_clip
        if not is_classifier(model.architecture):
            spec = replace(spec, weights=partial(_with_zero_head, spec.weights))
        value_lr = config.rl.ppo.value_lr
        self.learner = runtime.learner(spec, self, lr_scale=value_lr / config.optim.lr if value_lr else 1.0)

    def record_values(self, episodes: list[Episode]) -> None:
        infer = self.learner.engine.infer
        self.annotate(
            self.learner, episodes, "old_values", lambda packed: infer(lambda: self._values(packed))
        )

    def loss(self, micro_batch: tuple[Packed, list[Episode]]) -> Loss:
        packed, episodes = micro_batch
        old, returns, weights = (
            self.joined(episodes, field) for field in ("old_values", "returns", "token_weight")
        )
        return Loss((clipped_value_loss(self._values(packed), old, returns, self._clip) * weights).sum())

    def _values(self, packed: Packed) -> Tensor:
        """Of the state in which each token was drawn."""
        return self.model.values(packed, packed.sources_N)


class Ppo:
    def __init__(self, policy: Policy, value: ValueModel, runtime: Runtime) -> None:
        self._policy, self._value = policy, value
        self._config, self._ranks = runtime.config.rl, runtime.mesh.world
        self.learners: Mapping[str, Learner[Episode]] = {"": policy.learner, "value/": value.learner}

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
        value = self._value.update(self._value.learner, episodes, active, lr, skip_reason)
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
        """Over the tokens of all ranks."""
        own = np.concatenate([np.zeros(0), *(episode.advantages for episode in episodes)])
        sums = np.sum(self._ranks.gather([len(own), own.sum(), np.square(own).sum()]), axis=0)
        for episode in episodes:
            episode.advantages = whiten(episode.advantages, *sums)


def _with_zero_head(weights: Weights, names: Collection[str]) -> Iterator[tuple[str, Tensor]]:
    """A random head's values would drown the first rewards."""
    for name, tensor in weights(names):
        yield name, torch.zeros_like(tensor) if name.startswith("score.") else tensor
