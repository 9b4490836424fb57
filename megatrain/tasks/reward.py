"""Reward models: a scalar head on the last token, with the Bradley-Terry loss."""

from dataclasses import replace

import numpy as np
from torch import Tensor
from torch.nn import functional as F

from megatrain.checkpoint.starting_model import StartingModel
from megatrain.config.data import DataConfig
from megatrain.config.schema import Config
from megatrain.data.batch import Encoded, Loader, LoaderPlan, Record
from megatrain.data.chat.encoder import NO_LIMIT, PairRow
from megatrain.data.loaders import open_record_loader
from megatrain.kernels.packing import Ids, Mask, Packed, to_device
from megatrain.tasks.gauges import PairGauge
from megatrain.tasks.pairs import PairRows, as_groups
from megatrain.training.runtime import Runtime
from megatrain.training.task import Identity, Loss, Share, Stepper

_EXCHANGE = {"messages": [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "Hello."}]}


def bradley_terry_loss(chosen_P: Tensor, rejected_P: Tensor) -> Loss:
    margins = chosen_P - rejected_P
    parts = {
        "margin": margins.sum(),
        "accuracy": (margins > 0).sum(),
        "chosen_reward": chosen_P.sum(),
        "rejected_reward": rejected_P.sum(),
    }
    return Loss(-F.logsigmoid(margins).sum(), parts)


class Reward(PairRows):
    """It scores the token that `transformers` will: the whole conversation's last that isn't padding."""

    parts = ("margin", "accuracy", "chosen_reward", "rejected_reward")

    def __init__(self, config: Config) -> None:
        self.model = StartingModel(config, chat=True)
        self._encoder, self._seq_len = self.model.encoder(), config.data.seq_len
        self._ending: Ids = np.zeros(0, np.int64)
        """The end-of-turn token, and what the template writes after it."""
        if not config.chat.plain_text:
            row = self.model.encoder(seq_len=NO_LIMIT).conversation(_EXCHANGE).row
            assert row is not None
            self._ending = row.input_ids[np.flatnonzero(row.loss_mask)[-1] :]

    def open_loader(self, data: DataConfig, plan: LoaderPlan) -> Loader[PairRow]:
        return open_record_loader(data, self._encode, plan)

    def _encode(self, record: Record) -> Encoded[PairRow]:
        encoded = self._encoder.pair(record)
        if (row := encoded.row) is None:
            return encoded
        room = self._seq_len - len(row.prompt)
        (chosen, chosen_mask), (rejected, rejected_mask) = (
            self._scored(row.chosen, room),
            self._scored(row.rejected, room),
        )
        return replace(encoded, row=PairRow(row.prompt, chosen, rejected, chosen_mask, rejected_mask))

    def _scored(self, answer: Ids, room: int) -> tuple[Ids, Mask]:
        """The answer up to the token that gets the score, which is its one target."""
        if answer[-1:].tolist() == self._ending[:1].tolist():
            answer = np.r_[answer, self._ending[1:]][:room]
        last = max(np.flatnonzero(answer != self.model.padding_id), default=0)
        return answer[: last + 1], np.arange(last + 1) == last

    def identify(self, runtime: Runtime) -> Identity:
        return self.model.identify(runtime, "reward", scalar_head=True)

    def start(self, runtime: Runtime) -> Stepper[PairRow]:
        built = self.model.build(runtime, scalar_head=True, dropout=False)
        self._forward, self._device = built.forward, runtime.mesh.device
        self.gauge = PairGauge(built.forward.model)
        return runtime.learner(built.spec, self)

    def collate(self, share: Share[PairRow]) -> Packed:
        return self._forward.pack_groups(as_groups(share.rows), self._device)

    def loss(self, micro_batch: Packed) -> Loss:
        last_tokens = to_device([end - 1 for _, end in micro_batch.spans], self._device)
        scores = self._forward.values(micro_batch, last_tokens)
        return bradley_terry_loss(scores[0::2], scores[1::2])
