"""What both engines do for a model that is split: sum the gradients of copies, and join slices."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from megatrain.distributed import fingerprints
from megatrain.distributed.agreement import Ranks
from megatrain.distributed.mesh import Mesh
from megatrain.distributed.shards import Placement

# The most that is copied into one message.
_BUCKET_ELEMENTS = 2**26


def counts_here(placement: Placement | None) -> bool:
    """The first of the ranks that hold one slice counts it in the norm."""
    return placement is None or placement.copies.is_first


def sum_over_copies(
    gradients: Mapping[str, Tensor], placements: Mapping[str, Placement], device: torch.device
) -> None:
    """Collective. It sums in place, with few messages: most of these gradients are a norm's."""
    buckets: dict[Ranks, list[list[Tensor]]] = {}
    for name, placement in placements.items():
        if name in gradients and placement.is_held and placement.copies.size > 1:
            filled = buckets.setdefault(placement.copies, [[]])
            if filled[-1] and sum(map(torch.numel, filled[-1])) + gradients[name].numel() > _BUCKET_ELEMENTS:
                filled.append([])
            filled[-1].append(gradients[name])
    for copies, filled in buckets.items():
        for bucket in filled:
            flat = copies.all_reduce(torch.cat([each.flatten() for each in bucket]).to(device))
            for gradient, total in zip(bucket, flat.split([each.numel() for each in bucket]), strict=True):
                gradient.copy_(total.view_as(gradient))


def sum_in_backward(parameter: Tensor, copies: Ranks, is_last: Callable[[], bool]) -> None:
    """Sums the copies' gradients for an engine whose shards of one slice differ between its ranks.

    A vector's gradient is small enough to keep until the step's last micro-batch, and is sent only then.
    """
    kept: list[Tensor] = []

    def summed(gradient: Tensor) -> Tensor:
        exact = gradient.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        if kept:
            exact += kept.pop()
        if gradient.ndim < 2 and not is_last():
            kept.append(exact)
            return torch.zeros_like(gradient)
        fingerprints.note(exact, with_sum=True)
        fingerprints.note(copies.all_reduce(exact), is_received=True)
        return exact.to(gradient.dtype)

    if copies.size > 1:
        parameter.register_hook(summed)


def joined(
    slices: Iterator[tuple[str, Tensor]], placements: Mapping[str, Placement], mesh: Mesh, dtype: Any
) -> Iterator[tuple[str, Tensor]]:
    """Collective. Whole parameters, one at a time, from this rank's slices in the model's order."""
    if not placements:
        yield from slices
    for name, placement in placements.items():
        whole = torch.zeros(placement.shape, dtype=placement.dtype or dtype, device=mesh.device)
        if placement.is_held:
            own_name, values = next(slices)
            assert own_name == name
            if placement.copies.is_first and (placement.is_expert or mesh.layer.rank < mesh.tensor.size):
                whole[placement.slices] = values
        yield name, mesh.model.all_reduce(whole)
