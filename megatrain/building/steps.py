"""The steps that `build.py` puts in order. Those that take a `Setup` are collective."""

import logging
import math
import sysconfig
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from megatrain.building.linears import choose_linears, updates_in_one_pass
from megatrain.building.setup import Setup
from megatrain.building.start import StartingModel
from megatrain.building.weights import StartingWeights
from megatrain.config.schema import Config
from megatrain.data.loaders import stored_bytes
from megatrain.engines.engine import Engine
from megatrain.engines.loading import create_engine
from megatrain.errors import UserError, listed
from megatrain.kernels.cpu.build import has_compiler
from megatrain.models import lora
from megatrain.models.blocks import tune_block
from megatrain.models.float8 import choose_float8, use_float8
from megatrain.models.hf import mtp
from megatrain.models.hf.architecture import find_blocks, text_backbone
from megatrain.models.hf.images import inner_towers
from megatrain.models.hf.path_check import confirm_path
from megatrain.models.hf.recurrent_layers import choose_recurrence
from megatrain.models.hf.roles import find_roles
from megatrain.models.language_model import ForwardPath, LanguageModel
from megatrain.models.quantization import quantized_spec
from megatrain.models.spec import ModelSpec
from megatrain.models.unrounded import kept_in_fp32
from megatrain.monitor.progress import RunLength
from megatrain.optim.optimizers import build_optimizer, optimizer_of
from megatrain.optim.scaling import Scale, scales_for
from megatrain.parallel.splitting import split_model

logger = logging.getLogger(__name__)

# Some ten minutes of a rank's arithmetic, after which compiling has repaid its minute or so.
_FLOPS_WORTH_COMPILING = {"cpu": 2e14, "cuda": 1e17}
_BYTES_PER_TOKEN = 4


def add_prediction_layers(model: Any, start: StartingModel) -> Any:
    return mtp.add_layers(model, *start.mtp) if start.mtp else model


def add_adapters(model: Any, start: StartingModel) -> Any:
    """LoRA freezes the rest, except what it can't teach: a new head or layer, and new tokens' rows."""
    whole = [*_scalar_head(model), *(start.token_tables(model) if start.has_new_tokens else [])]
    whole += [each for name, each in _trained_parameters(model) if mtp.is_new(model, name)]
    start.add_adapters(model)
    for module in whole:
        module.requires_grad_(True)
    return model


def freeze_towers(model: Any, start: StartingModel) -> Any:
    """Text gives the other towers no gradient, only weight decay, so they train only where images do."""
    if text_backbone(model) is model.base_model:
        inner = None if start.trains_inner_towers else inner_towers(model)
        for name, parameter in model.named_parameters():
            if inner and inner.fullmatch(name):
                parameter.requires_grad_(False)
        return model
    trained = [text_backbone(model), *_scalar_head(model), *start.token_tables(model)]
    trained += [each for name, each in _trained_parameters(model) if mtp.depth_of(name)]
    model.requires_grad_(False)
    if start.config.images.tower != "frozen" and (frozen := start.frozen_towers(model)):
        trained += [each for name, each in model.named_parameters() if not frozen.fullmatch(name)]
    for each in trained:
        each.requires_grad_(True)
    return model


def _trained_parameters(model: Any) -> list[tuple[str, Any]]:
    return [(name, each) for name, each in model.named_parameters() if each.requires_grad]


def _scalar_head(model: Any) -> list[Any]:
    return [model.score] if model.get_output_embeddings() is None else []


def specify(model: Any, start: StartingModel, device: torch.device) -> ModelSpec:
    """The model with its blocks, and with the place where each parameter's first value comes from."""
    further = mtp.prediction_layers(model)

    def construct() -> Any:
        own = start.construct(scalar_head=model.get_output_embeddings() is None)
        return add_prediction_layers(own, start) if further else own

    weights = StartingWeights.of(model, start.source, construct, start.config, device, start.key)
    has_trained_tower = start.config.images.tower == "trained"
    return ModelSpec(
        model,
        [*find_blocks(text_backbone(model)), *further],
        weights,
        shapes_vary=bool(start.chat),
        quantized=start.quantized_names(model),
        tower_blocks=find_blocks(model.get_encoder("image")) if has_trained_tower else [],
    )


def choose_forward(
    spec: ModelSpec, start: StartingModel, device: torch.device, changed: bool, has_values: bool
) -> ModelSpec:
    """The fastest forward pass that agrees with the model's own, adapters and a task's changes included."""
    model: Any = spec.module
    path = start.forward_path(model.get_output_embeddings() is None, device) if has_values else ForwardPath()
    if has_values and (changed or any(map(lora.is_adapter, spec.shapes))):
        path = confirm_path(model, path, device)
    return replace(spec, forward=LanguageModel(model, path))


def check_trainable(spec: ModelSpec, setup: Setup) -> ModelSpec:
    settings = setup.config.model
    if not any(parameter.requires_grad for parameter in spec.module.parameters()):
        raise UserError("the model has no parameter to train")
    if settings.activation_checkpointing != "none" and not spec.blocks:
        raise UserError("model.activation_checkpointing: this model has no list of blocks to recompute")
    if settings.float8 and not spec.blocks:
        raise UserError("model.float8: this model has no list of blocks, whose linear layers it converts")
    return spec


