"""An optimizer's state in a checkpoint: tensors by parameter name, and numbers that all parameters share."""

import logging
from typing import Any

from megatrain.checkpoint.reader import Checkpoint
from megatrain.config.schema import OptimConfig
from megatrain.distributed.shards import Shard
from megatrain.engines.engine import Engine
from megatrain.errors import UserError
from megatrain.optim.average import require_average_kept
from megatrain.optim.optimizers import optimizer_of

logger = logging.getLogger(__name__)

SCALAR_STATE = ("step", "mu_product")
"""The same for all parameters, since each has a gradient in every update."""
_ADDS_STATE = ("momentum", "amsgrad", "centered")


def optimizer_shards(engine: Engine) -> dict[str, Shard]:
    """Keyed `STATE/PARAMETER`, as in `exp_avg/lm_head.weight`."""
    return {
        f"{key}/{name}": shard.shard_of(value)
        for name, shard in engine.shards.items()
        for key, value in optimizer_of(engine).state.get(shard.holder, {}).items()
        if key not in SCALAR_STATE
    }


def describe_optimizer(engine: Engine, config: OptimConfig) -> dict[str, Any]:
    found = {key: value for state in optimizer_of(engine).state.values() for key, value in state.items()}
    scalars = {key: float(found[key]) for key in SCALAR_STATE if key in found}
    scalars |= {"step": int(scalars["step"])} if "step" in scalars else {}
    variant = _variant(config)
    described = {"name": config.name, "scalars": scalars} | ({"variant": variant} if variant else {})
    has_parts = any(matrix.parts for matrix in optimizer_of(engine).matrices.values())
    return described | ({"in_parts": True} if has_parts else {})


def load_optimizer(engine: Engine, config: OptimConfig, checkpoint: Checkpoint, section: str) -> None:
    """`section` is `optimizer` after the learner's prefix."""
    saved, prefix, optimizer = checkpoint.state.get(section), f"{section}/", optimizer_of(engine)
    if saved is None:
        logger.warning("%s has no optimizer state, so the optimizer starts afresh.", checkpoint.path)
    elif change := _change(saved, config):
        logger.warning("The optimizer has changed %s, so its state starts afresh.", change)
    elif any(key.startswith(prefix) for key in checkpoint.shapes):
        for holder, name in {shard.holder: name for name, shard in engine.shards.items()}.items():
            state = optimizer.state[holder] = optimizer.blank_state(name, holder)
            for key in state.keys() & set(SCALAR_STATE):
                state[key].fill_(saved["scalars"][key])
        checkpoint.load_into({prefix + key: shard for key, shard in optimizer_shards(engine).items()}, prefix)


def require_same_optimizer(checkpoint: Checkpoint, config: OptimConfig) -> None:
    """A slip in the command must not throw away the state in a run's own checkpoint."""
    require_average_kept(checkpoint, config.average)
    saved = checkpoint.state.get("optimizer")
    if saved and (change := _change(saved, config)):
        raise UserError(
            f"can't resume from {checkpoint.path}, as the optimizer has changed {change}. Restore it; or to "
            "go on with the new one and lose the old one's state, pass this checkpoint as --resume, "
            "with another --output_dir"
        )


def _variant(config: OptimConfig) -> str:
    """The options that decide which tensors the state has."""
    if config.name == "muon":
        return f"on {config.options['parameters']}" if config.options.get("parameters") else ""
    keys = [key for key in _ADDS_STATE if config.options.get(key)]
    return f"with {' and '.join(keys)}" if keys else ""


def _change(saved: dict[str, Any], config: OptimConfig) -> str | None:
    old, new = f"{saved['name']} {saved.get('variant', '')}", f"{config.name} {_variant(config)}"
    return None if old == new else f"from {old.strip()} to {new.strip()}"
