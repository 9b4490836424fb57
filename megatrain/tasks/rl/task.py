"""The RL stage: a prompt in each row, and in each step one rollout and the updates on it."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from megatrain.building.checks import require_trained_tokens
from megatrain.building.setup import Setup
from megatrain.checkpoint.reader import Checkpoint
from megatrain.config.data import DataConfig, EvalData, listed
from megatrain.config.schema import Config
from megatrain.config.stages import STAGES, Stage
from megatrain.data.batch import Encoded, Loader, LoaderPlan, Record, TokenRow
from megatrain.data.chat.rows import PromptRow, single_document
from megatrain.data.records.identity import prompt_content
from megatrain.distributed.seeds import derive_seed
from megatrain.distributed.shards import Shard
from megatrain.errors import UserError
from megatrain.inference.server.sampler import ServerSampler
from megatrain.inference.server.weight_folder import WeightWriter
from megatrain.learning.language_task import StepPlan
from megatrain.learning.learner import Learner
from megatrain.learning.runtime import Runtime
from megatrain.learning.task import GlobalBatch, Identity, RowSize, SkipCheck, StepResult, count_of, means_of
from megatrain.tasks.rl.episodes import Episode
from megatrain.tasks.rl.grpo import Grpo
from megatrain.tasks.rl.overlap import Lookahead, Overlap
from megatrain.tasks.rl.policy import Policy
from megatrain.tasks.rl.ppo import Ppo, ValueModel
from megatrain.tasks.rl.rewards.weighted_sum import Rewards
from megatrain.tasks.rl.rollout import Order, Rollout, Rollouts
from megatrain.tasks.rl.summary import example_completions, rollout_sums
from megatrain.tasks.rl.tools.dialogue import Dialogues

logger = logging.getLogger(__name__)

_VALUE_MODEL = "rl.ppo.value_model"
_PROBE_TEXT = "Here is a short question to answer: what is 12 + 30?"


class Rl(Policy):
    _servers: ServerSampler | None = None
    _overlap: Overlap | None = None

    def describe_stage(self) -> Stage:
        return STAGES["rl"]

    def configure_run(self, config: Config) -> None:
        _check(config)
        super().configure_run(config)
        room = self._longest_prompt()
        self.encoder, self._value = self.start.encoder(room), self._value_model()
        self._dialogues = Dialogues(config, self.start, self.encoder, room) if config.rl.uses_tools else None
        self._rewards = Rewards(config, bool(self._dialogues and self._dialogues.toolbox.has_rewards))

    @property
    def longest_sequence(self) -> int:
        return self.config.data.seq_len + self.config.rl.max_new_tokens

    def encode(self, record: Record) -> Encoded[PromptRow]:
        return self._dialogues.encode(record) if self._dialogues else self.encoder.prompt(record)

    def identify_record(self, record: Record) -> Any:
        """An environment makes its question from the columns, so there they all count."""
        return record if self.config.rl.environment else prompt_content(record)

    def open_data_loader(self, data: DataConfig, plan: LoaderPlan) -> Loader[Any]:
        loader = super().open_data_loader(data, plan)
        if self.config.rl.max_lag and not isinstance(data, EvalData):
            loader = self._lookahead = Lookahead(loader)
        return loader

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
        sampled, lag = self._sample(batch)
        rollout = sampled.with_overlong_penalty(rl)
        trained = rollout.of_prompts(sampled.with_signal()) if rl.resample else rollout
        prompts = sorted(index for indices in ranks.gather(trained.prompt_indices) for index in indices)
        sums = rollout_sums(rollout, ranks)
        metrics = means_of(sums, batch.weight) | ({"groups": len(prompts)} if rl.resample else {})
        metrics |= {"lag": lag} if self._overlap else {}
        if (updates := self._skip_if_idle(metrics)) is None:
            parts = self._minibatches(self._algorithm.prepare(trained), prompts, batch.step)
            updates = _merged([self._algorithm.learn(part, lr, skip_reason) for part in parts])
        return replace(
            updates,
            metrics=metrics | dict(updates.metrics),
            generated_tokens=round(sums["length"]),
            samples=example_completions(rollout, self.config.rl.log_completions, ranks),
        )

    def score_global_batch(self, learner: Learner, batch: GlobalBatch) -> dict[str, float]:
        """The loss is minus the reward, so that the best checkpoint is the one with the highest."""
        rollout = self._roll_out(self._rollouts.for_evaluation(batch), batch.step)
        sums = rollout_sums(rollout, self.runtime.mesh.data)
        # The estimate needs samples, not the likeliest tokens.
        del sums["entropy"], sums[count_of("entropy")]
        loss = {"loss": -sums["reward"], count_of("loss"): sums[count_of("reward")]}
        return loss | sums | {"tokens": sums["length"]}

    def check_start(self, resumed: Checkpoint | None) -> None:
        require_trained_tokens(self.start, is_resumed=bool(resumed))
        super().check_start(resumed)

    def identify_run(self, setup: Setup) -> Identity:
        identity = super().identify_run(setup)
        self._model_files = identity.files
        self._rewards.keep_models(self._origins)
        model = {} if self._value is None else {"value model": self._describe_value_model(self._value)}
        return replace(identity, model=identity.model | model, origins=self._origins.state())

    def _describe_value_model(self, value: ValueModel) -> str:
        if not self.config.rl.ppo.value_model:
            return "from the policy"
        self._origins.enter(_VALUE_MODEL, value.start.source)
        source = self._origins.keep(_VALUE_MODEL, value.start.source, "value_base")
        value.start = replace(value.start, source=source)
        frozen = f" with frozen weights {source.record()['fingerprint']}" if self.config.lora.rank else ""
        return f"a {value.start.architecture.model_type} model{frozen}"

    def build_learners(self, runtime: Runtime) -> dict[str, Learner]:
        config, learners = self.config, super().build_learners(runtime)
        self.learner = learners[""]
        self._algorithm: Grpo | Ppo = Grpo(self, config.rl)
        # One that begins as the policy does has what the run has since settled about it.
        if value := self._value if config.rl.ppo.value_model else self._value_model():
            lr_scale = config.rl.ppo.value_lr / config.optim.lr if config.rl.ppo.value_lr else 1.0
            learners["value/"] = value.learner = runtime.learner(value, lr_scale)
            self._algorithm = Ppo(self, value, runtime)
        self._rewards.start(runtime)
        self._rollouts = Rollouts(config, self.start, self._rewards, self._dialogues, runtime.mesh)
        if config.rl.server and runtime.folder:
            self._use_servers(runtime, runtime.folder.path / "server_weights")
        else:
            if config.rl.server:
                logger.info("A model is scored on the ranks themselves, so rl.server isn't used.")
            self._sampler = self.build_sampler(self.learner)
        return learners

    def extra_checkpoint_shards(self) -> dict[str, Shard]:
        return self._overlap.checkpoint_shards() if self._overlap else {}

    def release_run_resources(self) -> None:
        if self._servers:
            self._servers.close()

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

    def _use_servers(self, runtime: Runtime, folder: Path) -> None:
        config, learner = self.config, self.learner
        writer = WeightWriter(learner.engine, self.model(), self._model_files)
        self._servers = ServerSampler(
            config.rl, writer, folder, runtime.mesh.world, runtime.stop_request, bool(config.model.quantize)
        )
        probe = np.array(self.tokenizer.encode(_PROBE_TEXT)[: self._longest_prompt()], np.int64)
        self._overlap = Overlap(config, self._rollouts, self._servers, learner, (probe, self.log_probs_of))
        if runtime.resumed and config.rl.max_lag:
            with runtime.mesh.world.together():
                self._overlap.restore(runtime.resumed)

    def _sample(self, batch: GlobalBatch) -> tuple[Rollout, int]:
        """A rollout and its lag. `rl.resample` takes further batches until enough groups have signal."""
        ranks, step = self.runtime.mesh.data, batch.step
        if self._overlap and self.config.rl.max_lag:
            order, groups, lag = self._overlap.take(batch, self._lookahead)
            return self._rollouts.score(order, groups, step - 1), lag
        rollout = self._roll_out(self._rollouts.for_training(batch, step), step - 1)
        for _ in range(self.config.rl.resample):
            has_enough = sum(ranks.gather(len(rollout.with_signal()))) >= batch.weight
            if has_enough or not (more := batch.take_more()):
                break
            rollout += self._roll_out(self._rollouts.for_training(more, step), step - 1)
        return rollout, 0

    def _roll_out(self, order: Order, steps_done: int) -> Rollout:
        if self._overlap:
            groups = self._overlap.sample_now(order, steps_done + 1)
        else:
            groups = self._sampler.sample(order.requests, order.rules)
        return self._rollouts.score(order, groups, steps_done)

    def _value_model(self) -> ValueModel | None:
        if self.config.rl.algorithm != "ppo":
            return None
        path = self.config.rl.ppo.value_model
        start = self.start.beside(path, _VALUE_MODEL) if path else self.start
        return ValueModel(self.config, start)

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
        """Each epoch shuffles the global batch's prompts into minibatches, whichever ranks hold them."""
        generator = np.random.default_rng(derive_seed(self.config.seed, "minibatches", step))
        count = min(self.config.rl.minibatches, len(prompts) or 1)
        for _ in range(self.config.rl.epochs):
            for part in np.array_split(generator.permutation(prompts), count):
                chosen = set(part.tolist())
                yield [episode for episode in episodes if episode.prompt_index in chosen]

    def _skip_if_idle(self, metrics: dict[str, float]) -> StepResult | None:
        skipped = partial(StepResult, math.nan, math.nan)
        if metrics["reward_missing"] == 1:
            return skipped("no completion got a reward", advice="Check that rl.reward fits the data")
        if metrics["truncated"] == 1 and self.config.rl.mask_truncated:
            return skipped("every completion was cut off, and so is masked", advice="Raise rl.max_new_tokens")
        return None


