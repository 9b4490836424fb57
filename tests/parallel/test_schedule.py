"""Sharing out heads, blocks and passes."""

import itertools
import random

import pytest

from megatrain.parallel.heads import deal_heads
from megatrain.parallel.schedule import Pass, passes_of_rank, share_blocks, timetable


@pytest.mark.parametrize(("heads", "key_heads"), [(9, 3), (4, 1), (32, 8), (5, 5), (14, 2)])
def test_each_query_head_goes_to_one_rank_with_its_own_key_head(heads, key_heads):
    for ranks in range(1, heads + 1):
        by_rank = deal_heads(heads, key_heads, ranks)
        assert [head for share in by_rank for head in share.queries] == list(range(heads))
        for share in by_rank:
            assert set(share.keys) == {head // (heads // key_heads) for head in share.queries} != set()
        assert sum(len(share.keys) for share in by_rank) == max(key_heads, ranks)


def test_a_heavy_head_leaves_the_last_stage_fewer_blocks():
    assert list(map(len, share_blocks([1.0] * 32, 4.0, 4))) == [9, 9, 9, 5]
    assert list(map(len, share_blocks([1.0] * 4, 5.0, 3))) == [2, 2, 0]


def test_blocks_are_shared_as_evenly_as_any_cut_can():
    generator = random.Random(0)
    for _ in range(20):
        costs, head = [generator.uniform(1, 3) for _ in range(7)], generator.uniform(0, 6)

        def unevenness(cuts, costs=costs, head=head):
            return sum(sum([*costs, head][a:b]) ** 2 for a, b in itertools.pairwise([0, *cuts, 8]))

        best = min(map(unevenness, itertools.combinations(range(1, 8), 2)))
        assert unevenness([share.start for share in share_blocks(costs, head, 3)[1:]]) == pytest.approx(best)


def test_every_pass_runs_once_after_its_input():
    for ranks, each, count in itertools.product(range(2, 7), range(1, 5), range(1, 20)):
        stages = ranks * each
        when = {done: at for at, tick in enumerate(timetable(ranks, stages, count)) for done in tick}
        for index in range(count):
            forward = [when[Pass(stage, index)] for stage in range(stages)]
            times = forward + [when[Pass(stage, index, True)] for stage in reversed(range(stages))]
            assert times == sorted(set(times))


@pytest.mark.parametrize("each", [1, 2, 4])
def test_the_bubble_is_the_least_that_the_method_has(each):
    assert len(timetable(4, 4 * each, 16)) == 2 * (16 * each + 3)


def test_one_f_one_b_holds_no_more_micro_batches_than_there_are_later_stages():
    for rank in range(4):
        held = itertools.accumulate(-1 if each.is_backward else 1 for each in passes_of_rank(rank, 4, 4, 32))
        assert max(held) == 4 - rank
