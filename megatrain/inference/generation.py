"""A saved model, whole on one device, writing one reply at a time."""

from collections.abc import Callable
from dataclasses import replace
from itertools import chain

import numpy as np
import torch
from transformers import TextStreamer

from megatrain.building.build import language_spec, meta_model
from megatrain.building.checks import require_fitting_settings, require_weights
from megatrain.building.images import with_image_processor
from megatrain.building.source import ModelSource
from megatrain.building.start import StartingModel
from megatrain.config.chat import ChatConfig
from megatrain.config.schema import Config
from megatrain.data.batch import BadRecord, Record
from megatrain.data.chat.encoder import NO_LIMIT, ConversationEncoder, PromptRow, prepare_chat_tokenizer
from megatrain.distributed.mesh import pick_device
from megatrain.engines.precision import allow_tf32, has_bf16, resolve_precision
from megatrain.errors import UserError
from megatrain.inference.interface import Completion, Request, SamplingRules
from megatrain.inference.reply_text import opened_block
from megatrain.inference.samplers import sample_plain
from megatrain.kernels.packing import Ids
from megatrain.models.hf.architecture import is_classifier
from megatrain.models.spec import persistent_buffers, set_storage


class Writer:
    def __init__(self, config: Config, plain: bool, has_images: bool = False) -> None:
        """Loads no weights. It converses if the tokenizer has a chat template, unless `plain` is set."""
        path = str(config.model.path)
        self._config, self._text = config, StartingModel.of(config, False, ModelSource(path, config.model))
        if is_classifier(self._text.architecture):
            raise UserError(f"{path} is a reward model: it scores text and can't write any")
        require_weights(self._text)
        require_fitting_settings(self._text)
        self.converses = bool(self._text.tokenizer.chat_template) and not plain
        chat, tokenizer = ChatConfig(plain_text=not self.converses), self._text.tokenizer
        self._stop_ids = tuple(
            {*prepare_chat_tokenizer(tokenizer, chat).stop_token_ids, *self._text.stop_token_ids}
        )
        if has_images:
            self._text = with_image_processor(self._text)
            if self._text.image_refusal:
                raise UserError(f"--image: {self._text.image_refusal}")
        self._images = self._text.images
        self._encoder = ConversationEncoder(tokenizer, chat, NO_LIMIT, self._images)

    def load(self) -> None:
        self._device = pick_device(self._config.device)
        allow_tf32(self._config.tf32, self._device)
        precision = resolve_precision(self._config.precision, self._device, has_bf16(self._device))
        spec = language_spec(meta_model(self._text, dropout=False), self._text, self._device)
        self._model, module = spec.forward, spec.module.requires_grad_(False).eval()
        parameters, buffers = dict(module.named_parameters()), persistent_buffers(module)
        for name, values in spec.weights(list(chain(parameters, buffers))):
            if name in parameters:
                set_storage(parameters[name], values.to(self._device, precision.working))
            else:
                buffers[name].copy_(values)
        module.to(self._device)

    def write(
        self, record: Record, rules: SamplingRules, seed: int, show: Callable[[str], None]
    ) -> tuple[str, bool]:
        """The reply to a record's prompt, and whether a limit cut it. `show` gets its text as it comes."""
        row = self._encode(record)
        prompt = row.input_ids
        room = (self._text.position_limit or NO_LIMIT) - len(prompt)
        if room < 1:
            raise UserError(
                f"the prompt has {len(prompt)} tokens, which fill the model's positions; shorten it"
            )
        rules = replace(rules, stop_ids=self._stop_ids, max_new_tokens=min(rules.max_new_tokens, room))
        tokenizer = self._text.tokenizer
        opened = opened_block(tokenizer, prompt, record["prompt"][-1]["content"]) if self.converses else ""
        lead = prompt[-1:].tolist() if opened or not self.converses else []
        stream = _Stream(tokenizer, self._stop_ids, show, lead)
        stream.on_finalized_text(opened)
        rules = replace(rules, has_ended=stream.add)
        ((completion,),) = sample_plain(
            self._model, [Request(prompt, [seed])], rules, self._device, 1, row.images
        )
        stream.end()
        _check_finite(completion)
        return stream.text, completion.truncated

    def _encode(self, record: Record) -> PromptRow:
        try:
            row = self._encoder.prompt(self._images.prepare(record, "") if self._images else record).row
        except BadRecord as error:
            raise UserError(str(error)) from None
        assert row is not None
        return row


def _check_finite(completion: Completion) -> None:
    if np.isnan(completion.log_probs).any():
        raise UserError("the model's logits are not numbers; try --precision fp32, or an earlier checkpoint")


class _Stream(TextStreamer):
    """Text in whole words, up to the first stop token."""

    def __init__(
        self, tokenizer: object, stop_ids: tuple[int, ...], show: Callable[[str], None], lead: list[int]
    ) -> None:
        super().__init__(tokenizer)
        self._stop_ids, self._show, self._has_stopped, self.text = stop_ids, show, False, ""
        # Decoded after the prompt's last token, a first word keeps the space before it.
        self.token_cache, self.print_len = lead, len(self.tokenizer.decode(lead))

    def add(self, ids: Ids, new: int) -> bool:
        for token in torch.tensor(ids[-new:]):
            self._has_stopped |= int(token) in self._stop_ids
            if not self._has_stopped and int(token) != self.tokenizer.pad_token_id:
                self.put(token[None])
        return self._has_stopped

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self.text += text
        self._show(text)
