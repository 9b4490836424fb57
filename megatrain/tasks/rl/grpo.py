"""GRPO, Dr. GRPO, DAPO, GSPO and RLOO: a completion's baseline is the rewards of other completions."""

import numpy as np

from megatrain.config.rl import RlConfig
from megatrain.learning.task import SkipCheck, StepResult
from megatrain.tasks.rl.advantages import Floats, group_advantages, leave_one_out_advantages
from megatrain.tasks.rl.episodes import Episode, episodes_of
from megatrain.tasks.rl.policy import Policy
from megatrain.tasks.rl.rollout import Rollout


class Grpo:
    def __init__(self, policy: Policy, config: RlConfig) -> None:
        self._policy, self._config = policy, config

    def prepare(self, rollout: Rollout) -> list[Episode]:
        policy, episodes, rewards = self._policy, episodes_of(rollout, self._config), rollout.scores.total
        penalises_reward = self._config.algorithm == "rloo" and self._config.kl
        if penalises_reward:
            policy.record_log_probs(episodes)
            rewards = rewards - np.array([policy.kl_penalties(episode).sum() for episode in episodes])
        advantages = self._advantages(rollout, rewards)
        for episode, advantage in zip(episodes, advantages, strict=True):
            episode.advantages = np.full(episode.length, advantage)
        if not penalises_reward:
            policy.record_log_probs(list(filter(policy.has_gradient, episodes)))
        return episodes

    def learn(self, episodes: list[Episode], lr: float, skip_reason: SkipCheck) -> StepResult:
        return self._policy.learn(episodes, lr, skip_reason)

    def _advantages(self, rollout: Rollout, rewards: Floats) -> list[float]:
        groups, normalize = rollout.groups(rewards), self._config.normalize_advantages
        if self._config.algorithm == "rloo":
            return [each for group in groups for each in leave_one_out_advantages(group)]
        if self._config.baseline == "group":
            return [each for group in groups for each in group_advantages(group, normalize)]
        own = list(zip(rollout.prompt_indices, groups.tolist(), strict=True))
        everyones = dict(sorted(each for part in self._policy.runtime.mesh.data.gather(own) for each in part))
        advantages = group_advantages(np.ravel(list(everyones.values())), normalize)
        by_prompt = dict(zip(everyones, advantages.reshape(-1, self._config.group_size), strict=True))
        return [each for index in rollout.prompt_indices for each in by_prompt[index]]
