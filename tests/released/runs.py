"""The runs that are pinned, and running them. Only public names are used, so any version can."""

import json
import os
import runpy
from pathlib import Path
from typing import NamedTuple

import pytest

import megatrain
from tests.ranks import run_on_ranks
from tests.released.inputs import LARGE

STOP = 3
FSDP = {"engine": "fsdp", "ds_config": None}
ZERO = {stage: {"engine": "deepspeed", "ds_config": f"zero{stage}.json"} for stage in range(4)}
TIMINGS = {"tokens_per_s", "data_wait", "tflops", "mfu", "peak_memory_gib"}


class Run(NamedTuple):
    stage: str
    """Or `custom`, for the task in `user_code.py`."""
    ranks: int
    settings: dict

    def but(self, changes, ranks=None):
        return Run(self.stage, ranks or self.ranks, self.settings | changes)

    def moved(self):
        """On the other engine, another number of ranks and another micro-batch size, without splits."""
        engine = ZERO[3 if self.ranks == 1 else 2] if self.settings["engine"] == "fsdp" else FSDP
        whole = {key: 1 for key in self.settings if key.startswith("parallel.")}
        return self.but(engine | whole | {"train.micro_batch_size": 3}, ranks=3 - self.ranks)


def _run(stage, ranks, engine, settings):
    shared = {
        "device": "cpu",
        "precision": "fp32",
        "seed": 7,
        "train.batch_size": 5,
        "train.micro_batch_size": 2,
        "train.max_steps": 7,
        "optim.lr": 3e-3,
        "optim.warmup": 2,
        "optim.eps": 1e-4,  # A smaller one magnifies the rounding in gradients near zero.
        "eval.every": 2,
        "log.every": 1,
        "log.tensorboard": False,
    }
    return Run(stage, ranks, shared | engine | settings)


_TEXT = {"model.path": "models/llama", "data.train": "data/text.jsonl", "data.seq_len": 32}
_TEXT_EVAL = {"data.eval": "data/text_eval.jsonl"}
_MIX = [
    {"path": "data/web.jsonl.gz", "weight": {1: 3, 5: 1}},
    {"path": "data/books.jsonl.zst", "weight": 2, "name": "books"},
    {"path": "data/array.json", "transform": "user_code.py:shout"},
    {"path": "data/table.csv.bz2", "template": "{question}\n{answer}"},
    {"path": "data/stories.txt.xz", "encoding": "cp1252", "separator": "<end>"},
    {"path": "data/code.parquet", "fields": {"text": "content"}},
    {"path": "data/notes.arrow", "weight": {5: 2}},
    {"path": "data/ids.npy"},
]
_CHATS = {"model.path": "models/llama", "data.train": "data/chats.jsonl", "data.held_out": 0.2}
_PAIRS = {"model.path": "models/llama", "data.train": "data/pairs.jsonl", "data.held_out": 0.2}
_PROMPTS = {
    "model.path": "models/toy",
    "data.train": "data/prompts.jsonl",
    "data.eval": "data/prompts_eval.jsonl",
    "chat.plain_text": True,
    "train.batch_size": 4,
    "train.micro_batch_size": 4,
    "train.max_steps": 5,
    "eval.every": 5,
    "rl.reward": "user_code.py:score",
    "rl.max_new_tokens": 4,
    "rl.temperature": 1.3,
}
_LORA = {"lora.rank": 2}

FINISHED = {
    "start": _run(
        "pretrain", 1, FSDP, _TEXT | {"train.max_steps": 2, "log.prompts": ["the"], "log.sample_tokens": 2}
    ),
    "judge": _run("reward", 1, FSDP, _PAIRS | _LORA | {"train.max_steps": 2}),
}
"""Runs that others build on."""

STOPPED = {
    "mix": _run(
        "pretrain",
        2,
        ZERO[3],
        _TEXT
        | {
            "data.train": _MIX,
            "data.eval": {"plain": "data/text_eval.jsonl", "packed": "data/web.jsonl.gz"},
            "data.max_bad_rows": 1,
            "eval.every": 9,
            "eval.max_batches": 1,
            "train.batch_size": 16,
            "train.batch_ramp": {2: 4},
            "train.micro_batch_size": 5,
            "train.max_steps": 18,
            "train.z_loss": 1e-3,
        },
    ),
    "muon": _run(
        "pretrain",
        2,
        FSDP,
        _TEXT | _TEXT_EVAL | {"data.train": LARGE, "train.batch_size": 4, "optim.name": "muon"},
    ),
    "dropout": _run(
        "pretrain",
        2,
        FSDP,
        _TEXT | {"model.overrides": {"attention_dropout": 0.3}, "train.skip_batches": [[2, 2], [5, 5]]},
    ),
    "sft_lora": _run("sft", 1, FSDP, _CHATS | _LORA),
    "dpo": _run("dpo", 2, ZERO[2], _PAIRS | {"model.path": "runs/start", "dpo.sft_weight": 0.1}),
    "reward": _run("reward", 1, ZERO[1], _PAIRS),
    "grpo": _run(
        "rl",
        1,
        ZERO[3],
        _PROMPTS
        | _LORA
        | {
            "rl.reward": ["user_code.py:score", {"model": "runs/judge", "name": "judge", "weight": 0.5}],
            "rl.group_size": 3,
            "rl.kl": 0.1,
        },
    ),
    "ppo": _run("rl", 2, FSDP, _PROMPTS | {"rl.algorithm": "ppo", "rl.epochs": 2, "rl.minibatches": 2}),
    "custom": _run("custom", 2, ZERO[1], {"data.train": "data/points.jsonl", "data.held_out": 0.2}),
}
"""Runs that are stored as they were after step `STOP`."""

