"""Every use of torchao's private and prototype names. A CPU emulates each product, with a GPU's roundings.

Shapes: T tokens, X experts, I inputs, O outputs.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

Product = Callable[..., Tensor]
"""Takes inputs (..., I) and a weight (O, I); for experts, (T, I), (X, O, I) and where each group ends."""

MX_TOKENS = 128
"""MXFP8's kernels take a multiple of this many tokens."""


def linear_product(recipe: str, emulated: bool) -> Product:
    if recipe == "mxfp8":
        from torchao.prototype.moe_training.mxfp8_linear import _to_mxfp8_then_scaled_mm

        return partial(_on_whole_tiles, partial(_to_mxfp8_then_scaled_mm, **_mx_options(emulated)))
    from torchao.float8.float8_linear import matmul_with_hp_or_float8_args as matmul

    layer = _configured_layer(recipe, emulated)
    options = layer.linear_mm_config, layer.config
    return lambda inputs, weight: matmul.apply(inputs, weight.t(), *options)


def grouped_product(recipe: str, emulated: bool) -> Product:
    """torchao has none with one scale for a tensor, so that recipe's experts get one for each row."""
    from torchao.prototype import moe_training

    if recipe == "mxfp8":
        product = partial(moe_training._to_mxfp8_then_scaled_grouped_mm, **_mx_options(emulated))
    elif emulated:
        return partial(group_by_group, linear_product("rowwise", emulated))
    else:
        product = partial(
            moe_training._to_fp8_rowwise_then_scaled_grouped_mm, pad_token_groups_for_grouped_mm=False
        )
    return lambda inputs_TI, weight_XOI, ends_X: product(inputs_TI, weight_XOI.contiguous().mT, ends_X)


@torch.compiler.disable  # Its shapes depend on the routing.
def group_by_group(product: Product, inputs_TI: Tensor, weight_XOI: Tensor, ends_X: Tensor) -> Tensor:
    groups = inputs_TI.tensor_split(ends_X[:-1].tolist())
    return torch.cat([product(*pair) for pair in zip(groups, weight_XOI, strict=True)])


def tensorwise_scales(largest: Tensor) -> Tensor:
    """The scales of weights whose largest magnitudes these are."""
    from torchao.float8.float8_utils import amax_to_scale

    return amax_to_scale(largest, torch.float8_e4m3fn)


def gathered_weight(data: Tensor, scale: Tensor, dtype: torch.dtype, out: Any = None) -> Tensor:
    """A weight that is already in float8, as the tensorwise product takes it. `out` is an earlier one."""
    from torchao.float8.float8_training_tensor import Float8TrainingTensor, GemmInputRole

    if out is not None:
        out._scale = scale
        return out
    config = _configured_layer("tensorwise", data.is_cpu).linear_mm_config
    return Float8TrainingTensor(data, scale, dtype, config, GemmInputRole.WEIGHT)


def _configured_layer(recipe: str, emulated: bool) -> Any:
    from torchao.float8.float8_linear import Float8Linear, Float8LinearConfig

    # A packed micro-batch has any number of tokens, and that is the inner size of a weight's gradient.
    config = replace(Float8LinearConfig.from_recipe_name(recipe), pad_inner_dim=True, emulate=emulated)
    return Float8Linear(1, 1, device="meta", config=config)


def _mx_options(emulated: bool) -> dict[str, Any]:
    from torchao.prototype.moe_training.mxfp8_linear import KernelPreference, ScaleCalculationMode

    preference = KernelPreference.EMULATED if emulated else KernelPreference.AUTO
    return {"kernel_preference": preference, "scale_calculation_mode": ScaleCalculationMode.RCEIL}


def _on_whole_tiles(product: Product, inputs: Tensor, weight: Tensor) -> Tensor:
    rows = inputs.flatten(0, -2)
    outputs = product(F.pad(rows, (0, 0, 0, -len(rows) % MX_TOKENS)).contiguous(), weight)
    return outputs[: len(rows)].unflatten(0, inputs.shape[:-1])
