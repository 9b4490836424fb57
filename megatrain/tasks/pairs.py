"""What DPO and reward models share: a preference pair in each row, all pairs of one weight."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from megatrain.data.batch import Encoded, Record, TokenRow
from megatrain.data.chat.encoder import PairRow
from megatrain.data.records.identity import pair_content
from megatrain.kernels.packing import Group
from megatrain.learning.language_task import LanguageTask, StepPlan
from megatrain.learning.task import RowSize


class PairTask(LanguageTask):
    """A pair's prompt is computed and counted once."""

    dropout = False
    shares_prompts = True

    def encode(self, record: Record) -> Encoded[PairRow]:
        return self.encoder.pair(record)

    def identify_record(self, record: Record) -> Any:
        return pair_content(record)

    def token_rows(self, row: PairRow) -> list[TokenRow]:
        return row.token_rows()

    def collate(self, rows: list[PairRow]) -> Any:
        """A chosen and then a rejected sequence for each pair."""
        groups = [Group(r.prompt, [r.chosen, r.rejected], [r.chosen_mask, r.rejected_mask]) for r in rows]
        return self.forward.pack_groups(groups, self.runtime.mesh.device, [row.images for row in rows])

    def measure_row(self, row: PairRow) -> RowSize:
        tokens = len(row.prompt) + len(row.chosen) + len(row.rejected)
        return RowSize(weight=1, tokens=tokens, targets=int(row.chosen_mask.sum() + row.rejected_mask.sum()))

    def digest_row(self, row: PairRow) -> bytes:
        return np.r_[row.prompt, -1, row.chosen, -1, row.rejected].tobytes() + b"".join(
            i.digest for i in row.images
        )

    def filler_row(self) -> PairRow:
        ids, mask = np.zeros(1, np.int64), np.ones(1, np.bool_)
        return PairRow(ids, ids, ids, mask, mask)

    def count_row_flops(self, rows: Sequence[PairRow]) -> float:
        sequences = [len(row.prompt) + len(answer) for row in rows for answer in (row.chosen, row.rejected)]
        targets = sum(self.measure_row(row).targets for row in rows)
        second_prompts = self.flops.count([len(row.prompt) for row in rows], 0)
        return self.flops.count(sequences, targets) - second_prompts + self._count_image_flops(rows)

    def plan_step(self, rows: int) -> StepPlan:
        answers = (max(1, self.config.data.seq_len - 1),) * 2
        return StepPlan("pair", rows, 1, answers, "values" if self.scalar_head else "scores")
