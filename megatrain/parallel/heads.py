"""Dealing out attention heads, or anything else, among ranks that don't divide them."""

from typing import NamedTuple


class Heads(NamedTuple):
    """One rank's attention heads. A recurrent layer's value heads are dealt like query heads."""

    queries: range
    keys: range
    """The key-value heads that those query heads attend with."""


def deal(count: int, ranks: int) -> list[range]:
    """Consecutive shares that differ by one at most, the larger first."""
    size, larger = divmod(count, ranks)
    starts = [index * size + min(index, larger) for index in range(ranks + 1)]
    return list(map(range, starts, starts[1:]))


def deal_heads(heads: int, key_heads: int, ranks: int) -> list[Heads]:
    """A key-value head goes to several ranks only where there are more ranks than such heads."""
    group = heads // key_heads
    if ranks <= key_heads:
        return [Heads(range(keys.start * group, keys.stop * group), keys) for keys in deal(key_heads, ranks)]
    return [
        Heads(range(key * group + own.start, key * group + own.stop), range(key, key + 1))
        for key, sharers in enumerate(deal(ranks, key_heads))
        for own in deal(group, len(sharers))
    ]


def deal_heads_twice(heads: int, key_heads: int, tensor: int, context: int) -> list[list[Heads]]:
    """Each tensor rank's heads, dealt among its context ranks."""
    return [
        [
            Heads(queries[own.queries.start : own.queries.stop], keys[own.keys.start : own.keys.stop])
            for own in deal_heads(len(queries), len(keys), context)
        ]
        for queries, keys in deal_heads(heads, key_heads, tensor)
    ]


def most_context_ranks(heads: int, key_heads: int, tensor: int) -> int:
    """Each needs a query head of its tensor rank's."""
    return min(len(share.queries) for share in deal_heads(heads, key_heads, tensor))
