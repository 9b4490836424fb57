"""What the model in training writes after `log.prompts`."""

import logging

from megatrain.checkpoint.starting_model import StartingModel
from megatrain.config.chat import ChatConfig
from megatrain.data.batch import BadRecord
from megatrain.data.chat.encoder import NO_LIMIT, ConversationEncoder
from megatrain.distributed.seeds import derive_seed
from megatrain.engines.engine import Engine
from megatrain.errors import UserError
from megatrain.inference.interface import Request, SamplingRules
from megatrain.inference.samplers import LockstepSampler
from megatrain.kernels.packing import Ids
from megatrain.models.language_model import LanguageModel
from megatrain.models.spec import evaluating
from megatrain.monitor.progress import Progress
from megatrain.training.runtime import Runtime
from megatrain.training.task import StepResult

logger = logging.getLogger(__name__)

# A base model that always takes the likeliest token soon repeats itself.
_BASE_TEMPERATURE = 0.7


def answer_prompts(model: StartingModel, forward: LanguageModel, engine: Engine, runtime: Runtime) -> None:
    """From now on, whenever samples are due."""
    if runtime.config.log.prompts:
        runtime.after_step.append(_Answers(model, forward, engine, runtime).after_step)


class _Answers:
    """It decodes on the shards, which is slow but needs no memory for a whole model."""

    def __init__(
        self, model: StartingModel, forward: LanguageModel, engine: Engine, runtime: Runtime
    ) -> None:
        settings, seed = runtime.config.log, runtime.config.seed
        self._runtime, self._module, self._tokenizer = runtime, engine.module, model.tokenizer
        self._continues_text = model.chat is None
        self._sampler = LockstepSampler(forward, engine, runtime.mesh, len(settings.prompts))
        room = (model.position_limit or NO_LIMIT) - settings.sample_tokens
        chat = ChatConfig(plain_text=True) if model.chat is None else runtime.config.chat
        encoder = ConversationEncoder(model.tokenizer, chat, NO_LIMIT)
        self._requests = [
            Request(_encode(encoder, prompt, room), [derive_seed(seed, "prompt", index)])
            for index, prompt in enumerate(settings.prompts)
        ]
        stops = model.chat.stop_token_ids if model.chat else [model.tokenizer.eos_token_id]
        self._rules = SamplingRules(
            settings.sample_tokens, tuple(stops), 0 if model.chat else _BASE_TEMPERATURE
        )

    def after_step(self, before: Progress, after: Progress, result: StepResult) -> None:
        runtime = self._runtime
        if not runtime.samples_are_due(before, after):
            return
        requests = self._requests if runtime.mesh.world.is_first else []
        with evaluating(self._module):
            answers = self._sampler.sample(requests, self._rules)
        if runtime.metrics:
            samples = [
                {"prompt": prompt, "completion": self._text(request.prompt, each.ids, each.truncated)}
                for prompt, request, (each,) in zip(
                    runtime.config.log.prompts, self._requests, answers, strict=True
                )
            ]
            runtime.metrics.write_samples(after.step, samples)
            for sample in samples:
                logger.info("step %d  %r -> %r", after.step, sample["prompt"], sample["completion"])

    def _text(self, prompt: Ids, ids: Ids, truncated: bool) -> str:
        # Decoded after the prompt's last token, a first word keeps the space before it.
        lead = prompt[-1:].tolist() if self._continues_text else []
        written = (ids if truncated else ids[:-1]).tolist()
        before, whole = (
            self._tokenizer.decode(each, skip_special_tokens=True) for each in (lead, lead + written)
        )
        return str(whole.removeprefix(before))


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
