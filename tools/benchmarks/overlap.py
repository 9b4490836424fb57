"""RL's steps per minute at rl.max_lag 0 and 1, where sampling and training take equally long.

Like a server on other machines, the stand-in here takes time but none of our CPU: its tokens are random.
"""

import argparse
import contextlib
import io
import multiprocessing
import random
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from transformers import AutoConfig, AutoTokenizer

import megatrain
from examples.calculator import write_task
from megatrain.tasks.rl.grpo import Grpo
from megatrain.training.reporting import Reporter
from tests.inference.server.stand_in import StandIn
from tools.benchmarks.workloads import save_untrained

_STEPS, _WARMUP = 11, 3


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    options, context = parser.parse_args(arguments), multiprocessing.get_context("spawn")
    delay_s, urls = context.Value("d", 0), context.Queue()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_task(folder)
        config = AutoConfig.from_pretrained(folder / "model", num_hidden_layers=8)
        model = save_untrained(config, AutoTokenizer.from_pretrained(folder / "model"), folder)
        context.Process(target=_serve, args=(Path(model), delay_s, urls), daemon=True).start()
        settings = {
            "model.path": model,
            "data": {"train": folder / "train.jsonl", "seq_len": 256},
            "train": {"batch_size": 4, "max_steps": _STEPS},
            "rl": {
                "server": urls.get(),
                "reward": f"{__file__}:first_token",
                "group_size": 4,
                "max_new_tokens": 1024,
            },
            "precision": "fp32",
        }
        print("| Steps a minute at lag 0 | At lag 1 | Ratio |\n|---|---|---|")
        for repeat in range(options.repeats):
            without, with_lag = (
                60
                / _step_s(settings | {"rl.max_lag": lag, "output_dir": folder / f"{repeat}-{lag}"}, delay_s)
                for lag in (0, 1)
            )
            print(f"| {without:.1f} | {with_lag:.1f} | {with_lag / without:.2f} |", flush=True)


def first_token(completion_ids: list[list[int]]) -> list[int]:
    """Differs within every group, so that all completions train."""
    return [ids[0] for ids in completion_ids]


def _step_s(settings: dict[str, Any], delay_s: Any) -> float:
    report, learn = Reporter.step, Grpo.learn
    ends: list[float] = []
    training_s: list[float] = []

    def timed_report(*arguments: Any) -> Any:
        ends.append(time.monotonic())
        return report(*arguments)

    def timed_learn(*arguments: Any) -> Any:
        began, result = time.monotonic(), learn(*arguments)
        training_s.append(time.monotonic() - began)
        delay_s.value = statistics.median(training_s[-5:])
        return result

    with (
        patch.object(Reporter, "step", timed_report),
        patch.object(Grpo, "learn", timed_learn),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        megatrain.train("rl", settings)
    # The last step has no rollout to sample beside it.
    return float(np.diff(ends[_WARMUP:-1]).mean())


def _serve(model: Path, delay_s: Any, urls: Any) -> None:
    class Remote(StandIn):
        def complete(self, request: dict[str, Any]) -> dict[str, Any]:
            if not request["stop_token_ids"]:  # The start-up check.
                return super().complete(request)
            time.sleep(delay_s.value)
            ids = random.Random(request["seed"]).choices(range(5, 400), k=request["max_tokens"])
            return {
                "token_ids": ids,
                "logprobs": {"token_logprobs": [-6] * len(ids)},
                "finish_reason": "length",
            }

    urls.put(Remote(model).url)
    time.sleep(3600)
