"""Benchmarks against the harness's own model class, in `megatrain eval` and during a run."""

import json
import math
import shutil
import signal
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
import torch
import yaml
from transformers import AutoTokenizer

from megatrain.config.loading import nest
from megatrain.errors import UserError
from megatrain.kernels.packing import Group, pack_for_scoring
from megatrain.monitor.report import read_history, write_report
from megatrain.tasks.scoring import score_model
from megatrain.training.benchmarks import Benchmarks, load_suite
from tests.architectures import load_plainly
from tests.evaluation.tasks import TASKS, write_tasks
from tests.health.incidents import Incident, attempt, log_of, saved_steps, signal_self
from tests.ranks import run_on_ranks
from tests.runs import (
    ZERO,
    assert_identical,
    column,
    config_for,
    metrics,
    settings_for,
    status,
    task_for,
    tensors,
    train,
    train_here,
)

lm_eval = pytest.importorskip("lm_eval")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_tasks(path := tmp_path_factory.mktemp("tasks"))
    return path


def named(folder, *names):
    return {"eval.benchmarks": list(names or TASKS), "eval.benchmark_dir": str(folder)}


def scored_with_items(*runs):
    """On each rank, each run's scores; and on the first, what the harness was told of each request."""
    results, scores = [], Benchmarks.scores

    def noting(benchmarks, check_stop):
        figures = scores(benchmarks, check_stop)
        tasks = benchmarks._suite._loaded["tasks"] if benchmarks._suite else {}
        results.append(
            (figures, {name: [each.resps[0] for each in t.instances] for name, t in tasks.items()})
        )
        return figures

    with patch.object(Benchmarks, "scores", noting):
        for model, settings in runs:
            score_model(None, model, nest(settings | {"precision": "fp32", "train.micro_batch_tokens": 150}))
    return results


def harness_results(model, folder, **options):
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    plain = HFLM(load_plainly(model), tokenizer=AutoTokenizer.from_pretrained(model))
    manager = TaskManager(include_path=folder, include_defaults=False)
    with patch("lm_eval.evaluator.add_env_info"):
        return lm_eval.simple_evaluate(
            plain, tasks=list(TASKS), task_manager=manager, bootstrap_iters=0, **options
        )


def assert_as_in_the_harness(ours, theirs):
    scores, items = ours
    for name, samples in theirs["samples"].items():
        once = {sample["doc_id"]: sample for sample in samples}.values()  # Each filter repeats them.
        expected = [answers[0] for sample in once for answers in sample["resps"]]
        if name in ("written", "document"):
            assert items[name] == (expected if name == "written" else pytest.approx(expected, rel=1e-6))
        else:
            assert [each[0] for each in items[name]] == pytest.approx(
                [each[0] for each in expected], abs=1e-4
            )
            assert [each[1] for each in items[name]] == [each[1] for each in expected]
        for key, value in theirs["results"][name].items():
            if "," in key and "stderr" not in key:
                assert scores[f"benchmark/{name}/{key.removesuffix(',none')}"] == pytest.approx(
                    value, rel=1e-4
                )
    right = [
        (each["resps"][each["target"]][0][0], each["arguments"][each["target"]][1])
        for each in theirs["samples"]["choice"]
    ]
    bits = -sum(likelihood for likelihood, _ in right) / math.log(2) / sum(len(text) for _, text in right)
    assert scores["benchmark/choice/bits_per_byte"] == pytest.approx(bits, rel=1e-5)


