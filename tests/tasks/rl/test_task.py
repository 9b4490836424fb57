import json

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM

from megatrain.errors import UserError
from megatrain.tasks.rl.task import Rl
from tests.ranks import run_on_ranks
from tests.runs import column, config_for, metrics, status, train, train_here
from tests.tasks.rl.scoring import recorded, reward_of
from tests.tasks.rl.toy_runs import GROUP, PROMPTS, toy_settings
from tools import rl_curves

SCORING = "tests.tasks.rl.scoring"


@pytest.fixture(scope="module")
def runs(toy, tmp_path_factory):
    folder = tmp_path_factory.mktemp("task")
    summed = toy_settings(
        toy,
        folder / "summed",
        {"data.train_on_eval": True, "data.eval": str(toy / "prompts.jsonl"), "log.tensorboard": True},
    )
    summed["rl.reward"] = [summed["rl.reward"], {"function": f"{SCORING}:length", "weight": -0.5}]
    changes = {
        "evaluated": {
            "data.train_on_eval": True,
            "data.eval": str(toy / "prompts.jsonl"),
            "train.max_steps": 1,
            "rl.eval_temperature": 2,
        },
        "bf16": {"precision": "amp_bf16", "model.path": str(toy / "gpt2"), "data.seq_len": 128, "rl.kl": 0.1},
        "long": {
            "model.path": str(toy / "gpt2"),
            "rl.max_new_tokens": 125,
            "data.max_left_out": 1,
            "train.epochs": 1,
            "train.max_steps": 9,
        },
    }
    train(1, "rl", summed, *(toy_settings(toy, folder / name, each) for name, each in changes.items()))
    return folder


def test_the_log_describes_the_rollout_and_the_weighted_sum(runs):
    line, samples = metrics(runs / "summed")[0], recorded(runs / "summed.jsonl", 1)
    scores, lengths = [reward_of(ids, kind) for _, kind, ids in samples], [len(ids) for *_, ids in samples]
    known = [score for score in scores if score is not None]
    assert len(known) < len(samples) == PROMPTS * GROUP
    prompt_tokens = sum(len(prompt.split()) for prompt, *_ in samples) // GROUP
    expected = {
        "reward": (sum(known) - 0.5 * sum(lengths)) / len(samples),
        "reward/score": sum(known) / len(known),
        "reward/length": sum(lengths) / len(samples),
        "length": sum(lengths) / len(samples),
        "truncated": sum(ids[-1] != 0 for *_, ids in samples) / len(samples),
        "tokens": prompt_tokens + sum(lengths),
        "reward_missing": 0,
        "logged/calls": 1,
    }
    assert {key: line[key] for key in expected} == pytest.approx(expected)
    assert 1 < line["entropy"] < 2.3  # Of eight tokens, ln 8 at most; shipped top-k would allow ln 2.
    assert "kl" not in line


def test_completions_go_to_a_file_and_to_tensorboard(runs):
    samples = [json.loads(line) for line in (runs / "summed/samples.jsonl").read_text().splitlines()]
    assert [sample["step"] for sample in samples] == [1] * 4 + [2] * 4
    for sample in samples:
        ids = json.loads(sample["logged/ids"])
        assert sample["completion"] == " ".join(" abcdefg"[token] for token in ids if token)
        assert sample["reward/length"] == len(ids)
    events = EventAccumulator(str(runs / "summed/tensorboard")).Reload().Tensors("samples/text_summary")
    assert f"    prompt: {samples[0]['prompt']}" in events[0].tensor_proto.string_val[0].decode()


def test_evaluation_is_the_mean_of_the_rewards_that_there_are(toy, runs):
    (line,), samples = metrics(runs / "evaluated", "eval_loss"), recorded(runs / "evaluated.jsonl", 2)
    known = [reward for _, kind, ids in samples if (reward := reward_of(ids, kind)) is not None]
    assert len(known) < len(samples) == len((toy / "prompts.jsonl").read_text().splitlines())
    assert line["eval_reward"] == -line["eval_loss"] == pytest.approx(sum(known) / len(known))
    assert line["eval_reward_missing"] == pytest.approx(1 - len(known) / len(samples))


