"""Whole runs on stand-in servers, which live in the test's own process."""

import json
import os
import signal
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from megatrain.cli.main import main
from megatrain.monitor.run_folder import KILLED, RunFolder
from megatrain.tasks.rl.overlap import version_for
from tests.architectures import load_plainly
from tests.health.incidents import attempt
from tests.inference.server.stand_in import StandIn
from tests.models.test_quantization import QLORA, WIDE
from tests.parallel.splits import saved_model
from tests.ranks import run_on_ranks, started_ranks
from tests.runs import (
    FSDP,
    ZERO,
    assert_identical,
    column,
    errors_of,
    relative_error,
    status,
    tensors,
    train,
    train_here,
)
from tests.tasks.rl.scoring import recorded, reward_of
from tests.tasks.rl.toy_runs import GROUP, TEMPERATURE, tool_settings, toy_settings

STEPS = 4
SHORT = {"train.max_steps": STEPS, "train.batch_size": 3, "rl.server_wait": "0.1 s"}
LAGGED = SHORT | {"rl.max_lag": 1}


def on(servers, toy, folder, changes):
    return toy_settings(toy, folder, {"rl.server": [each.url for each in servers]} | changes)


@pytest.fixture(scope="module")
def server(toy):
    with StandIn(toy / "llama") as server:
        yield server


