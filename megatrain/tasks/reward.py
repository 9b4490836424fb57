"""Reward models: a scalar head on the last token, with the Bradley-Terry loss."""

from dataclasses import replace

import numpy as np
from torch import Tensor
from torch.nn import functional as F

from megatrain.config.schema import Config
from megatrain.config.stages import STAGES, Stage
from megatrain.data.batch import Encoded, Record
from megatrain.data.chat.encoder import NO_LIMIT, PairRow
from megatrain.kernels.packing import Ids, Mask, Packed, to_device
from megatrain.learning.task import Step
from megatrain.models.language_model import LanguageModel
from megatrain.tasks.pairs import PairTask

_EXCHANGE = {"messages": [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "Hello."}]}


def bradley_terry_loss(chosen_P: Tensor, rejected_P: Tensor) -> dict[str, Tensor]:
    margins = chosen_P - rejected_P
    return {
        "loss": -F.logsigmoid(margins).sum(),
        "margin": margins.sum(),
        "accuracy": (margins > 0).sum(),
        "chosen_reward": chosen_P.sum(),
        "rejected_reward": rejected_P.sum(),
    }


class Reward(PairTask):
    """It scores the token that `transformers` will: the whole conversation's last that isn't padding."""

    scalar_head = True

    def describe_stage(self) -> Stage:
        return STAGES["reward"]

    def configure_run(self, config: Config) -> None:
        super().configure_run(config)
        self._ending: Ids = np.zeros(0, np.int64)
        """The end-of-turn token, and what the template writes after it."""
        if not config.chat.plain_text:
            row = self.start.encoder(seq_len=NO_LIMIT).conversation(_EXCHANGE).row
            assert row is not None
            self._ending = row.input_ids[np.flatnonzero(row.loss_mask)[-1] :]

    def encode(self, record: Record) -> Encoded[PairRow]:
        encoded = super().encode(record)
        if (row := encoded.row) is None:
            return encoded
        room = self.config.data.seq_len - len(row.prompt)
        chosen, chosen_mask = self._scored(row.chosen, room)
        rejected, rejected_mask = self._scored(row.rejected, room)
        return replace(encoded, row=PairRow(row.prompt, chosen, rejected, chosen_mask, rejected_mask))

    def _scored(self, answer: Ids, room: int) -> tuple[Ids, Mask]:
        """The answer up to the token that gets the score, which is its one target."""
        if answer[-1:].tolist() == self._ending[:1].tolist():
            answer = np.r_[answer, self._ending[1:]][:room]
        answer = self.encoder.as_served(answer)
        last = max(np.flatnonzero(answer != self.start.padding_id), default=0)
        return answer[: last + 1], np.arange(last + 1) == last

    def loss(self, model: LanguageModel, batch: Packed, step: Step) -> dict[str, Tensor]:
        scores = model.values(batch, to_device([end - 1 for _, end in batch.spans], step.device))
        return bradley_terry_loss(scores[0::2], scores[1::2])
