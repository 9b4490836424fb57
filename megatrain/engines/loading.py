"""Making an engine, and its weights as shards by name, which is how checkpoints hold them."""

from collections.abc import Callable
from typing import cast

from megatrain.distributed.shards import Shard
from megatrain.engines.deepspeed import DeepSpeedEngine
from megatrain.engines.engine import Engine, EngineSettings, OptimizerFactory
from megatrain.engines.fsdp import FsdpEngine
from megatrain.engines.single_device import SingleDeviceEngine
from megatrain.engines.unrounded import WithUnrounded
from megatrain.models.spec import ModelSpec, persistent_buffers
from megatrain.models.unrounded import kept_in_fp32


def weight_shards(engine: Engine, with_frozen: bool = False) -> dict[str, Shard]:
    """What training changes: the trained parameters, and buffers, of which the first copy is saved."""
    held = engine.shards | (engine.frozen_shards if with_frozen else {})
    is_replica = not engine.mesh.world.is_first
    whole = {name: each for name, each in getattr(engine, "unrounded", {}).items() if name in held}
    whole |= persistent_buffers(engine.module)
    return {name: shard.shard_of(shard.holder) for name, shard in held.items()} | {
        name: Shard.whole(tensor, is_replica) for name, tensor in whole.items()
    }


def create_engine(
    spec: ModelSpec, settings: EngineSettings, make_optimizer: OptimizerFactory | None
) -> Engine:
    """Allocate this rank's shards. Their values come after, from the spec or from a checkpoint."""
    names = kept_in_fp32(spec.module, spec.shapes) if settings.precision.working.itemsize < 4 else []
    sharded = FsdpEngine if settings.ds_config is None else DeepSpeedEngine
    kind: Callable[..., Engine] = SingleDeviceEngine if settings.is_single_device else sharded
    engine = kind(spec, settings, make_optimizer)
    return cast(Engine, WithUnrounded(engine, spec, names, settings.precision.master)) if names else engine