def test_each_item_is_the_harnesss_own_under_splits_and_on_ranks_that_do_not_divide_them(assets, folder):
    options = {"eval.benchmark_shots": 2, "eval.benchmark_chat": True, "eval.benchmark_limit": 2}
    llama, gemma, gpt2 = (str(assets / name) for name in ("llama", "gemma2", "gpt2"))
    runs = [
        (llama, named(folder)),
        (gemma, named(folder) | options | ZERO[3] | {"rl.sampler": "sharded"}),
        (gpt2, named(folder) | {"eval.benchmark_shots": 6, "model.fast_path": False}),
        (llama, named(folder) | {"parallel.pipeline": 3}),
        (llama, named(folder) | {"parallel.context": 3}),
        (llama, named(folder) | {"parallel.tensor": 3}),
    ]
    ours = run_on_ranks(3, scored_with_items, *runs)[0]
    expected = harness_results(llama, folder)
    for each in (ours[0], *ours[3:]):
        assert_as_in_the_harness(each, expected)
    assert_as_in_the_harness(
        ours[1], harness_results(gemma, folder, num_fewshot=2, apply_chat_template=True, limit=2)
    )
    assert_as_in_the_harness(ours[2], harness_results(gpt2, folder, num_fewshot=6))


def _train_and_score(stage, *runs):
    train_here(stage, *runs)
    return score_model(None, runs[-1]["output_dir"], {})


@pytest.mark.parametrize(("stage", "layout"), [("pretrain", {}), ("sft", ZERO[3] | {"lora.rank": 2})])
def test_training_is_bit_identical_and_eval_gives_the_logged_scores(assets, folder, tmp_path, stage, layout):
    noisy = {"model.path": str(assets / "gpt2"), "model.overrides.resid_pdrop": 0.3, "train.max_steps": 3}
    without = settings_for(assets, stage, tmp_path / "without", layout | noisy)
    run = (
        without | named(folder, "choice", "written") | {"output_dir": str(tmp_path / "run"), "eval.every": 2}
    )
    scored = run_on_ranks(2, _train_and_score, stage, without, run)[0]
    assert_identical(tensors(tmp_path / "run", ""), tensors(tmp_path / "without", ""))
    first, last = metrics(tmp_path / "run", "benchmark/choice/acc")
    assert (first.pop("step"), last.pop("step")) == (2, 3) and scored == pytest.approx(last, rel=1e-5)
    assert first["benchmark/written/bits_per_byte"] != last["benchmark/written/bits_per_byte"]
    write_report([read_history("run", tmp_path / "run")], tmp_path / "report.html")
    assert "benchmark/written/exact_match,word" in (tmp_path / "report.html").read_text()


def test_keep_best_follows_a_benchmark_or_any_other_figure_across_a_resume(assets, folder, tmp_path):
    figure = "benchmark/cloze/bits_per_byte"
    shared = {"eval.every": 1, "checkpoint.keep": 1, "optim.lr": 0.2, "train.max_steps": 6}
    by_benchmark = settings_for(assets, "pretrain", tmp_path / "a", shared | named(folder, "cloze"))
    by_benchmark |= {"checkpoint.keep_best": figure}
    by_rate = settings_for(
        assets,
        "pretrain",
        tmp_path / "b",
        shared | {"checkpoint.keep_best": "max:lr", "optim.schedule": "linear"},
    )
    errors = attempt(
        1,
        *(
            by_benchmark | {"checkpoint.keep_best": "benchmark/cloze/ac"},
            by_rate | {"checkpoint.keep_best": "lr"},
        ),
        *(by_benchmark | {"train.stop_after": 4}, by_benchmark, by_rate),
    )
    assert "benchmark/cloze/acc" in errors[0] and "min:lr or max:lr" in errors[1] and errors[2:] == [None] * 3
    bits, rates = column(tmp_path / "a", figure), column(tmp_path / "b", "lr")
    best = bits.index(min(bits)) + 1, rates.index(max(rates)) + 1
    assert max(best) < 6
    assert (saved_steps(tmp_path / "a"), saved_steps(tmp_path / "b")) == ([best[0], 6], [best[1], 6])


