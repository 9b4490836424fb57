"""A model that was grown from a run goes on at that run's place."""

import shlex

import pytest
import torch

from megatrain.checkpoint.reader import Checkpoint
from megatrain.cli.main import main
from megatrain.config.loading import read_settings
from tests.ranks import run_on_ranks
from tests.runs import ZERO, column, errors_of, metrics, settings_for, tensors, train, train_stages


def printed_run(capsys, *arguments):
    main(["grow", *map(str, arguments)])
    _, stage, *words = shlex.split(capsys.readouterr().out.splitlines()[-1])
    return stage, read_settings(words)


def test_the_printed_command_goes_on_with_the_next_batch_rate_and_loss(assets, tmp_path, capsys):
    shared = {"train.max_steps": 6, "optim.schedule": "linear", "optim.warmup": 2}
    made = {"model.from_scratch": True, "model.overrides": {"num_hidden_layers": 1}, "optim.base_width": 16}
    runs = {"pretrain": shared | made | {"optim.base_depth": 1}, "sft": shared | {"lora.rank": 2}}
    first = [
        (stage, settings_for(assets, stage, tmp_path / f"{stage}{stop}", own | {"train.stop_after": stop}))
        for stage, own in runs.items()
        for stop in (3, None)
    ]
    run_on_ranks(1, train_stages, first)
    main(["grow", str(tmp_path / "pretrain3"), str(tmp_path / "deeper"), "--layers", "2"])
    stage, onward = printed_run(capsys, tmp_path / "deeper", tmp_path / "pretrain", "--experts", 4)
    tuning = printed_run(capsys, tmp_path / "sft3", tmp_path / "sft", "--intermediate_size", 64)
    stopped = onward | {"train": onward["train"] | {"stop_after": 5}}
    run_on_ranks(2, train_stages, [(stage, stopped), (stage, onward | ZERO[3]), tuning])

    for stage in runs:
        unbroken, run = tmp_path / f"{stage}None", tmp_path / f"{stage}-run"
        for key in ("step", "batch_hash", "lr", "tokens"):
            assert column(run, key)[-3:] == column(unbroken, key)[-3:]
        assert metrics(run)[0]["loss"] == pytest.approx(
            metrics(unbroken)[3]["loss"], abs=1e-5 + 0.01 * (stage != "sft")
        )
        assert metrics(run)[0]["flops"] > metrics(unbroken)[3]["flops"]
        assert not (run / "final/grown_from").exists()
    weights = tensors(tmp_path / "pretrain-run")
    experts = weights["model.layers.1.mlp.experts.down_proj"]
    assert weights["model.layers.1.self_attn.o_proj.weight"].any() and not torch.equal(*experts[:2])
    state = Checkpoint.open(tmp_path / "pretrain-run").state
    assert state["optimizer"]["scalars"]["step"] == 3 and state["progress"]["updates"] == 6

    slip = settings_for(assets, "pretrain", tmp_path / "slip", {"resume": str(tmp_path / "pretrain")})
    assert "model.path gives other weights" in run_on_ranks(1, errors_of, [("pretrain", slip)])[0][0]


def test_a_run_that_has_ended_is_told_to_raise_its_length(assets, tmp_path, capsys):
    train(1, "pretrain", settings_for(assets, "pretrain", tmp_path / "run", {"train.max_steps": 1}))
    main(["grow", str(tmp_path / "run"), str(tmp_path / "out"), "--layers", "3"])
    assert "a larger --train.max_steps" in capsys.readouterr().out
