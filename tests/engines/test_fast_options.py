"""Compilation in real runs."""

from tests.engines.test_same_update import assert_matches, plain_run
from tests.runs import FSDP, ZERO, settings_for, train

ENGINES = {"fsdp": FSDP, "zero3": ZERO[3]}


def test_compiled_blocks_and_loss_give_the_plain_update(assets, tmp_path):
    compiled = {"compile": True, "train.batch_size": 4, "train.micro_batch_size": 2}
    runs = [
        settings_for(assets, "pretrain", tmp_path / name, each | compiled) for name, each in ENGINES.items()
    ]
    train(1, "pretrain", *runs)
    for run in runs:
        assert_matches(run, plain_run(run))
