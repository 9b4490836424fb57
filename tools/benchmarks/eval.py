"""`eval.benchmarks` beside the harness's own `HFLM`: each item's answer, and the time to score a task.

Under a launcher our side runs on all ranks. Any other flag is a setting, such as --parallel.context 3.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from lm_eval.evaluator import evaluate
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from transformers import AutoModelForCausalLM

from megatrain.config.loading import merge, nest, read_settings
from megatrain.tasks.scoring import score_model
from megatrain.training.benchmarks import Benchmarks
from tools.benchmarks.trial import DEVICE, INSTRUCT

_TASKS: dict[str, dict[str, Any]] = {
    "arc_easy_300": {
        "output_type": "multiple_choice",
        "doc_to_text": "query",
        "doc_to_choice": "choices",
        "doc_to_target": "gold",
    },
    "gsm8k_train": {
        "output_type": "generate_until",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_target": "answer",
        "generation_kwargs": {"until": ["Question:", "\n\n"], "max_gen_toks": 128},
    },
}


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("benchmark.py eval", description=__doc__, allow_abbrev=False)
    parser.add_argument("--data", type=Path, default=Path(__file__).resolve().parents[3] / "shared" / "data")
    parser.add_argument("--task", choices=_TASKS, default="arc_easy_300")
    parser.add_argument("--items", type=int, default=100)
    parser.add_argument("--shots", type=int, default=0)
    parser.add_argument("--batch_size", type=int, default=16, help="the harness's")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--cpu_time", action="store_true", help="count this process's CPU time, on a busy machine"
    )
    options, flags = parser.parse_known_args(arguments)
    if not (file := options.data / f"{options.task}.jsonl").is_file():
        raise SystemExit(f"{file} is missing; docs/benchmarks.md says what --data holds")
    with tempfile.TemporaryDirectory() as folder:
        source = {
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": str(file)}},
            "test_split": "test",
        }
        task = {"task": options.task, "num_fewshot": options.shots} | source | _TASKS[options.task]
        Path(folder, "task.yaml").write_text(json.dumps(task))
        own = {
            "eval.benchmarks": options.task,
            "eval.benchmark_dir": folder,
            "eval.benchmark_limit": options.items,
        }
        score = Benchmarks.scores
        with patch.object(
            Benchmarks,
            "scores",
            lambda ours, stop: _compare(lambda: score(ours, stop), ours, folder, options),
        ):
            score_model(None, INSTRUCT, merge(nest(own | {"precision": "fp32"}), read_settings(flags)))


def _compare(score: Callable[[], dict[str, float]], ours: Any, folder: str, options: Any) -> dict[str, float]:
    if os.environ.get("RANK", "0") != "0":
        return [score() for _ in range(options.repeats)][-1]
    clock = time.process_time if options.cpu_time else time.perf_counter
    model = HFLM(_plain_model(), batch_size=options.batch_size)
    loaded = TaskManager(include_path=folder, include_defaults=False).load([options.task])
    seconds: dict[str, list[float]] = {"HFLM": [], "megatrain": []}
    for _ in range(options.repeats):
        loaded["tasks"][options.task].set_fewshot_seed(1234)
        began = clock()
        results = evaluate(model, loaded, limit=options.items, bootstrap_iters=0)["results"][options.task]
        middle = clock()
        scores = score()
        seconds["HFLM"].append(middle - began)
        seconds["megatrain"].append(clock() - middle)
    figures = {
        "HFLM": {key.removesuffix(",none"): each for key, each in results.items() if key.endswith(",none")},
        "megatrain": {key.rpartition("/")[2]: each for key, each in scores.items()},
    }
    print(f"| {options.task} | Seconds (range) | Ratio | Scores |\n{'|---' * 4}|")
    for side, times in seconds.items():
        median, shown = (
            statistics.median(times),
            {k: round(v, 4) for k, v in figures[side].items() if v != "N/A"},
        )
        ratio = statistics.median(seconds["HFLM"]) / median
        print(f"| {side} | {median:.1f} ({min(times):.1f} to {max(times):.1f}) | {ratio:.2f} | {shown} |")
    theirs, own = (
        [each.resps[0] for each in tasks["tasks"][options.task].instances]
        for tasks in (loaded, ours._suite._loaded)
    )
    if isinstance(own[0], str):
        print(f"{sum(map(str.__eq__, own, theirs))} of {len(own)} answers are the same text")
    else:
        print(
            f"The {len(own)} log-likelihoods differ by at most {np.abs(np.subtract(own, theirs)).max():.1e}"
        )
    return scores


def _plain_model() -> Any:
    model = AutoModelForCausalLM.from_pretrained(INSTRUCT, dtype=torch.float32, use_kernels=False)
    return model.to(DEVICE)
