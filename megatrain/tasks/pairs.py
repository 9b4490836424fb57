"""What DPO and reward models share: a preference pair in each row, all pairs of one weight."""

import numpy as np

from megatrain.data.batch import TokenRow
from megatrain.data.chat.encoder import PairRow
from megatrain.kernels.packing import Group
from megatrain.training.task import RowSize


class PairRows:
    def measure(self, row: PairRow) -> RowSize:
        tokens = len(row.prompt) + len(row.chosen) + len(row.rejected)
        return RowSize(weight=1, tokens=tokens, targets=int(row.chosen_mask.sum() + row.rejected_mask.sum()))

    def content(self, row: PairRow) -> bytes:
        return np.r_[row.prompt, -1, row.chosen, -1, row.rejected].tobytes()

    def token_rows(self, row: PairRow) -> list[TokenRow]:
        return row.token_rows()

    def filler(self) -> PairRow:
        ids, mask = np.zeros(1, np.int64), np.ones(1, np.bool_)
        return PairRow(ids, ids, ids, mask, mask)


def as_groups(rows: list[PairRow]) -> list[Group]:
    """Packed, these give a chosen and then a rejected sequence for each pair."""
    return [
        Group(row.prompt, [row.chosen, row.rejected], [row.chosen_mask, row.rejected_mask]) for row in rows
    ]
