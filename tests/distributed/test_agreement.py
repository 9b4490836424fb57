import time

import pytest

from megatrain.distributed import agreement
from megatrain.distributed.mesh import join_mesh
from megatrain.errors import UserError
from tests.ranks import run_on_ranks


def agree():
    agreement.MEETING_S = 0.1
    join_mesh("cpu")
    world = join_mesh("cpu", timeout_s=2).world
    counts = [{"a": 1}, {"b": -2, "a": 4}, {}][world.rank]
    assert world.reduce_counts(counts, "sum") == {"a": 5, "b": -2}
    assert world.reduce_counts(counts, "max") == {"a": 4, "b": -2}
    assert world.broadcast(counts, sender=1) == {"b": -2, "a": 4}
    with pytest.raises(UserError, match="on 1"), world.patiently():
        if world.rank:
            raise UserError(f"on {world.rank}")
    return world.on_rank_zero(lambda: time.sleep(3) or "late")


def test_ranks_agree_on_counts_and_errors_and_wait_for_work_that_outlasts_the_timeout():
    assert run_on_ranks(3, agree) == ["late"] * 3
