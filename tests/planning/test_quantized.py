import pytest

from tests.planning.test_against_real_steps import measure_each
from tests.ranks import run_on_ranks
from tools.benchmarks.plan import Case, config_of, planned, write_models

LORA = {"lora.rank": 4, "model.activation_checkpointing": "full"}


@pytest.mark.sweep
def test_a_4_bit_base_is_planned_within_15_percent(tmp_path):
    write_models(tmp_path, width=256, layers=8)
    case, plain = (Case("sft", "llama", 2, LORA | each) for each in ({"model.quantize": "nf4"}, {}))
    config = config_of(case, tmp_path, seq_len=32)
    (measured,) = max(run_on_ranks(2, measure_each, [("sft", config)]))
    peak, unquantized = (planned(c, config_of(c, tmp_path, 32))[1].memory.peak for c in (case, plain))
    assert peak == pytest.approx(measured, rel=0.15)
    assert unquantized > 1.3 * measured
