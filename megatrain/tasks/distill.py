"""Distillation: the student matches a frozen teacher's distribution over each target."""

from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

import numpy as np
from torch import Tensor

from megatrain.building.checks import require_trained_tokens
from megatrain.building.source import ModelSource
from megatrain.building.start import StartingModel
from megatrain.checkpoint.reader import Checkpoint
from megatrain.config.data import DataConfig
from megatrain.config.schema import Config
from megatrain.config.stages import STAGES, Stage
from megatrain.data.batch import BadRecord, Encoded, Loader, LoaderPlan, Record, TokenRow
from megatrain.data.chat.records import has_conversation, has_reply
from megatrain.data.chat.rows import single_document
from megatrain.data.loaders import first_record, open_packed_loader
from megatrain.data.records.identity import conversation_content
from megatrain.data.records.shaping import find_key
from megatrain.distributed.seeds import derive_seed
from megatrain.errors import UserError
from megatrain.inference.interface import Completion, Request, SamplingRules
from megatrain.inference.reply_text import reply_text
from megatrain.kernels.divergence import Divergence, Prediction
from megatrain.kernels.packing import Ids, Packed
from megatrain.learning.language_task import SHORT_ROW, LanguageTask, StepPlan
from megatrain.learning.learner import Learner
from megatrain.learning.runtime import Runtime
from megatrain.learning.task import GlobalBatch, SkipCheck, Step, StepResult, count_of
from megatrain.models.hf.architecture import is_classifier
from megatrain.models.language_model import LanguageModel

TEACHER = "distill.teacher"


