"""A run goes on from any split and engine under any other."""

import pytest
import torch

from megatrain.checkpoint.reader import Checkpoint
from tests.architectures import load_plainly
from tests.parallel.splits import EXACTING, assert_same_run, saved_model, split
from tests.released.archive import unpack_runs
from tests.released.runs import FSDP, STOPPED, close_to, figures, train_all, weights
from tests.runs import ZERO, assert_identical, settings_for, tensors, train


def test_one_run_walks_through_every_split_and_both_engines(assets, tmp_path):
    walk = [
        (2, split(pipeline=2, virtual_stages=2) | {"train.micro_batch_size": 1}),
        (2, split(tensor=2) | ZERO[3]),
        (4, split(context=2) | ZERO[2]),
        (4, split(tensor=4)),
        (4, split(context=2, tensor=2) | ZERO[1]),
        (4, split(context=2, pipeline=2)),
        (1, {}),
    ]
    shared = EXACTING | saved_model(assets, tmp_path / "model", "llama", num_hidden_layers=4)
    shared |= {"model.from_scratch": True, "train.max_steps": len(walk)}
    whole, walked = (
        settings_for(assets, "pretrain", tmp_path / name, shared) for name in ("whole", "walked")
    )
    legs = [
        (ranks, walked | layout | {"train.stop_after": step}) for step, (ranks, layout) in enumerate(walk, 1)
    ]
    for ranks in (2, 4):
        train(ranks, "pretrain", *(run for size, run in legs if size == ranks))
    train(1, "pretrain", walked, whole)
    assert_same_run(walked, whole, "tokens")
    assert Checkpoint.open(tmp_path / "walked").shapes == Checkpoint.open(tmp_path / "whole").shapes
    assert_identical(
        dict(load_plainly(tmp_path / "walked/final").named_parameters()), tensors(tmp_path / "walked")
    )


@pytest.mark.sweep
def test_initial_weights_are_the_same_on_every_layout(assets, tmp_path):
    fresh = {"model.from_scratch": True, "train.stop_after": 0}
    layouts = [{}, split(tensor=4), split(tensor=2, pipeline=2), split(tensor=2) | ZERO[3]]
    runs = [
        settings_for(assets, "pretrain", tmp_path / str(i), fresh | each) for i, each in enumerate(layouts)
    ]
    train(4, "pretrain", *runs)
    for run in runs[1:]:
        assert_identical(tensors(run["output_dir"]), tensors(runs[0]["output_dir"]))


def test_runs_that_the_release_stopped_go_on_under_a_split(tmp_path):
    layouts = {
        "mix": split(tensor=2),
        "sft_lora": split(context=2),
        "dpo": split(pipeline=2) | FSDP,
    }
    folder = unpack_runs(tmp_path)
    train_all(folder, {name: STOPPED[name].but(layout, ranks=2) for name, layout in layouts.items()})
    for name in layouts:
        run, unbroken = folder / "runs" / name, folder / "unbroken" / name
        actual, expected = figures(run), figures(unbroken)
        assert {key: actual[key] for key in expected} == close_to(expected), name
        torch.testing.assert_close(weights(run / "final"), weights(unbroken / "final"), rtol=0, atol=1e-5)
