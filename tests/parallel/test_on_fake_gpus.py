"""A whole step of the real engine and splits, on fake CUDA tensors."""

import pytest

from tests.ranks import run_on_ranks
from tests.runs import config_for, settings_for
from tools.trace_step import trace_step

SPLITS = {"parallel.context": 2, "parallel.tensor": 2, "parallel.pipeline": 2}


@pytest.mark.parametrize(("splits", "rank"), [({}, 0), (SPLITS, 0), (SPLITS, 15)])
def test_a_step_waits_for_the_device_once_however_it_is_split(assets, splits, rank):
    sizes = {"head_dim": 16, "num_hidden_layers": 4}  # So that the last stage has a block beside the head.
    changes = {"precision": "amp_bf16", "model.overrides": sizes, "train.batch_size": 4}
    config = config_for("pretrain", settings_for(assets, "pretrain", "unused", changes | splits))
    (traced,) = run_on_ranks(1, trace_step, config, rank, 16)
    assert traced.waits == ["FsdpEngine.reduce"]
    assert (
        traced.operators["megatrain::varlen_attention_backward"] and traced.operators["aten::_fused_adamw_"]
    )
    for name in (
        "_c10d_functional::all_to_all_single",
        "_c10d_functional::reduce_scatter_tensor",
        "c10d::send",
    ):
        assert bool(traced.operators[name]) == bool(splits)
