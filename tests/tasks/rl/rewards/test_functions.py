import asyncio
import math
import re
import signal
import sys
import time

import numpy as np
import pytest
import torch
from transformers.trainer_callback import TrainerState

from megatrain.config.rl import RlConfig
from megatrain.data.chat.rows import PromptRow
from megatrain.errors import UserError
from megatrain.inference.interface import Completion
from megatrain.tasks.rl.rewards.functions import Context, RewardFunctions
from megatrain.tasks.rl.rewards.loading import load_functions
from megatrain.tasks.rl.rewards.samples import Sample

MESSAGES = [{"role": "user", "content": "hard"}]
ROWS = [PromptRow(np.array([1]), "easy", {"answer": 4}), PromptRow(np.array([2]), MESSAGES, {})]
SAMPLES = [
    Sample(row, f"data.jsonl:{line}", Completion(np.array([5, 6]), np.zeros(2), False), text)
    for line, row in enumerate(ROWS, 1)
    for text in ("4", "5")
]


def score(timeout_s=5, context=None, **functions):
    return RewardFunctions(functions, timeout_s).score(
        SAMPLES, context or Context(["answer"], TrainerState())
    )


def test_a_function_gets_the_keywords_that_trl_passes():
    seen, context = {}, Context(["answer"], TrainerState(global_step=3))

    def reward(log_metric, log_extra, trainer_state, **keywords):
        seen.update(keywords, step=trainer_state.global_step)
        log_metric("parsed", 0.5)
        log_extra("note", list("abcd"))
        return [True, np.float32(2), torch.tensor(3), None]

    np.testing.assert_equal(score(context=context, reward=reward), {"reward": [1, 2, 3, math.nan]})
    assert seen == {
        "prompts": ["easy", "easy", MESSAGES, MESSAGES],
        "completions": ["4", "5", *([{"role": "assistant", "content": text}] for text in "45")],
        "completion_ids": [[5, 6]] * 4,
        "answer": [4, 4, None, None],
        "step": 3,
    }
    assert (context.metrics, context.extras) == ({"parsed": [0.5]}, {"note": list("abcd")})


def test_async_functions_run_at_the_same_time():
    both_here = asyncio.Barrier(2)

    async def reward(completions, **_):
        await both_here.wait()
        return np.ones(len(completions))

    assert score(first=reward, second=reward) == {"first": [1] * 4, "second": [1] * 4}


def test_a_function_may_use_alarms_of_its_own():
    def reward(completions, **_):
        signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
        signal.alarm(0)
        return [1] * len(completions)

    assert score(reward=reward) == {"reward": [1] * 4}


def swallow_errors_and_wait():
    while True:
        try:
            time.sleep(60)
        except Exception:
            continue


FAULTS = {
    "raised ZeroDivisionError.* at .*test_functions.py": lambda: 1 / 0,
    "raised SystemExit": lambda: sys.exit(0),
    "returned 1 rewards for 2 completions": lambda: [1.0],
    "returned a float and not a list": lambda: 1.0,
    "returned inf as a reward": lambda: [math.inf] * 2,
    "returned '1' as a reward": lambda: ["1"] * 2,
    "didn't return within rl.reward_timeout": swallow_errors_and_wait,
    "didn't return": lambda: re.match(r"(a+)+$", "a" * 60 + "b"),
}


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("cause", FAULTS)
def test_a_fault_names_the_function_and_the_prompt(cause, is_async):
    def reward(prompts, **_):
        return FAULTS[cause]() if MESSAGES in prompts else [0] * len(prompts)

    async def async_reward(**keywords):
        return reward(**keywords)

    with pytest.raises(UserError, match=f"judge {cause}.*the prompt at data.jsonl:2, 'hard'"):
        score(0.1, fine=lambda prompts, **_: [0] * len(prompts), judge=async_reward if is_async else reward)


def test_an_async_function_that_waits_for_ever_is_named():
    async def reward(**_):
        await asyncio.Event().wait()

    with pytest.raises(UserError, match=r"judge didn't return.*data.jsonl:1"):
        score(0.1, judge=reward)


def test_a_file_can_import_its_neighbour_and_take_options(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    (tmp_path / "reward_neighbour.py").write_text("BONUS = 10")
    (tmp_path / "json.py").write_text(
        "import json\nfrom reward_neighbour import BONUS\n"
        "def score(completions, more): return [json.loads('1') + BONUS + more] * len(completions)"
    )
    settings = RlConfig(reward={"function": f"{tmp_path}/json.py:score", "options": {"more": 100}})
    assert score(reward=load_functions(settings.reward)[0]) == {"reward": [111] * 4}


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        ("numeric", "names no function; write FILE.py:NAME"),
        ("absent.py:score", "there is no file .*absent.py"),
        ("good.py:scor", "defines no 'scor'; did you mean score"),
        ("broken.py:score", "importing broken.py raised NameError.*broken.py:2"),
        ("absent.module:score", "raised ModuleNotFoundError"),
        ({"function": "numeric_answer", "options": {"colum": "a"}}, "has no option 'colum'"),
    ],
)
def test_a_wrong_reference_says_what_is_wrong(reward, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", list(sys.path))
    (tmp_path / "good.py").write_text("def score(completions): ...")
    (tmp_path / "broken.py").write_text("\nundefined")
    with pytest.raises(UserError, match=message):
        load_functions(RlConfig(reward=reward).reward)
