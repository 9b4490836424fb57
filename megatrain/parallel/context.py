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
from megatrain.parallel.collectives import MOST_PARTS, Arriving, Peers, overlapped, start_all_to_all
from megatrain.parallel.heads import Heads, deal_heads, deal_heads_twice

CONTEXT_ATTENTION = "megatrain_context"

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
    messages = _messages(query, key, value, groups)
    sizes = [[tokens * len(share.queries) * value_size for share in by_rank] for by_rank in groups]
    whole: list[Tensor] = []

    def send(group: int) -> Arriving:
        parts = [torch.cat(some, 1).flatten() for some in messages[group]]
        sent = [each.shape[0] for each in parts]
        return start_all_to_all(torch.cat(parts), sent, [sent[context.rank]] * context.size, context)

    def attend(group: int, received: Tensor) -> Tensor:
        own, widths = groups[group][context.rank], [each.shape[1] for each in messages[group][context.rank]]
        counts = len(own.queries), len(own.keys), len(own.keys)
        parts = zip(received.view(-1, sum(widths)).split(widths, 1), counts, strict=False)
        whole[: len(widths)] = [part.unflatten(1, (count, -1)).transpose(0, 1)[None] for part, count in parts]
        query_BHSD, key_BKSD, value_BKSD = whole
        sinks = None if s_aux is None else s_aux[own.queries.start : own.queries.stop]
        return packed_attention(
            module, query_BHSD, key_BKSD, value_BKSD, attention_mask, s_aux=sinks, **options
        )[0]

    def send_back(group: int, output: Tensor) -> Arriving:
        sent = [sizes[group][context.rank]] * context.size
        return start_all_to_all(output.flatten(), sent, sizes[group], context)

    returned = overlapped(len(groups), send, attend, send_back)
    by_group = [each.split(own) for each, own in zip(returned, sizes, strict=True)]
    by_head = [
        some[rank].view(1, tokens, -1, value_size) for rank in range(context.size) for some in by_group
    ]
    return torch.cat(by_head, 2), None


def _groups(query_THD: Tensor, key_TKD: Tensor, ranks: int) -> list[list[Heads]]:
    """The heads by group, and then by rank."""
    (tokens, heads, _), key_heads = query_THD.shape, key_TKD.shape[1]
    fewest = min(len(share.queries) for share in deal_heads(heads, key_heads, ranks))
    count = min(MOST_PARTS, fewest)
    while count > 1 and fewest // count * tokens * ranks < _FEWEST_QUERIES.get(query_THD.device.type, 0):
        count -= 1
    by_rank = deal_heads_twice(heads, key_heads, ranks, count)
    return [[own[group] for own in by_rank] for group in range(count)]


def _messages(
    query_THD: Tensor, key_TKD: Tensor, value_TKD: Tensor, groups: list[list[Heads]]
) -> list[list[list[Tensor]]]:
    """By group and rank: its queries, and its keys and values unless the group before has brought them."""
    every = [share for by_rank in groups for share in by_rank]
    queries = _by_first_head(query_THD, [share.queries for share in every])
    keys, values = (_by_first_head(each, [share.keys for share in every]) for each in (key_TKD, value_TKD))
    return [
        [
            [queries[share.queries.start]]
            if index and share.keys.start == groups[index - 1][rank].keys.start
            else [queries[share.queries.start], keys[share.keys.start], values[share.keys.start]]
            for rank, share in enumerate(by_rank)
        ]
        for index, by_rank in enumerate(groups)
    ]


def _by_first_head(heads_THD: Tensor, shares: list[range]) -> dict[int, Tensor]:
    """It takes one `split`, whose gradient is one concatenation. Two shares are the same, or apart."""
    sizes = dict(sorted({share.start: len(share) for share in shares}.items()))
    parts = heads_THD.split(list(sizes.values()), 1)
    return {start: part.flatten(1) for start, part in zip(sizes, parts, strict=True)}


AttentionInterface.register(CONTEXT_ATTENTION, context_attention)
