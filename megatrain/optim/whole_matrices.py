"""Running a function on whole matrices, of which each rank holds boxes. The ranks share the work."""

import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megatrain.distributed.agreement import Ranks
from megatrain.distributed.shards import Shard

ROUND_ELEMENTS = 2**26
"""The most that a rank assembles at a time, unless one matrix is larger."""


class _Matrix(NamedTuple):
    name: str
    place: tuple[int, ...]
    """Its index along the leading axes of a parameter that is a stack of matrices."""
    shape: tuple[int, ...]
    """The other axes. All but the first make the columns."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class _Overlap(NamedTuple):
    """The region in which a matrix and one of a rank's boxes meet."""

    matrix: _Matrix
    in_matrix: tuple[slice, ...]
    box: int
    in_box: tuple[int, ...]


class _Message(NamedTuple):
    overlaps: list[_Overlap]
    ranks: list[int]
    """Those that it goes to, or the one that it comes from."""


Route = list[_Message]
Messages = list[tuple[list[Tensor], list[int]]]


class _Round(NamedTuple):
    mine: list[_Matrix]
    shards_out: Route
    shards_in: Route
    results_out: Route
    results_in: Route


class WholeMatrices:
    """Each matrix goes to one rank, and its result back to every rank that holds a part of it."""

    def __init__(
        self,
        layouts: Mapping[str, Shard],
        sides: Mapping[str, tuple[int, int]],
        ranks: Ranks,
        device: torch.device,
    ) -> None:
        """Collective. `sides` has the rows and columns of each parameter's matrices."""
        self._ranks, self._device = ranks, device
        self._places = ranks.gather(
            {
                name: [shard.is_replica, [[box.offsets, box.values.shape] for box in shard.boxes]]
                for name, shard in layouts.items()
                if shard.boxes
            }
        )
        matrices = [each for name in sides for each in _matrices(name, layouts[name].shape, sides[name])]
        self._rounds = [self._plan(by_rank) for by_rank in _assign(matrices, ranks.size)]
        self._places.clear()  # They grow with the ranks, and only planning reads them.
        ranks.all_reduce(torch.zeros(1, device=device))  # NCCL needs every rank in a group's first call.

    def transform(self, function: Callable[[str, Tensor], Tensor], values: Mapping[str, Shard]) -> None:
        """Collective. Replace this rank's bf16 boxes of each parameter by those of `function`'s results.

        The function is given the parameter's name and one of its matrices.
        """
        nothing = torch.empty(0, dtype=torch.bfloat16, device=self._device)

        def of_shards(route: Route) -> Messages:
            return [
                ([values[o.matrix.name].boxes[o.box].values[o.in_box] for o in overlaps], ranks)
                for overlaps, ranks in route
            ]

        def of_wholes(route: Route, wholes: dict[_Matrix, Tensor]) -> Messages:
            return [([wholes[o.matrix][o.in_matrix] for o in overlaps], ranks) for overlaps, ranks in route]

        for plan in self._rounds:
            wholes = {matrix: nothing.new_empty(matrix.shape) for matrix in plan.mine}
            _exchange(of_shards(plan.shards_out), of_wholes(plan.shards_in, wholes), nothing, self._ranks)
            for matrix, whole in wholes.items():
                wholes[matrix] = function(matrix.name, whole.flatten(1)).reshape(matrix.shape)
            _exchange(of_wholes(plan.results_out, wholes), of_shards(plan.results_in), nothing, self._ranks)

    def _plan(self, by_rank: list[list[_Matrix]]) -> _Round:
        own, ranks = self._ranks.rank, range(len(by_rank))
        return _Round(
            by_rank[own],
            shards_out=_route(self._overlaps(some, own, replicas=False) for some in by_rank),
            shards_in=_route(self._overlaps(by_rank[own], rank, replicas=False) for rank in ranks),
            results_out=_merged(_route(self._overlaps(by_rank[own], rank, replicas=True) for rank in ranks)),
            results_in=_route(self._overlaps(some, own, replicas=True) for some in by_rank),
        )

    def _overlaps(self, matrices: Sequence[_Matrix], rank: int, replicas: bool) -> Iterator[_Overlap]:
        for matrix in matrices:
            is_replica, boxes = self._places[rank].get(matrix.name, (False, ()))
            for number, (offsets, sizes) in enumerate(boxes if replicas or not is_replica else ()):
                in_box = tuple(at - offset for at, offset in zip(matrix.place, offsets, strict=False))
                if all(0 <= at < size for at, size in zip(in_box, sizes, strict=False)):
                    region = tuple(slice(at, at + size) for at, size in zip(offsets, sizes, strict=True))
                    yield _Overlap(matrix, region[len(in_box) :], number, in_box)


def _matrices(name: str, shape: tuple[int, ...], sides: tuple[int, int]) -> Iterator[_Matrix]:
    stacked = len(shape) - 2 if shape[-2:] == sides else 0
    return (
        _Matrix(name, index, shape[stacked:]) for index in itertools.product(*map(range, shape[:stacked]))
    )


def _assign(matrices: list[_Matrix], ranks: int) -> Iterator[list[list[_Matrix]]]:
    """Each round's matrices by rank. The costliest goes first, to the rank that has least work."""

    def cost(matrix: _Matrix) -> int:
        return matrix.size * min(matrix.shape[0], matrix.size // matrix.shape[0])

    waiting = sorted(matrices, key=cost)
    while waiting:
        by_rank: list[list[_Matrix]] = [[] for _ in range(ranks)]
        loads = [(0, rank, 0) for rank in range(ranks)]
        while waiting:
            work, rank, elements = loads[0]
            if elements and elements + waiting[-1].size > ROUND_ELEMENTS:
                break
            matrix = waiting.pop()
            by_rank[rank].append(matrix)
            heapq.heapreplace(loads, (work + cost(matrix), rank, elements + matrix.size))
        yield by_rank


def _route(by_rank: Iterable[Iterator[_Overlap]]) -> Route:
    messages = (_Message(list(overlaps), [rank]) for rank, overlaps in enumerate(by_rank))
    return [message for message in messages if message.overlaps]


def _merged(route: Route) -> Route:
    """Replicas of a shard get one and the same message, so that the buffer doesn't grow with their number."""
    merged: dict[str, _Message] = {}
    for overlaps, ranks in route:
        regions = repr([(each.matrix, each.in_matrix) for each in overlaps])
        merged.setdefault(regions, _Message(overlaps, [])).ranks.extend(ranks)
    return list(merged.values())


def _exchange(sources: Messages, targets: Messages, nothing: Tensor, ranks: Ranks) -> None:
    """Send each of the sources to its ranks, and fill each of the targets with what its rank sends."""
    sent: dict[int, Tensor] = {}
    for tensors, receivers in sources:
        sent |= dict.fromkeys(receivers, torch.cat([t.to(nothing.device).flatten() for t in tensors]))
    received = {sender: nothing.new_empty(sum(map(torch.numel, tensors))) for tensors, (sender,) in targets}
    ranks.exchange(sent, received)
    for tensors, (sender,) in targets:
        for target, part in zip(tensors, received[sender].split([t.numel() for t in tensors]), strict=True):
            target.copy_(part.view(target.shape))
