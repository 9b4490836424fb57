"""A run's tokenizer, architecture and starting weights, from which each stage builds its models."""

import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from megatrain.checkpoint.adapters import ADAPTER_CONFIG
from megatrain.checkpoint.model_source import ModelSource
from megatrain.config.schema import Config, LoraConfig
from megatrain.data.chat.encoder import ChatSetup, ConversationEncoder, prepare_chat_tokenizer
from megatrain.data.tokenizer.loading import load_tokenizer, tokenizer_files, tokenizer_fingerprint
from megatrain.errors import UserError, listed
from megatrain.models import lora
from megatrain.models.hf.architecture import (
    build_model,
    find_blocks,
    initial_weights,
    is_dropout_key,
    load_architecture,
    text_backbone,
    without_dropout,
)
from megatrain.models.hf.path_check import choose_path
from megatrain.models.language_model import ForwardPath, LanguageModel
from megatrain.models.spec import ModelSpec
from megatrain.training.runtime import Runtime
from megatrain.training.task import Identity

# Keys of a model config that a resume may change, since the weights mean the same without them.
_INCIDENTAL = (
    "transformers_version",
    "_name_or_path",
    "dtype",
    "use_cache",
    "router_aux_loss_coef",
    "_token_id",
)


@dataclass(frozen=True)
class BuiltModel:
    """A model's forward pass, and the spec from which an engine gives it weights."""

    forward: LanguageModel
    spec: ModelSpec


