"""The benchmark's comparison, on smaller models."""

import pytest

from tests.bf16 import bf16_products
from tests.ranks import run_on_ranks
from tools.benchmarks.plan import CASES, config_of, measure, planned, write_models


def measure_each(runs):
    with bf16_products():  # Beneath the memory count, which sees only their results.
        return [measure(stage, config).peak for stage, config in runs]


@pytest.mark.parametrize(
    "cases",
    [[*CASES[:2], *CASES[24:26]], pytest.param([*CASES[2:8], CASES[23]], marks=pytest.mark.sweep)],
    ids=["quick", "more"],
)
def test_the_planned_peak_is_within_15_percent_of_the_measured_one(tmp_path, cases):
    write_models(tmp_path, width=256, layers=3)
    configs = [config_of(case, tmp_path, seq_len=128) for case in cases]
    by_rank = run_on_ranks(
        2, measure_each, [(c.stage, config) for c, config in zip(cases, configs, strict=True)]
    )
    peaks = [planned(case, config)[1].memory.peak for case, config in zip(cases, configs, strict=True)]
    assert peaks == pytest.approx(list(map(max, *by_rank)), rel=0.15)
