"""Running a function on whole matrices, of which each rank holds a range. The ranks share the work."""

import heapq
import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megatrain.distributed.mesh import Mesh
from megatrain.engines.engine import Piece

ROUND_ELEMENTS = 2**26
"""The most that a rank assembles at a time, unless one matrix is larger."""


class _Matrix(NamedTuple):
    name: str
    start: int
    """Within the flattened parameter, which may be a stack of matrices."""
    rows: int
    columns: int

    @property
    def size(self) -> int:
        return self.rows * self.columns


class _Overlap(NamedTuple):
    """Where a matrix and a rank's piece meet."""

    matrix: _Matrix
    in_matrix: slice
    in_piece: slice


Route = list[list[_Overlap]]
"""For each rank, what passes between it and this one."""


class _Round(NamedTuple):
    mine: list[_Matrix]
    pieces_out: Route
    pieces_in: Route
    results_out: Route
    results_in: Route


class WholeMatrices:
    """Each matrix goes to one rank, and its result back to every rank that holds a part of it."""

    def __init__(self, pieces: Mapping[str, Piece], sides: Mapping[str, tuple[int, int]], mesh: Mesh) -> None:
        """Collective. `sides` has the rows and columns of each parameter's matrices."""
        self._mesh, self._rank = mesh, mesh.world.rank
        names = list(sides)
        mine = [(pieces[name].start, pieces[name].length, pieces[name].is_replica) for name in names]
        table = mesh.world.gather_integers([int(value) for place in mine for value in place])
        self._places = {name: [row[3 * at : 3 * at + 3] for row in table] for at, name in enumerate(names)}
        matrices = [
            _Matrix(name, start, rows, columns)
            for name, (rows, columns) in sides.items()
            for start in range(0, math.prod(pieces[name].shape), rows * columns)
        ]
        self._rounds = [self._plan(hands) for hands in _deal(matrices, mesh.world.size)]

    def transform(self, function: Callable[[Tensor], Tensor], values: Mapping[str, Tensor]) -> None:
        """Collective. Replace this rank's flat range of each parameter by that of `function`'s results."""
        dtype, device = next(iter(values.values())).dtype, self._mesh.device

        def of_pieces(route: Route) -> list[list[Tensor]]:
            return [[values[each.matrix.name][each.in_piece] for each in part] for part in route]

        def of_wholes(route: Route, wholes: dict[_Matrix, Tensor]) -> list[list[Tensor]]:
            return [[wholes[each.matrix][each.in_matrix] for each in part] for part in route]

        for plan in self._rounds:
            wholes = {matrix: torch.empty(matrix.size, dtype=dtype, device=device) for matrix in plan.mine}
            _exchange(of_pieces(plan.pieces_out), of_wholes(plan.pieces_in, wholes), dtype, device)
            for matrix, whole in wholes.items():
                wholes[matrix] = function(whole.view(matrix.rows, matrix.columns)).reshape(-1)
            _exchange(of_wholes(plan.results_out, wholes), of_pieces(plan.results_in), dtype, device)

    def _plan(self, hands: list[list[_Matrix]]) -> _Round:
        mine, ranks = hands[self._rank], range(len(hands))
        return _Round(
            mine,
            pieces_out=[self._overlaps(hand, self._rank, replicas=False) for hand in hands],
            pieces_in=[self._overlaps(mine, rank, replicas=False) for rank in ranks],
            results_out=[self._overlaps(mine, rank, replicas=True) for rank in ranks],
            results_in=[self._overlaps(hand, self._rank, replicas=True) for hand in hands],
        )

    def _overlaps(self, matrices: list[_Matrix], rank: int, replicas: bool) -> list[_Overlap]:
        found = []
        for matrix in matrices:
            start, length, is_replica = self._places[matrix.name][rank]
            low, high = max(start, matrix.start), min(start + length, matrix.start + matrix.size)
            if low < high and (replicas or not is_replica):
                in_matrix = slice(low - matrix.start, high - matrix.start)
                found.append(_Overlap(matrix, in_matrix, slice(low - start, high - start)))
        return found


def _deal(matrices: list[_Matrix], ranks: int) -> Iterator[list[list[_Matrix]]]:
    """Rounds of one hand for each rank: the costliest matrix first, to the rank that has least work."""

    def cost(matrix: _Matrix) -> int:
        return matrix.size * min(matrix.rows, matrix.columns)

    waiting = sorted(matrices, key=cost)
    while waiting:
        hands: list[list[_Matrix]] = [[] for _ in range(ranks)]
        loads = [(0, rank, 0) for rank in range(ranks)]
        while waiting:
            work, rank, elements = loads[0]
            if elements and elements + waiting[-1].size > ROUND_ELEMENTS:
                break
            matrix = waiting.pop()
            hands[rank].append(matrix)
            heapq.heapreplace(loads, (work + cost(matrix), rank, elements + matrix.size))
        yield hands


def _exchange(
    sources: list[list[Tensor]], targets: list[list[Tensor]], dtype: torch.dtype, device: torch.device
) -> None:
    """Send `sources[rank]` to each rank, and fill `targets[rank]` with what it sends."""
    sent_sizes, sizes = ([sum(map(len, part)) for part in side] for side in (sources, targets))
    nothing = torch.empty(0, dtype=dtype, device=device)
    received = sent = torch.cat([nothing, *(tensor.to(device) for part in sources for tensor in part)])
    if len(sources) > 1:
        received = sent.new_empty(sum(sizes))
        dist.all_to_all_single(received, sent, sizes, sent_sizes)
    flat = [tensor for part in targets for tensor in part]
    for target, part in zip(flat, received.split([len(tensor) for tensor in flat]), strict=False):
        target.copy_(part)
