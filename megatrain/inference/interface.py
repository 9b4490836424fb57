"""What a sampler is asked and what it answers."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from megatrain.kernels.packing import Ids, Mask


@dataclass(frozen=True)
class SamplingRules:
    """All that decides a draw. The defaults in a model's `generation_config` play no part."""

    max_new_tokens: int
    stop_ids: tuple[int, ...] = ()
    temperature: float = 1.0
    """0 takes the likeliest token."""
    top_k: int | None = None
    top_p: float = 1.0
    vocabulary: int | None = None
    """No id from here on is drawn."""
    has_ended: Callable[[Ids, int], bool] | None = None
    """Ends a completion early. It takes its ids, and how many are new since the last call."""


@dataclass(frozen=True)
class Completion:
    ids: Ids
    """They include the stop token, if one came."""
    log_probs: NDArray[np.float32]
    """Each sampled token has one, at the rules' temperature."""
    truncated: bool
    sampled: Mask | None = None
    """Which of the ids the model wrote, where that isn't all of them."""


Partner = Callable[[Completion, int], Awaitable[Ids | None]]
"""Takes a turn and how many more tokens the model may write. Gives what to append before the next turn."""


@dataclass(frozen=True)
class Request:
    prompt: Ids
    seeds: Sequence[int]
    """One for each completion wanted; it is that completion's only source of randomness."""
    partners: Sequence[Partner] = ()
    """One for each seed, or none where a completion is one turn."""


class Sampler(Protocol):
    def sample(self, requests: Sequence[Request], rules: SamplingRules) -> list[list[Completion]]:
        """Each request's completions from the current weights. Every rank calls it, even with no request."""