def scale(
    spec: ModelSpec, setup: Setup, trains: bool, matrices: Collection[str]
) -> tuple[ModelSpec, dict[str, Scale]]:
    """µP: the model with other initial values, and each parameter's scale. Stored weights are kept."""
    optim, weights = setup.config.optim, spec.weights
    # A frozen model is scaled if it is drawn, since a reference must start equal to its policy.
    is_drawn = isinstance(weights, StartingWeights) and not weights.source.has_weights
    if not (optim.base_width and setup.has_values and (trains or is_drawn)):
        return spec, {}
    if not isinstance(weights, StartingWeights):
        raise UserError("optim.base_width: µP can't scale a plain PyTorch module or PPO's new value model")
    model = weights.construct()
    roles = find_roles(model, setup.mesh.device)
    trained = [name for name, each in spec.module.named_parameters() if trains and each.requires_grad]
    if unknown := [name for name in trained if name not in roles]:
        raise UserError(
            f"optim.base_width: µP can't tell the role of {listed(unknown)}. It scales the parameters that "
            "text passes through in the architecture itself, and no adapter, image tower or task's addition"
        )
    if not is_drawn and not setup.resumed:
        logger.info("µP sets the rates alone, which fit weights that were trained with the same base width.")
    width, depth = model.config.get_text_config().hidden_size, len(find_blocks(text_backbone(model)))
    scales = scales_for(optim, roles, width, depth, matrices)
    return replace(spec, weights=replace(weights, scales=scales)), scales


def check_recurrent_layers(spec: ModelSpec, setup: Setup) -> ModelSpec:
    """A hybrid's layers take a packed micro-batch whole, where their kernels keep its documents apart."""
    if spec.forward is not None and setup.has_values:
        choose_recurrence(spec.forward, setup.kernels, setup.precision.working)
    return spec


def cast_tables(spec: ModelSpec, setup: Setup) -> ModelSpec:
    """Fixed tables, such as sinusoids and decays, take the working type, or they would widen activations."""
    buffers = dict(spec.module.named_buffers(remove_duplicate=False)) if spec.forward else {}
    for name in buffers.keys() - set(kept_in_fp32(spec.module, buffers)):
        if buffers[name].is_floating_point() and buffers[name].ndim > 1:
            path, _, attribute = name.rpartition(".")
            setattr(spec.module.get_submodule(path), attribute, buffers[name].to(setup.precision.working))
    return spec


def split(spec: ModelSpec, setup: Setup) -> ModelSpec:
    """This rank's part of a language model, as `parallel` has it. Any other module stays whole."""
    if spec.forward is None:
        return spec
    return split_model(spec, setup.mesh, setup.config, setup.precision.working, check=setup.has_values)


def choose_kernels(spec: ModelSpec, setup: Setup) -> ModelSpec:
    """Faster ways to compute the same model, whose parameters keep their names."""
    if setting := setup.config.model.float8:
        if setup.has_values:
            options = setup.kernels, setup.precision.working, spec.compiled
            recipe, with_experts = choose_float8(spec.blocks, setting, *options)
        else:
            recipe, with_experts = ("tensorwise", False) if setting is True else (setting, True)
        use_float8(spec.blocks, recipe, with_experts, emulated=setup.mesh.device.type == "cpu")
    return spec


def quantize(spec: ModelSpec, setup: Setup) -> ModelSpec:
    if not spec.quantized:
        return spec
    with setup.mesh.world.together():
        return quantized_spec(spec, setup.precision.working, setup.mesh.device)


def recompute_and_compile(spec: ModelSpec, setup: Setup, trains: bool) -> ModelSpec:
    checkpointing = setup.config.model.activation_checkpointing if trains else "none"
    compiled = spec.compiled
    linears = choose_linears(spec, setup, trains)
    if spec.forward is not None:
        spec.forward.compiled, spec.forward.matmul = compiled, linears.matmul
    for block in spec.blocks:
        tune_block(block, checkpointing, compiled, spec.shapes_vary, linears, setup.mesh.sequence.size > 1)
    for block in spec.tower_blocks:
        tune_block(block, checkpointing, compiled=False)
    return spec


def compiles(spec: ModelSpec, setup: Setup) -> bool:
    """`compile: auto` goes by the whole run and not by what is left, so a resume computes the same way."""
    config, device = setup.config, setup.mesh.device.type
    has_tools = has_compiler() and Path(sysconfig.get_path("include"), "Python.h").exists()
    # Compiled runs make collective calls of their own, so one host without the tools decides for all.
    can_compile = not setup.has_values or all(setup.mesh.world.gather(has_tools))
    if config.compile is True and device == "cpu" and not can_compile:
        raise UserError(
            "compile: compiling for the CPU needs g++ (or CXX) and Python's headers on every host; "
            "install them, or set compile: false"
        )
    if config.compile != "auto":
        return bool(config.compile)
    if not can_compile or setup.folder is None:
        return False
    flops = 6 * sum(map(math.prod, spec.shapes.values())) * _planned_tokens(config)
    return flops / setup.mesh.world.size > _FLOPS_WORTH_COMPILING[device]


def _planned_tokens(config: Config) -> float:
    per_unit = {"steps": config.train.batch_size * config.data.seq_len, "tokens": 1.0}
    limits = RunLength(config.train).limits
    if "epochs" in limits:
        per_unit["epochs"] = stored_bytes(config.data) / _BYTES_PER_TOKEN
    return min(limit * per_unit[unit] for unit, limit in limits.items())


def shard(
    spec: ModelSpec, setup: Setup, lr_scale: float | None, matrices: Any, scales: dict[str, Scale]
) -> Engine:
    """The engine, with memory for this rank's shards. `matrices` are those that Muon updates."""
    if lr_scale is None:
        spec.module.requires_grad_(False).eval()
        return create_engine(spec, setup.engine_settings, None)
    in_one_pass = updates_in_one_pass(spec, setup)
    optimizer = partial(
        build_optimizer,
        setup.config.optim,
        lr_scale,
        matrices=matrices,
        in_one_pass=in_one_pass,
        scales=scales,
    )
    engine = create_engine(spec, setup.engine_settings, optimizer)
    optimizer_of(engine).attach(engine)
    return engine
