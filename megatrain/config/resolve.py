"""A stage's configuration: its defaults, then its demo's, then a ds_config's, then the user's."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from megatrain.config.ds_config import load_ds_config, reconcile
from megatrain.config.loading import Settings, build_config, flatten, merge, nest, read_mapping, read_settings
from megatrain.config.optimizers import takes
from megatrain.config.schema import Config
from megatrain.config.stages import CUSTOM, Stage, stage_named
from megatrain.errors import UserError

_LENGTHS = ("train.max_steps", "train.epochs", "train.max_tokens")
_INPUTS = ("model.path", "data.train", "distill.teacher")
_LORA_RATE_FACTOR = 10
_SIMPO_BETA = 2.0


class Command(NamedTuple):
    config: Config
    explicit: Settings
    is_demo: bool


def read_command(stage: Stage | str, arguments: Sequence[str]) -> Command:
    """A command line with no config, model or data asks for the stage's demo."""
    stage, explicit = stage_named(stage) if isinstance(stage, str) else stage, read_settings(arguments)
    has_file = any(word.partition("=")[0] == "--config" for word in arguments)
    has_input = any(key.startswith(_INPUTS) for key in flatten(explicit))
    is_demo = bool(stage.demo) and not has_file and not has_input
    return Command(resolve_config(stage, explicit, is_demo), explicit, is_demo)


def resolve_config(
    stage: Stage | str, explicit: Settings, is_demo: bool = False, ranks: int | None = None
) -> Config:
    stage, given = stage_named(stage) if isinstance(stage, str) else stage, flatten(explicit)
    defaults = _defaults(stage, given) | (_demo_defaults(stage, given) if is_demo else {})
    config = _layered(defaults, explicit, ranks)
    _check(stage, config)
    return config


def _layered(defaults: dict[str, Any], explicit: Settings, ranks: int | None = None) -> Config:
    """The defaults, by dotted key; then what a ds_config implies; then the user's settings."""
    config = build_config(nest(defaults), explicit)
    if config.ds_config:
        if config.engine != "deepspeed":
            raise UserError("ds_config is for engine: deepspeed, but engine is fsdp; remove one of them")
        ranks = ranks or int(os.environ.get("WORLD_SIZE", 1))
        implied = reconcile(load_ds_config(config.ds_config), nest(defaults), explicit, ranks)
        if config.parallel.auto and "parallel" in implied:
            raise UserError("parallel: auto picks every degree, but the ds_config sets one; remove either")
        config = build_config(nest(defaults), merge(explicit, implied))
    usual = build_config(nest(defaults)).optim
    for key in ("betas", "eps"):
        if not takes(config.optim.name, key) and getattr(config.optim, key) != getattr(usual, key):
            raise UserError(f"optim.{key} doesn't apply to {config.optim.name}; see optim.options")
    return config


def _defaults(stage: Stage, given: dict[str, Any]) -> dict[str, Any]:
    defaults = {"output_dir": f"runs/{stage.name}", **stage.defaults}
    if given.get("lora.rank") and "optim.lr" in defaults:
        defaults["optim.lr"] = float(f"{defaults['optim.lr'] * _LORA_RATE_FACTOR:g}")
    if given.get("dpo.loss") == "simpo":
        defaults["dpo.beta"] = _SIMPO_BETA
    return defaults


def _demo_defaults(stage: Stage, given: dict[str, Any]) -> dict[str, Any]:
    engine = given.get("engine", "fsdp")
    demo = {"output_dir": f"runs/{stage.name}-{engine}", **stage.demo}
    if stage.demo_starts_from:
        demo |= dict.fromkeys(stage.demo_start_keys, f"runs/{stage.demo_starts_from}-{engine}")
    if stage.demo_recipe and _takes_recipe(given, Path(str((demo | given)["output_dir"]), "config.yaml")):
        demo |= stage.demo_recipe
    has_length = any(given.get(key) for key in _LENGTHS)
    return {key: value for key, value in demo.items() if not (has_length and key in _LENGTHS)}


def _takes_recipe(given: dict[str, Any], stored: Path) -> bool:
    """Adapters and other optimizers have no use for it, and a stopped run goes on as it began."""
    if given.get("lora.rank") or given.get("optim.name", "muon") != "muon":
        return False
    return not stored.is_file() or bool(flatten(read_mapping(stored)).get("optim.base_width"))


def _check(stage: Stage, config: Config) -> None:
    if not config.data.train:
        raise UserError("data.train is not set; give a file, a folder, a glob, a URL or hf://name")
    values, plain = (flatten(each.model_dump(mode="json")) for each in (config, Config()))
    for key, value in values.items():
        for refused, reason in stage.refused.items():
            if f"{key}.".startswith(f"{refused.rstrip('.')}.") and value != plain.get(key):
                named = "a task of your own" if stage is CUSTOM else stage.name
                raise UserError(f"{key} doesn't apply to {named}: {reason}")
    if stage.name != "distill" and config.distill != Config().distill:
        raise UserError(f"the distill keys would do nothing in {stage.name}; run `megatrain distill`")
    if stage.name == "rl" and (size := config.rl.group_size) > config.rl.max_sequences:
        raise UserError(f"rl: a group is decoded at once; set rl.max_sequences to {size} or more")
    if config.rl.max_lag and config.data.durations:
        raise UserError(
            "rl.max_lag samples batches ahead of their step, so start a source's weights at steps"
        )
    check_splits(config)
    if config.model.quantize and not config.lora.rank:
        raise UserError("model.quantize keeps the weights frozen, so it needs adapters; set lora.rank")
    if config.model.quantize and config.model.float8:
        raise UserError("model.quantize and model.float8 both replace the linear layers; turn one off")
    if not config.lora.rank and config.lora != Config().lora:
        raise UserError(
            "lora.rank is not set, so the other lora keys would do nothing; set it, to 16 for example"
        )


def check_splits(config: Config) -> None:
    parallel = config.parallel
    if parallel.pipeline > 1 and config.engine == "deepspeed":
        raise UserError(
            "parallel.pipeline needs engine: fsdp, since ZeRO reduces gradients in each backward pass and "
            "takes one micro-batch at a time; DeepSpeed works with parallel.context and parallel.tensor"
        )
    if parallel.tensor > 1 and config.lora.dora:
        raise UserError(
            "lora.dora needs a weight's whole rows, which parallel.tensor cuts; use another split"
        )
    if parallel.virtual_stages > 1 and parallel.pipeline == 1:
        raise UserError("parallel.virtual_stages would do nothing without parallel.pipeline; set that too")
    if parallel.context * parallel.tensor > 1 and not config.model.fast_path:
        raise UserError(
            "parallel.context and parallel.tensor need model.fast_path; parallel.pipeline works without it"
        )
    if parallel.axes and config.rl.sampler == "sharded":
        raise UserError("rl.sampler: sharded can't decode on a split model; rl.sampler: gathered can")
