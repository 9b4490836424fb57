"""What follows a step: the task's hooks, and a language model's answers to `log.prompts`."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import Tensor

from megatrain.building.start import StartingModel
from megatrain.config.chat import ChatConfig
from megatrain.data.batch import BadRecord
from megatrain.data.chat.encoder import NO_LIMIT, ConversationEncoder
from megatrain.distributed.seeds import capture_generators, derive_seed, restore_generators, seed_generators
from megatrain.errors import UserError
from megatrain.inference.interface import Completion, Request, Sampler, SamplingRules
from megatrain.inference.reply_text import opened_block, reply_text
from megatrain.kernels.packing import Ids
from megatrain.learning.learner import Learner
from megatrain.learning.runtime import Runtime
from megatrain.learning.task import Event, StepResult, Task
from megatrain.models.plain import autocast
from megatrain.models.spec import evaluating
from megatrain.monitor.progress import Progress

logger = logging.getLogger(__name__)

# A base model that always takes the likeliest token soon repeats itself.
_BASE_TEMPERATURE = 0.7


def call_hooks(
    learner: Learner[Task], runtime: Runtime, before: Progress, after: Progress, result: StepResult
) -> None:
    task, engine = learner.task, learner.engine
    if learner.balancer:
        learner.balancer.record_loads(before, after)
    task.follow_logged_step(before, after)
    event = Event(
        step=after.step,
        epoch=after.epoch,
        metrics={"loss": result.loss, "grad_norm": result.grad_norm, **result.metrics},
        skipped=result.skipped is not None,
        rank=runtime.mesh.world.rank,
        device=runtime.mesh.device,
        output_dir=Path(runtime.config.output_dir),
        tensorboard=runtime.metrics and runtime.metrics.tensorboard,
        _weights=engine.whole_weights,
    )
    task.on_step_end(event)
    if after.epoch > before.epoch:
        task.on_epoch_end(event)
    if type(task).sample is not Task.sample and runtime.samples_are_due(before, after):
        engine.infer(partial(_sample, learner, runtime, replace(event, _weights=_no_weights)))


def _sample(learner: Learner, runtime: Runtime, event: Event) -> None:
    generators = capture_generators(event.device)
    seed_generators(runtime.config.seed, "sample")
    with evaluating(learner.engine.module), autocast(event.device, runtime.precision.working):
        learner.task.sample(learner.model, event)
    restore_generators(generators, event.device)


def _no_weights() -> Iterator[tuple[str, Tensor]]:
    raise UserError(
        "event.weights() can't be used in sample(), where the model is running; use on_step_end()"
    )


class PromptAnswers:
    def __init__(self, model: StartingModel, learner: Learner, runtime: Runtime, sampler: Sampler) -> None:
        settings, seed = runtime.config.log, runtime.config.seed
        self._runtime, self._module, self._tokenizer = runtime, learner.engine.module, model.tokenizer
        self._continues_text = model.chat is None
        self._sampler = sampler
        room = (model.position_limit or NO_LIMIT) - settings.sample_tokens
        chat = ChatConfig(plain_text=True) if model.chat is None else runtime.config.chat
        encoder = ConversationEncoder(model.tokenizer, chat, NO_LIMIT)
        self._requests = [
            Request(_encode(encoder, prompt, room), [derive_seed(seed, "prompt", index)])
            for index, prompt in enumerate(settings.prompts)
        ]
        self._rules = SamplingRules(
            settings.sample_tokens, tuple(model.stop_token_ids), 0 if model.chat else _BASE_TEMPERATURE
        )

    def after_step(self, before: Progress, after: Progress) -> None:
        runtime = self._runtime
        if not runtime.samples_are_due(before, after):
            return
        requests = self._requests if runtime.mesh.world.is_first else []
        with evaluating(self._module):
            answers = self._sampler.sample(requests, self._rules)
        if runtime.metrics:
            samples = [
                {"prompt": prompt, "completion": self._text(prompt, request.prompt, each)}
                for prompt, request, (each,) in zip(
                    runtime.config.log.prompts, self._requests, answers, strict=True
                )
            ]
            runtime.metrics.write_samples(after.step, samples)
            for sample in samples:
                logger.info("step %d  %r -> %r", after.step, sample["prompt"], sample["completion"])

    def _text(self, written: str, prompt: Ids, answer: Completion) -> str:
        opened = opened_block(self._tokenizer, prompt, written)
        return opened + reply_text(
            self._tokenizer, answer, prompt if opened or self._continues_text else None
        )


def _encode(encoder: ConversationEncoder, prompt: str, room: int) -> Ids:
    try:
        row = encoder.prompt({"prompt": prompt}).row
    except BadRecord as error:
        raise UserError(f"log.prompts: {prompt[:40]!r}: {error}") from None
    if row is None or len(row.input_ids) > room:
        raise UserError(
            f"log.prompts: {prompt[:40]!r} and its answer don't fit the model's positions; "
            "shorten it, or lower log.sample_tokens"
        )
    return row.input_ids
