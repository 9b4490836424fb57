"""The steps that make a model, in their order. Each takes a model and returns it.

A task changes its model between `meta_model` and `language_spec`. A plain PyTorch module joins at `build`.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from megatrain.building import steps
from megatrain.building.attention import choose_attention
from megatrain.building.setup import Setup
from megatrain.building.start import StartingModel
from megatrain.building.weights import fill, is_frozen_part_stored
from megatrain.checkpoint.older import began_with_fused_matrices_whole
from megatrain.engines.engine import Engine
from megatrain.models.spec import ModelSpec
from megatrain.optim.muon import muon_matrices


class Built(NamedTuple):
    spec: ModelSpec
    engine: Engine
    parameters: int
    """Their number in the whole model, frozen ones included."""
    restores_frozen: bool = False
    """The frozen parameters come from the resumed checkpoint, as the trained ones do."""


def meta_model(
    start: StartingModel, scalar_head: bool = False, dropout: bool = True, adapters: bool = True
) -> Any:
    """The `transformers` model on the meta device, with `requires_grad` on what trains.

    Without `adapters` it has no prediction layers either, as a reference or a teacher needs none.
    """
    model = start.construct(scalar_head, dropout)
    model = steps.add_prediction_layers(model, start) if adapters else model
    if adapters and start.config.lora.rank:
        return steps.add_adapters(model, start)
    return steps.freeze_towers(model, start)


def language_spec(
    model: Any, start: StartingModel, device: torch.device, changed: bool = False, has_values: bool = True
) -> ModelSpec:
    """A meta model, which a task may have `changed`, with its starting weights and its forward pass."""
    spec = steps.specify(model, start, device)
    return steps.choose_forward(spec, start, device, changed, has_values)


def build(spec: ModelSpec, setup: Setup, lr_scale: float | None = None) -> Built:
    """Collective. The model on its engine. With an `lr_scale` it trains, and without one it is frozen."""
    trains, parameters = lr_scale is not None, sum(map(math.prod, spec.shapes.values()))
    spec = steps.check_trainable(spec, setup) if trains else spec
    in_parts = not (setup.resumed and began_with_fused_matrices_whole(setup.resumed.state))
    matrices = muon_matrices(setup.config.optim, spec, in_parts) if trains else {}
    spec, scales = steps.scale(spec, setup, trains, matrices)
    spec = steps.cast_tables(spec, setup)
    spec = steps.check_recurrent_layers(spec, setup)
    spec = steps.split(spec, setup)
    spec = replace(spec, compiled=steps.compiles(spec, setup))
    spec = choose_attention(spec, setup)
    spec = steps.choose_kernels(spec, setup)
    spec = steps.quantize(spec, setup)
    spec = steps.recompute_and_compile(spec, setup, trains)
    engine = steps.shard(spec, setup, lr_scale, matrices, scales)

    # A resumed run restores what its checkpoint holds, so the source gives only the rest.
    if trains and setup.resumed and is_frozen_part_stored(spec, engine, setup.resumed):
        fill(engine, spec.weights, names=())  # A plain module lets go of its first values here.
        return Built(spec, engine, parameters, restores_frozen=True)
    if setup.has_values:
        fill(engine, spec.weights, engine.frozen_shards if trains and setup.resumed else None)
    return Built(spec, engine, parameters)
