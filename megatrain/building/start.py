"""A run's tokenizer, architecture and starting weights, from which each stage builds its models."""

import json
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from megatrain.building.source import ModelSource
from megatrain.building.vocabulary import grow_further_sizes
from megatrain.checkpoint.adapters import ADAPTER_CONFIG
from megatrain.checkpoint.older import architecture_as_begun, began_without_adapter
from megatrain.checkpoint.reader import Checkpoint
from megatrain.config.loading import flatten
from megatrain.config.schema import Config
from megatrain.data.chat.encoder import ChatSetup, ConversationEncoder, prepare_chat_tokenizer
from megatrain.data.images.processor import PROCESSOR_FILES, ImageProcessor, template_in
from megatrain.data.tokenizer.loading import load_tokenizer, tokenizer_files
from megatrain.errors import UserError, listed
from megatrain.io.storage import describe
from megatrain.kernels.nf4 import BLOCK, load_bitsandbytes
from megatrain.models import lora
from megatrain.models.hf.architecture import (
    adopt_special_tokens,
    build_model,
    is_classifier,
    is_dropout_key,
    is_tied,
    sees_images,
    set_tied,
    text_backbone,
    without_dropout,
)
from megatrain.models.hf.images import frozen_towers
from megatrain.models.hf.path_check import choose_path, path_with_images
from megatrain.models.hf.rotary import follow_trained_length, raise_position_count
from megatrain.models.language_model import ForwardPath
from megatrain.models.quantization import quantizable

logger = logging.getLogger(__name__)

# Keys of a model config that a resume may change, since the weights mean the same without them.
_INCIDENTAL = (
    "transformers_version",
    "_name_or_path",
    "dtype",
    "use_cache",
    "router_aux_loss_coef",
    "_token_id",
)


