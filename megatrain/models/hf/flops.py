"""The arithmetic that training needs, counted from a model's shape.

Only matrix products count, at two operations per multiply-add. Backward costs twice the forward pass, or once
where the weight is frozen. Masked attention scores, padding and recomputation are not needed, so don't count.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from megatrain.models.hf.architecture import build_model, layer_configs, text_backbone
from megatrain.models.hf.mtp import prediction_layers, predictor_of

Lengths = Sequence[int] | NDArray[np.int64]

_EXPERT_COUNT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_CHOICE_COUNT_KEYS = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_top_k")


@dataclass(frozen=True)
class FlopCounter:
    """The FLOPs of forward and backward together. Make it from a model that isn't sharded yet."""

    per_token: float
    per_target: float
    """The output layer, which runs only where there is a target, and once more for each prediction layer."""
    per_pair: dict[int | None, int]
    """The cost of a query and a key that it sees, by the layers' attention window."""

    @classmethod
    def of(cls, model: PreTrainedConfig | PreTrainedModel) -> "FlopCounter":
        meta_model: PreTrainedModel = model if isinstance(model, nn.Module) else build_model(model)
        config = meta_model.config.get_text_config()
        head = meta_model.get_output_embeddings() or meta_model.score
        further, pairs = prediction_layers(meta_model), _pairs(config)
        if predictor := predictor_of(meta_model):
            pairs += _pairs(predictor.config)
        per_token = sum(_matmul_flops(each, config) for each in (text_backbone(meta_model), *further))
        return cls(per_token, _matmul_flops(head, config) * (1 + len(further)), dict(pairs))

    def count(self, document_lengths: Lengths, targets: int) -> float:
        lengths = np.asarray(document_lengths, dtype=np.float64)
        total = self.per_token * lengths.sum() + self.per_target * targets
        for window, flops in self.per_pair.items():
            seen = lengths if window is None else np.minimum(lengths, window)
            total += flops * (seen * (seen + 1) / 2 + (lengths - seen) * seen).sum()
        return float(total)


def training_flops(
    model: PreTrainedConfig | PreTrainedModel, document_lengths: Lengths, targets: int
) -> float:
    """The FLOPs of one forward and backward pass over documents that don't attend to each other."""
    return FlopCounter.of(model).count(document_lengths, targets)


def costs_by_block(
    model: PreTrainedModel, blocks: Sequence[nn.Module], length: int
) -> tuple[list[float], float]:
    """Each block's FLOPs and the output layer's, for a token of a document so long."""
    counter, config = FlopCounter.of(model), model.config.get_text_config()
    attention = (counter.count([length], 0) / length - counter.per_token) / len(blocks)
    return [_matmul_flops(block, config) + attention for block in blocks], counter.per_target


def experts_per_token(config: PreTrainedConfig) -> int:
    return _expert_count(config, _CHOICE_COUNT_KEYS + _EXPERT_COUNT_KEYS)


def _expert_count(config: PreTrainedConfig, keys: tuple[str, ...]) -> int:
    owner = getattr(config, "ffn_config", config)  # DBRX's.
    return next((count for key in keys if (count := getattr(owner, key, None))), 1)


def _matmul_flops(module: nn.Module, config: PreTrainedConfig) -> float:
    routed_share = experts_per_token(config) / _expert_count(config, _EXPERT_COUNT_KEYS)
    return sum(
        (6 if weight.requires_grad else 4)
        * weight.numel()
        * (routed_share if "experts" in path.split(".") else 1)
        for path, owner in module.named_modules()
        if not isinstance(owner, nn.Embedding)
        for name, weight in owner.named_parameters(recurse=False)
        if weight.ndim > 1 and "bias" not in name
    )


class AttentionShape(NamedTuple):
    heads: int
    key_heads: int
    key_and_value_size: int
    window: int | None
    key_size: int


def attention_shapes(config: PreTrainedConfig) -> list[AttentionShape]:
    """The shapes of the layers that have attention. A chunk counts as the window of half its size."""
    if not config.is_heterogeneous and not getattr(config, "num_attention_heads", None):
        return []
    shapes = []
    for kind, layer in layer_configs(config):
        if "linear" in kind or kind in ("mamba", "conv", "mlp", "moe"):
            continue
        heads = layer.num_attention_heads
        size = getattr(layer, "head_dim", None) or layer.hidden_size // heads
        key_size, value_size = (getattr(layer, name, None) or size for name in ("qk_head_dim", "v_head_dim"))
        window = (getattr(layer, "sliding_window", None) or None) if kind == "sliding_attention" else None
        if kind == "chunked_attention":
            window = layer.attention_chunk_size // 2
        key_heads = getattr(layer, "num_key_value_heads", None) or heads
        shapes.append(AttentionShape(heads, key_heads, key_size + value_size, window, key_size))
    return shapes


def _pairs(config: PreTrainedConfig) -> Counter[int | None]:
    flops: Counter[int | None] = Counter()
    for shape in attention_shapes(config):
        flops[shape.window] += 6 * shape.heads * shape.key_and_value_size
    return flops
