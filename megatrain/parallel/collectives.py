"""Collectives that autograd and the compiler can see through, and that run beside the computation.

One rule makes every split's gradient right: a tensor that several ranks hold has on each of them a part of
its gradient, and the parts add up. `add_results` ends that: all ranks go on with the same loss.

A collective is two nodes of autograd's graph, its start and its end. The backward pass starts the adjoint at
the second and waits for it at the first, so it overlaps whatever the forward pass overlaps.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed._functional_collectives  # It gives the operators their fake kernels.
from torch import Tensor

from megatrain.distributed import fingerprints
from megatrain.distributed.agreement import Ranks
from megatrain.models.recomputation import once, outside_graphs

_ops = torch.ops._c10d_functional
_ADJOINTS = {"all_gather": "reduce_scatter", "reduce_scatter": "all_gather", "all_to_all": "all_to_all"}

MOST_PARTS = 4
"""An overlapped exchange has at most so many, and hides all but the first."""

Arriving = Callable[[], Tensor]
"""It waits for a collective that has started, and gives the result, which must not be changed in place."""


class Peers(NamedTuple):
    """A group by its name, which a compiled graph can hold."""

    rank: int
    size: int
    name: str

    @classmethod
    def of(cls, ranks: Ranks) -> "Peers":
        return cls(ranks.rank, ranks.size, ranks.device_group.group_name if ranks.device_group else "")


def all_gather(part: Tensor, dim: int, peers: Peers) -> Tensor:
    return part if peers.size == 1 else _along("all_gather", part, dim, peers)


def reduce_scatter(whole: Tensor, dim: int, peers: Peers) -> Tensor:
    return _along("reduce_scatter", whole, dim, peers)


def start_all_to_all(
    rows: Tensor, sent: list[int], received: list[int], peers: Peers, is_kept: bool = True
) -> Arriving:
    """Unless its result `is_kept`, a recomputed block does it again."""
    return _start("all_to_all", rows, sent, received, peers, is_kept)


def all_to_all(rows: Tensor, sent: list[int], received: list[int], peers: Peers) -> Tensor:
    return start_all_to_all(rows, sent, received, peers)()


def overlapped(
    count: int,
    send: Callable[[int], Arriving],
    work: Callable[[int, Tensor], Tensor],
    send_back: Callable[[int, Tensor], Arriving],
) -> list[Tensor]:
    """So many parts go out, are worked on and return. Each is worked on while its neighbours travel."""
    arriving, results = send(0), []
    returning: Arriving | None = None
    for index in range(count):
        inputs = arriving()
        if index + 1 < count:
            arriving = send(index + 1)
        outputs = work(index, inputs)
        if returning is not None:
            results.append(returning())
        returning = send_back(index, outputs)
    assert returning is not None
    return [*results, returning()]


def add_results(part: Tensor, peers: Peers) -> Tensor:
    return part if peers.size == 1 else _AddResults.apply(part, peers.name)


def launch(kind: str, rows: Tensor, sent: list[int], received: list[int], size: int, group: str) -> Tensor:
    """It starts a collective past autograd. Nothing but `wait` may read the result."""
    fingerprints.note(rows := rows.contiguous(), with_sum=True)
    if kind == "all_gather":
        return _ops.all_gather_into_tensor(rows, size, group)
    if kind == "reduce_scatter":
        return _ops.reduce_scatter_tensor(rows, "sum", size, group)
    return _ops.all_to_all_single(rows, received, sent, group)


def wait(launched: Tensor) -> Tensor:
    fingerprints.note(arrived := _ops.wait_tensor(launched), is_received=True)
    return arrived


def _along(kind: str, tensor: Tensor, dim: int, peers: Peers) -> Tensor:
    rows = _start(kind, tensor.transpose(0, dim), [], [], peers, True)()
    # A copy, since a model's code may add to it in place.
    return rows.transpose(0, dim).clone(memory_format=torch.contiguous_format)


def _start(
    kind: str, rows: Tensor, sent: list[int], received: list[int], peers: Peers, is_kept: bool
) -> Arriving:
    started = outside_graphs(_Start.apply, rows, is_kept, kind, sent, received, peers.size, peers.name)
    return partial(
        outside_graphs, _End.apply, *started, _ADJOINTS[kind], received, sent, peers.size, peers.name
    )


# Where Dynamo traces a `Function` whose result is also one of its intermediates, as after a `contiguous()`
# that copies nothing, PyTorch 2.11 gives it a gradient of zero. So Dynamo is kept out of ours.
@torch.compiler.allow_in_graph
class _Start(torch.autograd.Function):
    """Beside the result it gives a blank of the input's shape, whose gradient is the adjoint in flight."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, is_kept: bool, kind: str, *arguments: Any) -> tuple[Tensor, Tensor]:
        start = partial(launch, kind, rows, *arguments)
        ctx.mark_non_differentiable(launched := once(start) if is_kept else start())
        ctx.set_materialize_grads(False)
        return rows.new_empty(()).expand(rows.shape), launched

    @staticmethod
    def backward(ctx: Any, launched: Tensor, _: None) -> tuple[Tensor | None, ...]:
        return wait(launched), *[None] * 6


@torch.compiler.allow_in_graph
class _End(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, blank: Tensor, launched: Tensor, *adjoint: Any) -> Tensor:
        ctx.adjoint = adjoint
        return wait(launched)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        kind, *arguments = ctx.adjoint
        return launch(kind, grad, *arguments), *[None] * 6


@torch.compiler.allow_in_graph
class _AddResults(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, group: str) -> Tensor:
        fingerprints.note(part, with_sum=True)
        return wait(_ops.all_reduce(part.contiguous(), "sum", group))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, None
