"""How much better than expected a completion, or a token of it, turned out.

Shapes: M completions of one prompt, N tokens of one completion. A NaN reward is a missing one.
"""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_STD_FLOOR = 1e-4


def has_signal(rewards_M: Floats) -> bool:
    known = rewards_M[~np.isnan(rewards_M)]
    return len(known) > 1 and bool(known.min() < known.max())


def group_advantages(rewards_M: Floats, normalize: bool) -> Floats:
    """GRPO's advantage is the reward less the group's mean, under `normalize` in standard deviations."""
    if not has_signal(rewards_M):
        return np.zeros_like(rewards_M)
    centred = np.nan_to_num(rewards_M - np.nanmean(rewards_M))
    return centred / (np.nanstd(rewards_M, ddof=1) + _STD_FLOOR) if normalize else centred


def overlong_penalties(lengths_M: Floats, limit: int, buffer: int) -> Floats:
    """DAPO's penalty is 0 until the last `buffer` tokens before the limit, and then falls to -1."""
    return np.minimum(0, (limit - buffer - lengths_M) / buffer)


def leave_one_out_advantages(rewards_M: Floats) -> Floats:
    """RLOO's advantage is the reward less the mean of the others."""
    known = int((~np.isnan(rewards_M)).sum())
    return group_advantages(rewards_M, normalize=False) * known / max(1, known - 1)


def generalized_advantages(rewards_N: Floats, values_N: Floats, gamma: float, gae_lambda: float) -> Floats:
    """GAE. Each value is of the state before its token, and nothing follows the last token."""
    advantages = rewards_N + gamma * np.append(values_N[1:], 0) - values_N
    for index in reversed(range(len(advantages) - 1)):
        advantages[index] += gamma * gae_lambda * advantages[index + 1]
    return advantages


def whiten(values_N: Floats, count: float, total: float, total_of_squares: float) -> Floats:
    """The values scaled to mean 0 and variance 1, over a population that is given by its sums."""
    mean = total / count
    variance = max(0, total_of_squares - total * mean) / max(1, count - 1)
    return (values_N - mean) / np.sqrt(variance + 1e-8)
