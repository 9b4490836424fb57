"""Whole runs under `new_data: continue` with a new `data.seq_len`."""

import shutil

import pytest

from megatrain.checkpoint.reader import Checkpoint
from tests.released.archive import unpack_runs
from tests.released.runs import RELEASES, train_all
from tests.runs import ZERO, column, metrics, settings_for, status, train

ONWARD = {"new_data": "continue"}


def test_an_epoch_has_its_tokens_whatever_the_lengths(assets, tmp_path):
    epoch = {"train.max_steps": None, "train.epochs": 1, "train.batch_size": 8, "data.held_out": 0.1}
    run = settings_for(assets, "pretrain", tmp_path / "run", epoch)
    train(1, "pretrain", run | {"train.stop_after": 2}, run | {"output_dir": str(tmp_path / "whole")})
    longer = run | ONWARD | ZERO[2] | {"data.seq_len": 100, "train.batch_size": 3, "train.stop_after": 4}
    train(2, "pretrain", longer, run | ONWARD | {"data.seq_len": 24, "train.stop_after": 5})
    train(1, "pretrain", run | {"data.seq_len": 24})
    tokens = column(tmp_path / "run", "tokens")
    assert {256, 512, 812, 1112, 1304} < set(tokens) and status(tmp_path / "run")["status"] == "finished"
    assert tokens[-1] == column(tmp_path / "whole", "tokens")[-1]


def test_durations_in_tokens_count_the_tokens_that_the_run_has_had(assets, tmp_path):
    shutil.copy(assets / "text.jsonl", tmp_path / "late.jsonl")
    sources = [
        {"path": str(assets / "text.jsonl"), "weight": {"0 tokens": 2, "128 tokens": 1, "768 tokens": 0}},
        {"path": str(tmp_path / "late.jsonl"), "weight": {"768 tokens": 1}},
    ]
    changes = {"data.train": sources, "train.batch_size": 4, "data.seq_len": 16, "train.max_steps": 8}
    changes |= {"optim.schedule": "wsd", "optim.decay": "512 tokens"}
    run = settings_for(assets, "pretrain", tmp_path / "run", changes)
    longer = run | {"data.seq_len": 64}
    train(1, "pretrain", run | {"train.stop_after": 4}, longer | ONWARD | {"train.stop_after": 5}, longer)
    assert [line["tokens"] for line in metrics(tmp_path / "run")] == [64, 128, 192, 256, 512, 768, 1024, 1280]
    counts = Checkpoint.open(tmp_path / "run").state["data"]["counts"]
    assert [count for key, count in counts.items() if key.endswith("late.jsonl")] == [512]
    assert column(tmp_path / "run", "lr")[4:] == pytest.approx([1e-3, 1e-3, 1e-3, 5e-4])


@pytest.mark.parametrize("release", ["d111625", pytest.param("ec1fad6", marks=pytest.mark.sweep)])
def test_a_release_s_run_takes_a_new_length(tmp_path, release):
    folder, stopped = unpack_runs(tmp_path, release), RELEASES[release].stopped
    epoch = {"train.max_steps": None, "train.epochs": 1, "eval.every": None, "train.micro_batch_size": 64}
    mix = stopped["mix"].but(epoch | {"engine": "fsdp", "ds_config": None, "train.batch_size": 64}, ranks=1)
    shutil.copytree(folder / "runs/mix", folder / "runs/longer")
    tuning = stopped["sft_lora"].but(
        ONWARD | {"data.seq_len": 64, "engine": "fsdp", "ds_config": None}, ranks=1
    )
    train_all(folder, {"mix": mix, "longer": mix.but(ONWARD | {"data.seq_len": 100}), "sft_lora": tuning})
    same, longer = (Checkpoint.open(folder / "runs" / name).state for name in ("mix", "longer"))
    by_source = [
        {key: n for key, n in each["data"]["counts"].items() if "source" in key} for each in (same, longer)
    ]
    assert by_source[0] == by_source[1] != {} and same["progress"]["tokens"] == longer["progress"]["tokens"]
    assert column(folder / "runs/sft_lora", "samples") == column(folder / "unbroken/sft_lora", "samples")
