"""The tensor split's gathers and scatters, inside the matmuls beside them (asynchronous tensor parallelism).

Each is one exchange for each other rank, and the matmul goes rank by rank while the next one travels. Only
the weights' gradients take all tokens at once, since parts of them would have to be stored and added.

Shapes: T tokens of this rank, S of all ranks, E the model's features, F this rank's features of a layer.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from megatrain.models.recomputation import once, outside_graphs
from megatrain.parallel.collectives import Arriving, Peers, launch, wait


def gather_and_project(own: Tensor, weights_FE: Sequence[Tensor], peers: Peers) -> list[Tensor]:
    """All ranks' tokens, and then their product with each weight."""
    results = outside_graphs(_GatherAndProject.apply, own.flatten(0, -2), *peers, *weights_FE)
    return [each.view(*own.shape[:-2], *each.shape) for each in results]


def project_and_scatter(whole: Tensor, weight_EF: Tensor, peers: Peers) -> Tensor:
    """This rank's tokens of the sum of the ranks' products."""
    own_TE = outside_graphs(_ProjectAndScatter.apply, whole.flatten(0, -2), weight_EF, *peers)
    return own_TE.view(*whole.shape[:-2], *own_TE.shape)


def _shift(rows: Tensor, steps: int, peers: Peers) -> Tensor:
    """It launches a send to the rank so many further on, and a receive from the one as far back."""
    sent, received = (
        [rows.shape[0] if rank == (peers.rank + way) % peers.size else 0 for rank in range(peers.size)]
        for way in (steps, -steps)
    )
    return launch("all_to_all", rows, sent, received, peers.size, peers.name)


def _gather(own_TE: Tensor, project: Callable[[Tensor], list[Tensor]], peers: Peers) -> list[Tensor]:
    launched = [once(partial(_shift, own_TE, steps, peers)) for steps in range(1, peers.size)]
    by_rank = {peers.rank: [own_TE, *project(own_TE)]}
    for steps, part_TE in enumerate(map(wait, launched), 1):
        by_rank[(peers.rank - steps) % peers.size] = [part_TE, *project(part_TE)]
    return [torch.cat(parts) for parts in zip(*(by_rank[rank] for rank in range(peers.size)), strict=True)]


def _start_scatter(part_for: Callable[[int], Tensor], peers: Peers) -> Arriving:
    others = range(1, peers.size)
    launched = [_shift(part_for((peers.rank + steps) % peers.size), steps, peers) for steps in others]
    own_TE = part_for(peers.rank)
    return lambda: torch.stack([own_TE, *map(wait, launched)]).sum(0)  # One sum rounds once.


def _tokens_of(rank: int, whole: Tensor, peers: Peers) -> Tensor:
    return whole.unflatten(0, (peers.size, -1))[rank]


@torch.compiler.allow_in_graph
class _GatherAndProject(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own_TE: Tensor, rank: int, size: int, group: str, *weights_FE: Tensor) -> Any:
        ctx.peers = Peers(rank, size, group)
        whole_SE, *products = _gather(own_TE, lambda part: [part @ each.T for each in weights_FE], ctx.peers)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(whole_SE if any(ctx.needs_input_grad[4:]) else None, *weights_FE)
        return whole_SE, *products

    @staticmethod
    def backward(ctx: Any, grad_SE: Tensor | None, *grads_SF: Tensor | None) -> tuple[Tensor | None, ...]:
        whole_SE, *weights_FE = ctx.saved_tensors

        def part_for(rank: int) -> Tensor:
            total_TE = None if grad_SE is None else _tokens_of(rank, grad_SE, ctx.peers)
            for grad_SF, weight in zip(grads_SF, weights_FE, strict=True):
                if grad_SF is not None:
                    own_TF = _tokens_of(rank, grad_SF, ctx.peers)
                    total_TE = own_TF @ weight if total_TE is None else total_TE.addmm(own_TF, weight)
            assert total_TE is not None
            return total_TE

        by_tokens = _start_scatter(part_for, ctx.peers)
        by_weights = [
            grad_SF.T @ whole_SE if is_needed and grad_SF is not None else None
            for grad_SF, is_needed in zip(grads_SF, ctx.needs_input_grad[4:], strict=True)
        ]
        return by_tokens(), None, None, None, *by_weights


@torch.compiler.allow_in_graph
class _ProjectAndScatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole_SF: Tensor, weight_EF: Tensor, rank: int, size: int, group: str) -> Tensor:
        ctx.peers = Peers(rank, size, group)
        ctx.save_for_backward(whole_SF if ctx.needs_input_grad[1] else None, weight_EF)

        def part_for(rank: int) -> Tensor:
            part_TF = _tokens_of(rank, whole_SF, ctx.peers)
            # With `out` it isn't the operator whose results selective recomputation counts and keeps.
            return torch.mm(part_TF, weight_EF.T, out=part_TF.new_empty(part_TF.shape[0], weight_EF.shape[0]))

        return once(lambda: _start_scatter(part_for, ctx.peers)()).clone()

    @staticmethod
    def backward(ctx: Any, grad_TE: Tensor) -> tuple[Tensor | None, ...]:
        whole_SF, weight_EF = ctx.saved_tensors
        grad_SE, by_tokens_SF = _gather(grad_TE, lambda part: [part @ weight_EF], ctx.peers)
        return by_tokens_SF, None if whole_SF is None else grad_SE.T @ whole_SF, None, None, None
