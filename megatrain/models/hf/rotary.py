"""Rotary positions in a model's config: their older spellings, and the longest sequence that it states."""

import copy
from typing import Any

from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from megatrain.config.loading import flatten, merge
from megatrain.errors import UserError

_SCALING_KEYS = {
    *("rope_type", "type", "factor", "original_max_position_embeddings", "attention_factor"),
    *("beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    *("low_freq_factor", "high_freq_factor", "short_factor", "long_factor"),
}
_MARK = 0.4375
_ORIGINAL = "original_max_position_embeddings"


def is_rotary_key(key: str) -> bool:
    return "rope" in key.replace(".", "_").split("_") or "rotary" in key


def with_rotary_changes(config: PreTrainedConfig, changes: dict[str, Any]) -> dict[str, Any]:
    """The config's whole `rope_parameters` after those of the changes that concern it, in any spelling.

    It takes them out of `changes`.
    """
    parameters = copy.deepcopy(config.rope_parameters)
    kinds = config.nested_rope_parameter_keys(parameters)
    for key in [key for key in changes if is_rotary_key(key)]:
        if key in ("rope_parameters", "rope_scaling"):
            given = changes.pop(key) or {"rope_type": "default"}
            if not isinstance(given, dict):
                raise UserError(f"model.overrides: {key} takes a mapping, such as {{type: yarn, factor: 4}}")
            by_kind = {kind: given[kind] for kind in kinds if kind in given}
            if shared := {name: value for name, value in given.items() if name not in kinds}:
                probe = {"rope_scaling": {"rope_type": "linear", "factor": 1 + _MARK}}
                for kind, _ in _places(config, probe, 1 + _MARK) if kinds else [("", "")]:
                    by_kind[kind] = shared | by_kind.get(kind, {})
            for kind, each in by_kind.items():
                _rescale(parameters[kind] if kind else parameters, each, replaces=key == "rope_scaling")
                _keep_trained_length(parameters[kind] if kind else parameters, config)
        elif places := _places(config, {key: _MARK}, _MARK):
            for kind, name in places:
                (parameters[kind] if kind else parameters)[name] = changes[key]
            if not hasattr(config, key):
                del changes[key]
    return dict(parameters)


def _places(config: PreTrainedConfig, older: dict[str, Any], mark: float) -> list[tuple[str, str]]:
    """The kind of layer, if any, and the key under which the architecture puts an older file's value."""
    values = {key: value for key, value in config.to_dict().items() if key != "rope_parameters"}
    try:
        found = flatten(type(config).from_dict(merge(values, older)).rope_parameters)
    except Exception:  # Each architecture's validation raises in its own way.
        found = {}
    places = [(key.rpartition(".")[0], key.rpartition(".")[2]) for key in found if found[key] == mark]
    key = next(iter(older))
    if not places and key in config.rope_parameters:
        return [("", key)]
    if not places and key == "rope_scaling":
        raise UserError(
            f"model.overrides: a {config.model_type} model has rotary settings for each kind of layer; "
            f"put yours under rope_parameters.{next(iter(config.rope_parameters))} or its like"
        )
    return places


def _rescale(parameters: dict[str, Any], given: dict[str, Any], replaces: bool) -> None:
    current = parameters.get("rope_type", "default")
    kind = given.get("rope_type", given.get("type", current))
    if given.get("type", kind) != kind:
        raise UserError("model.overrides: the rotary type and rope_type differ; give one of them")
    if kind not in (known := ["default", *ROPE_INIT_FUNCTIONS]) and kind != current:
        raise UserError(f"model.overrides: there is no rope_type {kind!r}; choose from {', '.join(known)}")
    if kind == "default" and (idle := given.keys() & _SCALING_KEYS - {"rope_type", "type"}):
        raise UserError(f"model.overrides: the rotary {min(idle)} does nothing without a rope_type; name one")
    if kind != current:
        for key in _SCALING_KEYS if replaces or kind == "default" else ["type"]:
            parameters.pop(key, None)
    parameters.update({key: value for key, value in given.items() if key != "type"}, rope_type=kind)


def _keep_trained_length(parameters: dict[str, Any], config: PreTrainedConfig) -> None:
    """`transformers` would take `max_position_embeddings`, which an override may have raised."""
    if parameters["rope_type"] in ("yarn", "longrope", "llama3"):
        parameters.setdefault(_ORIGINAL, config.max_position_embeddings)


def follow_trained_length(text: PreTrainedConfig, saved: dict[str, Any], overrides: dict[str, Any]) -> None:
    """Take the original length from a checkpoint's config, unless the overrides state it."""
    parameters, before = getattr(text, "rope_parameters", None), saved.get("rope_parameters")
    if not (parameters and before) or any(key.endswith(_ORIGINAL) for key in flatten(overrides)):
        return
    kinds = text.nested_rope_parameter_keys(parameters)
    for now, then in [(parameters[kind], before.get(kind)) for kind in kinds] or [(parameters, before)]:
        if now and _ORIGINAL in now:
            now[_ORIGINAL] = (then or {}).get(_ORIGINAL) or saved.get(
                "max_position_embeddings", now[_ORIGINAL]
            )


def raise_position_count(text: PreTrainedConfig, positions: int) -> bool:
    """Set `max_position_embeddings` and keep what the model computes. False where that can't be done."""
    parameters = text.rope_parameters
    kinds = text.nested_rope_parameter_keys(parameters)
    scalings = [each for each in [parameters[kind] for kind in kinds] or [parameters] if each]
    if any(each.get("rope_type") == "dynamic" for each in scalings):
        return False
    for each in scalings:
        if each.get("rope_type") in ("yarn", "longrope") and each.get("factor") is None:
            each["factor"] = text.max_position_embeddings / each[_ORIGINAL]
    text.max_position_embeddings = positions
    return True
