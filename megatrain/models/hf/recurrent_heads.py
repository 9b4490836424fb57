"""Gated delta rule and Mamba-2 layers head by head: where a head's features lie, and running only some heads.

A value head has a state of its own. Several share the queries and keys of one key head, or in Mamba-2 the
B and C of one group, which is called a key head here too.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from megatrain.errors import UserError
from megatrain.models.extending import variant

_OUTPUT_PROJECTIONS = ("out_proj", "o_proj")
_AFTER_PROJECTIONS = ("conv1d", "act", "norm", "o_norm", *_OUTPUT_PROJECTIONS)
# The attributes that each kind of layer has. The first two count its heads.
_DELTA_RULE = ("num_v_heads", "num_k_heads", "head_v_dim", "head_k_dim", "key_dim", "value_dim", "dt_bias")
_MAMBA_2 = ("num_heads", "n_groups", "head_dim", "ssm_state_size", "intermediate_size", "dt_bias", "D")


class Features(NamedTuple):
    """The features that belong to some of a layer's heads."""

    heads: range
    inputs: dict[str, list[range]]
    """The outputs of each input projection, in the layer's order."""
    channels: list[range]
    """The channels of the convolution."""
    outputs: range
    """The inputs of the output projection."""
    sizes: dict[str, int]
    """The attributes that a layer with only these heads would have."""


def head_counts(layer: Any) -> tuple[int, int]:
    """The layer's numbers of value heads and of key heads."""
    for attributes, describe in ((_DELTA_RULE, _delta_rule), (_MAMBA_2, _mamba_2)):
        if all(hasattr(layer, name) for name in attributes):
            heads, key_heads = (getattr(layer, name) for name in attributes[:2])
            if describe(layer, range(heads), range(key_heads)).inputs.keys() >= set(_projections(layer)):
                return heads, key_heads
    raise UserError(
        f"its {type(layer).__name__} is no gated delta rule or Mamba-2 layer that can be split by heads, "
        "so it needs a row's tokens on one rank; parallel.pipeline keeps them so"
    )


def features_of(layer: Any, heads: range, key_heads: range) -> Features:
    """The heads are either all those of these key heads, or some of a single one's."""
    known = (_mamba_2 if hasattr(layer, "D") else _delta_rule)(layer, heads, key_heads)
    return known._replace(inputs={name: known.inputs[name] for name in _projections(layer)})


def output_projection(layer: nn.Module) -> Any:
    return next(getattr(layer, name) for name in _OUTPUT_PROJECTIONS if hasattr(layer, name))


def projection_widths(layer: nn.Module) -> tuple[int, int]:
    """The features that a token has after the input projections, and before the output projection."""
    linears = {name: each for name, each in layer.named_children() if hasattr(each, "in_features")}
    last: list[Any] = [linears.pop(name) for name in _OUTPUT_PROJECTIONS if name in linears]
    first: list[Any] = list(linears.values())
    return sum(each.out_features for each in first), sum(each.in_features for each in last)


def project(layer: Any, names: Sequence[str], hidden_BTE: Tensor) -> list[Tensor]:
    """The outputs of those input projections."""
    if hasattr(layer, "ssm_in_multiplier"):  # Falcon-H1 has it.
        hidden_BTE = hidden_BTE * layer.ssm_in_multiplier
    return [getattr(layer, name)(hidden_BTE) for name in names]