def test_eval_takes_any_stages_config_file_and_the_template_that_it_is_given(assets, folder, tmp_path):
    (tmp_path / "own.jinja").write_text(
        "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    llama, chat = str(assets / "llama"), named(folder, "cloze") | {"eval.benchmark_chat": True}
    shutil.copytree(llama, tmp_path / "model")
    shutil.copy(tmp_path / "own.jinja", tmp_path / "model/chat_template.jinja")
    others = {"distill.teacher": "any", "images.tower": "trained", "lora.rank": 2, "model.quantize": "nf4"}
    runs = [
        (llama, chat),
        (llama, chat | others | {"rl.tools": "any", "chat.template": str(tmp_path / "own.jinja")}),
        (str(tmp_path / "model"), chat),
    ]
    usual, given, own = run_on_ranks(1, scored_with_items, *runs)[0]
    assert given == own != usual
    with pytest.raises(UserError, match="a model is scored as it is"):
        score_model(None, llama, nest(chat | {"model.quantize": "nf4"}))


def test_a_signal_cuts_benchmarks_short(assets, folder, tmp_path):
    run = settings_for(assets, "pretrain", tmp_path, named(folder, "cloze") | {"eval.every": 1})
    assert attempt(2, (run, Incident(1, partial(signal_self, signal.SIGTERM), rank=1))) == [None]
    assert "cut short by SIGTERM" in log_of(tmp_path) and status(tmp_path)["step"] == 1


def suite_of(assets, changes, stage="pretrain"):
    config = config_for(stage, settings_for(assets, stage, "unused", changes))
    return load_suite(task_for(stage, config), config)


def test_a_group_has_scores_and_a_context_is_computed_once(assets, folder):
    suite = suite_of(assets, named(folder, "both"))
    assert {"benchmark/both/acc", "benchmark/both/bits_per_byte", "benchmark/letter/acc"} <= set(
        suite.higher_is_better
    )
    long, short = ([np.arange(length) + index for index in range(4)] for length in (3, 1))
    packed = pack_for_scoring(
        [Group(np.arange(50), long), Group(np.arange(20), short)], torch.device("cpu"), True
    )
    assert (len(packed.input_ids_T), packed.target_counts) == (50 + 4 * 2 + 20, [3] * 4 + [1] * 4)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"dataset_kwargs": {"data_files": {"test": "/nowhere/items.jsonl"}}}, "choice: FileNotFoundError"),
        ({"doc_to_text": "{{absent}}"}, "choice: UndefinedError"),
        ({"unsafe_code": True}, "runs code"),
        (TASKS["written"] | {"generation_kwargs": {"max_gen_toks": 5000}}, "leave no room"),
    ],
)
def test_a_task_that_cannot_be_scored_is_refused_by_name(assets, folder, tmp_path, change, cause):
    (tmp_path / "choice.yaml").write_text(
        json.dumps(yaml.safe_load((folder / "choice.yaml").read_text()) | change)
    )
    with pytest.raises(UserError, match=cause):
        suite_of(assets, named(tmp_path, "choice"))


def test_targets_that_name_no_choice_are_warned_of(assets, folder, tmp_path):
    task = yaml.safe_load((folder / "choice.yaml").read_text()) | {"doc_to_target": "answer"}
    (tmp_path / "choice.yaml").write_text(json.dumps(task))
    with patch("megatrain.evaluation.harness.logger") as logger:
        suite_of(assets, named(folder, "choice"))
        assert not logger.warning.called
        suite_of(assets, named(tmp_path, "choice"))
    assert "neither a choice nor its number" in logger.warning.call_args.args[0]


def test_a_missing_task_fails_before_any_weights_are_read(assets, folder, tmp_path):
    shutil.copytree(assets / "llama", tmp_path / "model")
    (tmp_path / "model/model.safetensors").write_bytes(b"damaged")
    run = settings_for(assets, "pretrain", tmp_path / "run", {"model.path": str(tmp_path / "model")})
    with pytest.raises(AssertionError, match="eval.benchmark_dir: there is no folder"):
        train(2, "pretrain", run | named(tmp_path / "nowhere"))
    with pytest.raises(UserError, match="a reward model writes no text"):
        suite_of(assets, named(folder), "reward")
    with pytest.raises(UserError, match="name the tasks"):
        suite_of(assets, {"eval.benchmark_limit": 3})
