"""Making an engine, and its weights as shards by name, which is how checkpoints hold them."""

from collections.abc import Collection

import torch
import torch.distributed as dist

from megatrain.distributed.mesh import Mesh
from megatrain.distributed.shards import Shard
from megatrain.engines.engine import Engine, EngineSettings, OptimizerFactory
from megatrain.models.spec import DivisibleWeights, ModelSpec, Weights, persistent_buffers


def load_weights(engine: Engine, weights: Weights, names: Collection[str] | None = None) -> None:
    """Collective. Fill this rank's shards, with no more than two whole tensors at a time."""
    shards = weight_shards(engine, with_frozen=True)
    shards = shards if names is None else {name: shards[name] for name in names}
    drawn: list[str] = []
    with engine.mesh.world.patiently():
        if isinstance(weights, DivisibleWeights):
            drawn = weights.drawn(shards) if engine.mesh.world.size > 1 else []
            done = {*drawn, *weights.fill(shards)}
        else:
            done = set()
        held = [name for name, shard in shards.items() if shard.boxes and name not in done]
        for name, whole in weights(dict.fromkeys(held).keys()):
            shards[name].fill_from(whole)
    _draw_in_turn(engine.mesh, weights, {name: shards[name] for name in drawn})


def _draw_in_turn(mesh: Mesh, weights: Weights, shards: dict[str, Shard]) -> None:
    """A value depends on the seed and its name alone, so one rank draws it for all."""
    names, world = list(shards), mesh.world
    own = weights(set(names[world.rank :: world.size]))
    for first in range(0, len(names), world.size):
        turn = names[first : first + world.size]
        with world.together():
            mine = next(own)[1].to(mesh.device, torch.float32) if world.rank < len(turn) else None
        for sender, name in enumerate(turn):
            shard = shards[name]
            whole = (
                torch.empty(shard.shape, device=mesh.device) if mine is None or sender != world.rank else mine
            )
            dist.broadcast(whole, group=world.device_group, group_src=sender)
            shard.fill_from(whole)


def weight_shards(engine: Engine, with_frozen: bool = False) -> dict[str, Shard]:
    """What training changes: the trained parameters, and buffers, of which the first copy is saved."""
    held = engine.shards | (engine.frozen_shards if with_frozen else {})
    is_replica = not engine.mesh.world.is_first
    return {name: shard.shard_of(shard.holder) for name, shard in held.items()} | {
        name: Shard.whole(buffer, is_replica) for name, buffer in persistent_buffers(engine.module).items()
    }


def create_engine(
    spec: ModelSpec, settings: EngineSettings, make_optimizer: OptimizerFactory | None
) -> Engine:
    """Allocate this rank's shards. Their values come after, from the spec or from a checkpoint."""
    if (
        settings.ds_config is None
        and settings.mesh.world.size == 1
        and not (settings.fsdp and settings.fsdp.cpu_offload)
    ):
        from megatrain.engines.lone import LoneEngine

        return LoneEngine(spec, settings, make_optimizer)
    if settings.ds_config is None:
        from megatrain.engines.fsdp import FsdpEngine

        return FsdpEngine(spec, settings, make_optimizer)
    from megatrain.engines.deepspeed import DeepSpeedEngine

    return DeepSpeedEngine(spec, settings, make_optimizer)


def create_frozen_engine(spec: ModelSpec, settings: EngineSettings) -> Engine:
    """A model that only infers, sharded like a trained one and with its weights loaded."""
    spec.module.requires_grad_(False).eval()
    engine = create_engine(spec, settings, None)
    load_weights(engine, spec.weights)
    engine.refresh()
    return engine
