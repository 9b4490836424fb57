"""The policy's clipped loss and its update, which every algorithm shares. Shapes: N targets, S sequences."""

from dataclasses import replace
from functools import partial

import numpy as np
from torch import Tensor

from megatrain.kernels.packing import Ids, Packed, to_device
from megatrain.learning.language_task import FrozenModel
from megatrain.learning.task import SkipCheck, Step, StepResult
from megatrain.models.language_model import LanguageModel
from megatrain.tasks.rl.advantages import Floats
from megatrain.tasks.rl.episodes import Episode, EpisodeTask
from megatrain.tasks.rl.losses import clipped_policy_loss, importance_weights, kl_estimate, kl_loss


class Policy(EpisodeTask):
    @property
    def uses_reference(self) -> bool:  # type: ignore[override]
        return bool(self.config.rl.kl)

    @property
    def _kl_in_reward(self) -> bool:
        """PPO and RLOO take the penalty from the reward; GRPO adds it to the loss."""
        return self.uses_reference and self.config.rl.algorithm in ("ppo", "rloo")

    @property
    def _keeps_old(self) -> bool:
        return self._kl_in_reward or self.config.rl.epochs * self.config.rl.minibatches > 1

    def record_log_probs(self, episodes: list[Episode]) -> None:
        """Collective. It runs before the step's first update."""
        temperature = self.config.rl.temperature
        if self._keeps_old:
            policy = FrozenModel.of(self.learner)
            self.annotate(episodes, "old_log_probs", partial(policy.log_probs, temperature=temperature))
        if self.uses_reference:
            self.annotate(
                episodes, "reference_log_probs", partial(self.reference.log_probs, temperature=temperature)
            )

    def log_probs_of(self, prompt: Ids, answers: list[Ids], temperature: float) -> Floats:
        """Collective. The log-probabilities of the answers' tokens, end to end."""
        episodes = [Episode(prompt, 0, ids, np.zeros(len(ids)), 1, 1.0) for ids in answers]
        policy = FrozenModel.of(self.learner)
        self.annotate(episodes, "old_log_probs", partial(policy.log_probs, temperature=temperature))
        return np.concatenate([episode.old_log_probs for episode in episodes])

    def kl_penalties(self, episode: Episode) -> np.ndarray:
        """What each token's reward loses."""
        if not self._kl_in_reward:
            return np.zeros(episode.length)
        return self.config.rl.kl * (episode.old_log_probs - episode.reference_log_probs)

    def has_gradient(self, episode: Episode) -> bool:
        kl_in_loss = self.uses_reference and not self._kl_in_reward
        return bool(episode.token_weight and (kl_in_loss or episode.advantages.any()))

    def learn(self, episodes: list[Episode], lr: float, skip_reason: SkipCheck) -> StepResult:
        """Collective. One update, with its metrics as means over the tokens that ran."""
        result = self.update(episodes, list(filter(self.has_gradient, episodes)), lr, skip_reason)
        sums = dict(result.metrics)
        targets = sums.pop("targets", 0)
        return replace(result, metrics={name: total / targets for name, total in sums.items() if targets})

    def loss(self, model: LanguageModel, batch: Packed, step: Step) -> dict[str, Tensor]:
        log_probs_N = model.log_probs(batch, self.config.rl.temperature)
        old_N = self.joined(batch, "old_log_probs") if self._keeps_old else log_probs_N.detach()
        weights_N = self.joined(batch, "token_weight")
        gaps_N = old_N - self.joined(batch, "sampler_log_probs")
        total, clipped = self._surrogate(log_probs_N - old_N, gaps_N, weights_N, batch)
        parts = {
            "targets": old_N.new_full((), len(old_N)),
            "clip_share": clipped,
            "sampler_gap": gaps_N.abs().sum(),
        }
        if self.uses_reference:
            reference_N = self.joined(batch, "reference_log_probs")
            parts["kl"] = kl_estimate(log_probs_N.detach(), reference_N).sum()
            if not self._kl_in_reward:
                penalty = (kl_loss(log_probs_N, old_N, reference_N) * weights_N).sum()
                total = total + self.config.rl.kl * penalty
        return {"loss": total} | parts

    def _surrogate(
        self, log_ratios_N: Tensor, gaps_N: Tensor, weights_N: Tensor, batch: Packed
    ) -> tuple[Tensor, Tensor]:
        """The summed loss, and how many tokens it clipped."""
        rl, advantages_N = self.config.rl, self.joined(batch, "advantages")
        bounds = rl.clip, rl.clip_high or rl.clip
        weights_N = weights_N * importance_weights(gaps_N, rl.importance_cap)
        if rl.algorithm not in ("gspo", "rloo"):
            losses_N, clipped_N = clipped_policy_loss(log_ratios_N, advantages_N, *bounds)
            return (losses_N * weights_N).sum(), clipped_N.sum()
        lengths_S = to_device(batch.target_counts, log_ratios_N.device)
        advantages_S = advantages_N[lengths_S.cumsum(0) - 1]
        log_ratios_S = batch.sum_by_sequence(log_ratios_N)
        if rl.algorithm == "gspo":  # The geometric mean of the tokens' ratios.
            log_ratios_S, weights_S = log_ratios_S / lengths_S, batch.sum_by_sequence(weights_N)
        else:  # RLOO takes a whole completion as one action.
            weights_S = importance_weights(batch.sum_by_sequence(gaps_N), rl.importance_cap)
        losses_S, clipped_S = clipped_policy_loss(log_ratios_S, advantages_S, *bounds)
        return (losses_S * weights_S).sum(), (clipped_S * lengths_S).sum()
