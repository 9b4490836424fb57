"""Compilation and float8 in real runs, and the same runs on a GPU where there is one."""

import importlib.util

import pytest
import torch

from tests.engines.test_same_update import TOLERANCES, assert_matches, plain_run
from tests.runs import FSDP, ZERO, column, relative_error, settings_for, tensors, train

HAS_DEEPSPEED = importlib.util.find_spec("deepspeed") is not None
ENGINES = {"fsdp": FSDP} | ({"zero3": ZERO[3]} if HAS_DEEPSPEED else {})


def test_compiled_blocks_and_loss_give_the_plain_update(assets, tmp_path):
    compiled = {"compile": True, "train.batch_size": 4, "train.micro_batch_size": 2}
    runs = [
        settings_for(assets, "pretrain", tmp_path / name, each | compiled) for name, each in ENGINES.items()
    ]
    train(1, "pretrain", *runs)
    for run in runs:
        assert_matches(run, plain_run(run))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_float8_follows_bf16_roughly_and_alike_on_both_engines(assets, tmp_path, device):
    pytest.importorskip("torchao")
    base = {"precision": "amp_bf16", "device": device}
    changes = {name: each | {"model.float8": True} for name, each in ENGINES.items()} | {"bf16": {}}
    train(
        1,
        "pretrain",
        *(settings_for(assets, "pretrain", tmp_path / name, base | each) for name, each in changes.items()),
    )
    moments = {name: tensors(tmp_path / name, "optimizer/exp_avg/") for name in changes}
    for name in ENGINES:
        assert 0.02 < relative_error(moments[name], moments["bf16"]) < 0.3
        assert column(tmp_path / name, "loss") == pytest.approx(column(tmp_path / "fsdp", "loss"), rel=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("precision", "compiled"), [("fp32", False), ("amp_fp16", False), ("amp_bf16", False), ("amp_bf16", True)]
)
def test_a_gpu_gives_the_plain_update(assets, tmp_path, precision, compiled):
    gpu = {"device": "cuda", "tf32": False, "precision": precision, "compile": compiled}
    gpu |= {"model.path": str(assets / "qwen3"), "train.micro_batch_size": 2}
    layouts = ENGINES | {"offload": {"fsdp.cpu_offload": True}}
    runs = [settings_for(assets, "pretrain", tmp_path / name, each | gpu) for name, each in layouts.items()]
    train(min(2, torch.cuda.device_count()), "pretrain", *runs)
    for run in runs:
        assert_matches(run, plain_run(run), TOLERANCES.get(precision, 1e-4))


@pytest.mark.gpu
def test_dpo_on_a_gpu_follows_the_cpu_and_resumes(assets, tmp_path):
    def run(name, changes):
        return settings_for(assets, "dpo", tmp_path / name, {"model.path": str(assets / "qwen3")} | changes)

    gpu = {"device": "cuda", "precision": "amp_bf16"}
    train(1, "dpo", run("cpu", {}))
    train(1, "dpo", run("gpu", gpu | {"train.stop_after": 2}), run("gpu", gpu))
    assert column(tmp_path / "gpu", "loss") == pytest.approx(column(tmp_path / "cpu", "loss"), rel=0.03)
    moments = [tensors(tmp_path / name, "optimizer/exp_avg/") for name in ("gpu", "cpu")]
    assert relative_error(*moments) < TOLERANCES["amp_bf16"]
