"""RL on a split model: each completion is sampled and scored once, and the update is the unsplit one."""

from pathlib import Path

import pytest

from tests.parallel.splits import assert_same_run, split
from tests.runs import ZERO, train
from tests.tasks.rl.toy_runs import tool_settings, toy_settings


def scored(run):
    return len(Path(f"{run['output_dir']}.jsonl").read_text().splitlines())


@pytest.mark.parametrize(
    ("changes", "layouts"),
    [
        ({"rl.kl": 0.1, "rl.minibatches": 2}, [split(context=2) | ZERO[3], split(pipeline=2)]),
        ({"rl.algorithm": "ppo", "train.batch_size": 1}, [split(tensor=2)]),  # One rank has no prompt.
    ],
    ids=["grpo", "ppo"],
)
def test_the_update_is_the_unsplit_one(toy, tmp_path, changes, layouts):
    whole, *runs = (
        toy_settings(toy, tmp_path / str(i), changes | each) for i, each in enumerate([{}, *layouts])
    )
    train(2, "rl", whole, *runs)
    for run in runs:
        assert_same_run(run, whole, "reward", "tokens")
        assert scored(run) == scored(whole)


def test_episodes_with_tools(caller, tmp_path):
    whole, run = (
        tool_settings(caller, tmp_path / str(i), each) for i, each in enumerate([{}, split(tensor=2)])
    )
    train(2, "rl", whole, run)
    assert_same_run(run, whole, "reward", "tokens")
    assert scored(run) == scored(whole)
