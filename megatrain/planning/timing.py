"""A step's time, as its arithmetic plus its transfers at assumed rates."""

import math
from collections.abc import Sequence

from megatrain.config.schema import Config
from megatrain.planning.footprint import Footprint, Traffic
from megatrain.planning.hardware import Hardware
from megatrain.planning.memory import Learning
from megatrain.planning.models import PlannedModel, RunModels
from megatrain.planning.rollout import SamplingCost
from megatrain.planning.rows import Rows

BYTES_PER_S = {"within a host": 300e9, "between hosts": 100e9, "to host memory": 10e9}
DECODING_S = 0.025
"""For one token of every sequence in a batch."""
HALF_SPEED_TOKENS = 512
"""A micro-batch of so many tokens runs at half the full rate."""
# Of the forward pass.
_RECOMPUTED = {"none": 0.0, "selective": 0.2, "full": 1.0}


class StepClock:
    def __init__(self, config: Config, hardware: Hardware, rows: Rows, micro_batch: int) -> None:
        self._config, self._hardware, self._rows = config, hardware, rows
        self._passes, tokens = rows.micro_batches(micro_batch), micro_batch * rows.tokens
        self._flops_per_s = hardware.flops_per_s * tokens / (tokens + HALF_SPEED_TOKENS)

    def update_s(self, learner: Learning) -> float:
        model, share = learner.model, _RECOMPUTED[self._config.model.activation_checkpointing]
        flops = self._training_flops(model) + share * self._forward_flops(model)
        return flops / self._flops_per_s + self._transfer_s(learner.footprint.update_traffic(self._passes))

    def scoring_s(self, model: PlannedModel, footprint: Footprint) -> float:
        """One update's rows, without gradients."""
        transfers = self._passes * self._transfer_s(footprint.inference_traffic())
        return self._forward_flops(model) / self._flops_per_s + transfers

    def sampling_s(self, rollout: SamplingCost, footprint: Footprint) -> float:
        tokens = rollout.batches * self._config.rl.max_new_tokens
        gathers = 1 if rollout.whole_weights else tokens
        return tokens * DECODING_S + gathers * self._transfer_s(footprint.inference_traffic())

    def _training_flops(self, model: PlannedModel) -> float:
        rows, answers = self._rows, self._rows.answers
        counted = model.flops.count([rows.prompt + length for length in answers], sum(answers))
        shared = rows.prompt * (1 - 1 / rows.per_prompt) * model.flops.per_token
        return rows.count * (counted - shared)

    def _forward_flops(self, model: PlannedModel) -> float:
        return self._training_flops(model) / (2 + model.trained / model.size)

    def _transfer_s(self, traffic: Traffic) -> float:
        def rate(ranks: int) -> float:
            return BYTES_PER_S["within a host" if ranks <= self._hardware.ranks_per_host else "between hosts"]

        among_ranks = sum(size / rate(ranks) for ranks, size in traffic.among.items())
        return among_ranks + traffic.host / BYTES_PER_S["to host memory"]


def step_seconds(
    clock: StepClock,
    models: RunModels,
    learners: Sequence[Learning],
    frozen: Sequence[Footprint],
    rollout: SamplingCost | None,
) -> float:
    policy, step = learners[0], models.step
    updating = sum(map(clock.update_s, learners))
    scoring = sum(map(clock.scoring_s, models.frozen, frozen))
    scoring += models.policy_is_reference * clock.scoring_s(policy.model, policy.footprint)
    if step.scores_first:
        scoring += sum(clock.scoring_s(each.model, each.footprint) for each in learners)
    sampling = clock.sampling_s(rollout, policy.footprint) if rollout else 0
    return sampling + step.updates * (step.epochs * updating + scoring)


def planned_steps(config: Config, tokens_per_step: int) -> int | None:
    """None where only the data can tell."""
    train = config.train
    by_tokens = train.max_tokens and math.ceil(train.max_tokens / tokens_per_step)
    return min(filter(None, (train.max_steps, by_tokens)), default=None)