class StartingModel:
    """Making one loads no weights."""

    def __init__(self, config: Config, chat: bool, source: ModelSource | None = None) -> None:
        self._config, settings = config, config.model
        self.source = source or ModelSource.for_run(config)
        self.architecture = load_architecture(self.source.location, settings)
        self.tokenizer = load_tokenizer(
            settings.tokenizer or self.source.location,
            None if settings.tokenizer else settings.revision,
            settings.trust_remote_code,
        )
        self._check_fit()
        self.chat: ChatSetup | None = prepare_chat_tokenizer(self.tokenizer, config.chat) if chat else None
        text = self.architecture.get_text_config()
        self.has_new_tokens = len(self.tokenizer) > text.vocab_size or bool(
            self.chat and self.chat.new_token_ids
        )
        text.vocab_size = max(text.vocab_size, len(self.tokenizer))
        if settings.tokenizer:
            text.bos_token_id, text.eos_token_id = self.tokenizer.bos_token_id, self.tokenizer.eos_token_id
            text.pad_token_id = None
        self._paths: dict[bool, ForwardPath] = {}

    def _check_fit(self) -> None:
        config, text = self._config, self.architecture.get_text_config()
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

    def encoder(self, seq_len: int | None = None) -> ConversationEncoder:
        return ConversationEncoder(self.tokenizer, self._config.chat, seq_len or self._config.data.seq_len)

    def identify(
        self, runtime: Runtime, stage: str, scalar_head: bool = False, reference: bool = False
    ) -> Identity:
        """Collective. With `reference`, the stage keeps a frozen copy of the starting weights."""
        config, ranks = self._config, runtime.mesh.world
        meta_model = self._skeleton(self.architecture, scalar_head)
        files = self._files(meta_model, scalar_head)
        described = json.loads(meta_model.config.to_json_string(use_diff=False))
        model: dict[str, Any] = {
            "stage": stage,
            "architecture": {
                key: value
                for key, value in described.items()
                if not (key.endswith(_INCIDENTAL) or is_dropout_key(key))
            },
        }
        base = None
        if config.lora.rank or reference:
            if runtime.folder:
                self.source = self.source.kept_in(runtime.folder.path / "base", ranks)
            with ranks.together():
                base = self.source.record()
            model["frozen weights"] = (
                base["fingerprint"] if self.source.has_weights else f"seed {config.seed}"
            )
        if config.lora.rank:
            if not self.source.has_weights:
                raise UserError(
                    "lora.rank: adapters need trained weights to adapt, and model.path gives none"
                )
            files[ADAPTER_CONFIG] = lora.add_adapters(meta_model, config.lora)
            model["lora"] = config.lora.model_dump(mode="json", exclude={"dropout"})
        data = {
            "tokenizer": tokenizer_fingerprint(self.tokenizer),
            **(self.chat.fingerprint if self.chat else {}),
        }
        return Identity(model, data, files, base if config.lora.rank else None)

    def _files(self, meta_model: PreTrainedModel, scalar_head: bool) -> dict[str, bytes]:
        files = {}
        if scalar_head:
            self.tokenizer.pad_token_id = meta_model.config.get_text_config().pad_token_id = self.padding_id
        else:
            generation = self.source.generation_config()
            if self.chat or self._config.model.tokenizer or generation.eos_token_id is None:
                generation.bos_token_id = self.tokenizer.bos_token_id
                generation.eos_token_id = (
                    self.chat.stop_token_ids if self.chat else self.tokenizer.eos_token_id
                )
                generation.pad_token_id = self.padding_id
            # Or transformers would take the model config's ids instead.
            generation._from_model_config = False
            files["generation_config.json"] = generation.to_json_string().encode()
        files["config.json"] = meta_model.config.to_json_string().encode()
        return files | tokenizer_files(self.tokenizer, meta_model.config.model_type)

    @property
    def padding_id(self) -> int:
        return (
            self.tokenizer.eos_token_id
            if self.tokenizer.pad_token_id is None
            else self.tokenizer.pad_token_id
        )

    def build(
        self, runtime: Runtime, scalar_head: bool = False, dropout: bool = True, adapters: bool = True
    ) -> BuiltModel:
        """A new model with the starting weights; with LoRA if the run has it, unless `adapters` is off."""
        architecture = self.architecture if dropout else without_dropout(self.architecture)
        construct = partial(self._skeleton, scalar_head=scalar_head)
        device = runtime.mesh.device
        if scalar_head not in self._paths:
            self._paths[scalar_head] = choose_path(
                architecture, construct, device, self._config.model.fast_path
            )
        model = construct(architecture)
        choose_trained(
            model, self._config.lora if adapters and self._config.lora.rank else None, self.has_new_tokens
        )
        forward = LanguageModel(model, self._paths[scalar_head])
        shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
        weights = partial(self._weights, partial(construct, architecture), shapes, device)
        spec = ModelSpec(model, find_blocks(text_backbone(model)), weights, shapes_vary=bool(self.chat))
        forward.compiled = runtime.compiles(spec)
        return BuiltModel(forward, spec)

    def _skeleton(self, architecture: PreTrainedConfig, scalar_head: bool) -> PreTrainedModel:
        return build_model(architecture, scalar_head, self._config.model.trust_remote_code)

    def _weights(
        self, construct: Any, shapes: dict[str, torch.Size], device: torch.device, names: Collection[str]
    ) -> Iterator[tuple[str, torch.Tensor]]:
        seed, meta_model = self._config.seed, construct()
        yield from (
            (name, lora.initial_adapter(name, shapes[name], seed)) for name in names if lora.is_adapter(name)
        )
        wanted = {lora.name_in_base(name): name for name in names if not lora.is_adapter(name)}
        if self.source.has_weights:
            for plain, tensor in self.source.read(meta_model):
                if name := wanted.pop(plain, None):
                    yield name, self._fitted(plain, tensor, shapes.get(name, tensor.shape))
            if missing := [
                plain for plain, name in wanted.items() if name in shapes and not plain.startswith("score.")
            ]:
                raise UserError(f"model.path: {self._config.model.path} has no weights for {listed(missing)}")
        yield from (
            (wanted[plain], tensor) for plain, tensor in initial_weights(meta_model, wanted, seed, device)
        )

    def _fitted(self, name: str, tensor: torch.Tensor, shape: torch.Size) -> torch.Tensor:
        if tensor.shape == shape:
            return tensor
        vocabulary = self.architecture.get_text_config().vocab_size
        if tensor.shape[1:] != shape[1:] or not len(tensor) < shape[0] == vocabulary:
            raise UserError(
                f"model.path: {name} is {list(tensor.shape)} there, but the config needs {list(shape)}; "
                "check model.overrides, or set model.from_scratch"
            )
        # New tokens start at the mean, which leaves the other tokens' probabilities almost as they were.
        mean = tensor.float().mean(0, keepdim=True).to(tensor.dtype)
        return torch.cat([tensor, mean.expand(vocabulary - len(tensor), *shape[1:])])


def choose_trained(model: PreTrainedModel, adapters: LoraConfig | None, has_new_tokens: bool) -> None:
    embeddings = [layer for layer in (model.get_input_embeddings(), model.get_output_embeddings()) if layer]
    trained = [model.score] if hasattr(model, "score") else []
    if adapters:
        lora.add_adapters(model, adapters)
        trained += embeddings if has_new_tokens else []
    elif text_backbone(model) is not model.base_model:
        model.requires_grad_(False)  # Text gives the other towers no gradient, only weight decay.
        trained += [text_backbone(model), *embeddings]
    for module in trained:
        module.requires_grad_(True)
