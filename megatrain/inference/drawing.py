"""Sampling a token from logits. Shapes: B sequences, V vocabulary, N new tokens."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from megatrain.inference.interface import SamplingRules


def noise_table(seeds: Sequence[int], length: int) -> NDArray[np.float32]:
    """A number in (0, 1] for each token of each sequence: all the randomness that sampling needs."""
    return 1 - np.stack([np.random.default_rng(seed).random(length, dtype=np.float32) for seed in seeds])


def draw(logits_BV: Tensor, noise_B: Tensor, rules: SamplingRules) -> tuple[Tensor, Tensor]:
    """Each row's token, by inverting its cumulative distribution, and that token's log-probability."""
    logits = logits_BV[:, : rules.vocabulary].float()
    probs = (logits if rules.temperature in (0, 1) else logits / rules.temperature).softmax(-1)
    if rules.temperature == 0:
        tokens = logits.argmax(-1, keepdim=True)
    elif rules.top_k is None and rules.top_p == 1:
        tokens = _invert(probs.cumsum(-1), noise_B)
    else:
        tokens = _draw_from_head(probs, noise_B, rules)
    return tokens[:, 0], probs.gather(1, tokens)[:, 0].log()


def _draw_from_head(probs_BV: Tensor, noise_B: Tensor, rules: SamplingRules) -> Tensor:
    vocabulary = probs_BV.shape[1]
    probs, tokens = probs_BV.topk(min(rules.top_k or vocabulary, vocabulary))
    cumulative = probs.cumsum(-1)
    last = _invert(cumulative, torch.full_like(noise_B, rules.top_p))
    return tokens.gather(1, _invert(cumulative.minimum(cumulative.gather(1, last)), noise_B))


def _invert(cumulative_BV: Tensor, shares_B: Tensor) -> Tensor:
    found = torch.searchsorted(cumulative_BV, shares_B[:, None] * cumulative_BV[:, -1:])
    return found.clamp_(max=cumulative_BV.shape[1] - 1)  # NaN logits would give an index past the end.
