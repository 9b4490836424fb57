"""Compiled blocks under splits. `.ci/run` also runs this file on the oldest PyTorch that we support."""

import pytest
import torch

from megatrain.distributed.internals import recent_collectives
from tests.architectures import load_plainly
from tests.parallel.splits import EXACTING, assert_plain_update, assert_same_run, saved_model, split
from tests.ranks import run_on_ranks
from tests.reference import global_batches, next_token_loss, train_plainly
from tests.runs import config_for, settings_for, train, train_here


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


def count_exchanges(run):
    compile_and_count(run)
    return sum("all_to_all" in each.name for each in recent_collectives())


@pytest.mark.sweep
def test_compiled_recomputation_repeats_no_collective(assets, tmp_path):
    model = saved_model(assets, tmp_path / "model", "qwen3")
    changes = EXACTING | model | split(tensor=2) | {"compile": True, "train.max_steps": 1}
    plain, recomputing = (
        settings_for(assets, "sft", tmp_path / mode, changes | {"model.activation_checkpointing": mode})
        for mode in ("none", "full")
    )
    assert run_on_ranks(2, count_exchanges, recomputing) == run_on_ranks(2, count_exchanges, plain) != [0, 0]
    assert_same_run(recomputing, plain)


@pytest.mark.parametrize(
    ("family", "layout", "mode"),
    [
        ("qwen3_moe", {"parallel.expert": 2}, "full"),
        pytest.param("qwen3_moe", {"parallel.expert": 2} | split(tensor=2), "full", marks=pytest.mark.sweep),
        pytest.param("deepseek_v3", {"parallel.expert": 2}, "selective", marks=pytest.mark.sweep),
        pytest.param("qwen3", split(context=2), "selective", marks=pytest.mark.sweep),
        # Its experts are a direct part of the block.
        pytest.param("gemma4_text", {"parallel.expert": 2}, "selective", marks=pytest.mark.sweep),
    ],
    ids=str,
)
def test_recomputed_blocks_stay_compiled_and_give_the_unsplit_update(assets, tmp_path, family, layout, mode):
    """Its micro-batches differ in length, so that later graphs also fit an earlier one."""
    changes = EXACTING | saved_model(assets, tmp_path / "model", family) | {"train.max_steps": 2}
    whole = settings_for(assets, "sft", tmp_path / "whole", changes)
    changes |= layout | {"compile": True, "model.activation_checkpointing": mode}
    run = settings_for(assets, "sft", tmp_path / "run", changes)
    train(1, "sft", whole)
    _, graphs = run_on_ranks(2, compile_and_count, run)[0]
    assert graphs > 2  # The loss has two.
    assert_same_run(run, whole)
