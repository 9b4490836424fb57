"""The counts of `tools/benchmark.py budget`, which a change must not raise."""

import itertools

import pytest

from tests.ranks import run_on_ranks
from tools.benchmarks.budget import BLOCKS, LAYOUTS, MICRO_BATCHES, STAGES, budget_of, compilations_of

# For each micro-batch: a block is gathered twice and reduced, and what is outside the blocks once.
_FSDP = 3 * BLOCKS + 2
_TRAINED = {"one rank": 0, "data 2": _FSDP, "context 2": _FSDP + 4 * BLOCKS + 1, "tensor 2": 8 * BLOCKS + 5}
_REFERENCE = {"data 2": BLOCKS + 1, "context 2": 3 * BLOCKS + 2, "tensor 2": 4 * BLOCKS + 3, "pipeline 2": 1}
_ONCE = {"one rank": 0, "data 2": 1, "context 2": 1, "tensor 2": 2, "pipeline 2": 2}
_QUICK = set(zip(STAGES, LAYOUTS, strict=True))
CASES = [
    pytest.param(*case, marks=[] if case in _QUICK else [pytest.mark.sweep])
    for case in itertools.product(STAGES, LAYOUTS)
]


def collectives(stage, layout):
    each = _TRAINED.get(layout, 2) + (stage == "dpo") * _REFERENCE.get(layout, 0)
    each -= 2 * (stage == "reward" and layout == "tensor 2")  # A scalar head needs no other rank's tokens.
    # The embeddings and the output layer are each gathered and reduced by themselves.
    each += 4 * (stage != "reward" and layout in ("data 2", "context 2"))
    return MICRO_BATCHES * each + _ONCE[layout]


@pytest.mark.parametrize(("stage", "layout"), CASES)
def test_a_step_waits_once_and_sends_no_more_than_its_layout_needs(stage, layout):
    (budget,) = run_on_ranks(1, budget_of, stage, layout)
    assert (budget.waits, budget.collectives) == (1, collectives(stage, layout))


def test_one_rank_copies_no_weights():
    (budget,) = run_on_ranks(1, budget_of, "pretrain", "one rank", "fp32")
    assert budget.copied_bytes < budget.weight_bytes / 4  # These are activations.


@pytest.mark.parametrize(("stage", "layout"), CASES)
def test_blocks_compile_whole_and_once(stage, layout):
    assert run_on_ranks(1, compilations_of, stage, layout) == [(0, 0)]
