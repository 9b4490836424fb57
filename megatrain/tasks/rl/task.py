"""The RL stage: a prompt in each row. It puts together the models, the sampler and the rewards."""

import logging
from dataclasses import replace

import numpy as np

from megatrain.checkpoint.model_source import ModelSource
from megatrain.checkpoint.starting_model import StartingModel
from megatrain.config.data import DataConfig
from megatrain.config.schema import Config
from megatrain.data.batch import Loader, LoaderPlan, TokenRow
from megatrain.data.chat.rows import PromptRow, single_document
from megatrain.data.loaders import open_record_loader
from megatrain.errors import UserError
from megatrain.inference.interface import Sampler
from megatrain.inference.samplers import GatheredSampler, LockstepSampler
from megatrain.tasks.rl.grpo import Grpo
from megatrain.tasks.rl.policy import Policy
from megatrain.tasks.rl.ppo import Ppo, ValueModel
from megatrain.tasks.rl.rewards.weighted_sum import Rewards
from megatrain.tasks.rl.rollout import Rollouts
from megatrain.tasks.rl.stepper import Algorithm, RlStepper
from megatrain.tasks.watching import answer_prompts
from megatrain.training.runtime import Runtime
from megatrain.training.task import Identity, RowSize, Stepper

logger = logging.getLogger(__name__)


class Rl:
    def __init__(self, config: Config) -> None:
        _check(config)
        self._config, self._rewards = config, Rewards(config)
        self.model = StartingModel(config, chat=True)
        self._encoder = self.model.encoder(self._longest_prompt())
        self._value_start = self._find_value_start()

    def open_loader(self, data: DataConfig, plan: LoaderPlan) -> Loader[PromptRow]:
        return open_record_loader(data, self._encoder.prompt, plan)

    def measure(self, row: PromptRow) -> RowSize:
        return RowSize(weight=1, tokens=len(row.input_ids), targets=0)

    def content(self, row: PromptRow) -> bytes:
        return row.input_ids.tobytes()

    def token_rows(self, row: PromptRow) -> list[TokenRow]:
        return [single_document(row.input_ids, np.zeros(len(row.input_ids), np.bool_))]

    def identify(self, runtime: Runtime) -> Identity:
        config, value = self._config, self._value_start
        identity = self.model.identify(runtime, "rl", reference=bool(config.rl.kl))
        if config.rl.algorithm != "ppo":
            return identity
        described = "from the policy"
        if value is not self.model:
            described = f"a {value.architecture.model_type} model"
            if config.lora.rank and runtime.folder:
                value.source = value.source.kept_in(runtime.folder.path / "value_base", runtime.mesh.world)
                described += f" with frozen weights {value.source.record()['fingerprint']}"
        return replace(identity, model=identity.model | {"value model": described})

    def start(self, runtime: Runtime) -> Stepper[PromptRow]:
        config, policy = self._config, Policy(self.model, runtime)
        algorithm: Algorithm = Grpo(policy, config.rl)
        if config.rl.algorithm == "ppo":
            algorithm = Ppo(policy, ValueModel(self._value_start, runtime), runtime)
        self._rewards.start(runtime)
        answer_prompts(self.model, policy.model, policy.learner.engine, runtime)
        assert self.model.chat is not None
        if self.model.chat.new_token_ids:
            logger.warning(
                "The model has never been trained on this chat template's tokens, so it may not stop. "
                "Run sft first, or set chat.plain_text."
            )
        sampler, stop_ids = self._sampler(policy, runtime), self.model.chat.stop_token_ids
        return RlStepper(
            algorithm, Rollouts(config, sampler, self._rewards, self.model.tokenizer, stop_ids), runtime
        )

    def _sampler(self, policy: Policy, runtime: Runtime) -> Sampler:
        rl, engine = self._config.rl, policy.learner.engine
        if rl.sampler == "sharded":
            return LockstepSampler(policy.model, engine, runtime.mesh, rl.max_sequences)
        twin = self.model.build(runtime, dropout=False).forward
        return GatheredSampler(twin, engine, runtime.mesh, rl.max_sequences)

    def _longest_prompt(self) -> int:
        positions, new_tokens = self.model.position_limit, self._config.rl.max_new_tokens
        if positions is None:
            return self._config.data.seq_len
        if new_tokens >= positions:
            raise UserError(
                f"rl.max_new_tokens: {new_tokens} leaves a prompt none of the model's {positions} positions"
            )
        return min(self._config.data.seq_len, positions - new_tokens)

    def _find_value_start(self) -> StartingModel:
        config, path = self._config, self._config.rl.ppo.value_model
        if path is None:
            return self.model
        changes = {"path": path, "from_scratch": False, "overrides": {}, "revision": None}
        settings = config.model.model_copy(update=changes)
        try:
            value = StartingModel(
                config.model_copy(update={"model": settings}), True, ModelSource(path, settings)
            )
        except UserError as error:
            raise UserError(f"rl.ppo.value_model: {str(error).removeprefix('model.path: ')}") from None
        if value.tokenizer.get_vocab() != self.model.tokenizer.get_vocab():
            raise UserError(
                f"rl.ppo.value_model: {path} has another vocabulary than the policy; "
                "name a model with the same tokenizer, or remove the key"
            )
        return value


def _check(config: Config) -> None:
    if config.rl.minibatches > config.train.batch_size:
        raise UserError(
            f"rl.minibatches ({config.rl.minibatches}) divides a step's prompts, so it can't exceed "
            f"train.batch_size ({config.train.batch_size})"
        )
    if config.rl.ppo.value_lr and not config.optim.lr:
        raise UserError("rl.ppo.value_lr follows the schedule of optim.lr, so that must be above 0")
