"""Counting the prediction layers' targets in a global batch, so that each layer's loss is its own mean."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from megatrain.data.batch import TokenRow
from megatrain.learning.learner import Learner
from megatrain.learning.step import GlobalBatch


@dataclass(frozen=True)
class MtpTargets:
    """It observes a learner whose model has such layers."""

    learner: Learner
    token_rows: Callable[[Any], Sequence[TokenRow]]

    def count(self, batch: GlobalBatch) -> list[int]:
        """Collective. By depth, the number of targets that lie far enough into their document."""
        places = [part.position_ids[part.loss_mask] for row in batch.rows for part in self.token_rows(row)]
        depths = range(1, len(self.learner.model.mtp_scales) + 1)
        own = {str(depth): sum(int(np.count_nonzero(each > depth)) for each in places) for depth in depths}
        return list(self.learner.add_up(own).values())

    def before_update(self, batch: GlobalBatch) -> None:
        self.learner.model.mtp_scales = [batch.weight / max(1, count) for count in self.count(batch)]

    def after_update(self, grad_norm: float) -> None:
        return
