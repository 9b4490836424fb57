"""An engine's weights and optimizer state as shards by name, which is how checkpoints hold them."""

from collections.abc import Collection
from typing import Any

import torch

from megatrain.distributed.shards import Shard
from megatrain.engines.engine import Engine
from megatrain.models.skeleton import Weights, persistent_buffers


def load_weights(engine: Engine, weights: Weights, names: Collection[str] | None = None) -> None:
    """Fill this rank's pieces from whole tensors, of which one exists at a time."""
    shards = {
        name: piece.shard_of(piece.holder) for name, piece in (engine.pieces | engine.frozen_pieces).items()
    }
    shards |= _buffer_shards(engine, is_replica=False)
    for name, whole in weights(shards.keys() if names is None else names):
        shards[name].fill_from(whole)


def weight_shards(engine: Engine, rank: int) -> dict[str, Shard]:
    """What training changes: the trained parameters, and buffers as the first rank has them."""
    shards = {name: piece.shard_of(piece.holder) for name, piece in engine.pieces.items()}
    return shards | _buffer_shards(engine, is_replica=rank > 0)


def _buffer_shards(engine: Engine, is_replica: bool) -> dict[str, Shard]:
    return {
        name: Shard.whole(buffer, is_replica) for name, buffer in persistent_buffers(engine.module).items()
    }


def optimizer_shards(engine: Engine) -> dict[str, Shard]:
    """Keyed `STATE/PARAMETER`, as in `exp_avg/lm_head.weight`."""
    assert engine.optimizer is not None
    return {
        f"{key}/{name}": piece.shard_of(value)
        for name, piece in engine.pieces.items()
        for key, value in engine.optimizer.state[piece.holder].items()
        if key != "step"
    }


def optimizer_steps(engine: Engine) -> int:
    """One count for all parameters, since each has a gradient in every update."""
    assert engine.optimizer is not None
    return max((int(state.get("step", 0)) for state in engine.optimizer.state.values()), default=0)


def allocate_optimizer_state(engine: Engine, keys: Collection[str], steps: int) -> None:
    """Optimizers make their state in their first step, but a resume must load into it before that."""
    assert engine.optimizer is not None
    defaults = engine.optimizer.defaults
    for holder in {piece.holder for piece in engine.pieces.values()}:
        state: dict[str, Any] = {key: torch.zeros_like(holder) for key in keys}
        state["step"] = torch.tensor(float(steps), device=holder.device if defaults.get("fused") else "cpu")
        engine.optimizer.state[holder] = state