def _merged(results: list[StepResult]) -> StepResult:
    """The mean over the updates that were applied. The step counts as skipped if none was."""
    applied = [result for result in results if not result.skipped]
    if not applied:
        return results[-1]
    names = dict.fromkeys(name for result in applied for name in result.metrics)
    metrics = {name: fmean(each.metrics[name] for each in applied if name in each.metrics) for name in names}
    if skipped := len(results) - len(applied):
        metrics["updates_skipped"] = skipped
        logger.warning("%d of this step's %d updates weren't finite, so were skipped.", skipped, len(results))
    loss, grad_norm = fmean(each.loss for each in applied), fmean(each.grad_norm for each in applied)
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
    if config.optim.average and config.rl.server:
        raise UserError("optim.average can't be evaluated on rl.server, which has only the trained weights")
    rl, limit_s = config.rl, config.distributed.timeout.amount
    if rl.uses_tools and not rl.server and (rl.max_turns - 1) * rl.tool_timeout.amount >= limit_s:
        raise UserError(
            "tools that hang could keep a rank for rl.max_turns times rl.tool_timeout; "
            f"raise distributed.timeout ({limit_s:g} s) above that"
        )
    if config.rl.ppo.value_lr and not config.optim.lr:
        raise UserError("rl.ppo.value_lr follows the schedule of optim.lr, so that must be above 0")
