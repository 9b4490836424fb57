"""The policy's clipped loss and its update, which every algorithm shares. Shapes: N targets, S sequences."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from megatrain.checkpoint.starting_model import StartingModel
from megatrain.kernels.packing import Packed, to_device
from megatrain.tasks.reference import Reference
from megatrain.tasks.rl.episodes import Episode, EpisodeRows
from megatrain.tasks.rl.losses import clipped_policy_loss, kl_estimate, kl_loss
from megatrain.training.runtime import Runtime
from megatrain.training.task import Loss, SkipCheck, StepResult


class Policy(EpisodeRows):
    parts = ("targets", "clip_share", "sampler_gap", "kl")

    def __init__(self, model: StartingModel, runtime: Runtime) -> None:
        built, config = model.build(runtime, dropout=False), runtime.config.rl
        super().__init__(built.forward, runtime.mesh.device)
        self.learner = runtime.learner(built.spec, self)
        self._config = config
        self._reference = Reference(model, runtime, built.forward, self.learner.engine) if config.kl else None
        # PPO and RLOO take the penalty from the reward; GRPO adds it to the loss.
        self._kl_in_reward = bool(config.kl) and config.algorithm in ("ppo", "rloo")
        self._kl_in_loss = bool(config.kl) and not self._kl_in_reward
        self._keeps_old = self._kl_in_reward or config.epochs * config.minibatches > 1

    def record_log_probs(self, episodes: list[Episode]) -> None:
        """Collective, before the step's first update."""
        reference, temperature = self._reference, self._config.temperature
        if self._keeps_old:
            self.annotate(self.learner, episodes, "old_log_probs", self._infer_log_probs)
        if reference:
            self.annotate(
                self.learner,
                episodes,
                "reference_log_probs",
                lambda packed: reference.log_probs(packed, temperature),
            )

    def kl_penalties(self, episode: Episode) -> np.ndarray:
        """What each token's reward loses."""
        if not self._kl_in_reward:
            return np.zeros(len(episode.ids))
        return self._config.kl * (episode.old_log_probs - episode.reference_log_probs)

    def has_gradient(self, episode: Episode) -> bool:
        return bool(episode.token_weight and (self._kl_in_loss or episode.advantages.any()))

    def learn(self, episodes: list[Episode], lr: float, skip_reason: SkipCheck) -> StepResult:
        """Collective. One update, with its metrics as means over the tokens that ran."""
        result = self.update(
            self.learner, episodes, list(filter(self.has_gradient, episodes)), lr, skip_reason
        )
        sums = {name: total for name, total in result.metrics.items() if name != "kl" or self._reference}
        targets = sums.pop("targets")
        return replace(result, metrics={name: total / targets for name, total in sums.items() if targets})

    def loss(self, micro_batch: tuple[Packed, list[Episode]]) -> Loss:
        packed, episodes = micro_batch
        log_probs_N = self._log_probs(packed)
        old_N = self.joined(episodes, "old_log_probs") if self._keeps_old else log_probs_N.detach()
        weights_N = self.joined(episodes, "token_weight")
        total, clipped = self._surrogate(log_probs_N - old_N, weights_N, packed, episodes)
        parts = {
            "targets": old_N.new_full((), len(old_N)),
            "clip_share": clipped,
            "sampler_gap": (old_N - self.joined(episodes, "sampler_log_probs")).abs().sum(),
        }
        if self._reference:
            reference_N = self.joined(episodes, "reference_log_probs")
            parts["kl"] = kl_estimate(log_probs_N.detach(), reference_N).sum()
            if self._kl_in_loss:
                total = total + self._config.kl * (kl_loss(log_probs_N, old_N, reference_N) * weights_N).sum()
        return Loss(total, parts)

    def _surrogate(
        self, log_ratios_N: Tensor, weights_N: Tensor, packed: Packed, episodes: list[Episode]
    ) -> tuple[Tensor, Tensor]:
        """The summed loss, and how many tokens it clipped."""
        bounds = self._config.clip, self._config.clip_high or self._config.clip
        advantages_N = self.joined(episodes, "advantages")
        if self._config.algorithm != "rloo":
            losses_N, clipped_N = clipped_policy_loss(log_ratios_N, advantages_N, *bounds)
            return (losses_N * weights_N).sum(), clipped_N.sum()
        # RLOO takes a whole completion as one action.
        lengths_S = to_device(packed.target_counts, self._device)
        advantages_S = advantages_N[lengths_S.cumsum(0) - 1]
        losses_S, clipped_S = clipped_policy_loss(packed.sum_by_sequence(log_ratios_N), advantages_S, *bounds)
        return losses_S.sum(), (clipped_S * lengths_S).sum()

    def _log_probs(self, packed: Packed) -> Tensor:
        return self.model.score(packed, self._config.temperature).log_probs_N

    def _infer_log_probs(self, packed: Packed) -> Tensor:
        return self.learner.engine.infer(lambda: self._log_probs(packed))
