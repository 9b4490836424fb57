"""A step's time, as its arithmetic plus the part of its transfers that the arithmetic doesn't hide.

Latencies are left out, as are the launches of kernels, which they would overlap where either counts.
"""

import math
from collections.abc import Sequence
from functools import cache

from megatrain.config.schema import Config, ParallelConfig
from megatrain.learning.language_task import StepPlan
from megatrain.models.hf.flops import experts_per_token
from megatrain.parallel.collectives import MOST_PARTS
from megatrain.parallel.heads import deal_heads_twice
from megatrain.planning.footprint import Footprint, Traffic, ring
from megatrain.planning.hardware import Hardware
from megatrain.planning.links import HOST_MEMORY, exchange_transfer, ring_transfer
from megatrain.planning.memory import Holding
from megatrain.planning.models import PlannedModel
from megatrain.planning.rollout import DECODING_S, SamplingCost
from megatrain.planning.rows import Rows

HALF_SPEED_TOKENS = 512
"""A micro-batch of so many tokens runs at half the full rate."""
_FP32 = 4
# The share of the forward pass that runs again.
_RECOMPUTED = {"none": 0.0, "selective": 0.2, "full": 1.0, "full_with_collectives": 1.0}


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
        passes = self._passes_s(model, flops, directions=2, recomputes=bool(share))
        traffic = learner.footprint.update_traffic(self._passes)
        return passes + self._unhidden_s(model, traffic, passes) + self._summing_copies_s(learner)

    def _unhidden_s(self, model: PlannedModel, traffic: Traffic, passes_s: float) -> float:
        """On a GPU, FSDP gathers and reduces each block beside its neighbour's pass."""
        hides = (
            self._config.engine == "fsdp" and self._hardware.device == "cuda" and model.parallel.pipeline == 1
        )
        among_ranks = self._transfer_s(traffic._replace(host=0))
        exposed = _exposed(among_ranks, passes_s * hides, len(model.blocks) + 1)
        return exposed + traffic.host / HOST_MEMORY.bytes_per_s

    def _summing_copies_s(self, learner: Holding) -> float:
        """FSDP sums its shard of their gradients once. DeepSpeed sums them whole, in each micro-batch."""
        model, ranks, engine = learner.model, learner.model.parallel.ranks_per_layer, self._config.engine
        shard = learner.footprint.saved / (1 + model.optimizer.states)
        gradients = shard if engine == "fsdp" else self._passes * model.trained * _FP32
        return self._ring_s(2 * ring(gradients * model.copied_share[engine], ranks), ranks, 1)

    def _scoring_s(self, scorer: Holding) -> float:
        """The time of one update's rows, without gradients."""
        model, footprint, _ = scorer
        passes = self._passes_s(model, self._forward_flops(model), directions=1, recomputes=False)
        return passes + self._passes * self._unhidden_s(
            model, footprint.inference_traffic(), passes / self._passes
        )

    def _passes_s(self, model: PlannedModel, flops: float, directions: int, recomputes: bool) -> float:
        """Each split's collectives hide behind the arithmetic that they are interleaved with."""
        parallel, rows, runs = model.parallel, self._rows, directions * self._passes
        holders, attention = parallel.context * parallel.tensor, self._attention_share(model)
        per_feature = rows.count * rows.tokens / parallel.context * self._width / self._passes
        hidden = per_feature * model.text_config.hidden_size
        arithmetic = flops / holders * _unevenness(model, attention) / self._flops_per_s
        total, kind = arithmetic, self._config.model.activation_checkpointing
        in_blocks = runs + self._passes * (recomputes and kind == "full_with_collectives")

        tensor = 2 * model.regions * in_blocks * self._all_to_all_s(hidden, parallel.tensor, 1)
        total += _exposed(tensor, arithmetic * (1 - attention) / 2, 2 * MOST_PARTS)
        for shape, count in model.attention.items():
            # Each rank gets a key-value head, if only a copy of one.
            heads = shape.heads / parallel.tensor + max(shape.key_heads / parallel.tensor, parallel.context)
            size, parts = (
                per_feature * shape.key_and_value_size * heads,
                min(MOST_PARTS, shape.heads // holders),
            )
            context = count * in_blocks * self._all_to_all_s(size, parallel.context, parallel.tensor)
            total += _exposed(
                context, arithmetic * attention * count / model.attention.total(), max(1, parts)
            )
        for (inputs, outputs), count in model.recurrent.items():
            there = self._all_to_all_s(per_feature * inputs / parallel.tensor, holders, 1)
            back = self._all_to_all_s(
                per_feature * outputs / parallel.tensor, parallel.context, parallel.tensor
            )
            total += count * in_blocks * (there + back)
        if model.experts:
            routed = hidden * experts_per_token(model.text_config) / parallel.tensor
            exchanges = 2 * len(model.experts) * (runs + self._passes * recomputes)
            expert = exchanges * self._all_to_all_s(routed, parallel.expert, 1)
            total += _exposed(
                expert, arithmetic / 2, min(MOST_PARTS, min(model.experts) // parallel.expert or 1)
            )
        if parallel.pipeline == 1:
            return total
        message = self._all_to_all_s(
            2 * hidden / parallel.tensor, 2, self._hardware.ranks // parallel.pipeline
        )
        busiest = total * model.busiest_share + runs * parallel.virtual_stages * message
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
        rings = (self._ring_s(size, ranks, apart * stride) for (ranks, apart), size in traffic.among.items())
        return sum(rings) + traffic.host / HOST_MEMORY.bytes_per_s

    def _ring_s(self, sent: float, ranks: int, stride: float) -> float:
        return ring_transfer(sent, ranks, self._on_host(ranks, stride)).sending_s

    def _all_to_all_s(self, size: float, ranks: int, stride: int) -> float:
        """Each rank has so many bytes, of which it keeps its own part."""
        near = self._on_host(ranks, stride)
        return exchange_transfer(size * (near - 1) / ranks, size * (ranks - near) / ranks).sending_s

    def _on_host(self, ranks: int, stride: float) -> int:
        """Those of a group's ranks, which are so far apart, that share a host."""
        return math.gcd(ranks, max(1, int(self._hardware.ranks_per_host / stride)))


def _exposed(transfer_s: float, beside_s: float, parts: int) -> float:
    """What is left of a transfer in so many parts, when all but the first travel beside some arithmetic."""
    return transfer_s - min(transfer_s, beside_s) * (parts - 1) / parts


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


def planned_steps(config: Config, tokens_per_step: int) -> int | None:
    """The run's steps, or None where only the data can tell."""
    train = config.train
    by_tokens = train.max_tokens and math.ceil(train.max_tokens / tokens_per_step)
    return min(filter(None, (train.max_steps, by_tokens)), default=None)
