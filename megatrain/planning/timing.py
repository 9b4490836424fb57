"""A step's time, as its arithmetic plus its transfers at assumed rates."""

import math
from collections.abc import Sequence
from functools import cache

from megatrain.config.schema import Config, ParallelConfig
from megatrain.engines.precision import Precision
from megatrain.models.hf.flops import experts_per_token
from megatrain.parallel.heads import deal_heads
from megatrain.planning.footprint import Footprint, Traffic, ring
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
_FP32 = 4
# Of the forward pass.
_RECOMPUTED = {"none": 0.0, "selective": 0.2, "full": 1.0}


class StepClock:
    def __init__(
        self, config: Config, hardware: Hardware, precision: Precision, rows: Rows, micro_batch: int
    ) -> None:
        self._config, self._hardware, self._rows = config, hardware, rows
        self._passes, self._width = rows.micro_batches(micro_batch), precision.working.itemsize
        tokens = micro_batch * rows.tokens / config.parallel.context
        self._flops_per_s = hardware.flops_per_s * tokens / (tokens + HALF_SPEED_TOKENS)
        self._flops: dict[PlannedModel, float] = {}

    def update_s(self, learner: Learning) -> float:
        model, share = learner.model, _RECOMPUTED[self._config.model.activation_checkpointing]
        flops = self._training_flops(model) + share * self._forward_flops(model)
        passes = self._passes_s(model, flops, exchanges=3 if share else 2, directions=2)
        transfers = self._transfer_s(learner.footprint.update_traffic(self._passes))
        return passes + transfers + self._summing_copies_s(learner)

    def _summing_copies_s(self, learner: Learning) -> float:
        """FSDP sums its shard of their gradients once. DeepSpeed sums them whole, in each micro-batch."""
        model, ranks = learner.model, learner.model.parallel.ranks_per_layer
        shard = learner.footprint.saved / (1 + model.optimizer.states)
        gradients = shard if self._config.engine == "fsdp" else self._passes * model.trained * _FP32
        return 2 * ring(gradients * model.copied_share, ranks) / self._rate(ranks)

    def scoring_s(self, model: PlannedModel, footprint: Footprint) -> float:
        """One update's rows, without gradients."""
        transfers = self._passes * self._transfer_s(footprint.inference_traffic())
        return self._passes_s(model, self._forward_flops(model), exchanges=1, directions=1) + transfers

    def _passes_s(self, model: PlannedModel, flops: float, exchanges: int, directions: int) -> float:
        """`exchanges` counts a block's runs, each with the context, tensor and expert ranks' collectives."""
        parallel, rows = model.parallel, self._rows
        holders = parallel.context * parallel.tensor
        per_feature = rows.count * rows.tokens / parallel.context * self._width
        hidden = per_feature * model.text_config.hidden_size
        tensor = 2 * model.regions * ring(hidden, parallel.tensor) / self._rate(parallel.tensor)
        context = ring(per_feature * _traded_features(model), parallel.context) / self._rate(holders)
        arithmetic = flops / holders * _unevenness(model, self._attention_share(model)) / self._flops_per_s
        routed = 2 * len(model.experts) * experts_per_token(model.text_config) / parallel.tensor
        expert = routed * ring(hidden, parallel.expert) / self._rate(parallel.expert)
        in_all_stages = arithmetic + exchanges * (tensor + context + expert)
        if parallel.pipeline == 1:
            return in_all_stages
        messages = directions * parallel.virtual_stages * hidden / parallel.tensor
        busiest = in_all_stages * model.busiest_share + messages / self._rate(self._hardware.ranks)
        return busiest * with_bubble(parallel, self._passes)

    def sampling_s(self, rollout: SamplingCost, footprint: Footprint) -> float:
        tokens = rollout.batches * self._config.rl.max_new_tokens
        gathers = 1 if rollout.whole_weights else tokens
        return tokens * DECODING_S + gathers * self._transfer_s(footprint.inference_traffic())

    def _training_flops(self, model: PlannedModel) -> float:
        if model not in self._flops:
            self._flops[model] = self._count_flops(model)
        return self._flops[model]

    def _count_flops(self, model: PlannedModel) -> float:
        rows, answers = self._rows, self._rows.answers
        counted = model.flops.count([rows.prompt + length for length in answers], sum(answers))
        shared = rows.prompt * (1 - 1 / rows.per_prompt) * model.flops.per_token
        return rows.count * (counted - shared)

    def _attention_share(self, model: PlannedModel) -> float:
        matmuls = self._rows.count * self._rows.tokens * (model.flops.per_token + model.flops.per_target)
        return max(0, 1 - matmuls / self._training_flops(model))

    def _forward_flops(self, model: PlannedModel) -> float:
        return self._training_flops(model) / (2 + model.trained / model.size)

    def _transfer_s(self, traffic: Traffic) -> float:
        stride = self._config.parallel.ranks_per_layer
        among_ranks = sum(size / self._rate(ranks * stride) for ranks, size in traffic.among.items())
        return among_ranks + traffic.host / BYTES_PER_S["to host memory"]

    def _rate(self, span: int) -> float:
        """In groups that each span so many consecutive ranks."""
        return BYTES_PER_S["between hosts" if self._hardware.ranks_per_host % span else "within a host"]


def with_bubble(parallel: ParallelConfig, micro_batches: int) -> float:
    """A pipeline's time, as a multiple of the time that a rank works."""
    ranks, virtual = parallel.pipeline, parallel.virtual_stages
    # With fewer micro-batches than ranks, it lasts as long as the last one's way through every stage.
    ticks = max(micro_batches * virtual + ranks - 1, ranks * virtual + micro_batches - 1)
    return ticks / (micro_batches * virtual)


@cache
def _busiest_heads(heads: int, key_heads: int, context: int, tensor: int) -> float:
    """The most query heads that a rank attends with, over the mean."""
    hands = deal_heads(heads, key_heads, tensor)
    dealt = (deal_heads(len(queries), len(keys), context) for queries, keys in hands)
    most = max(len(own.queries) for each in dealt for own in each)
    return most * context * tensor / heads


def _unevenness(model: PlannedModel, attention_share: float) -> float:
    """Ranks that don't divide the heads wait for the one with the most."""
    parallel = model.parallel
    if not model.attention or parallel.context * parallel.tensor == 1:
        return 1
    heads, key_heads, *_ = next(iter(model.attention))
    return 1 + attention_share * (_busiest_heads(heads, key_heads, parallel.context, parallel.tensor) - 1)


def _traded_features(model: PlannedModel) -> float:
    """A token's queries, keys, values and outputs in all layers, with the copies of key-value heads."""
    context, tensor = model.parallel.context, model.parallel.tensor
    return sum(
        count * shape.key_and_value_size * (shape.heads / tensor + max(shape.key_heads / tensor, context))
        for shape, count in model.attention.items()
    )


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
