"""The RL stage: a prompt in each row, and in each step one rollout and the updates on it."""

import logging
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from megatrain.checkpoint.starting_model import StartingModel
from megatrain.config.data import listed
from megatrain.config.schema import Config
from megatrain.config.stages import STAGES, Stage
from megatrain.data.batch import Encoded, Record, TokenRow
from megatrain.data.chat.rows import PromptRow, single_document
from megatrain.distributed.seeds import derive_seed
from megatrain.errors import UserError
from megatrain.tasks.rl.episodes import Episode
from megatrain.tasks.rl.grpo import Grpo
from megatrain.tasks.rl.policy import Policy
from megatrain.tasks.rl.ppo import Ppo, ValueModel
from megatrain.tasks.rl.rewards.weighted_sum import Rewards
from megatrain.tasks.rl.rollout import Order, Rollout, Rollouts
from megatrain.tasks.rl.summary import example_completions, rollout_sums
from megatrain.tasks.rl.tools.dialogue import Dialogues
from megatrain.training.language_task import StepPlan
from megatrain.training.learner import Learner
from megatrain.training.runtime import Runtime
from megatrain.training.task import GlobalBatch, Identity, RowSize, SkipCheck, StepResult, count_of, means_of

logger = logging.getLogger(__name__)


class Rl(Policy):
    def describe_stage(self) -> Stage:
        return STAGES["rl"]

    def configure_run(self, config: Config) -> None:
        _check(config)
        self._warnings = set[str]()
        super().configure_run(config)
        self.encoder, self._value = self.start.encoder(self._longest_prompt()), self._value_model()
        self._dialogues = (
            Dialogues(config, self.start, self.encoder, self._longest_prompt())
            if config.rl.uses_tools
            else None
        )
        self._rewards = Rewards(config, bool(self._dialogues and self._dialogues.toolbox.has_rewards))

    @property
    def longest_sequence(self) -> int:
        return self.config.data.seq_len + self.config.rl.max_new_tokens

    def encode(self, record: Record) -> Encoded[PromptRow]:
        return self._dialogues.encode(record) if self._dialogues else self.encoder.prompt(record)

    def token_rows(self, row: PromptRow) -> list[TokenRow]:
        return [single_document(row.input_ids, np.zeros(len(row.input_ids), np.bool_))]

    def measure_row(self, row: PromptRow | Episode) -> RowSize:
        return super().measure_row(row) if isinstance(row, Episode) else RowSize(1, len(row.input_ids), 0)

    def count_row_flops(self, rows: Sequence[Any]) -> None:
        return None

    def train_global_batch(
        self, learner: Learner, batch: GlobalBatch, lr: float, skip_reason: SkipCheck
    ) -> StepResult:
        rl, ranks = self.config.rl, self.runtime.mesh.data
        sampled = self._sample(batch)
        rollout = sampled.with_overlong_penalty(rl)
        trained = rollout.of_prompts(sampled.with_signal()) if rl.resample else rollout
        prompts = sorted(index for indices in ranks.gather(trained.prompt_indices) for index in indices)
        parts = self._minibatches(self._algorithm.prepare(trained), prompts, batch.step)
        updates = _merged([self._algorithm.learn(part, lr, skip_reason) for part in parts])
        sums = rollout_sums(rollout, ranks)
        metrics = means_of(sums, batch.weight) | ({"groups": len(prompts)} if rl.resample else {})
        self._warn_if_idle(metrics)
        return replace(
            updates,
            metrics=metrics | dict(updates.metrics),
            generated_tokens=round(sums["length"]),
            samples=example_completions(rollout, self.config.rl.log_completions, ranks),
        )

    def score_global_batch(self, learner: Learner, batch: GlobalBatch) -> dict[str, float]:
        """The loss is minus the reward, so that the best checkpoint is the one with the highest."""
        sums = rollout_sums(
            self._roll_out(self._rollouts.for_evaluation(batch), batch.step), self.runtime.mesh.data
        )
        # The estimate needs samples, not the likeliest tokens.
        del sums["entropy"], sums[count_of("entropy")]
        loss = {"loss": -sums["reward"], count_of("loss"): sums[count_of("reward")]}
        return loss | sums | {"tokens": sums["length"]}

    def identify_run(self, runtime: Runtime) -> Identity:
        identity = super().identify_run(runtime)
        if self._value is None:
            return identity
        value, described = self._value.start, "from the policy"
        if value is not self.start:
            described = f"a {value.architecture.model_type} model"
            if self.config.lora.rank and runtime.folder:
                value.source = value.source.kept_in(runtime.folder.path / "value_base", runtime.mesh.world)
                described += f" with frozen weights {value.source.record()['fingerprint']}"
        return replace(identity, model=identity.model | {"value model": described})

    def build_learners(self, runtime: Runtime) -> dict[str, Learner]:
        config, chat, learners = self.config, self.start.chat, super().build_learners(runtime)
        self.learner = learners[""]
        self._algorithm: Grpo | Ppo = Grpo(self, config.rl)
        if value := self._value:
            value_lr = config.rl.ppo.value_lr
            learners["value/"] = value.learner = runtime.learner(
                value, value_lr / config.optim.lr if value_lr else 1.0
            )
            self._algorithm = Ppo(self, value, runtime)
        self._rewards.start(runtime)
        assert chat is not None
        if chat.new_token_ids:
            logger.warning(
                "The model has never been trained on this chat template's tokens, so it may not stop. "
                "Run sft first, or set chat.plain_text."
            )
        self._rollouts = Rollouts(config, self.start, self._rewards, self._dialogues, runtime.mesh)
        self._sampler = self.build_sampler(self.learner)
        return learners

    def plan_step(self, rows: int) -> StepPlan:
        rl, value = self.config.rl, self._value_model()
        return StepPlan(
            "completion",
            math.ceil(rows / rl.minibatches) * rl.group_size,
            self.config.data.seq_len,
            (rl.max_new_tokens,),
            per_prompt=rl.group_size,
            samples=True,
            updates=rl.minibatches,
            epochs=rl.epochs,
            scores_first=self._keeps_old or value is not None,
            also_trained=[value] if value else [],
            reward_models=[reward.model for reward in rl.reward if reward.model],
        )

    def _sample(self, batch: GlobalBatch) -> Rollout:
        """Under `rl.resample`, further batches too, until as many groups have signal as one has prompts."""
        ranks, step = self.runtime.mesh.data, batch.step
        rollout = self._roll_out(self._rollouts.for_training(batch, step), step - 1)
        for _ in range(self.config.rl.resample):
            if sum(ranks.gather(len(rollout.with_signal()))) >= batch.weight or not (
                more := batch.take_more()
            ):
                break
            rollout += self._roll_out(self._rollouts.for_training(more, step), step - 1)
        return rollout

    def _roll_out(self, order: Order, steps_done: int) -> Rollout:
        return self._rollouts.score(order, self._sampler.sample(order.requests, order.rules), steps_done)

    def _value_model(self) -> ValueModel | None:
        if self.config.rl.algorithm != "ppo":
            return None
        path = self.config.rl.ppo.value_model
        return ValueModel(
            self.config, StartingModel.beside(self.start, path, "rl.ppo.value_model") if path else self.start
        )

    def _longest_prompt(self) -> int:
        positions, new_tokens = self.start.position_limit, self.config.rl.max_new_tokens
        if positions is None:
            return self.config.data.seq_len
        # In a batch, a later turn that has ended may be decoded on for as long as a first one.
        reserved = new_tokens * (1 + self.config.rl.uses_tools)
        if reserved >= positions:
            raise UserError(
                f"rl.max_new_tokens: {new_tokens} leaves a prompt none of the model's {positions} positions"
            )
        return min(self.config.data.seq_len, positions - reserved)

    def _minibatches(self, episodes: list[Episode], prompts: list[int], step: int) -> Iterator[list[Episode]]:
        """Each epoch deals the global batch's prompts anew, whichever ranks hold them."""
        generator = np.random.default_rng(derive_seed(self.config.seed, "minibatches", step))
        for _ in range(self.config.rl.epochs):
            for part in np.array_split(
                generator.permutation(prompts), min(self.config.rl.minibatches, len(prompts) or 1)
            ):
                chosen = set(part.tolist())
                yield [episode for episode in episodes if episode.prompt_index in chosen]

    def _warn_if_idle(self, metrics: dict[str, float]) -> None:
        if metrics["reward_missing"] == 1:
            warning = "No completion of this step got a reward; check that rl.reward fits the data."
        elif metrics["truncated"] == 1 and self.config.rl.mask_truncated:
            warning = "Every completion of this step was cut off and so is masked; raise rl.max_new_tokens."
        else:
            return
        if warning not in self._warnings:
            self._warnings.add(warning)
            logger.warning(warning)


