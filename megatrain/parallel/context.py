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
from megatrain.parallel.collectives import Arriving, Peers, start_all_to_all
from megatrain.parallel.heads import Heads, deal_heads, deal_heads_twice

CONTEXT_ATTENTION = "megatrain_context"

_MOST_GROUPS = 4
# With fewer queries in a call, over all its heads, attention would leave a part of a GPU unused.
_FEWEST_QUERIES = {"cuda": 2**15}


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
    """An all-to-all there and one back, for each group of heads while another group attends."""
    if query_scales_T is not None:
        query_BHTD = (query_BHTD * query_scales_T[:, None]).to(query_BHTD.dtype)
    query, key, value = (part.squeeze(0).transpose(0, 1) for part in (query_BHTD, key_BKTD, value_BKTD))
    tokens, value_size = query.shape[0], value.shape[-1]
    groups = _groups(query, key, context.size)
    arriving, returning = _start_to_heads(query, key, value, groups, context), []
    whole: list[Tensor] = []
    for by_rank, (arrive, widths) in zip(groups, arriving, strict=True):
        own, parts = by_rank[context.rank], arrive().view(-1, sum(widths)).split(widths, 1)
        counts = len(own.queries), len(own.keys), len(own.keys)
        fresh = [parts[at].unflatten(1, (counts[at], -1)).transpose(0, 1)[None] for at in range(len(parts))]
        whole = [*fresh, *whole[len(fresh) :]]
        query_BHSD, key_BKSD, value_BKSD = whole
        sinks = None if s_aux is None else s_aux[own.queries.start : own.queries.stop]
        output, _ = packed_attention(
            module, query_BHSD, key_BKSD, value_BKSD, attention_mask, s_aux=sinks, **options
        )
        sizes = [tokens * len(share.queries) * value_size for share in by_rank]
        returning.append(
            (start_all_to_all(output.flatten(), [sizes[context.rank]] * context.size, sizes, context), sizes)
        )
    returned = [arrive().split(sizes) for arrive, sizes in returning]
    by_head = [
        some[rank].view(1, tokens, -1, value_size) for rank in range(context.size) for some in returned
    ]
    return torch.cat(by_head, 2), None


def _groups(query_THD: Tensor, key_TKD: Tensor, ranks: int) -> list[list[Heads]]:
    """The heads by group, and then by rank."""
    (tokens, heads, _), key_heads = query_THD.shape, key_TKD.shape[1]
    fewest = min(len(share.queries) for share in deal_heads(heads, key_heads, ranks))
    count = min(_MOST_GROUPS, fewest)
    while count > 1 and fewest // count * tokens * ranks < _FEWEST_QUERIES.get(query_THD.device.type, 0):
        count -= 1
    by_rank = deal_heads_twice(heads, key_heads, ranks, count)
    return [[own[group] for own in by_rank] for group in range(count)]


def _start_to_heads(
    query_THD: Tensor, key_TKD: Tensor, value_TKD: Tensor, groups: list[list[Heads]], context: Peers
) -> list[tuple[Arriving, list[int]]]:
    """Each group's tokens, with the widths of their queries and, unless the last group had them, the rest."""
    every = [share for by_rank in groups for share in by_rank]
    queries = _by_first_head(query_THD, [share.queries for share in every])
    keys, values = (_by_first_head(each, [share.keys for share in every]) for each in (key_TKD, value_TKD))
    arriving = []
    for index, by_rank in enumerate(groups):
        parts = [
            [queries[share.queries.start]]
            if index and share.keys.start == groups[index - 1][rank].keys.start
            else [queries[share.queries.start], keys[share.keys.start], values[share.keys.start]]
            for rank, share in enumerate(by_rank)
        ]
        messages = [torch.cat(some, 1).flatten() for some in parts]
        sizes = [each.shape[0] for each in messages]
        arrive = start_all_to_all(torch.cat(messages), sizes, [sizes[context.rank]] * context.size, context)
        arriving.append((arrive, [each.shape[1] for each in parts[context.rank]]))
    return arriving


def _by_first_head(heads_THD: Tensor, shares: list[range]) -> dict[int, Tensor]:
    """It takes one `split`, whose gradient is one concatenation. Two shares are the same, or apart."""
    sizes = dict(sorted({share.start: len(share) for share in shares}.items()))
    parts = heads_THD.split(list(sizes.values()), 1)
    return {start: part.flatten(1) for start, part in zip(sizes, parts, strict=True)}


AttentionInterface.register(CONTEXT_ATTENTION, context_attention)
