"""Supervised fine-tuning: a conversation in each row, the assistant's tokens its targets."""

from dataclasses import replace

from torch import Tensor

from megatrain.config.stages import STAGES, Stage
from megatrain.data.batch import TokenRow
from megatrain.kernels.packing import Packed
from megatrain.learning.language_task import SHORT_ROW, LanguageTask, StepPlan
from megatrain.learning.task import Step
from megatrain.models.language_model import LanguageModel


class Sft(LanguageTask):
    reports_bits_per_byte = True
    takes_images = True

    @property
    def trains_mtp(self) -> bool:
        return type(self).loss is Sft.loss

    def describe_stage(self) -> Stage:
        return STAGES["sft"]

    def loss(self, model: LanguageModel, batch: Packed, step: Step) -> dict[str, Tensor]:
        return model.next_token_loss(batch, self.config.train.z_loss, self.config.mtp.weight)

    def filler_row(self) -> TokenRow:
        return SHORT_ROW

    def plan_step(self, rows: int) -> StepPlan:
        return replace(super().plan_step(rows), output="next_token")
