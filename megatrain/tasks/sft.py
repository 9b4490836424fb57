"""Supervised fine-tuning: a conversation in each row, the assistant's tokens its targets."""

from megatrain.checkpoint.starting_model import StartingModel
from megatrain.config.data import DataConfig
from megatrain.config.schema import Config
from megatrain.data.batch import Loader, LoaderPlan, TokenRow
from megatrain.data.loaders import open_record_loader
from megatrain.tasks.next_token import NextToken, TokenRows
from megatrain.training.runtime import Runtime
from megatrain.training.task import Identity, Stepper


class Sft(TokenRows):
    def __init__(self, config: Config) -> None:
        self.model = StartingModel(config, chat=True)
        self._encoder = self.model.encoder()

    def open_loader(self, data: DataConfig, plan: LoaderPlan) -> Loader[TokenRow]:
        return open_record_loader(data, self._encoder.conversation, plan)

    def identify(self, runtime: Runtime) -> Identity:
        return self.model.identify(runtime, "sft")

    def start(self, runtime: Runtime) -> Stepper[TokenRow]:
        return NextToken(self.model, runtime).learner()
