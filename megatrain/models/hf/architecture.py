"""`transformers` architectures: their configs, meta models, blocks and initial weights."""

import copy
import difflib
import os
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassFieldValidationError
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    PreTrainedConfig,
    PreTrainedModel,
)

from megatrain.config.loading import merge
from megatrain.errors import UserError
from megatrain.models.hf.rotary import is_rotary_key, with_rotary_changes
from megatrain.models.spec import build_on_meta, draw_initial_value

_DROPOUT_KEYS = ("dropout", "pdrop", "layerdrop", "jitter_noise")
_INCIDENTAL_KEYS = (
    *("transformers_version", "_name_or_path", "dtype", "use_cache", "router_aux_loss_coef", "_token_id"),
)
# These also have a class for their text half, which is all that trains of the other models that have one.
_WHOLE_OR_HALF = ("qwen3_5", "qwen3_5_moe")


def read_architecture(source: str, revision: str | None, trust_remote_code: bool) -> PreTrainedConfig:
    try:
        return AutoConfig.from_pretrained(source, revision=revision, trust_remote_code=trust_remote_code)
    except (OSError, ValueError) as error:
        raise UserError(f"model.path: can't load a model config from {source}: {error}") from None


def with_overrides(config: PreTrainedConfig, overrides: dict[str, Any]) -> PreTrainedConfig:
    """The config is rebuilt and not patched, so that what the constructor derives follows the new values."""
    if not overrides:
        return config
    values = _changed_values(config, overrides)
    try:
        return type(config).from_dict(values)
    except Exception as error:
        raise UserError(f"model.overrides: {error}") from None


def _changed_values(config: PreTrainedConfig, overrides: dict[str, Any]) -> dict[str, Any]:
    values = config.to_dict()
    changes = {config.attribute_map.get(key, key): value for key, value in overrides.items()}
    text = config.get_text_config()
    if part := next((key for key in config.sub_configs if getattr(config, key, None) is text), None):
        positional = [key for key in changes if is_rotary_key(key) or key == "max_position_embeddings"]
        inner = {key: changes.pop(key) for key in positional if key not in values}
        values[part] = _changed_values(text, inner | (changes.pop(part, None) or {}))
    if values.get("rope_parameters"):
        values["rope_parameters"] = with_rotary_changes(config, changes)
    for key in changes.keys() - values.keys():
        nearest = difflib.get_close_matches(key, values, n=1)
        hint = f"; did you mean {nearest[0]}?" if nearest else ""
        raise UserError(f"model.overrides: a {config.model_type} config has no key {key}{hint}")
    if values.get("layer_types") and "num_hidden_layers" in changes:
        kinds = values["layer_types"]
        values["layer_types"] = [kinds[index % len(kinds)] for index in range(changes["num_hidden_layers"])]
    return merge(values, changes)


def is_tied(config: PreTrainedConfig) -> bool:
    return any(getattr(each, "tie_word_embeddings", False) for each in (config, config.get_text_config()))


def set_tied(config: PreTrainedConfig, tied: bool) -> None:
    for each in (config, config.get_text_config()):
        if hasattr(each, "tie_word_embeddings"):
            each.tie_word_embeddings = tied


def adopt_special_tokens(config: PreTrainedConfig, tokenizer: Any, trust_remote_code: bool = False) -> None:
    """Take another tokenizer's ids. The old padding id goes, or the token that has it would never train."""
    text = config.get_text_config()
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    if not _computes_with_padding_id(build_model(config, trust_remote_code=trust_remote_code)):
        ids["pad_token_id"] = None
    for key, value in ids.items():
        try:
            setattr(text, key, value)
        except StrictDataclassFieldValidationError:  # This config must have one.
            own = getattr(tokenizer, key)
            setattr(text, key, tokenizer.eos_token_id if own is None else own)


def _computes_with_padding_id(model: PreTrainedModel) -> bool:
    """RoBERTa counts positions from it, XLM finds lengths by it, and Gemma 4 puts it in place of images."""
    others = [module for module in model.modules() if module is not model.get_input_embeddings()]
    return (
        any(isinstance(each, nn.Embedding) and each.padding_idx is not None for each in others)
        or any(hasattr(each, "create_position_ids_from_input_ids") for each in others)
        or model.config.model_type in ("xlm", "gemma4_unified")
    )


def layer_configs(config: PreTrainedConfig) -> list[tuple[str, PreTrainedConfig]]:
    """Each layer's kind, and its config: in Gemma 4, for one, the heads differ from layer to layer."""
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return [
        (kind, config.per_layer_config[index] if config.is_heterogeneous else config)
        for index, kind in enumerate(kinds)
    ]


