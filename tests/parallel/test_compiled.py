"""Compiled blocks under splits. `.ci/run` also runs this file on the oldest PyTorch that we support."""

import pytest
import torch

from tests.architectures import load_plainly
from tests.parallel.splits import EXACTING, assert_plain_update, saved_model, split
from tests.ranks import run_on_ranks
from tests.reference import global_batches, next_token_loss, train_plainly
from tests.runs import config_for, settings_for, train_here


def compile_and_count(*runs):
    # The tracing is what a split can break; generating the kernels would take minutes.
    with torch.compiler.set_stance(force_backend="aot_eager"):
        train_here("sft", *runs)
    return torch._dynamo.utils.counters["graph_break"], torch._dynamo.utils.counters["stats"]["unique_graphs"]


@pytest.mark.parametrize(
    "layout", [split(tensor=2), pytest.param(split(context=2), marks=pytest.mark.sweep)], ids=str
)
def test_compiled_splits_give_the_plain_update(assets, tmp_path, layout):
    model = saved_model(assets, tmp_path / "model", "llama")
    changes = EXACTING | model | layout | {"compile": True, "train.max_steps": 1}
    run = settings_for(assets, "sft", tmp_path / "run", changes)
    breaks, graphs = run_on_ranks(2, compile_and_count, run)[0]
    assert graphs and not breaks
    config = config_for("sft", run)
    batches = global_batches("sft", config, 1)
    plain = train_plainly(load_plainly(model["model.path"]), batches, next_token_loss, config.optim)
    assert_plain_update([run], plain)
