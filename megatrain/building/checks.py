"""What a starting model is refused for. A run that has begun goes on, so most are for its first launch."""

import inspect
import json
import logging
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from megatrain.building.start import StartingModel
from megatrain.building.vocabulary import tokens_read_otherwise
from megatrain.config.stages import STAGES, Stage
from megatrain.errors import UserError, listed
from megatrain.kernels.nf4 import BLOCK, load_bitsandbytes
from megatrain.models.hf.experts import find_mixtures
from megatrain.models.hf.packed_layers import prepare_for_packing
from megatrain.models.hf.rotary import is_rotary_key
from megatrain.models.quantization import quantizable

logger = logging.getLogger(__name__)

# Configs, tokenizers, notes, code and data. Any other file may hold weights in a form that we don't read.
_NOT_WEIGHTS = {
    *(".json", ".yaml", ".yml", ".toml", ".jinja", ".model", ".tiktoken", ".vocab", ".bpe", ".codes", ".spm"),
    *("", ".md", ".txt", ".rst", ".pdf", ".png", ".jpg", ".log", ".py", ".sh", ".ipynb"),
    *(".jsonl", ".csv", ".tsv", ".parquet", ".arrow"),
}
_SET_BY_THE_RUN = {
    "model_type": "name a model of that type in model.path",
    "architectures": "the stage decides the model's head",
    "dtype": "set precision instead",
}


def require_weights(start: StartingModel, trained_in: Stage | None = None) -> None:
    """Only a model that trains may be random: by `model.from_scratch`, or in pretraining from a config."""
    settings = start.config.model
    if (trained_in and settings.from_scratch) or start.source.has_weights:
        return
    advice = "name a trained model" + (", or set model.from_scratch: true" if trained_in else "")
    if unread := sorted(_possible_weights(Path(os.path.expanduser(str(settings.path))))):
        raise UserError(
            f"{start.key}: {settings.path} has no weights that can be read, but it has {listed(unread)}; "
            f"save the model there with save_pretrained, or {advice}"
        )
    if trained_in is not STAGES["pretrain"]:
        raise UserError(f"{start.key}: {settings.path} has no weights; {advice}")


def require_trained_tokens(start: StartingModel, is_resumed: bool) -> None:
    """A policy or a teacher makes its own targets, so it must know its template, unless the user chose it."""
    if not start.has_new_tokens:
        return
    chat, fault = start.config.chat, f"{start.key}: the model was never trained on some of the rows' tokens"
    if start.chat and start.chat.new_token_ids and not (chat.template or chat.special_tokens or is_resumed):
        raise UserError(
            f"{fault}, since it has no chat template, so its replies wouldn't end. Run sft on it first, or "
            "set chat.plain_text; chat.template: chatml goes on all the same"
        )
    logger.warning("%s, so its replies may not end. Running sft on it first would teach them.", fault)


def _possible_weights(folder: Path) -> Iterator[str]:
    for path in folder.glob("[!.]*"):
        if path.is_dir():  # Such as Meta's `original/`, or a trainer's `checkpoint-500/`.
            inner = (each for kind in ("safetensors", "pth", "pt", "gguf") for each in path.glob(f"*.{kind}"))
            yield from (str(each.relative_to(folder)) for each in (*inner, *path.glob("pytorch_model*")))
        elif path.suffix.lower() not in _NOT_WEIGHTS or path.name.endswith(".index.json"):
            yield path.name


def require_experts(starts: Sequence[StartingModel]) -> None:
    """One of a run's models must have experts to share out. A dense one stays whole on those ranks."""
    models = [start.construct() for start in starts]
    for model in models:  # Only then does Llama 4 route as other mixtures do.
        prepare_for_packing(model)
    if not any(mixture.router is not None for model in models for mixture in find_mixtures(model)):
        raise UserError(f"parallel.expert: {type(models[0]).__name__} has no routed experts to share out")


def require_quantizable(start: StartingModel, scalar_head: bool) -> None:
    load_bitsandbytes()
    weights = quantizable(start.construct(scalar_head))
    if not any(weights.values()):
        raise UserError(f"model.quantize: no matrix in the blocks has rows that divide by {BLOCK}")
    if unfit := [name for name, fits in weights.items() if not fits]:
        logger.warning("Not quantized, as their rows don't divide by %d: %s", BLOCK, listed(unfit))


