"""A mixture from a dense model, by sparse upcycling: each expert starts as a copy of the feed-forward layer.

A token's routing weights sum to 1, so its experts give what the layer gave. The router is random, so they
get different tokens and come apart.
"""

import logging
import re
from collections.abc import Callable
from dataclasses import fields
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from transformers import CONFIG_MAPPING

from megatrain.errors import UserError
from megatrain.growing.stored import CannotGrow, Reads, Stored, drawn

logger = logging.getLogger(__name__)


class _Mixture(NamedTuple):
    model_type: str
    module: str
    """The name in its files of the module that holds a layer's router and experts."""
    projections: dict[str, str]


_MIXTRAL = _Mixture("mixtral", "block_sparse_moe", {"gate": "w1", "up": "w3", "down": "w2"})
_QWEN3_MOE = _Mixture("qwen3_moe", "mlp", {"gate": "gate_proj", "up": "up_proj", "down": "down_proj"})
_MIXTURES = {"llama": _MIXTRAL, "mistral": _MIXTRAL, "qwen3": _QWEN3_MOE}
_PROJECTION = re.compile(r"(.*\.)mlp\.(gate|up|down)_proj\.weight")
"""It finds those of multi-token prediction layers too."""


def with_experts(stored: Stored, count: int, top_k: int) -> Stored:
    if count < 2 or not 1 <= top_k <= count:
        raise UserError("--experts takes 2 or more, and --top_k from 1 to that number")
    mixture = _MIXTURES.get(stored.config.model_type)
    if mixture is None or not type(stored.model).__module__.startswith("transformers."):
        raise CannotGrow("transformers has no mixture with the same layers")
    values = _settings_for(stored, mixture) | {"num_local_experts": count, "num_experts_per_tok": top_k}
    if top_k == 1:
        logger.warning("With --top_k 1 a token's weight is always 1, so only balancing trains the router.")
    tensors: Reads = {}
    for key, read in stored.tensors.items():
        if not (found := _PROJECTION.fullmatch(key)):
            tensors[key] = read
            continue
        module, projection = found[1] + mixture.module, mixture.projections[found[2]]
        tensors |= {f"{module}.experts.{index}.{projection}.weight": read for index in range(count)}
        if found[2] == "gate":
            tensors[f"{module}.gate.weight"] = partial(_router, read, count, module)
    grown = Stored(CONFIG_MAPPING[mixture.model_type].from_dict(values), tensors)
    grown.config.architectures = [_class_name(stored, grown)]
    return grown


def _settings_for(stored: Stored, mixture: _Mixture) -> dict[str, Any]:
    """The source's every value is stated, since the two families have other defaults."""
    config, values = stored.config, stored.settings
    own, theirs = (
        {each.name for each in fields(kind)} for kind in (config, CONFIG_MAPPING[mixture.model_type])
    )
    for key in ("attention_bias", "mlp_bias"):
        if key in own - theirs and values[key]:
            raise CannotGrow(f"it has {key}, which {mixture.model_type} lacks")
    kinds = set(values["layer_types"]) if "layer_types" in own else set()
    if len(kinds) > 1:
        raise CannotGrow(f"only some of its layers have a sliding window, and in {mixture.model_type} all do")
    has_window = "sliding_window" in own and kinds != {"full_attention"}
    # A stray key that the source ignores mustn't become a setting of the mixture.
    dropped = (own ^ theirs) - {"head_dim"} | {"model_type", "auto_map", "layer_types"}
    values = {key: value for key, value in values.items() if key not in dropped}
    values["sliding_window"] = config.sliding_window if has_window else None
    if mixture is _QWEN3_MOE:
        values |= {"moe_intermediate_size": config.intermediate_size, "norm_topk_prob": True}
        values["use_sliding_window"] = has_window
    return values


def _class_name(stored: Stored, grown: Stored) -> str:
    head = type(stored.model).__name__.rpartition("For")[2]
    return f"{type(grown.config).__name__.removesuffix('Config')}For{head}"


def _router(read_gate: Callable[[], Tensor], count: int, module: str) -> Tensor:
    """Its logits are of about the size of the normed features that it reads."""
    gate = read_gate()
    return drawn([count, gate.shape[1]], gate.shape[1] ** -0.5, gate.dtype, module)
