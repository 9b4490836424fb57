"""RL on a GPU, against the CPU and against its own sampler."""

import pytest

from tests.gpu.runs import BF16, installed, train_on_gpu
from tests.runs import FSDP, ZERO, column, relative_error, settings_for, tensors, train
from tests.tasks.rl.scoring import recorded
from tests.tasks.rl.test_layouts import METHODS, SHARDED
from tests.tasks.rl.toy_runs import toy_settings

pytestmark = pytest.mark.gpu

MOMENTS = "optimizer/exp_avg/"


@pytest.mark.parametrize(("method", "ranks"), [("grpo", 1), ("ppo", 1), ("grpo", 2)])
def test_rl_samples_and_updates_as_on_the_cpu(toy, tmp_path, method, ranks):
    layouts = installed({"fsdp": FSDP, "zero3": ZERO[3], "sharded": FSDP | SHARDED})
    cpu, *runs = (
        toy_settings(toy, tmp_path / name, METHODS[method] | each)
        for name, each in ({"cpu": {}} | layouts).items()
    )
    train(1, "rl", cpu)
    train_on_gpu(ranks, "rl", *runs)
    for name in layouts:
        assert recorded(tmp_path / f"{name}.jsonl", 2) == recorded(tmp_path / "cpu.jsonl", 2)
        assert relative_error(tensors(tmp_path / name, MOMENTS), tensors(tmp_path / "cpu", MOMENTS)) < 1e-4


@pytest.mark.parametrize("compiled", [False, True])
def test_in_bf16_the_sampler_and_the_training_pass_agree(assets, tmp_path, compiled):
    rl = {"reward": "tests.tasks.rl.scoring:odd_share", "group_size": 4, "max_new_tokens": 20, "kl": 0.1}
    prompts = {"data.train": str(assets / "pairs.jsonl"), "model.path": str(assets / "qwen3")}
    run = settings_for(assets, "rl", tmp_path, BF16 | prompts | {"rl": rl, "compile": compiled})
    train_on_gpu(1, "rl", run)
    assert max(column(tmp_path, "sampler_gap")) < 0.02 and min(column(tmp_path, "grad_norm")) > 0
