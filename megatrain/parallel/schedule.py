"""Who runs what in a pipeline: blocks by stage, and each rank's order of forward and backward passes.

Stage s is on rank s % ranks. With one stage on each rank the order is 1F1B, and with more it is interleaved.
"""

from collections import deque
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

import numpy as np

from megatrain.parallel.heads import deal


class Pass(NamedTuple):
    stage: int
    micro_batch: int
    is_backward: bool = False

    @property
    def following(self) -> "Pass":
        """The one that takes its output, unless the pipeline ends here."""
        return self._replace(stage=self.stage + (-1 if self.is_backward else 1))


def share_blocks(costs: Sequence[float], head_cost: float, stages: int, with_head: int = 0) -> list[range]:
    """Consecutive blocks for each stage, at the least sum of squared costs. The head may have one alone.

    The last blocks, so many as `with_head`, stay with the head, as prediction layers must.
    """
    count, free = len(costs), len(costs) - with_head
    costs, head_cost = costs[:free], head_cost + sum(costs[free:])
    before = np.cumsum([0.0, *costs])
    spans = before[None, :] - before[:, None]  # By a stage's first block and its end.
    squares = np.where(np.triu(np.ones_like(spans), 1) > 0, spans**2, np.inf)
    best = np.r_[0.0, np.full(len(costs), np.inf)]  # By the number of blocks given out so far.
    starts: list[np.ndarray] = []
    for _ in range(stages - 1):
        totals = best[:, None] + squares
        best, starts = totals.min(0), [totals.argmin(0), *starts]
    cuts = [int((best + (spans[:, -1] + head_cost) ** 2).argmin()), count]
    for start_by_end in starts:
        cuts.insert(0, int(start_by_end[cuts[0]]))
    return list(map(range, cuts, cuts[1:]))


def passes_ahead(rank: int, ranks: int, stages: int, micro_batches: int) -> int:
    """The forward passes that a rank runs before it takes forward and backward ones in turn."""
    later_ranks, longest_round = ranks - rank - 1, -(-micro_batches // max(1, micro_batches // ranks))
    return later_ranks if stages == ranks else 2 * later_ranks + (stages // ranks - 1) * longest_round


def passes_of_rank(rank: int, ranks: int, stages: int, micro_batches: int) -> list[Pass]:
    own = range(rank, stages, ranks)
    rounds = deal(micro_batches, max(1, micro_batches // ranks))
    forward = [Pass(stage, index) for some in rounds for stage in own for index in some]
    backward = [Pass(stage, index, True) for some in rounds for stage in reversed(own) for index in some]
    ahead = passes_ahead(rank, ranks, stages, micro_batches)
    steady = list(zip(forward[ahead:], backward, strict=False))
    return [*forward[:ahead], *chain(*steady), *backward[len(steady) :]]


@lru_cache(maxsize=16)
def timetable(ranks: int, stages: int, micro_batches: int) -> list[list[Pass]]:
    """All ranks' passes, tick by tick, each as early as its input allows.

    Messages go in this one order on every rank, so no two ranks can wait for each other.
    """
    waiting = [deque(passes_of_rank(rank, ranks, stages, micro_batches)) for rank in range(ranks)]
    ready = {Pass(0, index) for index in range(micro_batches)}
    ticks = []
    while tick := [queue.popleft() for queue in waiting if queue and queue[0] in ready]:
        ticks.append(tick)
        for done in tick:
            turns = done.stage == stages - 1 and not done.is_backward
            ready.add(done._replace(is_backward=True) if turns else done.following)
    assert not any(waiting), "the schedule is stuck"
    return ticks
