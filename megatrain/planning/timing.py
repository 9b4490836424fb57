"""A step's time, as its arithmetic plus its transfers at assumed rates."""

import math
from collections.abc import Sequence
from functools import cache

from megatrain.config.schema import Config, ParallelConfig
from megatrain.learning.language_task import StepPlan
from megatrain.models.hf.flops import experts_per_token
from megatrain.parallel.heads import deal_heads_twice
from megatrain.planning.footprint import Footprint, Traffic, ring
from megatrain.planning.hardware import Hardware
from megatrain.planning.memory import Holding
from megatrain.planning.models import PlannedModel
from megatrain.planning.rollout import DECODING_S, SamplingCost
from megatrain.planning.rows import Rows

BYTES_PER_S = {"within a host": 300e9, "between hosts": 100e9, "to host memory": 10e9}
HALF_SPEED_TOKENS = 512
"""A micro-batch of so many tokens runs at half the full rate."""
_FP32 = 4
# The share of the forward pass that runs again.
_RECOMPUTED = {"none": 0.0, "selective": 0.2, "full": 1.0}


class StepClock:
    def __init__(
        self, config: Config, hardware: Hardware, width: int, step: StepPlan, rows: Rows, micro_batch: int
    ) -> None:
        self._config, self._hardware, self._step, self._rows = config, hardware, step, rows
        self._passes, self._width = rows.micro_batches(micro_batch), width
        tokens = micro_batch * rows.tokens / config.parallel.context
        self._flops_per_s = hardware.flops_per_s * tokens / (tokens + HALF_SPEED_TOKENS)
        self._training_flops = cache(self._count_flops)

    def step_s(
        self, learners: Sequence[Holding], scorers: Sequence[Holding], sampling: SamplingCost | None
    ) -> float:
        """The policy is the first learner. Each of the `scorers` runs once without gradients."""
        updating, scoring = sum(map(self._update_s, learners)), sum(map(self._scoring_s, scorers))
        sampling_s = self._sampling_s(sampling, learners[0].footprint) if sampling else 0
        return sampling_s + self._step.updates * (self._step.epochs * updating + scoring)

    def _update_s(self, learner: Holding) -> float:
        model, share = learner.model, _RECOMPUTED[self._config.model.activation_checkpointing]
        flops = self._training_flops(model) + share * self._forward_flops(model)
        passes = self._passes_s(model, flops, exchanges=3 if share else 2, directions=2)
        transfers = self._transfer_s(learner.footprint.update_traffic(self._passes))
        return passes + transfers + self._summing_copies_s(learner)

    def _summing_copies_s(self, learner: Holding) -> float:
        """FSDP sums its shard of their gradients once. DeepSpeed sums them whole, in each micro-batch."""
        model, ranks = learner.model, learner.model.parallel.ranks_per_layer
        shard = learner.footprint.saved / (1 + model.optimizer.states)
        gradients = shard if self._config.engine == "fsdp" else self._passes * model.trained * _FP32
        return 2 * ring(gradients * model.copied_share, ranks) / self._rate(ranks)

    def _scoring_s(self, scorer: Holding) -> float:
        """The time of one update's rows, without gradients."""
        model, footprint, _ = scorer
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
        for (inputs, outputs), count in model.recurrent.items():
            sent = ring(inputs, holders) + ring(outputs, parallel.context)
            context += count * per_feature * sent / parallel.tensor / self._rate(holders)
        arithmetic = flops / holders * _unevenness(model, self._attention_share(model)) / self._flops_per_s
        routed = 2 * len(model.experts) * experts_per_token(model.text_config) / parallel.tensor
        expert = routed * ring(hidden, parallel.expert) / self._rate(parallel.expert)
        in_all_stages = arithmetic + exchanges * (tensor + context + expert)
        if parallel.pipeline == 1:
            return in_all_stages
        messages = directions * parallel.virtual_stages * hidden / parallel.tensor
        busiest = in_all_stages * model.busiest_share + messages / self._rate(self._hardware.ranks)
        return busiest * with_bubble(parallel, self._passes)

    def _sampling_s(self, rollout: SamplingCost, footprint: Footprint) -> float:
        tokens = rollout.batches * self._config.rl.max_new_tokens
        gathers = 1 if rollout.whole_weights else tokens
        return tokens * DECODING_S + gathers * self._transfer_s(footprint.inference_traffic())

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
        """The bytes a second in groups that each span so many consecutive ranks."""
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
    dealt = deal_heads_twice(heads, key_heads, tensor, context)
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


def planned_steps(config: Config, tokens_per_step: int) -> int | None:
    """The run's steps, or None where only the data can tell."""
    train = config.train
    by_tokens = train.max_tokens and math.ceil(train.max_tokens / tokens_per_step)
    return min(filter(None, (train.max_steps, by_tokens)), default=None)
