"""What a reader finds in another trainer's checkpoint."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

MOMENTS = ("exp_avg", "exp_avg_sq")
Readers = dict[str, Callable[[], torch.Tensor]]


@dataclass
class ForeignCheckpoint:
    kind: str
    weights: Readers
    moments: dict[str, Readers] = field(default_factory=dict)
    """Adam's two moments by parameter, or nothing."""
    optimizer_step: int = 0
    step: int | None = None
    is_mixed: bool = False
    """The weights had no section of their own, so other state may be among them."""
