"""What RL's sampling takes: a rank's memory while it decodes, or the GPUs of inference servers."""

import math
from dataclasses import dataclass

import numpy as np

from megatrain.config.schema import Config
from megatrain.kernels.packing import Group
from megatrain.models.hf.packed_layers import recurrent_layers
from megatrain.planning.footprint import Footprint
from megatrain.planning.hardware import Hardware
from megatrain.planning.memory import Moment
from megatrain.planning.models import PlannedModel
from megatrain.planning.rows import rows_per_rank
from megatrain.planning.trace import Tracer

DECODING_S = 0.025
"""The time for one token of every sequence in a batch."""
# Drawing a token holds the logits in fp32, their probabilities, and the running sum of those.
_BYTES_PER_LOGIT = 12


@dataclass(frozen=True)
class SamplingCost:
    batches: int
    """A rank decodes so many one after another."""
    cache: float
    activations: float
    """The activations of the prefill, or of drawing a token."""
    whole_weights: float
    """The sampler's copy, which is 0 where it samples on the shards."""

    @classmethod
    def of(
        cls, config: Config, policy: PlannedModel, tracer: Tracer, ranks: int, width: int, per_prompt: int
    ) -> "SamplingCost":
        rl, length, share = config.rl, config.data.seq_len, rows_per_rank(config, ranks)
        prompts = min(share, rl.max_sequences // per_prompt)
        sequences = prompts * per_prompt
        # After a refill, the long sequences of an earlier batch still hold their prompts.
        held = min(share, 2 * prompts) if not rl.uses_tools else prompts
        # Between turns, what is kept of each episode lies beside the batch's cache.
        cache = cache_bytes(config, policy, width, held, sequences) * (1 + rl.uses_tools)
        prefill = tracer.inference([Group(np.zeros(length, np.int64), [np.zeros(1, np.int64)])] * prompts)
        drawing = sequences * policy.text_config.vocab_size * (width + _BYTES_PER_LOGIT)
        whole = policy.size * width * (rl.sampler == "gathered")
        return cls(math.ceil(share / prompts), cache, max(prefill, drawing), whole)

    def moment(self, footprint: Footprint, device: str) -> Moment:
        if not self.whole_weights:
            return {"sampler": self.cache + self.activations, "buffers": footprint.in_inference()}
        # On the CPU the sampler also keeps the weights rearranged for its products.
        copies = (not footprint.has_whole_weights) + (device == "cpu")
        return {"sampler": self.cache + self.activations + copies * self.whole_weights}


@dataclass(frozen=True)
class ServerShare:
    gpus: int
    tensor: int
    """GPUs that hold one copy of the weights."""
    sampling_s: float
    step_s: float

    @classmethod
    def of(
        cls, config: Config, policy: PlannedModel, hardware: Hardware, width: int, training_s: float
    ) -> "ServerShare":
        """The fewest that sample a step in the time that it trains, or else in that of one completion."""
        rl, weights, memory = config.rl, policy.size * width, max(1, hardware.usable_memory)
        group = cache_bytes(config, policy, width, prompts=1, sequences=rl.group_size)
        tensor = 1
        while tensor * memory < max(2 * weights, weights + group):  # At least half is left for the cache.
            tensor *= 2
        groups_at_once = (tensor * memory - weights) // max(1, group)
        completion_s = rl.max_new_tokens * DECODING_S
        rounds = max(1, training_s // completion_s)
        copies = math.ceil(config.train.batch_size / (groups_at_once * rounds))
        sampling_s = math.ceil(config.train.batch_size / (groups_at_once * copies)) * completion_s
        step_s = max(training_s, sampling_s) if rl.max_lag else training_s + sampling_s
        return cls(copies * tensor, tensor, sampling_s, step_s)


def cache_bytes(config: Config, policy: PlannedModel, width: int, prompts: int, sequences: int) -> int:
    """The KV cache, and the recurrent layers' states."""
    shares_prompts = policy.path.isolation == "packed" and not config.rl.uses_tools
    prompt_tokens = (prompts if shares_prompts else sequences) * config.data.seq_len
    tokens = prompt_tokens + sequences * config.rl.max_new_tokens
    per_token = sum(shape.key_heads * shape.key_and_value_size * n for shape, n in policy.attention.items())
    return per_token * width * tokens + _state_bytes(policy) * sequences


def _state_bytes(model: PlannedModel) -> int:
    """A sequence's states in all recurrent layers, in fp32."""
    return 4 * sum(
        getattr(layer, "value_dim", 0) * getattr(layer, "head_k_dim", 0)
        + getattr(layer, "intermediate_size", 0) * getattr(layer, "ssm_state_size", 0)
        for layer in recurrent_layers(model.model)
    )
