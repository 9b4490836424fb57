"""Pretraining: documents packed into rows of `seq_len` tokens, every token a target."""

from megatrain.config.data import DataConfig
from megatrain.config.schema import Config
from megatrain.data.batch import Feed, FeedPlan, TokenRow
from megatrain.data.feeds import open_packed_feed
from megatrain.stages.next_token import NextToken, TokenRows
from megatrain.stages.text_model import TextModel
from megatrain.training.runtime import Runtime
from megatrain.training.task import Identity, Stepper


class Pretrain(TokenRows):
    def __init__(self, config: Config) -> None:
        self.model = TextModel(config, chat=False)

    def open_feed(self, data: DataConfig, plan: FeedPlan) -> Feed[TokenRow]:
        return open_packed_feed(data, self.model.tokenizer, plan)

    def identify(self, runtime: Runtime) -> Identity:
        return self.model.identify(runtime, "pretrain")

    def start(self, runtime: Runtime) -> Stepper[TokenRow]:
        return NextToken(self.model, runtime).learner()
