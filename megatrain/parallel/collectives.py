"""Collectives that autograd and the compiler can see through.

One rule makes every split's gradient right: a tensor that several ranks hold has on each of them a part of
its gradient, and the parts add up. `add_results` ends that: all ranks go on with the same loss.
"""

from typing import Any, NamedTuple

import torch
import torch.distributed._functional_collectives  # It gives each operator its adjoint as its backward.
from torch import Tensor

from megatrain.distributed.agreement import Ranks
from megatrain.distributed.fingerprints import exchanged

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
    if peers.size == 1:
        return part
    rows = _exchange(_ops.all_gather_into_tensor, part.transpose(0, dim), peers.size, peers.name)
    return rows.transpose(0, dim).contiguous()


def reduce_scatter(whole: Tensor, dim: int, peers: Peers) -> Tensor:
    rows = _exchange(_ops.reduce_scatter_tensor, whole.transpose(0, dim), "sum", peers.size, peers.name)
    return rows.transpose(0, dim).contiguous()


def all_to_all(flat: Tensor, sent: list[int], received: list[int], peers: Peers) -> Tensor:
    return _exchange(_ops.all_to_all_single, flat, received, sent, peers.name)


def add_results(part: Tensor, peers: Peers) -> Tensor:
    return part if peers.size == 1 else exchanged(lambda own: _AddResults.apply(own, peers.name), part)


def _exchange(operator: Any, sent: Tensor, *arguments: Any) -> Tensor:
    return exchanged(lambda own: _ops.wait_tensor(operator(own, *arguments)), sent.contiguous())


# Where Dynamo traces a `Function` whose result is also one of its intermediates, as after a `contiguous()`
# that copies nothing, PyTorch 2.11 gives it a gradient of zero. So Dynamo is kept out of the one we need.
@torch.compiler.allow_in_graph
class _AddResults(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, group: str) -> Tensor:
        return _ops.wait_tensor(_ops.all_reduce(part.contiguous(), "sum", group))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, None
