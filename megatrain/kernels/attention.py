"""Attention within each document of a packed micro-batch, as a `transformers` attention function.

Shapes: B is 1, T tokens, H query heads, K key heads, D head size.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface, PreTrainedModel

from megatrain.kernels.blocked_attention import blocked_attention
from megatrain.kernels.cpu.native_attention import native_attention
from megatrain.kernels.flex_attention import block_mask, masked_attention
from megatrain.kernels.image_attention import ImageSpans, seeing_whole_images
from megatrain.kernels.packing import Packed, Segment, varying
from megatrain.kernels.varlen_attention import Sequences, varlen_attention

PACKED_ATTENTION = "megatrain_packed"

Inputs = tuple[Tensor, ...]
"""The query (T, H, D), key and value (T, K, D)."""

# cuDNN makes a plan for each new shape, so lengths that are equal by chance must not count.
_EVEN_LENGTH_STEP = 512
_DENSE_BACKENDS = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class AttentionLayout:
    """A micro-batch's segments, in the form that its kernel takes. It is built once for all layers."""

    kernel: str
    segments: Tensor
    """A `Segment` in each row, on the host."""
    arranged: Any
    """What the kernel's `arrange` made."""
    chunked: "AttentionLayout | None" = None
    """The layout for layers that attend only within chunks of a document."""
    images: ImageSpans | None = None
    """The images, if an image's tokens all see each other."""


class Options(NamedTuple):
    scale: float
    window: int
    """0 means none, as it does for the soft cap."""
    softcap: float
    sinks_H: Tensor | None


class AttentionKernel(NamedTuple):
    attend: Callable[[Inputs, AttentionLayout, Options], Tensor]
    arrange: Callable[[Packed, int], Any] = lambda packed, window: None
    has_softcap: bool = False


def _plain(inputs: Inputs, layout: AttentionLayout, options: Options, dropout: float = 0.0) -> Tensor:
    seed = torch.randint(2**62, ()) if dropout else None
    return blocked_attention(*inputs, layout.segments, *options[:3], dropout, seed, options.sinks_H)


def _native(inputs: Inputs, layout: AttentionLayout, options: Options) -> Tensor:
    if options.sinks_H is not None:
        return _plain(inputs, layout, options)
    return native_attention(*inputs, layout.segments, options.scale, options.window)[0]


def _varlen(library: str, inputs: Inputs, layout: AttentionLayout, options: Options) -> Tensor:
    return varlen_attention(*inputs, options.sinks_H, *layout.arranged, library, *options[:3])[0]


def _varlen_kernel(library: str, has_softcap: bool = False) -> AttentionKernel:
    return AttentionKernel(partial(_varlen, library), lambda packed, _: Sequences.of(packed), has_softcap)


def _even_length(packed: Packed, window: int) -> tuple[int | None, Sequences]:
    lengths = {0 if each.prefix_end else each.end - each.start for each in packed.segments}
    is_even = len(lengths) == 1 and min(lengths) % _EVEN_LENGTH_STEP == 0
    return min(lengths) if is_even else None, Sequences.of(packed)


def _dense(inputs: Inputs, layout: AttentionLayout, options: Options) -> Tensor:
    """Documents of one length are a plain batch, for which cuDNN has its best-tried kernel."""
    length, sequences = layout.arranged
    if not length or options.window or options.sinks_H is not None:
        return varlen_attention(*inputs, options.sinks_H, *sequences, "flash2", *options[:3])[0]
    query, key, value = (each.unflatten(0, (-1, length)).transpose(1, 2) for each in inputs)
    with sdpa_kernel(_DENSE_BACKENDS, set_priority=True):
        output = F.scaled_dot_product_attention(
            query, key, value, is_causal=True, scale=options.scale, enable_gqa=True
        )
    return output.transpose(1, 2).flatten(0, 1)


def _flex(inputs: Inputs, layout: AttentionLayout, options: Options) -> Tensor:
    if options.window not in layout.arranged:
        return _plain(inputs, layout, options)
    mask = layout.arranged[options.window]
    return masked_attention(inputs, mask, options.scale, options.softcap, options.sinks_H)


