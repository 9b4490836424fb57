"""The context split (Ulysses): a rank holds some of the tokens, and in attention all tokens of some heads.

Shapes: T tokens of this rank, S of all context ranks, H query heads, K key-value heads, D head size.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AttentionInterface

from megatrain.kernels.attention import packed_attention
from megatrain.kernels.packing import Packed, Segment
from megatrain.parallel.collectives import Peers, all_to_all
from megatrain.parallel.heads import Heads, deal_heads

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
    by_rank = deal_heads(query.shape[1], key.shape[1], context.size)
    own = by_rank[context.rank]
    is_even = len({(len(share.queries), len(share.keys)) for share in by_rank}) == 1
    widths_by_rank = [
        [len(share.queries) * query.shape[-1], len(share.keys) * key.shape[-1], len(share.keys) * value_size]
        for share in by_rank
    ]
    widths = widths_by_rank[context.rank]
    received = all_to_all(
        _even_messages(query, key, value, context.size) if is_even else _messages(query, key, value, by_rank),
        [tokens * sum(each) for each in widths_by_rank],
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
    sizes = [tokens * len(share.queries) * value_size for share in by_rank]
    returned = all_to_all(output.flatten(), [sizes[context.rank]] * context.size, sizes, context)
    if is_even:
        by_token = returned.view(context.size, tokens, -1).transpose(0, 1)
        return by_token.reshape(1, tokens, -1, value_size), None
    return torch.cat([part.view(1, tokens, -1, value_size) for part in returned.split(sizes)], 2), None


def _even_messages(query_THD: Tensor, key_TKD: Tensor, value_TKD: Tensor, ranks: int) -> Tensor:
    """What `_messages` gives, in one copy however many ranks there are."""
    tokens, groups = len(query_THD), min(ranks, key_TKD.shape[1])
    sharers = ranks // groups
    parts = [query_THD.reshape(tokens, groups, sharers, -1)]
    parts += [
        each.reshape(tokens, groups, 1, -1).expand(-1, -1, sharers, -1) for each in (key_TKD, value_TKD)
    ]
    return torch.cat([part.movedim(0, 2) for part in parts], -1).flatten()


def _messages(query_THD: Tensor, key_TKD: Tensor, value_TKD: Tensor, by_rank: list[Heads]) -> Tensor:
    """Each token's queries, keys and values of a rank's heads, for one rank after another."""
    queries, keys = [share.queries for share in by_rank], [share.keys for share in by_rank]
    shares = _by_rank(query_THD, queries), _by_rank(key_TKD, keys), _by_rank(value_TKD, keys)
    return torch.cat([torch.cat(parts, 1).flatten() for parts in zip(*shares, strict=True)])


def _by_rank(heads_THD: Tensor, shares: list[range]) -> list[Tensor]:
    """It takes one `split`, whose gradient is one concatenation. Neighbours may have the same share."""
    sizes = {share.start: len(share) for share in shares}
    parts = dict(zip(sizes, heads_THD.split(list(sizes.values()), 1), strict=True))
    return [parts[share.start].flatten(1) for share in shares]


AttentionInterface.register(CONTEXT_ATTENTION, context_attention)
