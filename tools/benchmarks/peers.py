"""The peers' side: the Hugging Face Trainer and TRL, on the same rows and in the same order."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainerCallback, TrainingArguments

from examples.calculator import calculator
from tools.benchmarks.trial import (
    DEVICE,
    GROUP_SIZE,
    INSTRUCT,
    NEW_TOKENS,
    Recorder,
    Trial,
    distinct_share,
    used_tool,
)


class _Record(TrainerCallback):
    def __init__(self, recorder: Recorder, completions: int) -> None:
        self._recorder, self._completions = recorder, completions

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        generated = logs.get("completions/mean_length", 0) * self._completions
        self._recorder.step(logs.get("reward", logs["loss"]), generated)


def _arguments(trial: Trial) -> dict[str, Any]:
    return {
        "output_dir": trial.output_dir,
        "use_cpu": DEVICE.type == "cpu",
        "per_device_train_batch_size": trial.batch_size // trial.ranks,
        "train_sampling_strategy": "sequential",
        "max_steps": trial.steps,
        "learning_rate": trial.lr,
        "lr_scheduler_type": "constant",
        "bf16": trial.bf16,
        "gradient_checkpointing": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    } | trial.settings


def _model(trial: Trial, dtype: torch.dtype = torch.float32) -> Any:
    # On a GPU it would fetch kernels from the hub, and fail without a network.
    return AutoModelForCausalLM.from_pretrained(
        trial.model, dtype=dtype, use_cache=trial.samples, use_kernels=False
    )


def _trl_inputs(trial: Trial, recorder: Recorder, rows: list[dict[str, Any]] | None = None) -> dict[str, Any]:
    from datasets import Dataset

    lines = Path(trial.folder, "records.jsonl").read_text().splitlines()
    records = rows or [json.loads(line) for line in lines]
    return {
        "model": _model(trial),
        "train_dataset": Dataset.from_list(records),
        "processing_class": AutoTokenizer.from_pretrained(trial.model),
        "callbacks": [_Record(recorder, trial.batch_size * (GROUP_SIZE if trial.stage == "rl" else 1))],
    }


def pretrain(trial: Trial, recorder: Recorder) -> None:
    arguments = TrainingArguments(**_arguments(trial))
    Trainer(_model(trial), arguments, train_dataset=trial.rows(), callbacks=[_Record(recorder, 0)]).train()


def sft(trial: Trial, recorder: Recorder) -> None:
    from trl import SFTConfig, SFTTrainer

    SFTTrainer(args=SFTConfig(**_arguments(trial)), **_trl_inputs(trial, recorder, trial.rows())).train()


def dpo(trial: Trial, recorder: Recorder) -> None:
    from trl import DPOConfig, DPOTrainer

    reference = _model(trial, torch.bfloat16 if trial.bf16 else torch.float32)  # As ours is kept.
    DPOTrainer(
        ref_model=reference, args=DPOConfig(**_arguments(trial)), **_trl_inputs(trial, recorder)
    ).train()


def rl(trial: Trial, recorder: Recorder) -> None:
    from trl import GRPOConfig, GRPOTrainer
    from trl.chat_template_utils import qwen3_template

    arguments = _arguments(trial) | {"per_device_train_batch_size": trial.batch_size * GROUP_SIZE}
    sampling = {"num_generations": GROUP_SIZE, "max_completion_length": NEW_TOKENS, "shuffle_dataset": False}
    inputs: dict[str, Any] = _trl_inputs(trial, recorder) | {"reward_funcs": distinct_share}
    if trial.has_tools:
        # TRL counts the results in its limit too, and must be told how our template writes a call.
        sampling |= {"max_completion_length": NEW_TOKENS + 32, "max_tool_calling_iterations": 1}
        inputs["processing_class"].response_template = qwen3_template
        inputs |= {"tools": [calculator], "reward_funcs": used_tool}
    GRPOTrainer(args=GRPOConfig(**arguments, **sampling, loss_type="grpo"), **inputs).train()


def _teacher(trial: Trial) -> Any:
    return _model(replace(trial, model=INSTRUCT), torch.bfloat16 if trial.bf16 else torch.float32)


def gkd(trial: Trial, recorder: Recorder) -> None:
    """On the data's replies, which `DistillationTrainer` doesn't train on."""
    from transformers import DataCollatorForSeq2Seq
    from trl.experimental.gkd import GKDConfig, GKDTrainer

    inputs = _trl_inputs(trial, recorder, trial.rows())
    collator = DataCollatorForSeq2Seq(inputs["processing_class"])
    config = GKDConfig(**_arguments(trial), lmbda=0.0, beta=0.0)
    GKDTrainer(teacher_model=_teacher(trial), args=config, data_collator=collator, **inputs).train()


def distill(trial: Trial, recorder: Recorder) -> None:
    from trl import DistillationConfig, DistillationTrainer

    sampling = {"max_completion_length": NEW_TOKENS, "shuffle_dataset": False}
    config = DistillationConfig(**_arguments(trial), **sampling, beta=0.0)
    DistillationTrainer(teacher_model=_teacher(trial), args=config, **_trl_inputs(trial, recorder)).train()