def require_fitting_settings(start: StartingModel, scalar_head: bool = False) -> None:
    """The tokenizer must mean by each id what the weights do, and each override must change the model."""
    settings = start.config.model
    own = start.source.unchanged_tokenizer if settings.tokenizer and start.source.has_weights else None
    if own and (tokens := tokens_read_otherwise(own, start.tokenizer)):
        raise UserError(
            f"model.tokenizer: {settings.tokenizer} gives other ids than the model was trained with to "
            f"{listed([repr(token) for token in tokens], 6)}; use a tokenizer that only adds tokens to "
            "the model's, or set model.from_scratch: true"
        )
    require_effective_overrides(start, scalar_head)


def require_effective_overrides(start: StartingModel, scalar_head: bool = False) -> None:
    if overrides := start.config.model.overrides:
        model = start.construct(scalar_head)
        stored = start.source.stored_architecture()
        for key, advice in _without_effect(overrides, stored, start.architecture, model):
            raise UserError(f"model.overrides: {key} has no effect on a {type(model).__name__}; {advice}")


def _without_effect(
    overrides: Mapping[str, Any], stored: PreTrainedConfig, changed: PreTrainedConfig, model: Any
) -> Iterator[tuple[str, str]]:
    """Each such key with advice. `stored` and `changed` are a config before and after the overrides."""
    before, after = _values(stored), _values(changed)
    if type(model.config) is type(changed):
        after |= {key: _values(model.config)[key] for key in _SET_BY_THE_RUN}
    for given, wanted in overrides.items():
        key = stored.attribute_map.get(given, given)
        if isinstance(part := getattr(stored, key, None), PreTrainedConfig) and isinstance(wanted, dict):
            inner = _without_effect(wanted, part, getattr(changed, key), model)
            yield from ((f"{given}.{name}", advice) for name, advice in inner)
        elif key not in after or wanted is None or is_rotary_key(key):
            continue  # Those that the config lacks were moved to its text half, or already refused.
        elif after[key] != wanted and key in _SET_BY_THE_RUN:
            yield given, _SET_BY_THE_RUN[key]
        elif after[key] != wanted and key.endswith("_token_id"):
            yield given, "model.tokenizer decides it"
        elif after[key] != wanted and after[key] == before.get(key):
            yield given, f"its config sets that to {json.dumps(after[key])} again, from its other keys"
        elif wanted == before.get(key):
            continue
        elif not hasattr(type(stored), key) and not _is_read(key, stored, model):
            in_text = stored.get_text_config() is not stored and hasattr(stored.get_text_config(), key)
            yield given, f"set text_config.{key}" if in_text else "its code doesn't read that key"
        elif key != "num_hidden_layers":
            for name in _lists_that_follow(key, wanted, stored):
                if name not in overrides:
                    yield given, f"its config lists {name}, so give that too, or set it to null to derive it"


def _values(config: PreTrainedConfig) -> dict[str, Any]:
    return dict(json.loads(config.to_json_string(use_diff=False)))


def _is_read(key: str, config: PreTrainedConfig, model: Any) -> bool:
    """Config files keep keys that their class doesn't declare. Only the model's own code could read one."""
    if config.get_text_config() is not config and hasattr(config.get_text_config(), key):
        return False
    with suppress(OSError, TypeError):
        return any(key in inspect.getsource(sys.modules[type(each).__module__]) for each in (config, model))
    return True


def _lists_that_follow(key: str, value: Any, stored: PreTrainedConfig) -> Iterator[str]:
    """The lists, one entry a layer, that the config would derive from the key if it didn't state them."""
    values, layers = stored.to_dict(), getattr(stored, "num_hidden_layers", None)
    for name in [name for name, each in values.items() if isinstance(each, list) and len(each) == layers]:
        rest = {other: each for other, each in values.items() if other != name}
        with suppress(Exception):  # Each architecture's validation raises in its own way.
            old, new = (getattr(type(stored).from_dict(rest | more), name) for more in ({}, {key: value}))
            if old != new != values[name]:
                yield name
