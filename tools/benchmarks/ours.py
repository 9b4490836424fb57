"""megatrain's side: a real run."""

from pathlib import Path
from typing import Any
from unittest.mock import patch

from megatrain.config.loading import nest
from megatrain.config.resolve import resolve_config
from megatrain.config.schema import Config
from megatrain.learning.task import StepResult
from megatrain.running.run import run_task
from megatrain.tasks import load_task
from megatrain.training.reporting import Reporter
from tools.benchmarks.trial import GROUP_SIZE, INSTRUCT, NEW_TOKENS, Recorder, Trial


def config_of(trial: Trial) -> Config:
    settings = {
        "output_dir": trial.output_dir,
        "model.path": trial.model,
        "data.train": str(Path(trial.folder, "records.jsonl")),
        "data.seq_len": trial.seq_len,
        "data.shuffle": False,
        "train.batch_size": trial.batch_size,
        "train.max_steps": trial.steps,
        "precision": "amp_bf16" if trial.bf16 else "fp32",
        "optim": {
            "lr": trial.lr,
            "betas": [0.9, 0.999],
            "weight_decay": 0,
            "schedule": "constant",
            "warmup": 0,
        },
    }
    if trial.stage == "dpo":
        settings["chat.plain_text"] = True  # As TRL reads strings.
    if trial.stage == "rl":
        reward = f"tools.benchmarks.trial:{'used_tool' if trial.has_tools else 'distinct_share'}"
        settings["rl"] = {"reward": reward, "group_size": GROUP_SIZE, "max_new_tokens": NEW_TOKENS}
    if trial.has_tools:
        settings |= {"rl.tools": "examples.calculator:calculator", "rl.max_turns": 2}
    if trial.stage == "distill":
        settings["distill"] = {"teacher": INSTRUCT, "on_policy": float(trial.samples)}
        settings["rl"] = {"max_new_tokens": NEW_TOKENS} if trial.samples else {}
    return resolve_config(trial.stage, nest(settings | trial.settings))


def train(trial: Trial, recorder: Recorder) -> None:
    config, report = config_of(trial), Reporter.step

    def report_and_record(*arguments: Any) -> dict[str, Any]:
        logged = report(*arguments)
        result = next(argument for argument in arguments if isinstance(argument, StepResult))
        recorder.step(result.metrics.get("reward", result.loss), result.generated_tokens)
        return logged

    with patch.object(Reporter, "step", report_and_record):
        run_task(load_task(trial.stage), config)