class Distill(LanguageTask):
    dropout = False

    def describe_stage(self) -> Stage:
        return STAGES["distill"]

    def frozen_models(self) -> dict[str, str]:
        if not self.config.distill.teacher:
            raise UserError(f"{TEACHER} is not set; give a hub id, a Hugging Face folder or a run folder")
        return {TEACHER: self.config.distill.teacher}

    def configure_run(self, config: Config) -> None:
        self.chat = _reads_conversations(config)
        _check(config, self.chat)
        super().configure_run(_with_teachers_template(config) if self.chat else config)
        teacher = self._frozen_starts[TEACHER]
        if is_classifier(teacher.architecture):
            raise UserError(
                f"{TEACHER}: {config.distill.teacher} is a reward model, which predicts no tokens"
            )
        for name, start in (("student", self.start), ("teacher", teacher)):
            if (positions := start.position_limit) and self.longest_sequence > positions:
                raise UserError(
                    f"a sampled row may have {self.longest_sequence} tokens, but the {name} has only "
                    f"{positions} positions; lower data.seq_len or rl.max_new_tokens"
                )

    def open_data_loader(self, data: DataConfig, plan: LoaderPlan) -> Loader[TokenRow]:
        if self.chat:
            return super().open_data_loader(data, plan)
        return open_packed_loader(data, self.tokenizer, plan)

    def encode(self, record: Record) -> Encoded[TokenRow]:
        """A prompt without a reply is a row with no target yet."""
        if not self.config.distill.on_policy or has_reply(record):
            return self.encode_conversation(record)
        encoded = self.encoder.prompt(record)
        if encoded.row is None:
            return Encoded(None, encoded.counts)
        ids = encoded.row.input_ids
        return Encoded(single_document(ids, np.zeros(len(ids), np.bool_)), encoded.counts)

    def identify_record(self, record: Record) -> Any:
        return conversation_content(record)

    def weight(self, row: TokenRow) -> int:
        return max(int(self.chat), super().weight(row))

    def filler_row(self) -> TokenRow:
        return SHORT_ROW

    def collate(self, rows: list[TokenRow]) -> tuple[Packed, Prediction]:
        packed = super().collate(rows)
        return packed, self.frozen[TEACHER].predict(packed)

    def loss(self, model: LanguageModel, batch: tuple[Packed, Prediction], step: Step) -> dict[str, Tensor]:
        settings = self.config.distill
        return model.divergence_loss(
            *batch, Divergence(settings.divergence, settings.temperature, settings.sft_weight)
        )

    def check_start(self, resumed: Checkpoint | None) -> None:
        require_trained_tokens(self._frozen_starts[TEACHER], is_resumed=bool(resumed))
        super().check_start(resumed)

    def build_learners(self, runtime: Runtime) -> dict[str, Learner]:
        learners, rl = super().build_learners(runtime), self.config.rl
        if self.config.distill.on_policy:
            self._sampler = self.build_sampler(learners[""])
            # The teacher may have no embedding for one of the student's padding rows.
            self._rules = SamplingRules(
                *(rl.max_new_tokens, tuple(self.start.stop_token_ids), rl.temperature, rl.top_k, rl.top_p),
                vocabulary=len(self.tokenizer),
            )
        return learners

    def has_loss_by_row(self) -> bool:
        return not self.config.distill.on_policy

    def train_global_batch(
        self, learner: Learner, batch: GlobalBatch, lr: float, skip_reason: SkipCheck
    ) -> StepResult:
        share, seed = self.config.distill.on_policy, self.config.seed
        if not share:
            return learner.train(batch, lr, skip_reason)
        seeds = {
            place: derive_seed(seed, "sample", batch.step, index)
            for place, (row, index) in enumerate(zip(batch.rows, batch.indices, strict=True))
            if _is_drawn(share, seed, batch.step, index) or not row.loss_mask.any()
        }
        rewritten, replies = self._with_own_replies(learner, batch, seeds)
        lengths = [sum(len(row.input_ids) for row in each.rows) for each in (batch, rewritten)]
        counts = {
            "rows": len(batch.rows),
            "on_policy": len(replies),
            "added": lengths[1] - lengths[0],
            "length": sum(len(each.ids) for each in replies.values()),
            "truncated": sum(each.truncated for each in replies.values()),
        }
        counts = learner.add_up(counts)
        written = counts["on_policy"]
        metrics = {"on_policy": written / counts["rows"]}
        metrics |= {name: counts[name] / written for name in ("length", "truncated") if written}
        result = learner.train(rewritten, lr, skip_reason)
        samples = self._examples(learner, batch, replies)
        return replace(
            result, metrics=metrics | dict(result.metrics), generated_tokens=counts["added"], samples=samples
        )

    def score_global_batch(self, learner: Learner, batch: GlobalBatch) -> dict[str, float]:
        """It scores the data's replies. A prompt without one is sampled alike each time."""
        if not self.config.distill.on_policy:
            return learner.score(batch)
        seeds = {
            place: derive_seed(self.config.seed, "evaluation", *row.input_ids.tolist())
            for place, row in enumerate(batch.rows)
            if not row.loss_mask.any()
        }
        rewritten, replies = self._with_own_replies(learner, batch, seeds)
        sampled = learner.add_up({"tokens": sum(len(each.ids) for each in replies.values())})
        return learner.score(rewritten) | {count_of("loss"): rewritten.weight} | sampled

    def _with_own_replies(
        self, learner: Learner, batch: GlobalBatch, seeds: dict[int, int]
    ) -> tuple[GlobalBatch, dict[int, Completion]]:
        """Collective. In the rows at those places the student writes the last reply, the only target."""
        rows = list(batch.rows)
        requests = [Request(_prompt_of(rows[place]), [seed]) for place, seed in seeds.items()]
        replies = [reply for (reply,) in self.sample_replies(self._sampler, requests, self._rules)]
        for place, request, reply in zip(seeds, requests, replies, strict=True):
            ids = np.concatenate([request.prompt, reply.ids])
            rows[place] = single_document(ids, np.arange(len(ids)) >= len(request.prompt))
        return learner.batch_of(rows, batch.indices, batch.step), dict(zip(seeds, replies, strict=True))

    def _examples(self, learner: Learner, batch: GlobalBatch, replies: dict[int, Completion]) -> list[Any]:
        """Collective. The first replies of the global batch, as text."""
        most = self.config.rl.log_completions
        own: list[dict[str, str] | None] = [None] * len(batch.rows)
        for place in sorted(replies, key=batch.indices.__getitem__)[:most]:
            prompt = self.tokenizer.decode(_prompt_of(batch.rows[place]).tolist())
            completion = reply_text(self.tokenizer, replies[place])
            own[place] = {"row": batch.origins[place], "prompt": prompt, "completion": completion}
        return list(filter(None, learner.gather(batch, own).values()))[:most]

    @property
    def longest_sequence(self) -> int:
        return self.config.data.seq_len + bool(self.config.distill.on_policy) * self.config.rl.max_new_tokens

    def count_row_flops(self, rows: list[TokenRow]) -> float | None:  # type: ignore[override]
        return None if self.config.distill.on_policy else super().count_row_flops(rows)

    def for_planning(self, config: Config, start: StartingModel) -> Self:
        task, task.chat = super().for_planning(config, start), True
        with suppress(UserError):  # A plan needs no data.
            task.chat = _reads_conversations(config)
        if start.tokenizer is not None:
            task.config = _with_teachers_template(config) if task.chat else config
            task.start = StartingModel.of(task.config, task.chat, start.source)
            if task.chat and start.has_new_tokens:
                task.start = replace(task.start, has_new_tokens=True)
        return task

    def plan_step(self, rows: int) -> StepPlan:
        plan = replace(super().plan_step(rows), output="divergence")
        if self.config.distill.on_policy:
            return replace(plan, answers=(self.longest_sequence - 1,), samples=True)
        return plan if self.chat else replace(plan, noun="row", rows_are_full=True)