KERNELS = {
    "flash3": _varlen_kernel("flash3", has_softcap=True),
    "flash4": _varlen_kernel("flash4", has_softcap=True),
    "flash2": _varlen_kernel("flash2"),
    "cudnn_dense": AttentionKernel(_dense, _even_length),
    "cudnn": _varlen_kernel("cudnn"),
    "flex": AttentionKernel(
        _flex,
        lambda packed, window: {size: block_mask(packed, size) for size in {0, window}},
        has_softcap=True,
    ),
    "native": AttentionKernel(_native),
    "sdpa": _varlen_kernel("sdpa"),
    "plain": AttentionKernel(_plain, has_softcap=True),
}
"""The candidates, in order of preference."""


def attention_layout(packed: Packed, kernel: str, window: int = 0) -> AttentionLayout:
    by_prefix = sorted(packed.segments, key=lambda each: each.prefix_start if each.prefix_end else each.start)
    # The empty segment keeps the count above 1, a size that the compiler would specialise on.
    segments = varying(torch.tensor([*by_prefix, (0, 0, 0, 0)]))
    return AttentionLayout(kernel, segments, KERNELS[kernel].arrange(packed, window))


def layout_for_model(model: PreTrainedModel, packed: Packed, kernel: str) -> AttentionLayout:
    config = model.config.get_text_config()
    window = getattr(config, "sliding_window", None) or 0
    layout = attention_layout(packed, kernel, window)
    if chunk := getattr(config, "attention_chunk_size", None):
        return replace(layout, chunked=attention_layout(in_chunks(packed, chunk), kernel, window))
    return layout


def in_chunks(packed: Packed, size: int) -> Packed:
    """The micro-batch with its segments cut at every multiple of `size` in a document."""
    segments = []
    for start, end, prefix_start, prefix_end in packed.segments:
        shared = (prefix_end - prefix_start) % size
        cuts = [*range(start + size - shared, end, size), end]
        segments.append(Segment(start, cuts[0], *((prefix_end - shared, prefix_end) if shared else ())))
        segments += map(Segment, cuts, cuts[1:])
    return replace(packed, segments=segments)


def fits_kernels(head_size: int) -> bool:
    return head_size % 16 == 0 and head_size <= 256


def packed_attention(
    module: nn.Module | None,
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
    """Returns (B, T, H, D). `s_aux` is what `transformers` calls the heads' sinks."""
    if attention_mask is not None:  # `transformers` makes none for us, so this is the layer's own.
        raise NotImplementedError("packed attention takes no mask")
    if query_scales_T is not None:
        query_BHTD = (query_BHTD * query_scales_T[:, None]).to(query_BHTD.dtype)
    layout = attention_layout.chunked if is_chunked and attention_layout.chunked else attention_layout
    head_size, value_size, kernel = query_BHTD.shape[-1], value_BKTD.shape[-1], KERNELS[layout.kernel]
    scale, window = head_size**-0.5 if scaling is None else scaling, sliding_window or 0
    options = Options(scale, window, softcap or 0.0, s_aux)
    query, key, value = (each.squeeze(0).transpose(0, 1) for each in (query_BHTD, key_BKTD, value_BKTD))
    fits = fits_kernels(head_size) and value_size <= head_size and query.dtype == key.dtype == value.dtype
    if layout.kernel == "plain" or dropout or not fits or (softcap and not kernel.has_softcap):
        output = _plain((query, key, value), layout, options, dropout)[None]
    else:
        if value_size < head_size:  # Latent attention's values are shorter than the kernels take.
            value = F.pad(value, (0, head_size - value_size))
        output = kernel.attend((query, key, value), layout, options)[None, ..., :value_size]
    if spans := layout.images:
        output = seeing_whole_images(output, query_BHTD, key_BKTD, value_BKTD, spans, scale, window, dropout)
    return output, None


AttentionInterface.register(PACKED_ATTENTION, packed_attention)
