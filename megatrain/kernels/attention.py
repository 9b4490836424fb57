"""Attention within each document of a packed micro-batch, as a `transformers` attention function."""

import inspect
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask, flex_attention
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface, PreTrainedModel

from megatrain.kernels.blocked_attention import blocked_attention
from megatrain.kernels.cpu.native_attention import native_attention, native_library
from megatrain.kernels.even_attention import even_attention, even_length, has_cudnn_attention
from megatrain.kernels.image_attention import ImageSpans, seeing_whole_images
from megatrain.kernels.packing import Packed, Segment, to_device

PACKED_ATTENTION = "megatrain_packed"

# Releases without this argument take grouped heads unasked.
_GROUPED_HEADS = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
# On first use, since it loads the compiler. Not `dynamic=True`: that would make the soft cap a symbol, which
# FlexAttention's kernels can't take.
_compiled = cache(torch.compile)


@dataclass(frozen=True)
class AttentionLayout:
    """A micro-batch's segments, in the form that each kernel takes. Built once for all layers."""

    segments: Tensor
    """On the host."""
    native: torch.dtype | None = None
    """The type for which one of our CPU kernels is built."""
    boundaries: Tensor | None = None
    """For flash attention: where each segment starts, and the end."""
    longest: Tensor | None = None
    """Empty, with the longest segment's length as its size: a compiled graph would specialise on an int."""
    even_length: int | None = None
    """For cuDNN, where all segments have this length."""
    block_masks: dict[int, BlockMask] | None = None
    """For FlexAttention, by sliding window (0 for none)."""
    chunked: "AttentionLayout | None" = None
    """For layers that attend only within chunks of a document."""
    images: ImageSpans | None = None
    """Where an image's tokens all see each other."""


def attention_layout(packed: Packed, dtype: torch.dtype, window: int, needs_flex: bool) -> AttentionLayout:
    """Flash attention has neither soft caps nor sinks, so they need FlexAttention."""
    device = packed.input_ids_T.device
    by_prefix = sorted(packed.segments, key=lambda each: each.prefix_start if each.prefix_end else each.start)
    # The empty segment keeps the count above 1, a size that the compiler would specialise on.
    segments = _varying(torch.tensor([*by_prefix, (0, 0, 0, 0)]))
    if device.type == "cpu":
        return AttentionLayout(segments, native=dtype if native_library(dtype) else None)
    if dtype == torch.float32 or not has_flash_attention(device):
        return AttentionLayout(segments)
    if needs_flex or any(segment.prefix_end for segment in packed.segments):
        return AttentionLayout(
            segments, block_masks={size: _block_mask(packed, size) for size in {0, window}}
        )
    boundaries = np.array([0, *(segment.end for segment in packed.segments)], dtype=np.int32)
    longest = torch.empty(max(2, int(np.diff(boundaries).max())), 0)
    even = even_length(packed) if has_cudnn_attention(device, dtype) else None
    return AttentionLayout(
        segments,
        boundaries=_varying(to_device(boundaries, device)),
        longest=_varying(longest),
        even_length=even,
    )


def layout_for_model(model: PreTrainedModel, packed: Packed) -> AttentionLayout:
    config = model.config.get_text_config()
    options = (
        model.get_input_embeddings().weight.dtype,
        getattr(config, "sliding_window", None) or 0,
        bool(getattr(config, "attn_logit_softcapping", None)) or _has_sinks(model),
    )
    layout = attention_layout(packed, *options)
    if chunk := getattr(config, "attention_chunk_size", None):
        return replace(layout, chunked=attention_layout(in_chunks(packed, chunk), *options))
    return layout


def _has_sinks(model: nn.Module) -> bool:
    if "has_sinks" not in vars(model):
        vars(model)["has_sinks"] = any("sink" in name for name, _ in model.named_parameters())
    return vars(model)["has_sinks"]


def in_chunks(packed: Packed, size: int) -> Packed:
    """With its segments cut at every multiple of `size` in a document."""
    pieces = []
    for start, end, prefix_start, prefix_end in packed.segments:
        shared = (prefix_end - prefix_start) % size
        cuts = [*range(start + size - shared, end, size), end]
        pieces.append(Segment(start, cuts[0], *((prefix_end - shared, prefix_end) if shared else ())))
        pieces += map(Segment, cuts, cuts[1:])
    return replace(packed, segments=pieces)


def has_flash_attention(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) >= (8, 0)


