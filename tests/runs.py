"""Tiny real runs, and reading what they leave behind."""

import json
from pathlib import Path

import pytest
import torch

import megatrain
from megatrain.checkpoint.reader import Checkpoint
from megatrain.config.loading import nest
from megatrain.config.resolve import resolve_config
from megatrain.errors import UserError
from megatrain.tasks import load_task
from tests.ranks import run_on_ranks

FSDP = {"engine": "fsdp"}
ZERO = {
    name: {"engine": "deepspeed", "ds_config": f"zero{name}.json"}
    for name in (0, 1, 2, 3, "2_offload", "3_offload")
}


def settings_for(assets, stage, folder, changes=None):
    """By dotted key: four steps of the stage on the tiny Llama, in fp32."""
    data = {"pretrain": "text", "sft": "chats", "dpo": "pairs", "reward": "pairs"}.get(stage, "chats")
    return {
        "output_dir": str(folder),
        "model.path": str(assets / "llama"),
        "data.train": str(assets / f"{data}.jsonl"),
        "data.seq_len": 32 if stage == "pretrain" else 96,
        "device": "cpu",
        "precision": "fp32",
        "train.batch_size": 5,
        "train.max_steps": 4,
        "optim.lr": 1e-3,
        "optim.warmup": 0,
        "optim.schedule": "constant",
        "log.every": 1,
        "log.tensorboard": False,
    } | (changes or {})


def config_for(stage, settings):
    return resolve_config(stage, nest(settings))


def task_for(stage, config):
    task = load_task(stage)
    task.configure_run(config)
    return task


def train_here(stage, *runs):
    """On each rank: train the runs one after another."""
    for settings in runs:
        megatrain.train(stage, settings)


def train(ranks, stage, *runs):
    run_on_ranks(ranks, train_here, stage, *runs)


def train_stages(runs):
    """On each rank: train the pairs of a stage and its settings one after another."""
    for stage, settings in runs:
        megatrain.train(stage, settings)


def errors_of(runs):
    """On each rank: the message that refuses each pair of a stage and its settings."""
    errors = []
    for stage, settings in runs:
        with pytest.raises(UserError) as caught:
            megatrain.train(stage, settings)
        errors.append(str(caught.value))
    return errors


def as_flags(settings):
    return [
        word
        for key, v in settings.items()
        for word in (f"--{key}", v if isinstance(v, str) else json.dumps(v))
    ]


def metrics(folder, having="loss"):
    lines = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    return [line for line in lines if having in line]


def column(folder, key):
    return [line[key] for line in metrics(folder, key)]


def status(folder):
    return json.loads(Path(folder, "status.json").read_text())


def tensors(path, prefix="model/"):
    checkpoint = Checkpoint.open(path)
    return {
        key.removeprefix(prefix): checkpoint.read(key) for key in checkpoint.shapes if key.startswith(prefix)
    }


def relative_error(actual, expected, start=None):
    """Over all tensors together; with `start`, as a share of the way travelled from there."""
    assert actual.keys() == expected.keys()
    error = sum((actual[name].double() - expected[name].double()).square().sum() for name in expected)
    size = sum((expected[name].double() - (start[name] if start else 0)).square().sum() for name in expected)
    return float((error / size).sqrt())


def assert_identical(actual, expected):
    assert actual.keys() == expected.keys()
    assert [name for name in expected if not torch.equal(actual[name], expected[name])] == []
