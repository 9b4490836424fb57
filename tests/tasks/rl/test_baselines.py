"""Resampling and the batch's baseline, against one step of REINFORCE in plain PyTorch."""

import json

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from megatrain.errors import UserError
from tests.architectures import load_plainly
from tests.runs import column, config_for, relative_error, task_for, tensors, train
from tests.tasks.rl.scoring import recorded, reward_of
from tests.tasks.rl.toy_runs import GROUP, PROMPTS, TEMPERATURE, toy_settings

ONE_STEP = {"train.max_steps": 1, "data.shuffle": False}
CASES = {
    "batch": ONE_STEP | {"rl.baseline": "batch", "rl.group_size": 1},
    "resampled": ONE_STEP | {"rl.resample": 5},
    "epoch": {"rl.resample": 5, "train.max_steps": None, "train.epochs": 1},
    "no_signal": ONE_STEP | {"rl.resample": 1, "rl.reward": "format", "rl.baseline": "batch"},
}


@pytest.fixture(scope="module")
def runs(toy, tmp_path_factory):
    folder = tmp_path_factory.mktemp("baselines")
    train(1, "rl", *(toy_settings(toy, folder / name, changes) for name, changes in CASES.items()))
    return folder


def groups_of(lines, size):
    """Each group's lines and advantages."""
    for group in (lines[start : start + size] for start in range(0, len(lines), size)):
        rewards = np.array([reward_of(ids, kind) for _, kind, ids in group], dtype=float)
        yield group, np.nan_to_num((rewards - np.nanmean(rewards)) / (np.nanstd(rewards, ddof=1) + 1e-4))


def assert_gradient(toy, run, groups):
    model, tokenizer = load_plainly(toy / "llama").eval(), AutoTokenizer.from_pretrained(toy / "llama")
    losses = []
    for group, advantages in groups:
        for (prompt, _, ids), advantage in zip(group, advantages, strict=True):
            logits = model(torch.tensor([tokenizer.encode(prompt) + ids])).logits[0, -len(ids) - 1 : -1]
            losses.append(
                advantage * torch.nn.functional.cross_entropy(logits / TEMPERATURE, torch.tensor(ids))
            )
    torch.stack(losses).mean().backward()
    expected = {name: 0.1 * parameter.grad for name, parameter in model.named_parameters()}
    assert relative_error(tensors(run, "optimizer/exp_avg/"), expected) < 1e-5


def test_a_batchs_baseline_compares_completions_of_different_prompts(toy, runs):
    assert_gradient(toy, runs / "batch", groups_of(recorded(runs / "batch.jsonl", 1), PROMPTS))


def test_resampling_takes_new_prompts_until_a_batch_of_groups_has_signal(toy, runs):
    lines = recorded(runs / "resampled.jsonl", 1)
    kept = [(group, each) for group, each in groups_of(lines, GROUP) if np.abs(each).max() > 1e-3]
    assert len(lines) == 2 * PROMPTS * GROUP
    assert column(runs / "resampled", "groups") == [len(kept)] and PROMPTS <= len(kept) < 2 * PROMPTS
    assert_gradient(toy, runs / "resampled", kept)


def test_an_epoch_with_resampling_meets_each_prompt_once(toy, runs):
    met = [json.loads(line)[1] for line in (runs / "epoch.jsonl").read_text().splitlines()]
    prompts = [json.loads(line)["prompt"] for line in (toy / "prompts.jsonl").read_text().splitlines()]
    assert sorted(met) == sorted(prompts * GROUP)


def test_a_step_that_finds_no_signal_has_no_gradient(runs):
    assert column(runs / "no_signal", "groups") == column(runs / "no_signal", "grad_norm") == [0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rl.resample": 1, "train.batch_ramp": {2: 1}}, "batch_ramp"),
        ({"rl.algorithm": "rloo", "rl.baseline": "batch"}, "baseline of its own"),
        ({"rl.overlong_buffer": 7}, "at most 6"),
        ({"rl.overlong_penalty": 2}, "needs rl.overlong_buffer"),
    ],
)
def test_settings_that_could_not_act_are_refused(toy, tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        task_for("rl", config_for("rl", toy_settings(toy, tmp_path / "run", changes)))
