"""Pretraining: documents packed into rows of `seq_len` tokens, every token a target."""

from megatrain.checkpoint.starting_model import StartingModel
from megatrain.config.data import DataConfig
from megatrain.config.schema import Config
from megatrain.data.batch import Loader, LoaderPlan, TokenRow
from megatrain.data.loaders import open_packed_loader
from megatrain.tasks.next_token import NextToken, TokenRows
from megatrain.training.runtime import Runtime
from megatrain.training.task import Identity, Stepper


class Pretrain(TokenRows):
    def __init__(self, config: Config) -> None:
        self.model = StartingModel(config, chat=False)

    def open_loader(self, data: DataConfig, plan: LoaderPlan) -> Loader[TokenRow]:
        return open_packed_loader(data, self.model.tokenizer, plan)

    def identify(self, runtime: Runtime) -> Identity:
        return self.model.identify(runtime, "pretrain")

    def start(self, runtime: Runtime) -> Stepper[TokenRow]:
        return NextToken(self.model, runtime).learner()