def without_dropout(config: PreTrainedConfig) -> PreTrainedConfig:
    config = copy.deepcopy(config)
    text_config = config.get_text_config()
    for key, value in text_config.to_dict().items():
        if is_dropout_key(key) and isinstance(value, float):
            setattr(text_config, key, 0.0)
    return config


def is_incidental_key(key: str) -> bool:
    """Whether the weights mean the same whatever a config says under that key."""
    return key.endswith(_INCIDENTAL_KEYS) or is_dropout_key(key)


def is_dropout_key(key: str) -> bool:
    return any(word in key for word in _DROPOUT_KEYS)


def sees_images(config: PreTrainedConfig) -> bool:
    """Whether it is built whole, as a decoder that reads images' features in place of some tokens."""
    kind, wholes = type(config), MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if getattr(config, "image_token_id", None) is None or config.is_encoder_decoder or kind not in wholes:
        return False
    return (
        config.model_type in _WHOLE_OR_HALF
        or MODEL_FOR_CAUSAL_LM_MAPPING.get(kind, wholes[kind]) is wholes[kind]
    )


def has_text_half(config: PreTrainedConfig) -> bool:
    return config.model_type in _WHOLE_OR_HALF


def build_model(
    config: PreTrainedConfig, scalar_head: bool = False, trust_remote_code: bool = False, labels: int = 1
) -> Any:
    """The causal LM on the meta device, or its twin that gives one score per token."""
    config = copy.deepcopy(config)
    factory = AutoModelForImageTextToText if sees_images(config) else AutoModelForCausalLM
    if scalar_head:
        factory, config.num_labels = AutoModelForSequenceClassification, labels
    try:
        model = build_on_meta(
            lambda: factory.from_config(config, dtype=torch.float32, trust_remote_code=trust_remote_code)
        )
    except ValueError as error:
        raise UserError(f"model.path: can't build this {config.model_type} model: {error}"[:400]) from None
    model.config.architectures = [type(model).__name__]
    return model


def empty_model(
    source: str | os.PathLike[str], revision: str | None = None, trust_remote_code: bool = False
) -> Any:
    """The model that a folder's config describes, on the meta device."""
    return meta_model_of(read_architecture(os.fspath(source), revision, trust_remote_code), trust_remote_code)


def meta_model_of(config: PreTrainedConfig, trust_remote_code: bool) -> Any:
    return build_model(config, is_classifier(config), trust_remote_code, config.num_labels)


def is_classifier(config: PreTrainedConfig) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in config.architectures or ())


def base_model(model: PreTrainedModel) -> nn.Module:
    """All but the output layer. Llama 4's `base_model_prefix` names an attribute that it doesn't have."""
    return getattr(model, "model", model) if model.base_model is model else model.base_model


def text_backbone(model: PreTrainedModel) -> nn.Module:
    """The decoder alone, where the model also has towers for images or sound."""
    return base_model(model) if model.config.get_text_config() is model.config else model.get_decoder()


def untied_tables(model: Any) -> list[nn.Module]:
    """The embeddings and the output layer, without their adapters; or neither, if one shares a weight."""
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    tables = [getattr(each, "base_layer", each) for each in ends if each is not None]
    uses = Counter(each for _, each in model.named_parameters(remove_duplicate=False))
    return tables if [uses[each.weight] for each in tables] == [1, 1] else []


def find_blocks(module: nn.Module) -> list[nn.Module]:
    """The members of the largest list of layers, but for those that share a parameter with something else."""
    lists = [child for child in module.modules() if isinstance(child, nn.ModuleList)]
    largest = max(
        lists, key=lambda layers: sum(p.numel() for p in layers.parameters()), default=nn.ModuleList()
    )
    uses = Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))
    return [block for block in largest if all(uses[id(parameter)] == 1 for parameter in block.parameters())]


def initial_weights(
    meta_model: PreTrainedModel, names: Collection[str], seed: int, device: torch.device
) -> Iterator[tuple[str, torch.Tensor]]:
    def initialize(path: str) -> None:
        parts = path.split(".") if path else []
        ancestors = [meta_model.get_submodule(".".join(parts[:depth])) for depth in range(len(parts), -1, -1)]
        nearest_model: Any = next(module for module in ancestors if isinstance(module, PreTrainedModel))
        if parts[:1] == ["mtp"] and meta_model.config.get_text_config() is not meta_model.config:
            nearest_model = text_backbone(meta_model)  # Prediction layers are built from its config.
        nearest_model._init_weights(ancestors[0])

    for name, _ in list(meta_model.named_parameters()):
        if name in names:
            yield name, draw_initial_value(meta_model, name, seed, device, initialize)
