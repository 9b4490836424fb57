"""Direct preference optimisation, with the sigmoid, IPO and SimPO losses.

Shapes: P pairs; in P2 the chosen answer is first and the rejected one second.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from megatrain.config.schema import DpoConfig
from megatrain.config.stages import STAGES, Stage
from megatrain.data.chat.encoder import PairRow
from megatrain.kernels.packing import Packed, to_device
from megatrain.learning.task import Step
from megatrain.models.language_model import LanguageModel
from megatrain.tasks.pairs import PairTask


def preference_loss(
    policy_P2: Tensor,
    reference_P2: Tensor | None,
    lengths_P2: Tensor,
    config: DpoConfig,
    training: bool = True,
) -> dict[str, Tensor]:
    """The loss and its parts, from each answer's summed log-probability and its number of targets."""
    gains = policy_P2 if reference_P2 is None else policy_P2 - reference_P2
    if config.loss != "sigmoid":
        gains = gains / lengths_P2
    difference, smoothing = gains[:, 0] - gains[:, 1], config.label_smoothing
    if config.loss == "ipo":
        target = 1 / (2 * config.beta)
        losses = (1 - smoothing) * (difference - target).square() + smoothing * (difference + target).square()
    else:
        logits = config.beta * difference - (config.simpo_gamma if config.loss == "simpo" else 0)
        losses = -(1 - smoothing) * F.logsigmoid(logits) - smoothing * F.logsigmoid(-logits)
    chosen_nll = -(policy_P2[:, 0] / lengths_P2[:, 0]).sum()
    return {
        "loss": losses.sum() + config.sft_weight * chosen_nll if training else losses.sum(),
        "margin": config.beta * difference.sum(),
        "accuracy": (difference > 0).sum(),
        "chosen_reward": config.beta * gains[:, 0].sum(),
        "rejected_reward": config.beta * gains[:, 1].sum(),
        "chosen_nll": chosen_nll,
    }


class Dpo(PairTask):
    takes_images = True

    def describe_stage(self) -> Stage:
        return STAGES["dpo"]

    @property
    def uses_reference(self) -> bool:  # type: ignore[override]
        return self.config.dpo.loss != "simpo"

    def collate(self, rows: list[PairRow]) -> tuple[Packed, Tensor | None]:
        packed = super().collate(rows)
        return self.with_reference(packed) if self.uses_reference else (packed, None)

    def loss(
        self, model: LanguageModel, batch: tuple[Packed, Tensor | None], step: Step
    ) -> dict[str, Tensor]:
        (packed, reference_N), config = batch, self.config.dpo
        reference_P2 = None if reference_N is None else _by_answer(packed, reference_N)
        policy_P2 = _by_answer(packed, model.log_probs(packed))
        lengths_P2 = to_device(packed.target_counts, step.device).view(-1, 2)
        return preference_loss(policy_P2, reference_P2, lengths_P2, config, step.training)


def _by_answer(packed: Packed, log_probs_N: Tensor) -> Tensor:
    # In fp64: the loss depends on small differences between large sums.
    return packed.sum_by_sequence(log_probs_N.to(torch.float64)).view(-1, 2)