def packed_attention(
    module: nn.Module,
    query_BHTD: Tensor,
    key_BKTD: Tensor,
    value_BKTD: Tensor,
    attention_mask: Tensor | None,
    *,
    attention_layout: AttentionLayout,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    is_chunked: bool = False,
    query_scales_T: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """`s_aux` is what `transformers` calls the heads' sinks."""
    if attention_mask is not None:  # `transformers` makes none for us, so this is the layer's own.
        raise NotImplementedError("packed attention takes no mask")
    if query_scales_T is not None:
        query_BHTD = (query_BHTD * query_scales_T[:, None]).to(query_BHTD.dtype)
    layout = attention_layout.chunked if is_chunked and attention_layout.chunked else attention_layout
    scale = query_BHTD.shape[-1] ** -0.5 if scaling is None else scaling
    value_size, missing = value_BKTD.shape[-1], query_BHTD.shape[-1] - value_BKTD.shape[-1]
    if missing > 0 and (layout.native or layout.boundaries is not None or layout.block_masks):
        value_BKTD = F.pad(value_BKTD, (0, missing))  # Latent attention's are shorter than the kernels take.
    options = (scale, sliding_window or 0, softcap, dropout, s_aux)
    output = _attend(query_BHTD, key_BKTD, value_BKTD, layout, *options)
    if spans := layout.images:
        window = sliding_window or 0
        output = seeing_whole_images(output, query_BHTD, key_BKTD, value_BKTD, spans, scale, window, dropout)
    return output[..., :value_size], None


def _attend(
    query_BHTD: Tensor,
    key_BKTD: Tensor,
    value_BKTD: Tensor,
    layout: AttentionLayout,
    scale: float,
    window: int,
    softcap: float | None,
    dropout: float,
    sinks_H: Tensor | None,
) -> Tensor:
    """By the fastest kernel that can. The result is (B, T, H, D)."""
    head_size = query_BHTD.shape[-1]
    fits_kernels = not dropout and head_size % 16 == 0 and head_size == value_BKTD.shape[-1] <= 256
    if fits_kernels and layout.block_masks is not None and window in layout.block_masks:
        mask = layout.block_masks[window]
        return _flex(query_BHTD, key_BKTD, value_BKTD, mask, scale, softcap, sinks_H).transpose(1, 2)
    query, key, value = (part.squeeze(0).transpose(0, 1) for part in (query_BHTD, key_BKTD, value_BKTD))
    if fits_kernels and not softcap and sinks_H is None:
        if layout.even_length and not window:
            return even_attention(query, key, value, layout.even_length, scale)[None]
        if layout.boundaries is not None and layout.longest is not None:
            return _flash(query, key, value, layout.boundaries, layout.longest.shape[0], scale, window)[None]
        if query.dtype == key.dtype == value.dtype == layout.native:
            return native_attention(query, key, value, layout.segments, scale, window)[0][None]
    seed = torch.randint(2**62, ()) if dropout else None
    options = (scale, window, softcap or 0.0, dropout, seed, sinks_H)
    return blocked_attention(query, key, value, layout.segments, *options)[None]


def _flash(
    query: Tensor, key: Tensor, value: Tensor, boundaries: Tensor, longest: int, scale: float, window: int
) -> Tensor:
    options: dict[str, Any] = {"scale": scale, "window_size": (window - 1, 0), **_GROUPED_HEADS}
    output = varlen_attn(query, key, value, boundaries, boundaries, longest, longest, **options)
    assert isinstance(output, Tensor)
    return output


def _flex(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: BlockMask,
    scale: float,
    softcap: float | None,
    sinks_H: Tensor | None,
) -> Tensor:
    def cap(score: Tensor, *_: Tensor) -> Tensor:
        return softcap * torch.tanh(score / softcap) if softcap else score

    attend: Any = flex_attention if torch.compiler.is_compiling() else _compiled(flex_attention)
    options: dict[str, Any] = {"score_mod": cap, "block_mask": mask, "scale": scale, "enable_gqa": True}
    if sinks_H is None:
        return attend(query, key, value, **options)
    output, extras = attend(query, key, value, return_aux=AuxRequest(lse=True), **options)
    return (output * (extras.lse - sinks_H[:, None]).sigmoid()[..., None]).to(output.dtype)


def visibility(packed: Packed, window: int) -> Any:
    """FlexAttention's mask function for the segments."""
    device, positions = packed.input_ids_T.device, packed.position_ids_T
    table = np.array(packed.segments)
    by_token = np.repeat(table, table[:, 1] - table[:, 0], axis=0)
    start, prefix_start, prefix_end = (to_device(by_token[:, column], device) for column in (0, 2, 3))
    # As a tensor, so that layers with and without a window share one compiled kernel.
    out_of_reach = positions - (window or len(positions))

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        seen = ((key >= start[query]) & (key <= query)) | (
            (key >= prefix_start[query]) & (key < prefix_end[query])
        )
        return seen & (positions[key] > out_of_reach[query])

    return sees


def _block_mask(packed: Packed, window: int) -> BlockMask:
    length = len(packed.input_ids_T)
    return _compiled(create_block_mask)(
        visibility(packed, window), None, None, length, length, packed.input_ids_T.device
    )


def _varying(tensor: Tensor) -> Tensor:
    torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return tensor


AttentionInterface.register(PACKED_ATTENTION, packed_attention)
