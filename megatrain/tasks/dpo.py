"""Direct preference optimisation, with the sigmoid, IPO and SimPO losses.

Shapes: P pairs; in P2 the chosen answer is first and the rejected one second.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from megatrain.checkpoint.starting_model import StartingModel
from megatrain.config.data import DataConfig
from megatrain.config.schema import Config, DpoConfig
from megatrain.data.batch import Loader, LoaderPlan
from megatrain.data.chat.encoder import PairRow
from megatrain.data.loaders import open_record_loader
from megatrain.kernels.packing import Packed, to_device
from megatrain.tasks.gauges import PairGauge
from megatrain.tasks.pairs import PairRows, as_groups
from megatrain.tasks.reference import Reference
from megatrain.tasks.watching import answer_prompts
from megatrain.training.runtime import Runtime
from megatrain.training.task import Identity, Loss, Share, Stepper


def preference_loss(
    policy_P2: Tensor, reference_P2: Tensor | None, lengths_P2: Tensor, config: DpoConfig
) -> Loss:
    """From each answer's summed log-probability and its number of targets."""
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
    parts = {
        "margin": config.beta * difference.sum(),
        "accuracy": (difference > 0).sum(),
        "chosen_reward": config.beta * gains[:, 0].sum(),
        "rejected_reward": config.beta * gains[:, 1].sum(),
        "chosen_nll": chosen_nll,
    }
    return Loss(losses.sum() + config.sft_weight * chosen_nll, parts, without_auxiliary=losses.sum())


class Dpo(PairRows):
    parts = ("margin", "accuracy", "chosen_reward", "rejected_reward", "chosen_nll")

    def __init__(self, config: Config) -> None:
        self.model = StartingModel(config, chat=True)
        self._config, self._encoder = config.dpo, self.model.encoder()
        self._has_reference = config.dpo.loss != "simpo"

    def open_loader(self, data: DataConfig, plan: LoaderPlan) -> Loader[PairRow]:
        return open_record_loader(data, self._encoder.pair, plan)

    def identify(self, runtime: Runtime) -> Identity:
        return self.model.identify(runtime, "dpo", reference=self._has_reference)

    def start(self, runtime: Runtime) -> Stepper[PairRow]:
        built = self.model.build(runtime, dropout=False)
        self.gauge = PairGauge(built.forward.model)
        learner = runtime.learner(built.spec, self)
        answer_prompts(self.model, built.forward, learner.engine, runtime)
        self._policy, self._device = built.forward, runtime.mesh.device
        self._reference = (
            Reference(self.model, runtime, built.forward, learner.engine) if self._has_reference else None
        )
        return learner

    def collate(self, share: Share[PairRow]) -> tuple[Packed, Tensor | None]:
        packed = self._policy.pack_groups(as_groups(share.rows), self._device)
        return packed, _by_answer(packed, self._reference.log_probs(packed)) if self._reference else None

    def loss(self, micro_batch: tuple[Packed, Tensor | None]) -> Loss:
        packed, reference_P2 = micro_batch
        policy_P2 = _by_answer(packed, self._policy.score(packed).log_probs_N)
        lengths_P2 = to_device(packed.target_counts, self._device).view(-1, 2)
        return preference_loss(policy_P2, reference_P2, lengths_P2, self._config)


def _by_answer(packed: Packed, log_probs_N: Tensor) -> Tensor:
    # In fp64: the loss depends on small differences between large sums.
    return packed.sum_by_sequence(log_probs_N.to(torch.float64)).view(-1, 2)
