"""The context split: a rank holds a slice of the tokens, and in attention all tokens of some heads.

Shapes: T tokens of this rank, S of all context ranks, H query heads, K key-value heads, D head size.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AttentionInterface

from megatrain.kernels.attention import packed_attention
from megatrain.kernels.packing import Packed, Segment
from megatrain.parallel.collectives import Peers, all_to_all
from megatrain.parallel.heads import deal_heads

CONTEXT_ATTENTION = "megatrain_context"


def padded_to_divide(packed: Packed, ranks: int) -> Packed:
    """The padding is a document of its own, with no target."""
    length = len(packed.input_ids_T)
    if not (missing := -length % ranks):
        return packed
    return replace(
        packed,
        input_ids_T=F.pad(packed.input_ids_T, (0, missing)),
        position_ids_T=F.pad(packed.position_ids_T, (0, missing)),
        segments=[*packed.segments, Segment(length, length + missing)],
    )


def context_attention(
    module: nn.Module,
    query_BHTD: Tensor,
    key_BKTD: Tensor,
    value_BKTD: Tensor,
    attention_mask: Tensor | None,
    *,
    context: Peers,
    s_aux: Tensor | None = None,
    query_scales_T: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """One all-to-all there and one back. In between, attention is what it is on a single rank."""
    if query_scales_T is not None:
        query_BHTD = (query_BHTD * query_scales_T[:, None]).to(query_BHTD.dtype)
    query, key, value = (part.squeeze(0).transpose(0, 1) for part in (query_BHTD, key_BKTD, value_BKTD))
    tokens, value_size = query.shape[0], value.shape[-1]
    hands = deal_heads(query.shape[1], key.shape[1], context.size)
    own, key_shares = hands[context.rank], [hand.keys for hand in hands]
    shares = (
        _by_rank(query, [hand.queries for hand in hands]),
        _by_rank(key, key_shares),
        _by_rank(value, key_shares),
    )
    messages = [torch.cat(parts, 1) for parts in zip(*shares, strict=True)]
    widths = [share[context.rank].shape[1] for share in shares]
    received = all_to_all(
        torch.cat([message.flatten() for message in messages]),
        [message.numel() for message in messages],
        [tokens * sum(widths)] * context.size,
        context,
    )
    whole = (
        part.unflatten(1, (len(heads), -1)).transpose(0, 1)[None]
        for part, heads in zip(
            received.view(-1, sum(widths)).split(widths, 1), (own.queries, own.keys, own.keys), strict=True
        )
    )
    query_BHSD, key_BKSD, value_BKSD = whole
    sinks = None if s_aux is None else s_aux[own.queries.start : own.queries.stop]
    output, _ = packed_attention(
        module, query_BHSD, key_BKSD, value_BKSD, attention_mask, s_aux=sinks, **options
    )
    sizes = [tokens * len(hand.queries) * value_size for hand in hands]
    returned = all_to_all(output.flatten(), [sizes[context.rank]] * context.size, sizes, context)
    return torch.cat([part.view(1, tokens, -1, value_size) for part in returned.split(sizes)], 2), None


def _by_rank(heads_THD: Tensor, shares: list[range]) -> list[Tensor]:
    """By one `split`, whose gradient is one concatenation. Neighbours may have the same share."""
    sizes = {share.start: len(share) for share in shares}
    parts = dict(zip(sizes, heads_THD.split(list(sizes.values()), 1), strict=True))
    return [parts[share.start].flatten(1) for share in shares]


def rotate_as_in_the_whole(model: nn.Module, last_position: Callable[[], Tensor]) -> None:
    """Some rotary scalings depend on the largest position, which another rank may hold."""

    def with_last_position(forward: Callable[..., Any]) -> Callable[..., Any]:
        def rotary_forward(hidden: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
            last = last_position().expand(*position_ids.shape[:-1], 1)
            angles = forward(hidden, torch.cat([position_ids, last], -1), *args, **kwargs)
            return angles[:, :-1] if torch.is_tensor(angles) else tuple(part[:, :-1] for part in angles)

        return rotary_forward

    for module in model.modules():
        if any(kind in str(getattr(module, "rope_type", "")) for kind in ("dynamic", "longrope")):
            module.forward = with_last_position(module.forward)


AttentionInterface.register(CONTEXT_ATTENTION, context_attention)
