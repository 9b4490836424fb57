"""Choosing the engine."""

from megatrain.engines.engine import Engine, EngineSettings, OptimizerFactory
from megatrain.engines.state import load_weights
from megatrain.models.skeleton import Blueprint


def create_engine(
    blueprint: Blueprint, settings: EngineSettings, make_optimizer: OptimizerFactory | None
) -> Engine:
    """Allocate this rank's shards. Their values come after, from the blueprint or from a checkpoint."""
    if settings.ds_config is None:
        from megatrain.engines.fsdp import FsdpEngine

        return FsdpEngine(blueprint, settings, make_optimizer)
    from megatrain.engines.deepspeed import DeepSpeedEngine

    return DeepSpeedEngine(blueprint, settings, make_optimizer)


def create_frozen_engine(blueprint: Blueprint, settings: EngineSettings) -> Engine:
    """A model that only infers, sharded like a trained one and with its weights loaded."""
    blueprint.module.requires_grad_(False).eval()
    engine = create_engine(blueprint, settings, None)
    with settings.world.ranks.together():
        load_weights(engine, blueprint.weights)
    engine.refresh()
    return engine
