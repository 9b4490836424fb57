"""A run's tokenizer, architecture and starting weights, from which each stage builds its models."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from megatrain.building.source import ModelSource
from megatrain.building.vocabulary import grow_further_sizes
from megatrain.config.loading import flatten
from megatrain.config.schema import Config
from megatrain.data.chat.encoder import ChatSetup, ConversationEncoder, prepare_chat_tokenizer
from megatrain.data.images.processor import PROCESSOR_FILES, ImageProcessor, template_in
from megatrain.data.tokenizer.loading import load_tokenizer
from megatrain.errors import UserError, listed
from megatrain.models import lora
from megatrain.models.hf.architecture import (
    adopt_special_tokens,
    build_model,
    sees_images,
    text_backbone,
    without_dropout,
)
from megatrain.models.hf.images import frozen_towers, inner_towers
from megatrain.models.hf.path_check import choose_path
from megatrain.models.language_model import ForwardPath
from megatrain.models.quantization import quantizable


class Mtp(NamedTuple):
    layers: int = 0
    """The multi-token prediction layers that the run trains."""
    stored: int = 0
    """Those that its source has weights for."""


@dataclass(frozen=True, eq=False)
class StartingModel:
    """A model as a run meets it. The functions of `images.py` and `settling.py` give changed copies."""

    config: Config
    key: str
    """The setting that names the model, for errors."""
    source: ModelSource
    architecture: PreTrainedConfig
    config_stops: Any
    """The end tokens that the source's config states."""
    sees_images: bool
    source_processor: dict[str, bytes]
    """The files of the source's image processor."""
    tokenizer: Any = None
    own_template: Any = None
    """The model's chat template, whichever the run uses."""
    chat: ChatSetup | None = None
    has_new_tokens: bool = False
    has_grown_further_tables: bool = False
    earlier_adapters: bytes | None = None
    """The `adapter_config.json` that a resumed run began with."""
    trains_inner_towers: bool = False
    images: ImageProcessor | None = None
    image_refusal: str | None = "this model doesn't take them"
    """Why records with images can't be trained on, if they can't."""
    checked_path: ForwardPath | None = None
    """The language model's forward path, once it has been tried on images."""
    mtp: Mtp | None = None
    """It is None until that is settled, and in the stages that train no such layers."""
    _paths: dict[bool, ForwardPath] = field(default_factory=dict, init=False)

    @classmethod
    def of(
        cls,
        config: Config,
        chat: bool,
        source: ModelSource | None = None,
        tokenizes: bool = True,
        template: Any = None,
        key: str = "model.path",
    ) -> Self:
        """It reads the config and the tokenizer, and no weights. A plan can do without the tokenizer.

        `template` is for a tokenizer that has no chat template.
        """
        source = source or ModelSource.for_run(config)
        architecture = source.architecture()
        stops, sees = getattr(architecture.get_text_config(), "eos_token_id", None), sees_images(architecture)
        start = cls(config, key, source, architecture, stops, sees, source.processor_files() if sees else {})
        return start._with_tokenizer(chat, template) if tokenizes else start

    def _with_tokenizer(self, is_chat: bool, template: Any) -> Self:
        config, settings, text = self.config, self.config.model, self.architecture.get_text_config()
        tokenizer = (
            load_tokenizer(settings.tokenizer, None, settings.trust_remote_code)
            if settings.tokenizer
            else self.source.tokenizer()
        )
        template = tokenizer.chat_template or template_in(self.source_processor) or template
        tokenizer.chat_template = template
        if len(tokenizer) > text.vocab_size and not settings.resize_embeddings:
            raise UserError(
                f"the tokenizer has {len(tokenizer)} tokens, but the model's embeddings have "
                f"{text.vocab_size} rows; set model.resize_embeddings: true, or change model.tokenizer"
            )
        if (positions := self.position_limit) and config.data.seq_len > positions:
            raise UserError(
                f"data.seq_len is {config.data.seq_len}, but the model has only {positions} positions"
            )
        chat = prepare_chat_tokenizer(tokenizer, config.chat) if is_chat else None
        has_new_tokens = len(tokenizer) > text.vocab_size or bool(chat and chat.new_token_ids)
        text.vocab_size = max(text.vocab_size, len(tokenizer))
        may_grow = has_new_tokens or any(key.endswith("vocab_size") for key in flatten(settings.overrides))
        has_grown = may_grow and grow_further_sizes(self.architecture, len(tokenizer))
        if settings.tokenizer:
            adopt_special_tokens(self.architecture, tokenizer, settings.trust_remote_code)
        return replace(
            self,
            tokenizer=tokenizer,
            own_template=template,
            chat=chat,
            has_new_tokens=has_new_tokens,
            has_grown_further_tables=has_grown,
        )

    def beside(self, path: str, key: str) -> Self:
        """Another model that reads the same token ids. `key` names its setting, for errors."""
        changes = {"path": path, "from_scratch": False, "overrides": {}, "revision": None, "quantize": None}
        settings = self.config.model.model_copy(update=changes)
        config = self.config.model_copy(update={"model": settings, "images": type(self.config.images)()})
        with named_by(key):
            source, tokenizes = ModelSource(path, settings), self.tokenizer is not None
            other = self.of(config, self.chat is not None, source, tokenizes, self.own_template, key)
        if tokenizes and (tokens := other._tokens_unlike(self.tokenizer.get_vocab())):
            raise UserError(
                f"{key}: {path} has another vocabulary than the model being trained, differing in "
                f"{listed([repr(token) for token in tokens])}; name a model with the same tokenizer"
            )
        return other

    def _tokens_unlike(self, vocabulary: dict[str, int]) -> list[str]:
        unlike = self.tokenizer.get_vocab().items() ^ vocabulary.items()
        if self.config.model.tokenizer and (own := self.source.unchanged_tokenizer):
            unlike |= own.get_vocab().items() - vocabulary.items()
        return list(dict.fromkeys(token for token, _ in sorted(unlike, key=lambda pair: pair[::-1])))

    @property
    def position_limit(self) -> int | None:
        """The longest sequence that the model can run at all; rotary positions have no such limit."""
        text = self.architecture.get_text_config()
        positions = getattr(text, "max_position_embeddings", None) or 0
        return positions if positions > 0 and not getattr(text, "rope_parameters", None) else None

    @cached_property
    def stop_token_ids(self) -> list[int]:
        """The end of a turn, the ids at which the folder says to stop, and the tokenizer's end token."""
        ours = self.chat.stop_token_ids if self.chat else []
        ids = [*ours[:1], *self._listed_stops(), *ours, self.tokenizer.eos_token_id]
        return [each for each in dict.fromkeys(ids) if each is not None]

    def _listed_stops(self) -> list[int]:
        listed_ids: Any = self.source.generation_config.eos_token_id
        ids = np.ravel(self.config_stops if listed_ids is None else listed_ids).tolist()
        if listed_ids is None:
            # A config that was written for pretraining has its architecture's default there.
            ids = [each for each in ids if each in self.tokenizer.added_tokens_decoder]
        if not self.config.model.tokenizer:
            return ids
        own, added = self.source.unchanged_tokenizer, self.tokenizer.get_added_vocab()
        tokens = own.added_tokens_decoder if own else {}
        return [added[str(tokens[each])] for each in ids if each in tokens and str(tokens[each]) in added]

    @property
    def padding_id(self) -> int:
        padding = self.tokenizer.pad_token_id
        return self.tokenizer.eos_token_id if padding is None else padding

    def encoder(self, seq_len: int | None = None) -> ConversationEncoder:
        return ConversationEncoder(
            self.tokenizer, self.config.chat, seq_len or self.config.data.seq_len, self.images
        )

    @property
    def processor_files(self) -> dict[str, bytes]:
        """The image processor's files, as the run's result has them."""
        own = self.images.files if self.images else self.source_processor
        return {name: own[name] for name in PROCESSOR_FILES if name in own}

    def construct(self, scalar_head: bool = False, dropout: bool = True) -> Any:
        """The architecture's own model, on the meta device."""
        return self.builder(scalar_head)(self.architecture if dropout else without_dropout(self.architecture))

    def builder(self, scalar_head: bool) -> Callable[[PreTrainedConfig], Any]:
        return partial(
            build_model, scalar_head=scalar_head, trust_remote_code=self.config.model.trust_remote_code
        )

    def token_tables(self, model: PreTrainedModel) -> list[nn.Module]:
        """The layers of one of its models that new tokens need to train."""
        ends = [layer for layer in (model.get_input_embeddings(), model.get_output_embeddings()) if layer]
        if not self.has_grown_further_tables:
            return ends
        tables = (each for each in text_backbone(model).modules() if isinstance(each, nn.Embedding))
        return [*ends, *(each for each in tables if each.num_embeddings == len(self.tokenizer))]

    def frozen_towers(self, model: PreTrainedModel) -> re.Pattern[str] | None:
        is_whole = sees_images(self.architecture)
        return frozen_towers(model, self.config.images.tower) if is_whole else inner_towers(model)

    def add_adapters(self, model: PreTrainedModel) -> bytes:
        """Frozen towers get none, and neither do new prediction layers, which train whole."""
        towers, (layers, stored) = self.frozen_towers(model), self.mtp or Mtp()
        new = [rf"mtp\.layers\.{index}\..*" for index in range(stored, layers)]
        left_out = re.compile("|".join([towers.pattern, *new] if towers else new)) if new else towers
        return lora.add_adapters(model, self.config.lora, left_out, self.earlier_adapters)

    def forward_path(self, scalar_head: bool, device: torch.device) -> ForwardPath:
        """The fastest forward pass that agrees with the architecture's own."""
        if self.checked_path and not scalar_head:
            return self.checked_path
        if scalar_head not in self._paths:
            self._paths[scalar_head] = choose_path(
                self.architecture, self.builder(scalar_head), device, self.config.model.fast_path
            )
        return self._paths[scalar_head]

    def quantized_names(self, model: PreTrainedModel) -> list[str]:
        """The weights to keep in 4 bits. A reference is quantized like its policy, so both start equal."""
        if not self.config.model.quantize:
            return []
        has_adapters = any(lora.is_adapter(name) for name, _ in model.named_parameters())
        names = [name for name, fits in quantizable(model).items() if fits]
        return [name for name in names if not (has_adapters and model.get_parameter(name).requires_grad)]


@contextmanager
def named_by(key: str) -> Iterator[None]:
    """Errors about a model then name that setting, and not `model.path`."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{key}: {str(error).removeprefix('model.path: ')}") from None