@pytest.fixture(scope="module")
def runs(toy, server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("servers")
    evaluated = {
        "data.train_on_eval": True,
        "data.eval": str(toy / "prompts.jsonl"),
        "eval.every": 2,
        "eval.max_batches": 1,
    }
    three = LAGGED | {"rl.max_lag": 3, "train.max_steps": 7, "train.skip_batches": [[3, 3]]}
    weighed = {"train.max_steps": 2, "checkpoint.every": 1, "optim.lr": 0.3, "rl.importance_cap": 1.2}
    alone = [
        ("lora", SHORT | {"lora.rank": 2}),
        ("lagged", LAGGED),
        ("evaluated", LAGGED | evaluated | {"rl.reward": "tests.tasks.rl.scoring:odd_share"}),
        ("unevaluated", LAGGED | {"rl.reward": "tests.tasks.rl.scoring:odd_share"}),
        *(("resumed", LAGGED | {"train.stop_after": step}) for step in (1, 3, None)),
        ("three", three),
        *(("three_resumed", three | {"train.stop_after": step}) for step in (2, 5, None)),
        ("weighed", LAGGED | weighed),
        ("moved", LAGGED | {"train.stop_after": 2}),
    ]
    shared = [
        ("moved", LAGGED | ZERO[3]),
        ("split", LAGGED | {"parallel.tensor": 2}),
        ("prompt", SHORT | FSDP),
    ]
    for ranks, cases in {1: alone, 2: shared}.items():
        train(ranks, "rl", *(on([server], toy, folder / name, changes) for name, changes in cases))
    return folder


def episodes(run, steps=STEPS):
    return [recorded(f"{run}.jsonl", step) for step in range(1, steps + 1)]


def test_without_lag_the_server_samples_with_each_steps_weights(runs, server):
    for name in ("prompt", "lora"):
        assert column(runs / name, "lag") == [0] * STEPS and max(column(runs / name, "sampler_gap")) < 1e-5
        assert not (runs / name / "server_weights").exists()
    assert server.loads[0] == ["adapter_config.json", "adapter_model.safetensors"]
    assert sum(name.endswith(".safetensors") for name in server.loads[-1]) == 2


def test_the_schedule_is_fixed_and_within_the_lag(runs):
    assert column(runs / "lagged", "lag") == [0, 1, 1, 1]
    assert column(runs / "lagged", "sampler_gap")[0] < 1e-5 < min(column(runs / "lagged", "sampler_gap")[1:])
    for most in range(6):
        assert (
            max(lags := [step - version_for(step, most) for step in range(1, 20)]) == most and min(lags) == 0
        )


@pytest.mark.parametrize(
    ("run", "like"), [("resumed", "lagged"), ("three_resumed", "three"), ("evaluated", "unevaluated")]
)
def test_resumes_and_evaluations_change_nothing(runs, run, like):
    assert column(runs / run, "lag") == column(runs / like, "lag")
    assert_identical(tensors(runs / run, ""), tensors(runs / like, ""))


@pytest.mark.parametrize("run", ["moved", "split"])
def test_a_split_or_a_resume_on_another_layout_samples_the_same_with_the_same_weights(runs, run):
    assert episodes(runs / run) == episodes(runs / "lagged")
    assert relative_error(*(tensors(runs / name, "optimizer/exp_avg/") for name in (run, "lagged"))) < 1e-4


def test_importance_weights_are_the_truncated_ratio_to_the_weights_that_sampled(toy, runs):
    sampler, trainer = load_plainly(toy / "llama").eval(), load_plainly(toy / "llama").eval()
    first = runs / "weighed/checkpoints/step_000001"
    trainer.load_state_dict(tensors(first), strict=False)
    tokenizer, lines = AutoTokenizer.from_pretrained(toy / "llama"), recorded(runs / "weighed.jsonl", 2)
    rewards = np.array([reward_of(ids, kind) for _, kind, ids in lines], float).reshape(-1, GROUP)
    centred = rewards - np.nanmean(rewards, 1, keepdims=True)
    advantages = np.nan_to_num(centred / (np.nanstd(rewards, 1, ddof=1, keepdims=True) + 1e-4)).ravel()
    ratios = []
    for (prompt, _, ids), advantage in zip(lines, advantages, strict=True):
        then, now = (
            (
                model(torch.tensor([tokenizer.encode(prompt) + ids])).logits[0, -len(ids) - 1 : -1]
                / TEMPERATURE
            ).log_softmax(-1)[range(len(ids)), ids]
            for model in (sampler, trainer)
        )
        ratios.append((now - then).exp().detach())
        (-advantage * (ratios[-1].clamp(max=1.2) * now).mean() / len(lines)).backward()
    assert 0.05 < (torch.cat(ratios) > 1.2).float().mean() < 0.95
    before = tensors(first, "optimizer/exp_avg/")
    gradient = {
        name: (each - 0.9 * before[name]) / 0.1
        for name, each in tensors(runs / "weighed", "optimizer/exp_avg/").items()
    }
    assert relative_error(gradient, {name: each.grad for name, each in trainer.named_parameters()}) < 1e-4


def after(count, server, action):
    server.on_completion = lambda: action() if server.completions == count else None


def test_servers_that_restart_stall_or_die_change_nothing(toy, runs, tmp_path):
    with ExitStack() as stack:
        quiet, dying, stalling, steady, absent = (
            stack.enter_context(StandIn(toy / "llama")) for _ in range(5)
        )
        unlabelled = stack.enter_context(StandIn(toy / "llama", labels=False))
        after(33, quiet, quiet.restart)
        after(33, unlabelled, unlabelled.crash)
        after(5, dying, lambda: setattr(dying, "is_dead", True))
        after(3, stalling, stalling.stall)
        absent.is_dead = True
        cases = {
            "restart": ([quiet], {}),
            "unlabelled": ([unlabelled], {"rl.max_sequences": GROUP, "rl.server_wait": "20 s"}),
            "left_out": (
                [dying, absent, stalling, steady],
                {"rl.server_timeout": "3 s", "rl.server_wait": "60 s"},
            ),
        }
        train(
            1, "rl", *(on(each, toy, tmp_path / name, LAGGED | more) for name, (each, more) in cases.items())
        )
    for name in cases:
        assert_identical(tensors(tmp_path / name), tensors(runs / "lagged"))
    assert "has lost our weights" in (tmp_path / "restart/train.log").read_text()
    log = (tmp_path / "left_out/train.log").read_text()
    assert all(f"Leaving out {each.url}" in log for each in (dying, absent, stalling))


def test_with_no_server_left_the_run_saves_and_stops_and_loses_nothing(toy, runs, server, tmp_path):
    with StandIn(toy / "llama") as dying:
        after(33, dying, lambda: setattr(dying, "is_dead", True))
        train(2, "rl", on([dying], toy, tmp_path / "run", LAGGED))
    stopped = status(tmp_path / "run")
    assert (stopped["status"], stopped["step"]) == ("stopped", 2)
    assert f"every inference server ({dying.url}: the connection failed" in stopped["reason"]
    train(1, "rl", on([server], toy, tmp_path / "run", LAGGED))
    assert episodes(tmp_path / "run") == episodes(runs / "lagged")


def test_a_killed_run_trains_on_each_prompt_of_an_epoch_once(toy, tmp_path):
    epoch = LAGGED | {"train.max_steps": None, "checkpoint.every": 1, "checkpoint.background": False}
    with StandIn(toy / "llama") as server:
        settings = on([server], toy, tmp_path / "run", epoch | {"rl.log_completions": 3})
        with started_ranks(1, train_here, "rl", settings) as ((process,), _):
            after(33, server, process.kill)
            process.join(200)
        assert RunFolder(str(tmp_path / "run")).status()["reason"] == KILLED
        train(2, "rl", settings | ZERO[2])
    samples = map(json.loads, (tmp_path / "run/samples.jsonl").read_text().splitlines())
    trained = {(each["step"], each["prompt"]) for each in samples}
    prompts = [json.loads(line)["prompt"] for line in (toy / "prompts.jsonl").read_text().splitlines()]
    assert sorted(prompt for _, prompt in trained) == sorted(prompts)


def test_a_signal_ends_the_wait_for_a_server(toy, tmp_path):
    with StandIn(toy / "llama") as server:
        settings = on([server], toy, tmp_path / "run", SHORT | {"rl.server_wait": "1 h"})
        with started_ranks(1, train_here, "rl", settings) as ((process,), _):
            after(
                20, server, lambda: (setattr(server, "is_dead", True), os.kill(process.pid, signal.SIGTERM))
            )
            process.join(200)
    assert status(tmp_path / "run") == {"status": "stopped", "step": 1, "reason": "SIGTERM"}


def test_episodes_with_tools_run_on_a_server(caller, tmp_path):
    with StandIn(caller / "llama") as server:
        changes = {"rl.server": server.url, "rl.max_lag": 1, "train.batch_size": 1}
        train(1, "rl", tool_settings(caller, tmp_path / "run", changes))
    assert column(tmp_path / "run", "turns")[0] > 1 and column(tmp_path / "run", "sampler_gap")[0] < 1e-5


@pytest.mark.sweep
def test_a_4_bit_run_is_served_by_the_export_of_its_start(toy, tmp_path):
    quantized = SHORT | QLORA | saved_model(toy, tmp_path / "base", "llama", **WIDE)
    with StandIn(tmp_path / "base") as server:
        settings = on([server], toy, tmp_path / "run", quantized)
        train(1, "rl", settings | {"train.stop_after": 0})
        assert "start it on the quantized values" in run_on_ranks(1, errors_of, [("rl", settings)])[0][0]
    main(["export", str(tmp_path / "run"), str(tmp_path / "served")])
    with StandIn(tmp_path / "served") as server:
        train(1, "rl", on([server], toy, tmp_path / "run", quantized))
    assert max(column(tmp_path / "run", "sampler_gap")) < 1e-5


def test_a_server_that_is_set_up_wrongly_is_refused_with_the_flag(toy, tmp_path):
    other = load_plainly(toy / "llama")
    other.config.rms_norm_eps = 1.0
    other.save_pretrained(tmp_path / "other")
    with ExitStack() as stack:
        cases = [
            (
                StandIn(toy / "llama", processed=False),
                "ignore the temperature; start it with --logprobs-mode",
            ),
            (StandIn(toy / "llama", most_tokens=3), "--generation-config vllm"),
            (StandIn(toy / "llama", control=False), "VLLM_SERVER_DEV_MODE=1"),
            (StandIn(toy / "llama", longest=4), "--max-model-len"),
            (StandIn(toy / "gpt2"), "it must serve this run's model"),
            (StandIn(tmp_path / "other"), "from ours on average; start it on this run's model.path"),
            (dead := StandIn(toy / "llama"), "no server answered within rl.server_wait"),
        ]
        dead.is_dead = True
        settings = [
            on([stack.enter_context(each)], toy, tmp_path / str(n), SHORT)
            for n, (each, _) in enumerate(cases)
        ]
        (errors,) = run_on_ranks(1, errors_of, [("rl", run) for run in settings])
    for error, (_, message) in zip(errors, cases, strict=True):
        assert message in error


def test_a_server_must_show_that_it_applies_the_adapter_of_each_kind_of_layer(toy, tmp_path):
    targets = {"lora.rank": 5, "lora.targets": ["v_proj", "w1", "w2", "w3"], "train.max_steps": 2}
    changes = SHORT | targets | saved_model(toy, tmp_path / "base", "mixtral")
    habits = [{}, {"skipped": "v_proj"}, {"skipped": "experts.lora"}, {"most_rank": 8}]
    with ExitStack() as stack:
        servers = [stack.enter_context(StandIn(tmp_path / "base")) for _ in habits]
        for server, habit in zip(servers, habits, strict=True):
            vars(server).update(habit)
        runs = [on([each], toy, tmp_path / str(n), changes) for n, each in enumerate(servers)]
        sound, dense, fused, narrow = attempt(2, *runs, stage="rl")
    assert not sound and max(column(tmp_path / "0", "sampler_gap")) < 1e-5
    assert "the adapter of self_attn.v_proj as we do" in dense and "the adapter of mlp.experts as" in fused
    assert narrow.endswith("--max-lora-rank 16 --enable-mixed-moe-lora-format")
