"""Who runs what in a pipeline: blocks by stage, and each rank's order of forward and backward passes.

Stage s is on rank s % ranks. With one stage on each rank the order is 1F1B, and with more it is interleaved.
"""

from collections import deque
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, chain
from typing import NamedTuple

from megatrain.parallel.heads import deal


class Pass(NamedTuple):
    stage: int
    micro_batch: int
    is_backward: bool = False

    @property
    def following(self) -> "Pass":
        """The one that takes its output, unless the pipeline ends here."""
        return self._replace(stage=self.stage + (-1 if self.is_backward else 1))


def share_blocks(costs: Sequence[float], head_cost: float, stages: int) -> list[range]:
    """Consecutive blocks for each stage, at the least sum of squared costs. The head may have one alone."""
    before, count = [0.0, *accumulate(costs)], len(costs)
    best: dict[int, tuple[float, list[int]]] = {0: (0.0, [0])}  # By the number of blocks given out so far.
    for _ in range(stages - 1):
        best = {
            end: min(
                (total + (before[end] - before[start]) ** 2, [*cuts, end])
                for start, (total, cuts) in best.items()
                if start < end
            )
            for end in range(min(best) + 1, count + 1)
        }
    _, cuts = min(
        (total + (before[count] - before[start] + head_cost) ** 2, cuts)
        for start, (total, cuts) in best.items()
    )
    return list(map(range, cuts, [*cuts[1:], count]))


def passes_of_rank(rank: int, ranks: int, stages: int, micro_batches: int) -> list[Pass]:
    own = range(rank, stages, ranks)
    rounds = deal(micro_batches, max(1, micro_batches // ranks))
    forward = [Pass(stage, index) for some in rounds for stage in own for index in some]
    backward = [Pass(stage, index, True) for some in rounds for stage in reversed(own) for index in some]
    later_ranks = ranks - rank - 1
    ahead = later_ranks if len(own) == 1 else 2 * later_ranks + (len(own) - 1) * len(rounds[0])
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