def _is_drawn(share: float, seed: int, step: int, index: int) -> bool:
    """Evenly spaced rows from a random start, so that every batch has its share."""
    start = np.random.default_rng(derive_seed(seed, "on policy", step)).random()
    return (start + index * share) % 1 < share


def _prompt_of(row: TokenRow) -> Ids:
    """The row's ids before its last run of targets."""
    starts = np.flatnonzero(row.loss_mask[1:] & ~row.loss_mask[:-1]) + 1
    return row.input_ids[: starts[-1]] if len(starts) else row.input_ids


def _reads_conversations(config: Config) -> bool:
    if config.distill.rows != "auto":
        return config.distill.rows == "conversations"
    record = first_record(config.data)
    is_document = find_key(record, "text") is not None or ("input_ids" in record and "labels" not in record)
    with suppress(BadRecord):
        if has_conversation(record) and has_reply(record):
            return True
    return not is_document


def _with_teachers_template(config: Config) -> Config:
    """A student without a chat template takes its teacher's tokenizer, if that only adds to its own."""
    settings = config.model
    if settings.tokenizer or config.chat.template or config.chat.plain_text or not config.distill.teacher:
        return config
    with suppress(UserError):  # Loading the models says what is wrong with them.
        own = ModelSource.for_run(config).tokenizer()
        source = ModelSource(config.distill.teacher, settings.model_copy(update={"revision": None}))
        teachers = source.tokenizer()
        if (
            teachers.chat_template
            and not own.chat_template
            and own.get_vocab().items() <= teachers.get_vocab().items()
        ):
            changes = {"tokenizer": source.location, "resize_embeddings": True}
            return config.model_copy(update={"model": settings.model_copy(update=changes)})
    return config


def _check(config: Config, chat: bool) -> None:
    settings, usual = config.distill, Config()
    if settings.on_policy and not chat:
        raise UserError("distill.on_policy needs prompts to answer, and data.train holds plain text")
    if settings.on_policy and config.chat.train_on == "all":
        raise UserError("distill.on_policy takes a reply from where its targets begin; remove chat.train_on")
    writes_answers = {"sampler", "max_sequences"} if config.eval.benchmarks else set()
    given, plain = (each.rl.model_dump(exclude=writes_answers) for each in (config, usual))
    if not settings.on_policy and given != plain:
        raise UserError(
            "the rl keys set the sampler, which runs only with distill.on_policy; set it, or remove them"
        )
    if not chat and config.chat.model_copy(update={"date": None}) != usual.chat:
        raise UserError(
            "the chat keys are for conversations, and data.train holds plain text; see distill.rows"
        )
