"""A model that was grown from a run goes on at that run's place."""

import os
import shlex

import pytest
import torch

from megatrain.checkpoint.reader import Checkpoint
from megatrain.cli.main import main
from megatrain.config.loading import read_settings
from tests.ranks import run_on_ranks
from tests.released.archive import unpack_runs
from tests.released.runs import STOP
from tests.runs import ZERO, column, errors_of, metrics, settings_for, tensors, train, train_stages


def printed_run(capsys, *arguments):
    main(["grow", *map(str, arguments)])
    _, stage, *words = shlex.split(capsys.readouterr().out.splitlines()[-1])
    return stage, read_settings(words)


def train_in(folder, runs):
    os.chdir(folder)
    train_stages(runs)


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
        first = metrics(run)[0]  # A mixture's loss has a balancing term.
        assert first.get("cross_entropy", first["loss"]) == pytest.approx(
            metrics(unbroken)[3]["loss"], abs=1e-5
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
    main(["grow", str(tmp_path / "pretrainNone"), str(tmp_path / "ended"), "--layers", "3"])
    assert "a larger --train.max_steps" in capsys.readouterr().out


@pytest.mark.sweep
@pytest.mark.parametrize(("release", "name"), [("d111625", "muon"), ("ec1fad6", "moe")])
def test_a_release_s_run_goes_on_grown(tmp_path, capsys, monkeypatch, release, name):
    monkeypatch.chdir(folder := unpack_runs(tmp_path, release))
    stage, onward = printed_run(capsys, f"runs/{name}", "grown", "--layers", 3)
    run_on_ranks(1, train_in, folder, [(stage, onward | {"engine": "fsdp", "ds_config": None})])
    for key in ("batch_hash", "lr"):
        assert column(folder / "grown-run", key) == column(folder / "unbroken" / name, key)[STOP:]


@pytest.mark.sweep
def test_trained_prediction_layers_go_on_in_the_grown_model(assets, tmp_path, capsys):
    run = settings_for(assets, "pretrain", tmp_path / "run", {"mtp.layers": 1, "train.max_steps": 3})
    train(1, "pretrain", run | {"train.stop_after": 2})
    flags = ["--layers", 3, "--intermediate_size", 64, "--experts", 2]
    onward = printed_run(capsys, tmp_path / "run", tmp_path / "grown", *flags)
    run_on_ranks(1, train_stages, [("pretrain", run), onward])
    grown, unbroken = (metrics(tmp_path / each)[-1] for each in ("grown-run", "run"))
    (key,) = (key for key in unbroken if "mtp" in key and "loss" in key)
    assert grown[key] == pytest.approx(unbroken[key], abs=1e-5)
