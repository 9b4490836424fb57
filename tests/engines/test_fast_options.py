"""Compilation and float8 in real runs."""

import pytest

from tests.engines.test_same_update import assert_matches, plain_run
from tests.runs import FSDP, ZERO, column, relative_error, settings_for, tensors, train

ENGINES = {"fsdp": FSDP, "zero3": ZERO[3]}


def test_compiled_blocks_and_loss_give_the_plain_update(assets, tmp_path):
    compiled = {"compile": True, "train.batch_size": 4, "train.micro_batch_size": 2}
    runs = [
        settings_for(assets, "pretrain", tmp_path / name, each | compiled) for name, each in ENGINES.items()
    ]
    train(1, "pretrain", *runs)
    for run in runs:
        assert_matches(run, plain_run(run))


def assert_float8_follows_bf16(folder, engines):
    in_bf16 = tensors(folder / "bf16", "optimizer/exp_avg/")
    for name in engines:
        assert 0.02 < relative_error(tensors(folder / name, "optimizer/exp_avg/"), in_bf16) < 0.3
        assert column(folder / name, "loss") == pytest.approx(column(folder / "fsdp", "loss"), rel=1e-3)


def test_float8_follows_bf16_roughly_and_alike_on_both_engines(assets, tmp_path):
    pytest.importorskip("torchao")
    base = {"precision": "amp_bf16"}
    changes = {name: each | {"model.float8": True} for name, each in ENGINES.items()} | {"bf16": {}}
    train(
        1,
        "pretrain",
        *(settings_for(assets, "pretrain", tmp_path / name, base | each) for name, each in changes.items()),
    )
    assert_float8_follows_bf16(tmp_path, ENGINES)
