import re
from pathlib import Path

import pytest

from megatrain.cli.main import main
from megatrain.config.loading import read_settings
from megatrain.config.resolve import resolve_config
from megatrain.engines.precision import PRECISIONS
from megatrain.planning.hardware import GIB, Hardware
from megatrain.planning.planner import Planner
from megatrain.tasks import load_task

ROOT = Path(__file__).parents[2]
# name: stage, GPUs, the architecture that stands in for a hub model, billions of parameters
RECIPES = {
    "pretrain-135m": ("pretrain", 1, None, 0.135),
    "pretrain-1b": ("pretrain", 8, None, 1.07),
    "pretrain-8b": ("pretrain", 64, None, 8.03),
    "pretrain-8b-256k": ("pretrain", 64, None, 8.03),
    "pretrain-qwen3.5-9b-256k": ("pretrain", 64, None, 8.95),
    "pretrain-70b-64k": ("pretrain", 512, None, 70.55),
    "pretrain-405b": ("pretrain", 1024, None, 405.85),
    "sft-70b-lora": ("sft", 16, "llama-70b", 70.8),
    "sft-70b-qlora": ("sft", 2, "llama-70b", 70.8),
    "pretrain-qwen3-30b-a3b": ("pretrain", 64, None, 30.5),
    "sft-gpt-oss-20b": ("sft", 16, "gpt-oss-20b", 20.9),
    "pretrain-deepseek-v3": ("pretrain", 1024, None, 682.6),
    "grpo-8b": ("rl", 8, "llama-8b", 8.03),
}


@pytest.fixture(autouse=True)
def in_the_checkout(monkeypatch):
    monkeypatch.chdir(ROOT)


def test_every_recipe_is_tested_and_documented():
    names = {path.stem for path in (ROOT / "configs/recipes").glob("*.yaml")}
    documented = set(re.findall(r"configs/recipes/([\w.-]+)\.yaml", (ROOT / "docs/recipes.md").read_text()))
    assert names == RECIPES.keys() == documented


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_fits_its_gpus_in_its_own_layout(name):
    stage, gpus, stand_in, billions = RECIPES[name]
    flags = [
        "--config",
        f"configs/recipes/{name}.yaml",
        "--model.tokenizer",
        "null",
    ]  # So the hub isn't asked.
    flags += ["--model.path", f"configs/recipes/architectures/{stand_in}"] if stand_in else []
    config = resolve_config(stage, read_settings(flags), ranks=gpus)
    planner = Planner(
        load_task(stage),
        config,
        Hardware(gpus, (48 if "qlora" in name else 80) * GIB, min(8, gpus)),
        PRECISIONS["amp_bf16"],
    )
    assert planner.models.policy.parameters == pytest.approx(billions * 1e9, rel=0.005)
    assert planner.configured().is_usable and planner.is_traced


@pytest.mark.sweep
def test_the_command_plans_70b_on_512_ranks_without_data_weights_or_tokenizer(capsys):
    model = ["--model.path", "configs/recipes/architectures/llama-70b"]
    cluster = [
        "--gpus",
        "512",
        "--gpus_per_host",
        "1",
    ]  # Which leaves out the tensor layouts, and their traces.
    main(["plan", "pretrain", *model, "--data.seq_len", "8192", "--train.batch_size", "512", *cluster])
    report = capsys.readouterr().out
    lines = {line.split("  ")[0]: line for line in report.splitlines()}
    assert all(lines[name].endswith("too big") for name in ("As configured", "FSDP replicate", "ZeRO-2"))
    assert lines["FSDP full"].endswith(" s") and lines["ZeRO-3"].endswith(" s")
    assert "--model.activation_checkpointing" in report and "FSDP full, context" in report
    assert f"Checkpoint: {70_553_706_496 * 12 / GIB:.1f} GiB" in report
