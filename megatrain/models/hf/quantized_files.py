"""Weight files that were published quantized, read as the values that they stand for."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from megatrain.errors import UserError
from megatrain.kernels.nf4 import load_bitsandbytes
from megatrain.models.hf.internals import LazyTensors

_BITSANDBYTES_STATE = re.compile(r"(.+)\.quant_state\.bitsandbytes__(nf4|fp4)")
_BITSANDBYTES_PARTS = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")
_FP8_SCALES = re.compile(r"_scale(_inv)?$")
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)


def drop_quantization(config: PreTrainedConfig, is_read: bool) -> None:
    """What is trained and exported is not quantized. Weights that will be read need a known format."""
    for each in (config, config.get_text_config()):
        settings = vars(each).pop("quantization_config", None)
        if settings and is_read and not _is_readable(settings):
            raise UserError(
                f"model.path: its weights are quantized by {settings.get('quant_method')} in a format that "
                "can't be read; bitsandbytes, FP8 and MXFP4 can, as can its unquantized release"
            )


def _is_readable(settings: dict[str, Any]) -> bool:
    method = settings.get("quant_method", "bitsandbytes")
    if method == "compressed-tensors":
        return settings.get("format") == "float-quantized"
    blocks_are_known = all(size.bit_count() == 1 for size in settings.get("weight_block_size") or ())
    return method in ("bitsandbytes", "fp8", "fbgemm_fp8", "mxfp4") and blocks_are_known


def dequantized(stored: LazyTensors) -> LazyTensors:
    """Each weight that has scales beside it, in fp32 under its usual key."""
    tensors = dict(stored)
    for key in stored:
        if state := _BITSANDBYTES_STATE.fullmatch(key):
            parts = [key, *(f"{state[1]}.{part}" for part in _BITSANDBYTES_PARTS)]
            own = {part: tensors.pop(part) for part in parts if part in stored}
            tensors[state[1]] = partial(_from_4_bits, stored[state[1]], own)
        elif key.endswith(".SCB") and (weight := f"{key.removesuffix('SCB')}weight") in stored:
            tensors[weight] = partial(_from_int8, stored[weight], tensors.pop(key))
            tensors.pop(f"{weight}_format", None)
        elif key.endswith("_blocks") and f"{(weight := key.removesuffix('_blocks'))}_scales" in stored:
            tensors[weight] = partial(_from_mxfp4, tensors.pop(key), tensors.pop(f"{weight}_scales"))
        elif (weight := _FP8_SCALES.sub("", key)) != key and _is_fp8(stored.get(weight)):
            tensors[weight] = partial(_from_fp8, stored[weight], tensors.pop(key))
    return tensors


def require_plain(name: str, tensor: Tensor) -> None:
    """Copying a quantized parameter's codes as if they were its values would go unnoticed."""
    if tensor.element_size() == 1:
        raise UserError(
            f"model.path: {name} is stored as {tensor.dtype} with no scales in a known format beside it; "
            "name the model's unquantized release"
        )


def _is_fp8(read: Callable[[], Tensor] | None) -> bool:
    return read is not None and read().dtype in _FP8


def _from_4_bits(codes: Callable[[], Tensor], parts: LazyTensors) -> Tensor:
    bitsandbytes = load_bitsandbytes()
    state = bitsandbytes.QuantState.from_dict({key: read() for key, read in parts.items()}, "cpu")
    state.dtype = torch.float32  # Unrounded, NF4 values get their own codes back under `model.quantize`.
    return bitsandbytes.dequantize_4bit(codes(), state)


def _from_int8(codes: Callable[[], Tensor], row_maxima: Callable[[], Tensor]) -> Tensor:
    return codes() * row_maxima().float()[:, None] / 127


def _from_mxfp4(blocks: Callable[[], Tensor], scales: Callable[[], Tensor]) -> Tensor:
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    return convert_moe_packed_tensors(blocks(), scales(), dtype=torch.float32)


def _from_fp8(codes: Callable[[], Tensor], read_scales: Callable[[], Tensor]) -> Tensor:
    """One scale for the tensor, for each row or for each block. A last block may be partial."""
    weight, scales = codes().float(), read_scales()
    scales = (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()
    scales = scales.view(*scales.shape, *[1] * (weight.ndim - scales.ndim))
    for axis, (size, count) in enumerate(zip(weight.shape, scales.shape, strict=True)):
        if 1 < count < size:
            block = 1 << (-(-size // count) - 1).bit_length()
            scales = scales.repeat_interleave(block, axis).narrow(axis, 0, size)
    return weight.mul_(scales)