def run_heads(
    layer: Any,
    own: Features,
    sum_over_group: Callable[[Tensor], Tensor] | None,
    features_BSF: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """The layer's own forward pass between its projections, and so its own kernels, on those heads alone.

    `features_BSF` begins with `own.inputs`. Where a key head has further heads elsewhere, `sum_over_group`
    adds their values to these heads'.
    """
    widths = [sum(map(len, ranges)) for ranges in own.inputs.values()]
    *projected, rest = features_BSF.split([*widths, features_BSF.shape[-1] - sum(widths)], -1)
    changes: dict[str, Any] = dict.fromkeys(_OUTPUT_PROJECTIONS, lambda outputs: outputs) | own.sizes
    changes |= {name: partial(_given, each) for name, each in zip(own.inputs, projected, strict=True)}
    for name in ("A_log", "dt_bias", "D"):
        if hasattr(layer, name):
            changes[name] = _taken(getattr(layer, name), [own.heads])
    filters, bias = layer.conv1d.weight, layer.conv1d.bias
    changes["conv1d"] = variant(
        layer.conv1d,
        weight=_taken(filters, own.channels),
        bias=None if bias is None else _taken(bias, own.channels),
        groups=own.sizes["conv_dim"],
    )
    if hasattr(layer, "D") and hasattr(layer.norm, "weight"):  # A delta rule's norm is within each head.
        gains = _taken(layer.norm.weight, [own.outputs])
        changes["norm"] = (
            partial(_norm_of_shared_group, layer, gains, sum_over_group)
            if sum_over_group
            else variant(layer.norm, weight=gains, n_groups=own.sizes["n_groups"])
        )
    if hasattr(layer, "mup_vector"):  # Falcon-H1 has it.
        changes["mup_vector"] = _taken(layer.mup_vector, own.inputs["in_proj"], -1)
    # In training, Mamba-2 would hand the whole norm and output projection to one kernel.
    return variant(layer, training=False, **changes).forward(rest.detach(), *args, **kwargs)


def _projections(layer: nn.Module) -> list[str]:
    return [name for name, _ in layer.named_children() if name not in _AFTER_PROJECTIONS]


def _delta_rule(layer: Any, heads: range, key_heads: range) -> Features:
    key_size, value_size = layer.head_k_dim, layer.head_v_dim
    keys, values = _scaled(key_heads, key_size), _scaled(heads, value_size)
    channels = _joined([(keys, layer.key_dim), (keys, layer.key_dim), (values, layer.value_dim)])
    # Qwen3-Next keeps together all that belongs to one key head.
    group = layer.num_v_heads // layer.num_k_heads
    first = heads.start % group
    in_group = range(first, first + len(heads) // len(key_heads))
    key, value = (range(key_size), key_size), (_scaled(in_group, value_size), group * value_size)
    inputs = {
        "in_proj_qkv": channels,
        "in_proj_qkvz": _joined([key, key, value, value], key_heads),
        "in_proj_ba": _joined([(in_group, group)] * 2, key_heads),
        **{name: [keys] for name in ("q_proj", "k_proj")},
        **{name: [values] for name in ("in_proj_z", "v_proj", "g_proj")},
        **{name: [heads] for name in ("in_proj_a", "in_proj_b", "a_proj", "b_proj")},
    }
    sizes = {"num_v_heads": len(heads), "num_k_heads": len(key_heads), "conv_dim": sum(map(len, channels))}
    return Features(heads, inputs, channels, values, sizes | {"key_dim": len(keys), "value_dim": len(values)})


def _mamba_2(layer: Any, heads: range, groups: range) -> Features:
    values = _scaled(heads, layer.head_dim)
    value = values, layer.intermediate_size
    key = _scaled(groups, layer.ssm_state_size), layer.n_groups * layer.ssm_state_size
    channels = _joined([value, key, key])
    inputs = {"in_proj": _joined([value, value, key, key, (heads, layer.num_heads)])}  # z, x, B, C and dt.
    sizes = {"num_heads": len(heads), "n_groups": len(groups), "conv_dim": sum(map(len, channels))}
    return Features(heads, inputs, channels, values, sizes | {"intermediate_size": len(values)})


def _norm_of_shared_group(
    layer: Any, gains_F: Tensor, sum_over_group: Callable[[Tensor], Tensor], x_BSF: Tensor, gate_BSF: Tensor
) -> Tensor:
    """Mamba-2's gated norm, on a part of one group's features."""
    gate_BSF, gates_last = F.silu(gate_BSF.float()), getattr(layer.norm, "norm_before_gate", False)
    x_BSF = x_BSF.float() if gates_last else x_BSF * gate_BSF
    squares = sum_over_group(x_BSF.square().sum(-1, keepdim=True))
    variance = squares / (layer.intermediate_size // layer.n_groups)
    x_BSF = gains_F * (x_BSF * torch.rsqrt(variance + layer.norm.variance_epsilon))
    return x_BSF * gate_BSF if gates_last else x_BSF


def _joined(sections: list[tuple[range, int]], repeats: range = range(1)) -> list[range]:
    """Where a range of each section lies, once sections of those widths are laid end to end, repeatedly."""
    ranges, start = [], repeats.start * sum(width for _, width in sections)
    for own, width in sections * len(repeats):
        ranges.append(range(start + own.start, start + own.stop))
        start += width
    return ranges


def _scaled(heads: range, size: int) -> range:
    return range(heads.start * size, heads.stop * size)


def _taken(whole: Tensor, ranges: list[range], dim: int = 0) -> Tensor:
    return torch.cat([whole.narrow(dim, each.start, len(each)) for each in ranges], dim)


def _given(outputs: Tensor, _: Tensor) -> Tensor:
    return outputs
