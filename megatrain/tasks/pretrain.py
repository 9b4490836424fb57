"""Pretraining: documents packed into rows of `seq_len` tokens, every token a target."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from megatrain.config.data import DataConfig
from megatrain.config.stages import STAGES, Stage
from megatrain.data.batch import Loader, LoaderPlan, TokenRow
from megatrain.data.loaders import open_packed_loader
from megatrain.kernels.packing import Packed
from megatrain.learning.language_task import SHORT_ROW, FrozenModel, LanguageTask, StepPlan
from megatrain.learning.learner import Learner
from megatrain.learning.task import GlobalBatch, Step
from megatrain.models.language_model import LanguageModel
from megatrain.models.spec import evaluating


class Pretrain(LanguageTask):
    chat, reports_bits_per_byte = False, True

    @property
    def trains_mtp(self) -> bool:
        return type(self).loss is Pretrain.loss

    def describe_stage(self) -> Stage:
        return STAGES["pretrain"]

    def open_data_loader(self, data: DataConfig, plan: LoaderPlan) -> Loader[TokenRow]:
        return open_packed_loader(data, self.tokenizer, plan)

    def loss(self, model: LanguageModel, batch: Packed, step: Step) -> dict[str, Tensor]:
        return model.next_token_loss(batch, self.config.train.z_loss, self.config.mtp.weight)

    def has_loss_by_row(self) -> bool:
        return True

    def score_rows(self, learner: Learner, batch: GlobalBatch) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each token's cross-entropy, since a row holds several documents."""
        with evaluating(learner.engine.module):
            parts = learner.map(batch, FrozenModel.of(learner).log_probs)
        masks = [row.loss_mask for row in batch.rows]
        if not masks:
            return []
        losses = np.zeros(sum(map(len, masks)), np.float32)
        losses[np.concatenate(masks)] = -torch.cat(parts).float().cpu().numpy()
        return list(zip(np.split(losses, np.cumsum(list(map(len, masks)))[:-1]), masks, strict=True))

    def filler_row(self) -> TokenRow:
        return SHORT_ROW

    def plan_step(self, rows: int) -> StepPlan:
        return replace(super().plan_step(rows), noun="row", output="next_token", rows_are_full=True)
