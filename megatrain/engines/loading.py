"""Making an engine, and its weights as shards by name, which is how checkpoints hold them."""

from megatrain.distributed.shards import Shard
from megatrain.engines.engine import Engine, EngineSettings, OptimizerFactory
from megatrain.models.spec import ModelSpec, persistent_buffers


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
