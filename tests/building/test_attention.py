"""Whole runs with the attention kernel that they choose."""

import os
from pathlib import Path

import megatrain
from megatrain.checkpoint.reader import Checkpoint
from megatrain.kernels import attention, attention_choice
from megatrain.kernels.trials import Trial
from tests.parallel.splits import EXACTING, assert_same_run, saved_model, split
from tests.ranks import run_on_ranks
from tests.runs import ZERO, settings_for, train_stages

# The other tests' models have heads too small for any kernel but the plain one.
SIZES = {"head_dim": 16}


def chosen(run):
    state = Checkpoint.open(run["output_dir"]).state
    return [name for key, name in state["kernels"].items() if key.startswith("attention")]


def test_the_update_is_that_of_plain_kernels_on_both_engines_and_under_every_split(assets, tmp_path):
    model = (
        saved_model(assets, tmp_path / "model", "gemma3_text", **SIZES) | EXACTING | {"train.max_steps": 2}
    )
    layouts = [{}, ZERO[3], split(context=2), split(tensor=2) | ZERO[3], split(pipeline=2)]
    sdpa = {"kernels": {"attention": "sdpa"}}
    changes = {
        "pretrain": [{"kernels": "plain"}, *layouts],
        "dpo": [{"kernels": "plain"}, sdpa | split(context=2)],
    }
    runs = {
        stage: [
            settings_for(assets, stage, tmp_path / f"{stage}{n}", model | each) for n, each in enumerate(some)
        ]
        for stage, some in changes.items()
    }
    run_on_ranks(2, train_stages, [(stage, run) for stage, some in runs.items() for run in some])
    for plain, *others in runs.values():
        assert chosen(plain) == []
        for run in others:
            assert chosen(run) in (["native"], ["sdpa"])
            assert_same_run(run, plain)


def train_beside_planted_kernels(run, cache):
    used, right = [], attention.KERNELS["sdpa"]

    def planted(name, change=lambda each: each):
        def attend(inputs, layout, options):
            used.append(name)
            return right.attend((*inputs[:2], change(inputs[2])), layout, options)

        return right._replace(attend=attend)

    kernels = {"backward": planted("backward", lambda value: 2 * value - value.detach())}
    kernels |= {"a": planted("a"), "b": planted("b"), "plain": attention.KERNELS["plain"]}
    attention.KERNELS.clear()
    attention.KERNELS.update(kernels)
    attention_choice._obstacle = lambda *_: None
    attention_choice._FLOPS_WORTH_TIMING["cpu"] = 0
    last_used = []
    for steps, fastest in [(1, "b"), (2, "a")]:
        os.environ["MEGATRAIN_CACHE"] = f"{cache}/{steps}"
        Trial.time = lambda _, names, fastest=fastest: {name: 1.0 + (name != fastest) for name in names}
        megatrain.train("sft", run | {"train.max_steps": steps})
        last_used.append(used[-1])
    return last_used


def test_a_run_trains_with_the_winner_and_its_resume_keeps_it_though_another_is_now_faster(assets, tmp_path):
    run = settings_for(
        assets, "sft", tmp_path / "run", saved_model(assets, tmp_path / "model", "llama", **SIZES)
    )
    assert run_on_ranks(1, train_beside_planted_kernels, run, tmp_path) == [["b", "b"]]
    log = Path(run["output_dir"], "train.log").read_text()
    assert "backward isn't used: it differs" in log and "attention: b, as before the resume" in log
