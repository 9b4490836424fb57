"""Whole runs with tools and an environment."""

import json

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from megatrain.errors import UserError
from tests.architectures import load_plainly
from tests.runs import (
    FSDP,
    ZERO,
    assert_identical,
    column,
    config_for,
    relative_error,
    task_for,
    tensors,
    train,
)
from tests.tasks.rl.scoring import recorded
from tests.tasks.rl.toy_runs import GROUP, TEMPERATURE, tool_settings
from tests.tasks.rl.toy_tools import CALLS, Counter, echo, fail

LAYOUTS = {"fsdp": FSDP, "zero3_sharded": ZERO[3] | {"rl.sampler": "sharded", "rl.max_sequences": 4}}


@pytest.fixture(scope="module")
def runs(caller, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tools")
    alone = {
        "alone": {},
        "one_step": {"train.max_steps": 1, "train.batch_size": 6, "rl.log_completions": 24},
        "ppo": {"rl.algorithm": "ppo", "rl.epochs": 1, "lora.rank": 2, "train.max_steps": 1},
    }
    resumed = [tool_settings(caller, folder / "resumed", each) for each in ({"train.stop_after": 1}, {})]
    train(1, "rl", *(tool_settings(caller, folder / name, each) for name, each in alone.items()), *resumed)
    train(2, "rl", *(tool_settings(caller, folder / name, each) for name, each in LAYOUTS.items()))
    return folder


@pytest.fixture(scope="module")
def tokenizer(caller):
    return AutoTokenizer.from_pretrained(caller / "llama")


def sampled_mask(ids, tokenizer):
    """The model writes no single characters, and an end of turn only after its own tokens or a header."""
    header = tokenizer.encode("<|im_start|>assistant\n")
    mask = [token < len(CALLS) + 2 for token in ids]
    for place, token in enumerate(ids):
        if token == tokenizer.eos_token_id:
            mask[place] = place == 0 or mask[place - 1] or ids[:place][-len(header) :] == header
    return np.array(mask)


def test_the_gradient_is_plain_pytorchs_on_the_sampled_ids(caller, runs, tokenizer):
    model, lines, losses = load_plainly(caller / "llama"), recorded(runs / "one_step.jsonl", 1), []
    rewards = np.array([len(messages) + value / 4 for _, messages, _, value in lines]).reshape(-1, GROUP)
    advantages = (rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, ddof=1, keepdims=True) + 1e-4)
    for (prompt, _, ids, _), advantage in zip(lines, advantages.ravel(), strict=True):
        question, tools = [{"role": "user", "content": prompt}], [echo, fail, Counter().count]
        start = tokenizer.apply_chat_template(question, tools, add_generation_prompt=True)["input_ids"]
        logits = model(torch.tensor([start + ids])).logits[0, len(start) - 1 : -1] / TEMPERATURE
        mask = sampled_mask(ids, tokenizer)
        losses.append(advantage * torch.nn.functional.cross_entropy(logits[mask], torch.tensor(ids)[mask]))
    torch.stack(losses).mean().backward()
    expected = {name: 0.1 * parameter.grad for name, parameter in model.named_parameters()}
    assert relative_error(tensors(runs / "one_step", "optimizer/exp_avg/"), expected) < 1e-4
    lengths = [sampled_mask(ids, tokenizer).sum() for _, _, ids, _ in lines]
    assert max(lengths) == 8 and column(runs / "one_step", "length") == pytest.approx([np.mean(lengths)])


def test_results_are_appended_as_the_template_writes_them_with_special_tokens_as_text(runs, tokenizer):
    results = []
    for _, messages, ids, _ in recorded(runs / "one_step.jsonl", 1):
        own = [message["content"] for message in messages if message["role"] == "tool"]
        written = tokenizer.decode(np.array(ids)[~sampled_mask(ids, tokenizer)].tolist())
        expected = "".join(f"\n<|im_start|>tool\n{each}<|im_end|>" for each in own)
        assert written.replace("\n<|im_start|>assistant\n", "") == expected
        assert ids.count(tokenizer.eos_token_id) == len(messages) - (ids[-1] != tokenizer.eos_token_id)
        results += own
    assert "<|im_end|>!" in results


def test_failures_are_told_to_the_model_and_counted(runs):
    episodes = [messages for _, messages, _, _ in recorded(runs / "one_step.jsonl", 1)]
    errors = [m["content"] for each in episodes for m in each if m["content"].startswith("{'error'")]
    for cause in ("no luck", "there is no tool 'absent'", "malformed"):
        assert any(cause in error for error in errors)
    assert column(runs / "one_step", "tool_errors")[0] >= len(errors) / len(episodes)
    turns = [sum(message["role"] == "assistant" for message in each) for each in episodes]
    assert set(turns) == {1, 2, 3} and column(runs / "one_step", "turns") == pytest.approx([np.mean(turns)])
    assert {each[-1]["role"] for each in episodes} == {"assistant"}


def test_each_episode_has_its_own_environment(runs):
    for prompt, messages, _, value in recorded(runs / "one_step.jsonl", 1):
        start = prompt.count("x")
        assert prompt.endswith(f" from {start}") == bool(start % 2)
        counts = [int(message["content"]) for message in messages if message.get("name") == "count"]
        assert counts == list(range(start + 1, value + 1))


def test_samples_show_whole_episodes(runs, tokenizer):
    shown = [
        json.loads(line)["completion"] for line in (runs / "one_step/samples.jsonl").read_text().splitlines()
    ]
    whole = [
        tokenizer.decode(ids).removesuffix("<|im_end|>")
        for _, _, ids, _ in recorded(runs / "one_step.jsonl", 1)
    ]
    assert sorted(shown) == sorted(whole)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_has_the_same_episodes_and_update(runs, layout):
    for step in (1, 2):
        assert recorded(runs / f"{layout}.jsonl", step) == recorded(runs / "alone.jsonl", step)
    moments = [tensors(runs / name, "optimizer/exp_avg/") for name in (layout, "alone")]
    assert relative_error(*moments) < 1e-4


def test_a_resume_is_exact_and_ppo_with_lora_sees_the_samplers_tokens(runs):
    assert_identical(tensors(runs / "resumed", ""), tensors(runs / "alone", ""))
    assert column(runs / "ppo", "turns")[0] > 1 and column(runs / "ppo", "sampler_gap")[0] < 1e-5


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"chat.plain_text": True}, "need a chat template"),
        ({"rl.tools": "tests.tasks.rl.toy_tools:score"}, "needs type hints, and a docstring"),
        ({"rl.tools": ["tests.tasks.rl.toy_tools:fail"] * 2}, "two tools are called fail"),
        ({"rl.environment": "builtins:dict"}, "has no method reset"),
        ({"rl.environment": "tests.tasks.rl.toy_tools:fail"}, "making one raised ValueError"),
        ({"rl.environment": None, "rl.tools": []}, "max_turns needs rl.tools"),
        ({"rl.tool_timeout": "1 h"}, "raise distributed.timeout"),
    ],
)
def test_mistakes_are_found_before_the_model_loads(caller, tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        task_for("rl", config_for("rl", tool_settings(caller, tmp_path / "run", changes)))