class StartingModel:
    """A model as a run meets it. Making one reads its config and its tokenizer, and no weights."""

    def __init__(
        self,
        config: Config,
        chat: bool,
        source: ModelSource | None = None,
        tokenizes: bool = True,
        template: Any = None,
        key: str = "model.path",
    ) -> None:
        """A model that doesn't tokenize has only its architecture, which is enough for a plan.

        `template` is for a tokenizer that has no chat template. `key` is the setting that names the model.
        """
        self.config, self._own_template, self.key = config, template, key
        self.source = source or ModelSource.for_run(config)
        self.architecture = self.source.architecture()
        self._config_stops: Any = getattr(self.architecture.get_text_config(), "eos_token_id", None)
        self.tokenizer: Any = None
        self.chat: ChatSetup | None = None
        self.has_new_tokens = self._has_grown_further_tables = False
        self._paths: dict[bool, ForwardPath] = {}
        self.images: ImageProcessor | None = None
        self.image_refusal: str | None = "this model doesn't take them"
        """Why records with images can't be trained on, if they can't."""
        self.sees_images = sees_images(self.architecture)
        self._processor_files = self.source.processor_files() if self.sees_images else {}
        self._earlier_adapters: bytes | None = None
        self._has_checked_images = False
        if tokenizes:
            self._load_tokenizer(chat)

    def _load_tokenizer(self, chat: bool) -> None:
        config, settings = self.config, self.config.model
        self.tokenizer = (
            load_tokenizer(settings.tokenizer, None, settings.trust_remote_code)
            if settings.tokenizer
            else self.source.tokenizer()
        )
        own = self.tokenizer.chat_template or template_in(self._processor_files)
        self._own_template = self.tokenizer.chat_template = own or self._own_template
        self._check_fit()
        self.chat = prepare_chat_tokenizer(self.tokenizer, config.chat) if chat else None
        text = self.architecture.get_text_config()
        self.has_new_tokens = len(self.tokenizer) > text.vocab_size or bool(
            self.chat and self.chat.new_token_ids
        )
        text.vocab_size = max(text.vocab_size, len(self.tokenizer))
        if self.has_new_tokens or any(key.endswith("vocab_size") for key in flatten(settings.overrides)):
            self._has_grown_further_tables = grow_further_sizes(self.architecture, len(self.tokenizer))
        if settings.tokenizer:
            adopt_special_tokens(self.architecture, self.tokenizer, settings.trust_remote_code)

    @cached_property
    def source_tokenizer(self) -> Any:
        """The tokenizer that came with the model, if any, which `model.tokenizer` takes the place of."""
        with suppress(UserError):
            return self.source.tokenizer()
        return None

    def load_image_processor(self) -> None:
        """A run on text alone needs none, so what stands in its way is kept for the first image."""
        settings = self.config.images
        if self._processor_files.keys() & PROCESSOR_FILES:
            try:
                self.images = ImageProcessor(
                    self._processor_files, self.architecture, self.tokenizer, settings
                )
                self.image_refusal = None
            except UserError:
                raise
            except Exception as error:  # Such as a library that this one processor needs.
                self.image_refusal = f"the model's processor can't be loaded ({describe(error)})"
        elif self.sees_images:
            self.image_refusal = f"{self.config.model.path} has no {PROCESSOR_FILES[1]}"
        if self.image_refusal and settings != type(settings)():
            raise UserError(f"the images keys would do nothing, as {self.image_refusal}")

    def check_path_with_images(self, device: torch.device) -> None:
        if self.images is None or self.image_refusal or self._has_checked_images:
            return
        self._has_checked_images = True
        # Wide, so that a processor that tiles makes few tiles.
        pixels = np.random.default_rng(0).integers(256, size=(64, 320, 3), dtype=np.uint8)
        construct, path = self._builder(False), self._path_of(False, device)
        try:
            image = self.images.process(Image.fromarray(pixels))
            agreeing = path_with_images(self.architecture, construct, path, image, device)
        except Exception as error:  # An architecture fails on what it doesn't take in its own way.
            self.image_refusal = f"this model's code fails on its processor's output ({describe(error)})"
            return
        self._paths[False] = agreeing or path
        if agreeing is None:
            advice = "; try model.fast_path: false" if self.config.model.fast_path else ""
            self.image_refusal = f"this model's output on them changes when rows are packed{advice}"

    def _check_fit(self) -> None:
        config, text = self.config, self.architecture.get_text_config()
        if len(self.tokenizer) > text.vocab_size and not config.model.resize_embeddings:
            raise UserError(
                f"the tokenizer has {len(self.tokenizer)} tokens, but the model's embeddings have "
                f"{text.vocab_size} rows; set model.resize_embeddings: true, or change model.tokenizer"
            )
        if (positions := self.position_limit) and config.data.seq_len > positions:
            raise UserError(
                f"data.seq_len is {config.data.seq_len}, but the model has only {positions} positions"
            )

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
        listed_ids: Any = self.source.generation_config().eos_token_id
        ids = np.ravel(self._config_stops if listed_ids is None else listed_ids).tolist()
        if listed_ids is None:
            # A config that was written for pretraining has its architecture's default there.
            ids = [each for each in ids if each in self.tokenizer.added_tokens_decoder]
        if not self.config.model.tokenizer:
            return [each for each in ids if each is not None]
        tokens = self.source_tokenizer.added_tokens_decoder if self.source_tokenizer else {}
        added = self.tokenizer.get_added_vocab()
        return [added[str(tokens[each])] for each in ids if each in tokens and str(tokens[each]) in added]

    def encoder(self, seq_len: int | None = None) -> ConversationEncoder:
        return ConversationEncoder(
            self.tokenizer, self.config.chat, seq_len or self.config.data.seq_len, self.images
        )

    @classmethod
    def beside(cls, main: "StartingModel", path: str, key: str) -> "StartingModel":
        """Another model that reads the same token ids. `key` names its setting, for errors."""
        changes = {"path": path, "from_scratch": False, "overrides": {}, "revision": None, "quantize": None}
        settings = main.config.model.model_copy(update=changes)
        config = main.config.model_copy(update={"model": settings, "images": type(main.config.images)()})
        with named_by(key):
            source, tokenizes = ModelSource(path, settings), main.tokenizer is not None
            other = cls(config, main.chat is not None, source, tokenizes, main._own_template, key)
        if tokenizes and (tokens := other._tokens_unlike(main.tokenizer.get_vocab())):
            raise UserError(
                f"{key}: {path} has another vocabulary than the model being trained, differing in "
                f"{listed([repr(token) for token in tokens])}; name a model with the same tokenizer"
            )
        return other

    def _tokens_unlike(self, vocabulary: dict[str, int]) -> list[str]:
        unlike = self.tokenizer.get_vocab().items() ^ vocabulary.items()
        if self.config.model.tokenizer and self.source_tokenizer:
            unlike |= self.source_tokenizer.get_vocab().items() - vocabulary.items()
        return list(dict.fromkeys(token for token, _ in sorted(unlike, key=lambda pair: pair[::-1])))

    def prepare_run(self, resumed: Checkpoint | None, length: int, scalar_head: bool) -> None:
        """Settle and announce what only training needs. `length` is that of its longest sequence."""
        if resumed and "config" not in resumed.state:  # Imported or averaged.
            resumed = None
        if resumed:
            self.follow(resumed)
        self._fit_positions(length, resumed)
        if self.config.model.quantize:
            self._check_quantization(scalar_head)
        if not self.config.lora.rank or scalar_head or self.has_new_tokens:
            return
        if tokens := self._untrained_tokens():
            self.has_new_tokens = resumed is None
            logger.warning(
                "The model has never been trained to write %s, which adapters alone can't teach it. %s",
                listed(tokens),
                "This run began with its output layer frozen and goes on so; a new run would train it."
                if resumed
                else "So the embeddings and the output layer train too.",
            )

    def follow(self, checkpoint: Checkpoint) -> None:
        """Take over what that checkpoint's run settled at its start."""
        saved, overrides = checkpoint.state["model"], self.config.model.overrides
        if (begun := architecture_as_begun(self.architecture, checkpoint.state)) is not self.architecture:
            self.architecture, self._processor_files, self.images = begun, {}, None
            self.image_refusal = "this run began on the model's text half; a new one takes them"
        before = saved.get("architecture", {})
        follow_trained_length(
            self.architecture.get_text_config(), before.get("text_config") or before, overrides
        )
        if before.get("tie_word_embeddings") and not (
            is_tied(self.architecture) or "tie_word_embeddings" in overrides
        ):
            set_tied(self.architecture, True)  # Merging the run's adapters may have untied them.
        if self.source.has_adapter_files and began_without_adapter(
            checkpoint.state, self.source.record()["fingerprint"]
        ):
            logger.warning(
                "This run began without the adapter in %s, and goes on so.", self.config.model.path
            )
            self.source = self.source.without_adapter()
        if "lora" in saved:
            model = self.construct(scalar_head="score.weight" in checkpoint.weight_shapes())
            embeddings = _name_of(model, model.get_input_embeddings())
            self.has_new_tokens |= embeddings in set(map(lora.name_in_base, checkpoint.weight_shapes()))
            self._earlier_adapters = checkpoint.model_files().get(ADAPTER_CONFIG)

    def _fit_positions(self, length: int, resumed: Checkpoint | None) -> None:
        text, key = self.architecture.get_text_config(), "max_position_embeddings"
        stated = getattr(text, key, None)
        if not stated or not getattr(text, "rope_parameters", None):
            return
        if resumed and not any(name.endswith(key) for name in flatten(self.config.model.overrides)):
            saved = resumed.state["model"].get("architecture", {})
            length = max(length, (saved.get("text_config") or saved).get(key) or 0)
        if length <= stated:
            return
        if raise_position_count(text, length):
            self.tokenizer.model_max_length = max(self.tokenizer.model_max_length, length)
            outcome = f"The saved model will state {length}."
        else:
            outcome = "It stays, as dynamic rotary scaling starts from it."
        logger.warning(
            "Sequences may have %d tokens, past the model's %s of %d. %s", length, key, stated, outcome
        )

    def _untrained_tokens(self) -> list[str]:
        """The tokens that end a turn or are in `chat.special_tokens`, and that were never a target."""
        if not (self.chat and self.source.has_weights):
            return []
        ends = self.chat.stop_token_ids
        ids = [each for each in ends if each != self.tokenizer.eos_token_id or each == ends[0]]
        ids += self.tokenizer.convert_tokens_to_ids(list(self.config.chat.special_tokens))
        model = self.construct(scalar_head=False)
        head = _name_of(model, model.get_output_embeddings())
        weight = next((tensor for name, tensor in self.source.read(model, [str(head)]) if name == head), None)
        untrained = [] if weight is None else lora.untrained_rows(weight, sorted(set(ids)))
        return list(self.tokenizer.convert_ids_to_tokens(untrained))

    def describe(self, scalar_head: bool) -> tuple[dict[str, Any], dict[str, bytes]]:
        """What a resume compares of the architecture, and the files of a Hugging Face folder."""
        model = self.construct(scalar_head)
        files = self._files(model, scalar_head)
        described = json.loads(model.config.to_json_string(use_diff=False))
        if self.config.lora.rank:
            files[ADAPTER_CONFIG] = self.add_adapters(model)
        return {
            k: v for k, v in described.items() if not (k.endswith(_INCIDENTAL) or is_dropout_key(k))
        }, files

    def _files(self, meta_model: PreTrainedModel, scalar_head: bool) -> dict[str, bytes]:
        files = {}
        if scalar_head:
            self.tokenizer.pad_token_id = meta_model.config.get_text_config().pad_token_id = self.padding_id
        else:
            generation = self.source.generation_config()
            if self.chat or self.config.model.tokenizer or generation.eos_token_id is None:
                generation.bos_token_id = self.tokenizer.bos_token_id
                stops = self.stop_token_ids
                generation.eos_token_id = stops[0] if len(stops) == 1 and not self.chat else stops or None
                generation.pad_token_id = self.padding_id
            # Or transformers would take the model config's ids instead.
            generation._from_model_config = False
            files["generation_config.json"] = generation.to_json_string().encode()
        config, whole = meta_model.config, self.architecture
        # Where only a decoder is built, the result still has the source's other parts.
        is_part = type(config) is not type(whole) or whole.is_encoder_decoder
        if is_part and self.source.has_weights and not (scalar_head or is_classifier(whole)):
            config = whole
        files["config.json"] = config.to_json_string().encode()
        return files | self.processor_files | tokenizer_files(self.tokenizer, config.model_type)

    @property
    def processor_files(self) -> dict[str, bytes]:
        """The image processor's files, as the run's result has them."""
        own = self.images.files if self.images else self._processor_files
        return {name: own[name] for name in PROCESSOR_FILES if name in own}

    @property
    def padding_id(self) -> int:
        return (
            self.tokenizer.eos_token_id
            if self.tokenizer.pad_token_id is None
            else self.tokenizer.pad_token_id
        )

    def construct(self, scalar_head: bool = False, dropout: bool = True) -> Any:
        """The architecture's own model, on the meta device."""
        return self._builder(scalar_head)(
            self.architecture if dropout else without_dropout(self.architecture)
        )

    def _builder(self, scalar_head: bool) -> Callable[[PreTrainedConfig], Any]:
        return partial(
            build_model, scalar_head=scalar_head, trust_remote_code=self.config.model.trust_remote_code
        )

    def token_tables(self, model: PreTrainedModel) -> list[nn.Module]:
        """The layers of one of its models that new tokens need to train."""
        ends = [layer for layer in (model.get_input_embeddings(), model.get_output_embeddings()) if layer]
        if not self._has_grown_further_tables:
            return ends
        tables = (each for each in text_backbone(model).modules() if isinstance(each, nn.Embedding))
        return [*ends, *(each for each in tables if each.num_embeddings == len(self.tokenizer))]

    def frozen_towers(self, model: PreTrainedModel) -> re.Pattern[str] | None:
        return frozen_towers(model, self.config.images.tower) if sees_images(self.architecture) else None

    def add_adapters(self, model: PreTrainedModel) -> bytes:
        return lora.add_adapters(model, self.config.lora, self.frozen_towers(model), self._earlier_adapters)

    def _path_of(self, scalar_head: bool, device: torch.device) -> ForwardPath:
        if scalar_head not in self._paths:
            self._paths[scalar_head] = choose_path(
                self.architecture, self._builder(scalar_head), device, self.config.model.fast_path
            )
        return self._paths[scalar_head]

    def forward_path(self, scalar_head: bool, device: torch.device) -> ForwardPath:
        """The fastest forward pass that agrees with the architecture's own."""
        self.check_path_with_images(device)
        return self._path_of(scalar_head, device)

    def quantized_names(self, model: PreTrainedModel) -> list[str]:
        """The weights to keep in 4 bits. A reference is quantized like its policy, so both start equal."""
        if not self.config.model.quantize:
            return []
        has_adapters = any(lora.is_adapter(name) for name, _ in model.named_parameters())
        names = [name for name, fits in quantizable(model).items() if fits]
        return [name for name in names if not (has_adapters and model.get_parameter(name).requires_grad)]

    def _check_quantization(self, scalar_head: bool) -> None:
        load_bitsandbytes()
        weights = quantizable(self.construct(scalar_head))
        if not any(weights.values()):
            raise UserError(f"model.quantize: no matrix in the blocks has rows that divide by {BLOCK}")
        if unfit := [name for name, fits in weights.items() if not fits]:
            logger.warning("Not quantized, as their rows don't divide by %d: %s", BLOCK, listed(unfit))


@contextmanager
def named_by(key: str) -> Iterator[None]:
    """Errors about a model then name that setting, and not `model.path`."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{key}: {str(error).removeprefix('model.path: ')}") from None


def _name_of(model: PreTrainedModel, layer: Any) -> str | None:
    """The name of the layer's weight. A tied weight goes by its first."""
    weight = getattr(layer, "weight", None)
    return next((name for name, parameter in model.named_parameters() if parameter is weight), None)