def _merged(results: list[StepResult]) -> StepResult:
    """The mean over the updates that were applied. The step counts as skipped if none was."""
    applied = [result for result in results if not result.skipped]
    if not applied:
        return results[-1]
    names = dict.fromkeys(name for result in applied for name in result.metrics)
    metrics = {
        name: statistics.fmean(r.metrics[name] for r in applied if name in r.metrics) for name in names
    }
    if len(applied) < len(results):
        metrics["updates_skipped"] = len(results) - len(applied)
        logger.warning(
            "%d of this step's %d updates weren't finite, and were skipped.",
            len(results) - len(applied),
            len(results),
        )
    loss, grad_norm = (
        statistics.fmean(r.loss for r in applied),
        statistics.fmean(r.grad_norm for r in applied),
    )
    return StepResult(loss, grad_norm, metrics=metrics)


def _check(config: Config) -> None:
    if config.rl.minibatches > config.train.batch_size:
        raise UserError(
            f"rl.minibatches ({config.rl.minibatches}) divides a step's prompts, so it can't exceed "
            f"train.batch_size ({config.train.batch_size})"
        )
    has_schedule = any(isinstance(source.weight, dict) for source in listed(config.data.train))
    if config.rl.resample and (config.train.batch_ramp or has_schedule):
        raise UserError(
            "rl.resample reads a varying number of batches in a step, so train.batch_ramp and a source's "
            "weights by step can't go with it"
        )
    rl, limit_s = config.rl, config.distributed.timeout.amount
    if rl.uses_tools and (rl.max_turns - 1) * rl.tool_timeout.amount >= limit_s:
        raise UserError(
            "tools that hang could keep a rank for rl.max_turns times rl.tool_timeout; "
            f"raise distributed.timeout ({limit_s:g} s) above that"
        )
    if config.rl.ppo.value_lr and not config.optim.lr:
        raise UserError("rl.ppo.value_lr follows the schedule of optim.lr, so that must be above 0")
