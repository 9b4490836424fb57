"""Supervised fine-tuning: a conversation in each row, the assistant's tokens its targets."""

from megatrain.config.data import DataConfig
from megatrain.config.schema import Config
from megatrain.data.batch import Feed, FeedPlan, TokenRow
from megatrain.data.feeds import open_record_feed
from megatrain.stages.next_token import NextToken, TokenRows
from megatrain.stages.text_model import TextModel
from megatrain.training.runtime import Runtime
from megatrain.training.task import Identity, Stepper


class Sft(TokenRows):
    def __init__(self, config: Config) -> None:
        self.model = TextModel(config, chat=True)
        self._encoder = self.model.encoder()

    def open_feed(self, data: DataConfig, plan: FeedPlan) -> Feed[TokenRow]:
        return open_record_feed(data, self._encoder.conversation, plan)

    def identify(self, runtime: Runtime) -> Identity:
        return self.model.identify(runtime, "sft")

    def start(self, runtime: Runtime) -> Stepper[TokenRow]:
        return NextToken(self.model, runtime).learner()
