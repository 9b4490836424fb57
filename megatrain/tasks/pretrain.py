"""Pretraining: documents packed into rows of `seq_len` tokens, every token a target."""

from dataclasses import replace

from torch import Tensor

from megatrain.config.data import DataConfig
from megatrain.config.stages import STAGES, Stage
from megatrain.data.batch import Loader, LoaderPlan, TokenRow
from megatrain.data.loaders import open_packed_loader
from megatrain.kernels.packing import Packed
from megatrain.learning.language_task import SHORT_ROW, LanguageTask, StepPlan
from megatrain.learning.task import Step
from megatrain.models.language_model import LanguageModel


class Pretrain(LanguageTask):
    chat, reports_bits_per_byte = False, True

    def describe_stage(self) -> Stage:
        return STAGES["pretrain"]

    def open_data_loader(self, data: DataConfig, plan: LoaderPlan) -> Loader[TokenRow]:
        return open_packed_loader(data, self.tokenizer, plan)

    def loss(self, model: LanguageModel, batch: Packed, step: Step) -> dict[str, Tensor]:
        return model.next_token_loss(batch, self.config.train.z_loss)

    def filler_row(self) -> TokenRow:
        return SHORT_ROW

    def plan_step(self, rows: int) -> StepPlan:
        return replace(super().plan_step(rows), noun="row", output="next_token", rows_are_full=True)