def test_a_run_in_bf16_starts_at_its_reference_and_exports(runs):
    first, second = column(runs / "bf16", "kl")
    assert first < 1e-6 < second
    assert max(column(runs / "bf16", "sampler_gap")) < 0.02
    assert AutoModelForCausalLM.from_pretrained(runs / "bf16/final").config.model_type == "gpt2"


def test_prompts_that_leave_no_room_for_the_completion_are_counted_and_left_out(toy, runs):
    prompts = [json.loads(line)["prompt"] for line in (toy / "prompts.jsonl").read_text().splitlines()]
    assert column(runs / "long", "data/prompt_too_long")[-1] == sum(len(each.split()) > 3 for each in prompts)


def error_of(settings):
    try:
        train_here("rl", settings)
    except UserError as error:
        return str(error)


def errors_of(*runs):
    return [error_of(each) for each in runs]


def test_a_run_that_could_learn_nothing_fails_and_says_why(toy, tmp_path):
    nothing = {"rl.reward": f"{SCORING}:nothing"}
    cases = {
        "up to 2, made no update: no completion got a reward. Check that rl.reward": nothing,
        "up to 1, made no update": nothing | {"rl.algorithm": "ppo", "guard.max_skips": 1},
        "never trained on some of the rows' tokens": {"chat.plain_text": False},
    }
    runs = [toy_settings(toy, tmp_path / str(n), each) for n, each in enumerate(cases.values())]
    (errors,) = run_on_ranks(1, errors_of, *runs)
    for run, (message, error) in enumerate(zip(cases, errors, strict=True)):
        assert message in error and not (tmp_path / f"{run}/final").exists()


def test_a_failing_reward_ends_every_rank_and_the_run_resumes_once_it_is_mended(toy, tmp_path):
    # With one prompt, only one of the ranks calls the function.
    changes = {"train.batch_size": 1, "train.max_steps": 3, "checkpoint.every": 1}
    mended = toy_settings(toy, tmp_path / "run", changes)
    first, second = run_on_ranks(2, error_of, mended | {"rl.reward": f"{SCORING}:fail_at_third_step"})
    assert first == second == status(tmp_path / "run")["reason"]
    assert "fail_at_third_step raised KeyError" in first
    assert "the prompt at " + str(toy / "prompts.jsonl:") in first
    train(1, "rl", mended)
    assert [len(recorded(tmp_path / "run.jsonl", step)) for step in (1, 2, 3)] == [0, 0, GROUP]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rl.reward": None}, "rl.reward is not set"),
        ({"rl.reward": {"weight": 2}}, "either a `function` or a `model`"),
        ({"rl.reward": {"model": "{toy}/llama"}}, "not a sequence classifier"),
        ({"rl.reward": {"model": "{toy}/absent"}}, "rl.reward: there is no folder"),
        ({"rl.group_size": 1}, "set rl.group_size to 2 or more"),
        ({"rl.ppo.gamma": 0.9}, "rl.ppo has no effect under grpo"),
        ({"rl.minibatches": 6}, "can't exceed train.batch_size"),
        ({"lora.rank": 2, "lora.dropout": 0.1}, "lora.dropout doesn't apply to rl"),
        ({"model.path": "{toy}/gpt2", "rl.max_new_tokens": 128}, "none of the model's 128 positions"),
        ({"rl.algorithm": "ppo", "rl.ppo.value_model": "{assets}/llama"}, "another vocabulary"),
    ],
)
def test_mistakes_are_refused_before_any_model_loads(toy, assets, tmp_path, changes, message):
    changes = json.loads(json.dumps(changes).replace("{toy}", str(toy)).replace("{assets}", str(assets)))
    with pytest.raises(UserError, match=message):
        Rl().configure_run(config_for("rl", toy_settings(toy, tmp_path / "run", changes)))


def curves(folder):
    rl_curves.write_task(folder)
    start = rl_curves.make_start(folder, seed=0)
    return [rl_curves.learning_curve(folder, start, name, seed=0, steps=12) for name in ("grpo", "ppo")]


def test_grpo_and_ppo_raise_held_out_accuracy(tmp_path):
    for curve in run_on_ranks(1, curves, tmp_path)[0]:
        assert curve[12] >= curve[0] + 0.2
