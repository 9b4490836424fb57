"""Collectives that autograd and the compiler can see through.

One rule makes every split's gradient right: a tensor that several ranks hold has on each of them a part of
its gradient, and the parts add up. `add_results` ends that: all ranks go on with the same loss.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatrain.distributed.agreement import Ranks

_ops = torch.ops._c10d_functional


class Peers(NamedTuple):
    """A group by its name, which a compiled graph can hold."""

    rank: int
    size: int
    name: str

    @classmethod
    def of(cls, ranks: Ranks) -> "Peers":
        return cls(ranks.rank, ranks.size, ranks.device_group.group_name if ranks.device_group else "")


def all_gather(part: Tensor, dim: int, peers: Peers) -> Tensor:
    return part if peers.size == 1 else _AllGather.apply(part, dim % part.ndim, peers.size, peers.name)


def reduce_scatter(whole: Tensor, dim: int, peers: Peers) -> Tensor:
    return _ReduceScatter.apply(whole, dim % whole.ndim, peers.size, peers.name)


def all_to_all(flat: Tensor, sent: list[int], received: list[int], peers: Peers) -> Tensor:
    return _AllToAll.apply(flat, sent, received, peers.name)


def add_results(part: Tensor, peers: Peers) -> Tensor:
    return part if peers.size == 1 else _AddResults.apply(part, peers.name)


def _gathered(part: Tensor, dim: int, size: int, group: str) -> Tensor:
    rows = part.transpose(0, dim).contiguous()
    return _ops.wait_tensor(_ops.all_gather_into_tensor(rows, size, group)).transpose(0, dim).contiguous()


def _scattered(whole: Tensor, dim: int, size: int, group: str) -> Tensor:
    rows = whole.transpose(0, dim).contiguous()
    return (
        _ops.wait_tensor(_ops.reduce_scatter_tensor(rows, "sum", size, group)).transpose(0, dim).contiguous()
    )


def _exchanged(flat: Tensor, sent: list[int], received: list[int], group: str) -> Tensor:
    return _ops.wait_tensor(_ops.all_to_all_single(flat.contiguous(), received, sent, group))


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, dim: int, size: int, group: str) -> Tensor:
        ctx.options = dim, size, group
        return _gathered(part, dim, size, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _scattered(grad, *ctx.options), None, None, None


class _ReduceScatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, dim: int, size: int, group: str) -> Tensor:
        ctx.options = dim, size, group
        return _scattered(whole, dim, size, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _gathered(grad, *ctx.options), None, None, None


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, flat: Tensor, sent: list[int], received: list[int], group: str) -> Tensor:
        ctx.options = received, sent, group
        return _exchanged(flat, sent, received, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _exchanged(grad, *ctx.options), None, None, None


class _AddResults(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, group: str) -> Tensor:
        return _ops.wait_tensor(_ops.all_reduce(part.contiguous(), "sum", group))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, None
