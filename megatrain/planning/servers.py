"""How many GPUs RL's inference servers need to keep up with the training ranks."""

import math
from dataclasses import dataclass

from megatrain.config.schema import Config
from megatrain.planning.hardware import Hardware
from megatrain.planning.models import PlannedModel
from megatrain.planning.rollout import cache_bytes
from megatrain.planning.timing import DECODING_S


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
