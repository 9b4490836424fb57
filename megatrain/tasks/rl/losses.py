"""The losses of each token or sequence, before any averaging."""

import torch
from torch import Tensor

# A ratio that overflowed would make the gradient NaN even where the clip has cut it off.
_LARGEST_LOG_RATIO = 20.0


def clipped_policy_loss(
    log_ratios: Tensor, advantages: Tensor, low: float, high: float
) -> tuple[Tensor, Tensor]:
    """PPO's surrogate with the ratio kept in [1 - low, 1 + high], and where the clip took effect."""
    ratios = _exp(log_ratios)
    free, clipped = -advantages * ratios, -advantages * ratios.clamp(1 - low, 1 + high)
    return torch.where(clipped > free, clipped, free), clipped > free


def importance_weights(log_ratios: Tensor, cap: float | None) -> Tensor:
    """The gaps are the trainer's log-probabilities less the sampler's. Without a cap, all weights are 1."""
    return _exp(log_ratios).clamp(max=cap) if cap else torch.ones_like(log_ratios)


def kl_estimate(log_probs: Tensor, reference_log_probs: Tensor) -> Tensor:
    """An estimate of KL(policy, reference) from the policy's samples that is never negative."""
    log_ratios = reference_log_probs - log_probs
    return _exp(log_ratios) - log_ratios - 1


def kl_loss(log_probs: Tensor, old_log_probs: Tensor, reference_log_probs: Tensor) -> Tensor:
    """Weighted by the importance ratio, without which its gradient would not be the KL's."""
    return kl_estimate(log_probs, reference_log_probs) * _exp(log_probs - old_log_probs)


def clipped_value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float | None) -> Tensor:
    errors = (values - returns).square()
    if clip is None:
        return errors / 2
    clipped_errors = (values.clamp(old_values - clip, old_values + clip) - returns).square()
    return torch.maximum(errors, clipped_errors) / 2


def _exp(log_ratios: Tensor) -> Tensor:
    return log_ratios.clamp(max=_LARGEST_LOG_RATIO).exp()
