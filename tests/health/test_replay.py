import socket

import pytest

from megatrain.checkpoint.reader import Checkpoint
from tests.health.faults import (
    ALWAYS,
    BACKWARD,
    BACKWARD_NAN,
    FORWARD,
    FORWARD_NAN,
    OnFaultyDevice,
    incidents,
    outcomes,
    skipped,
)
from tests.health.incidents import log_of, saved_steps
from tests.parallel.splits import saved_model, split
from tests.ranks import run_on_ranks
from tests.runs import FSDP, ZERO, assert_identical, column, relative_error, settings_for, tensors

REPLAY = {"guard.replay": True}


def wide(ranks, layout, model="llama"):
    return pytest.param(ranks, layout, model, marks=pytest.mark.sweep)


def blamed(folder):
    return {each["step"]: each["ranks"] for each in incidents(folder, "device")}


@pytest.mark.parametrize(
    ("ranks", "layout", "model"),
    [
        (2, ZERO[2] | {"precision": "amp_fp16"}, "gpt2"),
        (2, FSDP | {"parallel.expert": 2}, "mixtral"),
        (2, split(tensor=2), "llama"),
        wide(2, split(pipeline=2)),
        wide(4, split(tensor=2)),
        wide(3, FSDP | {"precision": "amp_fp16"}, "gpt2"),
        wide(2, ZERO[0]),
        wide(2, ZERO[1] | {"precision": "amp_bf16"}),
        wide(2, ZERO[3] | {"model.activation_checkpointing": "full"}),
        wide(2, FSDP | {"model.float8": "rowwise", "precision": "amp_bf16"}),
        wide(2, ZERO[2] | split(tensor=2)),
        wide(2, split(context=2)),
        wide(4, split(pipeline=2)),
        wide(4, ZERO[1] | {"parallel.expert": 2}, "mixtral"),
    ],
)
def test_a_rank_that_errs_is_named_and_leaves_the_weights_of_a_clean_run(
    assets, tmp_path, ranks, layout, model
):
    """GPT-2 has dropout, and Mixtral a balancing loss on the last update's loads."""
    changes = layout | {"model.path": str(assets / model), "train.max_steps": 3, "optim.average": 2}
    changes |= {"train.micro_batch_size": 2} | ({"moe.balance": "batch"} if model == "mixtral" else {})
    if "parallel.pipeline" in layout:  # So that the last stage has a block too.
        changes |= saved_model(assets, tmp_path / "model", model, num_hidden_layers=4)
    run, clean = (settings_for(assets, "pretrain", tmp_path / name, changes) for name in ("run", "clean"))
    last = ranks - 1
    faults = {1: (last, FORWARD_NAN, [1]), 2: (0, FORWARD, [1]), 3: (last, BACKWARD, [1, 3])}
    errors = run_on_ranks(ranks, outcomes, (OnFaultyDevice(faults), run | REPLAY), ("pretrain", clean))
    assert errors == [[None, None]] * ranks
    assert blamed(tmp_path / "run") == {1: [last], 2: [0], 3: [last]}
    assert f"step 2: rank 0 on {socket.gethostname()} computed wrongly" in log_of(tmp_path / "run")
    assert_identical(tensors(tmp_path / "run", ""), tensors(tmp_path / "clean", ""))
    for key in ("loss", "grad_norm", "tokens", "skipped"):
        assert column(tmp_path / "run", key) == column(tmp_path / "clean", key)
    states = [Checkpoint.open(tmp_path / name).state for name in ("run", "clean")]
    for key in ("scaler", "moe", "guard", "moving_average", "data"):
        assert states[0].get(key) == states[1].get(key)


def test_one_rank_runs_only_suspicious_steps_again_and_stops_if_it_never_repeats_itself(assets, tmp_path):
    changes = saved_model(assets, tmp_path / "model", "deepseek_v3") | {"train.max_steps": 12}
    run, clean, stopped = (settings_for(assets, "pretrain", tmp_path / name, changes) for name in "abc")
    for each in (run, clean):
        each["moe.balance"] = "bias"
    task = OnFaultyDevice({10: (0, BACKWARD_NAN, [1]), 12: (0, BACKWARD, [1])})
    erratic = OnFaultyDevice({2: (0, BACKWARD, range(1, 99, 2))})
    ((errors, runs),) = run_on_ranks(
        1, outcomes_and_runs, (task, run | REPLAY), ("pretrain", clean), (erratic, stopped | REPLAY)
    )
    assert errors[:2] == [None, None] and blamed(tmp_path / "a") == {10: [0], 12: [0]}
    assert [runs[step] for step in (9, 10, 11, 12)] == [1, 3, 1, 3]
    assert_identical(tensors(tmp_path / "a", ""), tensors(tmp_path / "b", ""))
    assert "step 2: rank 0 on" in errors[2] and saved_steps(tmp_path / "c") == [1]


def outcomes_and_runs(*runs):
    return outcomes(*runs), runs[0][0].runs


def test_a_rank_that_errs_whenever_it_runs_a_step_is_gone_around_but_not_for_long(assets, tmp_path):
    run, clean, broken = (
        settings_for(assets, "pretrain", tmp_path / name, {"train.max_steps": steps, "optim.eps": 1e-6})
        for name, steps in (("run", 2), ("clean", 2), ("broken", 5))
    )
    task = OnFaultyDevice({1: (1, BACKWARD, ALWAYS), 2: (0, FORWARD_NAN, ALWAYS)})
    always = OnFaultyDevice(dict.fromkeys(range(9), (1, BACKWARD_NAN, ALWAYS)))
    errors, _ = run_on_ranks(
        2, outcomes, (task, run | REPLAY), ("pretrain", clean), (always, broken | REPLAY)
    )
    assert errors[:2] == [None, None] and blamed(tmp_path / "run") == {1: [1], 2: [0]}
    assert relative_error(tensors(tmp_path / "run"), tensors(tmp_path / "clean")) < 1e-5
    assert not skipped(tmp_path / "run")
    assert "step 4: rank 1 on" in errors[2] and saved_steps(tmp_path / "broken") == [3]
