"""The next-token loss that pretraining and SFT share. A row weighs as much as it has targets."""

import numpy as np

from megatrain.checkpoint.starting_model import StartingModel
from megatrain.data.batch import TokenRow
from megatrain.kernels.packing import Packed, pack_rows
from megatrain.tasks.gauges import TokenRowGauge
from megatrain.tasks.watching import answer_prompts
from megatrain.training.learner import Learner
from megatrain.training.runtime import Runtime
from megatrain.training.task import Loss, RowSize, Share


class TokenRows:
    """What any task or objective on token rows says about a row."""

    def measure(self, row: TokenRow) -> RowSize:
        targets = int(np.count_nonzero(row.loss_mask))
        return RowSize(weight=targets, tokens=len(row.input_ids), targets=targets)

    def content(self, row: TokenRow) -> bytes:
        return row.input_ids.tobytes()

    def token_rows(self, row: TokenRow) -> list[TokenRow]:
        return [row]


class NextToken(TokenRows):
    def __init__(self, model: StartingModel, runtime: Runtime) -> None:
        self._model, self._built = model, model.build(runtime)
        self._runtime, self._z_weight = runtime, runtime.config.train.z_loss
        self.parts = self._built.forward.loss_parts(self._z_weight)
        self.gauge = TokenRowGauge(self._built.forward.model, model.tokenizer)

    def learner(self) -> Learner[TokenRow]:
        learner = self._runtime.learner(self._built.spec, self)
        answer_prompts(self._model, self._built.forward, learner.engine, self._runtime)
        return learner

    def filler(self) -> TokenRow:
        return TokenRow(np.zeros(3, np.int64), np.arange(3), np.arange(3) > 0)

    def collate(self, share: Share[TokenRow]) -> Packed:
        return pack_rows(share.rows, self._runtime.mesh.device)

    def loss(self, micro_batch: Packed) -> Loss:
        total, parts = self._built.forward.next_token_loss(micro_batch, self._z_weight)
        return Loss(total, parts, without_auxiliary=parts["cross_entropy"])
