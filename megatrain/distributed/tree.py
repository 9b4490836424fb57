"""Collectives on the host, as messages along a binomial tree.

Gloo's own are rings, which take N hops. In the tree a rank has at most log₂ N neighbours, and a message
reaches the root, or comes back from it, in at most log₂ N hops.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

messages: Counter[str] = Counter()
"""How many this process has `sent` and `received`, which is how the watchdog sees that ranks still meet."""


def parent_of(rank: int) -> int:
    """The root, rank 0, is given as its own parent."""
    return rank & (rank - 1)


def subtree_of(rank: int, size: int) -> range:
    """The rank and all below it. They are consecutive, so most edges lie within a host."""
    return range(rank, min(size, rank + (rank & -rank)) if rank else size)


def children_of(rank: int, size: int) -> list[int]:
    """Those with the smallest subtrees come first."""
    return [rank + 2**bit for bit in range((len(subtree_of(rank, size)) - 1).bit_length())]


@dataclass(frozen=True)
class Tree:
    """Every group of ranks sends through the world's gloo group, so none needs connections of its own."""

    rank: int
    members: Sequence[int]
    """Their ranks in the world."""
    group: dist.ProcessGroup | None
    tag: int

    def all_gather(self, own: Tensor) -> Tensor:
        size = len(self.members)

        def rows_of(rank: int) -> Tensor:
            return parts[rank : subtree_of(rank, size).stop]

        parts = own.repeat(size, 1)
        for child in children_of(self.rank, size):
            self._receive(rows_of(child), child)
        if self.rank:
            self._send(rows_of(self.rank), parent_of(self.rank))
        return self.broadcast(parts)

    def all_reduce(self, total: Tensor, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        for child in children_of(self.rank, len(self.members)):
            total = combine(total, self._receive(torch.zeros_like(total), child))
        if self.rank:
            self._send(total, parent_of(self.rank))
        return self.broadcast(total)

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Fill the tensor with the root's."""
        if self.rank:
            self._receive(tensor, parent_of(self.rank))
        for child in reversed(children_of(self.rank, len(self.members))):
            self._send(tensor, child)
        return tensor

    def _send(self, tensor: Tensor, rank: int) -> None:
        dist.send(tensor, self.members[rank], self.group, self.tag)
        messages["sent"] += 1

    def _receive(self, tensor: Tensor, rank: int) -> Tensor:
        dist.recv(tensor, self.members[rank], self.group, self.tag)
        messages["received"] += 1
        return tensor