_CHILD = {"model.path": "runs/start"}
_SECOND_MIX = [
    {"path": "data/web.jsonl.gz", "weight": 2},
    {"path": "data/plain.csv"},
    {"path": "data/text.jsonl", "weight": {1: 1, 5: 3}},
]


class Release(NamedTuple):
    finished: dict
    stopped: dict


RELEASES = {
    # Checkpoint format 1 and data order 1.
    "d111625": Release(FINISHED, STOPPED),
    # Checkpoint format 2 and data order 2.
    "ec1fad6": Release(
        {"start": _run("pretrain", 1, FSDP, _TEXT | {"train.max_steps": 2})},
        {
            "split": _run(
                "pretrain", 2, FSDP, _TEXT | _TEXT_EVAL | {"data.train": LARGE, "parallel.tensor": 2}
            ),
            "mix": _run(
                "pretrain",
                1,
                FSDP,
                _TEXT
                | {"data.train": _SECOND_MIX, "data.held_out": 0.1, "train.batch_size": 12}
                | {"train.max_steps": 12, "train.skip_batches": [[2, 2], [6, 6]], "eval.every": 6},
            ),
            "moe": _run("pretrain", 2, ZERO[2], _TEXT | {"model.path": "models/moe"}),
            "sft_lora": _run("sft", 2, ZERO[3], _CHATS | _LORA | _CHILD),
            "dpo": _run("dpo", 2, FSDP, _PAIRS | _CHILD),
        },
    ),
}


def sweep():
    """Short runs from step 0: every stage on both engines, and the options that have code of their own."""
    runs = {name: run.but({"train.max_steps": 3, "eval.every": 2}, ranks=2) for name, run in STOPPED.items()}
    runs["mix"] = runs["mix"].but({"train.max_steps": 6})
    text = _run("pretrain", 2, FSDP, _TEXT | _TEXT_EVAL | {"train.max_steps": 3})
    moe, bf16, full = {"model.path": "models/moe"}, {"precision": "amp_bf16"}, {"lora.rank": None}
    samples = {"log.prompts": ["the"], "log.sample_tokens": 3}
    runs |= {
        "scratch": text.but(samples | {"model.from_scratch": True, "model.activation_checkpointing": "full"}),
        "moe": text.but(moe | {"train.z_loss": 1e-3}),
        "slow_path": text.but({"model.fast_path": False, "train.micro_batch_size": "auto"}),
        "amp_bf16": text.but(bf16 | {"train.z_loss": 1e-3}),
        "amp_fp16": text.but({"precision": "amp_fp16"}),
        "pure_bf16": text.but({"precision": "pure_bf16"}),
        "sft": runs["sft_lora"].but(full | samples | {"train.micro_batch_tokens": 90, "train.z_loss": 1e-3}),
        "sft_lora_dropout_bf16": runs["sft_lora"].but(bf16 | {"lora.dropout": 0.2}),
        "dpo_lora_bf16": runs["dpo"].but(_LORA | bf16),
        "simpo_moe": runs["dpo"].but(moe | {"dpo.loss": "simpo"}),
        "reward_lora": runs["reward"].but(_LORA),
        "dapo_bf16": runs["grpo"].but(full | bf16 | {"rl.algorithm": "dapo", "rl.max_new_tokens": 12}),
        "rloo_sharded": runs["grpo"].but(full | {"rl.algorithm": "rloo", "rl.sampler": "sharded"}),
        "ppo_lora": runs["ppo"].but(_LORA),
        "custom_dropout_bf16": runs["custom"].but(bf16),
    }
    swept = {}
    for index, (name, run) in enumerate(runs.items()):
        stage = (3, 2, 3, 1)[index % 4]
        swept |= {f"{name}-fsdp": run.but(FSDP), f"{name}-zero{stage}": run.but(ZERO[stage])}
    return swept | {
        "text-zero0": text.but(ZERO[0]),
        "text-replicate": text.but({"fsdp.sharding": "replicate"}),
        "text-offload": text.but({"fsdp.cpu_offload": True}),
    }


def train_all(folder, runs):
    """Train each run in `runs/NAME` of the folder, with one launch for each number of ranks."""
    for ranks in sorted({run.ranks for run in runs.values()}):
        chosen = {name: run for name, run in runs.items() if run.ranks == ranks}
        run_on_ranks(ranks, _train_here, folder, chosen, timeout_s=3000)


def _train_here(folder, runs):
    os.chdir(folder)
    for name, run in runs.items():
        task = run.stage
        if task == "custom":
            task = runpy.run_path("user_code.py")["Regression"](dropout=0.3 * ("dropout" in name))
        try:
            megatrain.train(task, run.settings, {"output_dir": f"runs/{name}"})
        except Exception as error:
            error.add_note(f"in the run {name!r}")
            raise


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def figures(run_folder):
    """Everything in the run's metrics, as `{"STEP KEY": value}`. What depends on the clock is None."""
    return {
        f"{line['step']} {key}": None if key in TIMINGS else value
        for line in read_lines(Path(run_folder, "metrics.jsonl"))
        for key, value in line.items()
    }


def close_to(recorded):
    """Equal to a mapping that differs by no more than another processor's or layout's rounding."""
    return {
        key: pytest.approx(value, rel=2e-5, abs=2e-6) if isinstance(value, float) else value
        for key, value in recorded.items()
    }


def weights(folder):
    from safetensors.torch import load_file

    files = sorted(Path(folder).glob("*.safetensors"))
    assert files, f"{folder} has no weights"
    return {name: tensor for file in files for name, tensor in load_file(file).items()}
