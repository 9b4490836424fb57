"""The projections that share one weight, such as the queries, keys and values of a `qkv_proj`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

_ATTENTION_INPUTS = ("qkv_proj", "query_key_value", "c_attn", "Wqkv", "qkv")
_ATTENTION_OUTPUTS = ("o_proj", "out_proj", "dense", "c_proj", "proj")
# These lay their outputs out head by head, as every `query_key_value` does.
_BY_HEAD = ("GPTBigCodeAttention", "MiniMaxLightningAttention")


class Parts(NamedTuple):
    axis: int
    """The matrix's axis of outputs."""
    sizes: tuple[int, ...]
    """Each projection's number of outputs."""
    groups: int = 1
    """The outputs come in so many like groups, and each group has its share of every projection in turn."""

    def map(self, function: Callable[[Tensor], Tensor], matrix: Tensor) -> Tensor:
        """The matrix with `function` applied to each projection by itself."""
        axis, grouped = self.axis, matrix.unflatten(self.axis, (self.groups, -1))
        parts = grouped.split([size // self.groups for size in self.sizes], axis + 1)
        results = [function(part.flatten(axis, axis + 1).contiguous()).reshape(part.shape) for part in parts]
        return torch.cat(results, axis + 1).flatten(axis, axis + 1)


def fused_parts(model: nn.Module, name: str) -> Parts | None:
    """The parts of a parameter's matrix, or of each in its stack. None if it isn't known to have any."""
    path, _, projection = name.removesuffix(".weight").rpartition(".")
    layer: Any = model.get_submodule(path)
    rows, columns = sides = model.get_parameter(name).shape[-2:]
    down = getattr(layer, "down_proj", None)
    is_transposed_stack = torch.is_tensor(down) and down.shape[-2:] == (columns // 2, rows)
    axis = int(is_transposed_stack or isinstance(getattr(layer, projection, None), Conv1D))
    sizes, groups = _layout(layer, projection, sides[axis])
    fits = sum(sizes) == sides[axis] and all(0 < groups <= size and size % groups == 0 for size in sizes)
    return Parts(axis, sizes, groups) if fits else None


def _layout(layer: Any, projection: str, outputs: int) -> tuple[tuple[int, ...], int]:
    half = outputs // 2
    if projection == "gate_up_proj":
        return (half, half), 1 if getattr(layer, "is_concatenated", True) else half
    if projection == "input_linear" and _inputs_of(getattr(layer, "output_linear", None)) == half:
        return (half, half), 1
    if projection == "in_proj_qkv" and hasattr(layer, "key_dim"):
        return (layer.key_dim, layer.key_dim, layer.value_dim), 1
    if projection == "in_proj_qkvz" and hasattr(layer, "key_dim"):
        return (layer.key_dim, layer.key_dim, layer.value_dim, layer.value_dim), layer.num_k_heads
    if projection not in _ATTENTION_INPUTS or getattr(layer, "is_cross_attention", False):
        return (), 1
    queries = max(_inputs_of(getattr(layer, each, None)) for each in _ATTENTION_OUTPUTS)
    keys, groups = (outputs - queries) // 2, getattr(layer, "mp_num", 1)  # CodeGen's.
    if projection == "query_key_value" or type(layer).__name__ in _BY_HEAD:
        groups = keys // (getattr(layer, "head_dim", None) or getattr(layer, "head_size", outputs))
    return (queries, keys, keys), groups


def _inputs_of(linear: Any) -> int:
    weight = getattr(linear, "weight", None)
    return 0 if weight is None else weight.shape[0 if isinstance(linear, Conv1D) else -1]
