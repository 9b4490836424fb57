"""A stage's configuration: its defaults, then its demo's, then a ds_config's, then the user's."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from megatrain.config.ds_config import load_ds_config, reconcile
from megatrain.config.loading import Settings, build_config, flatten, merge, nest, read_settings
from megatrain.config.optimizers import takes
from megatrain.config.schema import Config
from megatrain.config.stages import stage_named
from megatrain.errors import UserError

_LENGTHS = ("train.max_steps", "train.epochs", "train.max_tokens")
_LORA_RATE_FACTOR = 10
_SIMPO_BETA = 2.0


@dataclass(frozen=True)
class Request:
    stage: str
    config: Config
    explicit: Settings
    is_demo: bool


def read_request(stage: str, arguments: Sequence[str]) -> Request:
    """From a command line. With no config, model or data, it asks for the stage's demo."""
    explicit = read_settings(arguments)
    has_file = any(word.partition("=")[0] == "--config" for word in arguments)
    is_demo = not has_file and not any(
        key.startswith(("model.path", "data.train")) for key in flatten(explicit)
    )
    return Request(stage, resolve_config(stage, explicit, is_demo), explicit, is_demo)


def resolve_config(stage: str, explicit: Settings, is_demo: bool = False, ranks: int | None = None) -> Config:
    given = flatten(explicit)
    defaults = _defaults(stage, given) | (_demo_defaults(stage, given) if is_demo else {})
    config = layered_config(defaults, explicit, ranks)
    _check(stage, config)
    return config


def layered_config(defaults: dict[str, Any], explicit: Settings, ranks: int | None = None) -> Config:
    """The defaults, by dotted key; then what a ds_config implies; then the user's settings."""
    config = build_config(nest(defaults), explicit)
    if config.ds_config:
        if config.engine != "deepspeed":
            raise UserError("ds_config is for engine: deepspeed, but engine is fsdp; remove one of them")
        ranks = ranks or int(os.environ.get("WORLD_SIZE", 1))
        implied = reconcile(load_ds_config(config.ds_config), nest(defaults), explicit, ranks)
        config = build_config(nest(defaults), merge(explicit, implied))
    usual = build_config(nest(defaults)).optim
    for key in ("betas", "eps"):
        if not takes(config.optim.name, key) and getattr(config.optim, key) != getattr(usual, key):
            raise UserError(f"optim.{key} doesn't apply to {config.optim.name}; see optim.options")
    return config


def _defaults(stage: str, given: dict[str, Any]) -> dict[str, Any]:
    defaults = {"output_dir": f"runs/{stage}", **stage_named(stage).defaults}
    if given.get("lora.rank") and "optim.lr" in defaults:
        defaults["optim.lr"] = float(f"{defaults['optim.lr'] * _LORA_RATE_FACTOR:g}")
    if given.get("dpo.loss") == "simpo":
        defaults["dpo.beta"] = _SIMPO_BETA
    return defaults


def _demo_defaults(stage: str, given: dict[str, Any]) -> dict[str, Any]:
    described, engine = stage_named(stage), given.get("engine", "fsdp")
    demo = {"output_dir": f"runs/{stage}-{engine}", **described.demo}
    if described.demo_starts_from:
        demo["model.path"] = f"runs/{described.demo_starts_from}-{engine}"
    has_length = any(given.get(key) for key in _LENGTHS)
    return {key: value for key, value in demo.items() if not (has_length and key in _LENGTHS)}


def _check(stage: str, config: Config) -> None:
    if not config.data.train:
        raise UserError("data.train is not set; give a file, a folder, a glob, a URL or hf://name")
    values, plain = (flatten(each.model_dump(mode="json")) for each in (config, Config()))
    for key, reason in stage_named(stage).refused.items():
        if values.get(key) != plain.get(key):
            raise UserError(f"{key} doesn't apply to {stage}: {reason}")
    if not config.lora.rank and config.lora != Config().lora:
        raise UserError(
            "lora.rank is not set, so the other lora keys would do nothing; set it, to 16 for example"
        )
