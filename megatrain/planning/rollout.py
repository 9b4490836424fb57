"""What RL's sampler holds while a rank decodes its largest batch."""

import math
from dataclasses import dataclass

import numpy as np

from megatrain.config.schema import Config
from megatrain.kernels.packing import Group
from megatrain.models.hf.flops import attention_shapes
from megatrain.models.hf.packed_layers import recurrent_layers
from megatrain.planning.footprint import Footprint
from megatrain.planning.memory import Moment
from megatrain.planning.models import PlannedModel
from megatrain.planning.rows import rows_per_rank
from megatrain.planning.trace import Tracer

# Drawing a token holds the logits in fp32, their probabilities, and the running sum of those.
_BYTES_PER_LOGIT = 12


@dataclass(frozen=True)
class SamplingCost:
    batches: int
    """That a rank decodes one after another."""
    cache: float
    activations: float
    """Of the prompts' pass, or of drawing a token."""
    whole_weights: float
    """0 where it samples on the shards."""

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


def cache_bytes(config: Config, policy: PlannedModel, width: int, prompts: int, sequences: int) -> int:
    shares_prompts = policy.path.isolation == "packed" and not config.rl.uses_tools
    tokens = (
        prompts if shares_prompts else sequences
    ) * config.data.seq_len + sequences * config.rl.max_new_tokens
    return _cache_elements(policy) * width * tokens + _state_bytes(policy) * sequences


def _state_bytes(model: PlannedModel) -> int:
    """A sequence's states in all recurrent layers, in fp32."""
    return 4 * sum(
        getattr(layer, "value_dim", 0) * getattr(layer, "head_k_dim", 0)
        + getattr(layer, "intermediate_size", 0) * getattr(layer, "ssm_state_size", 0)
        for layer in recurrent_layers(model.model)
    )


def _cache_elements(model: PlannedModel) -> int:
    """A token's keys and values in all layers."""
    return sum(shape.key_heads * shape.key_and_value_size for shape in attention_shapes(model.text_config))
