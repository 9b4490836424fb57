"""The commands with their defaults, which choose a GPU where there is one."""

import sys
from pathlib import Path

import pytest

from tests.launching import run_command
from tests.runs import column, status

pytestmark = pytest.mark.gpu


def megatrain(folder, *words):
    repository = Path(__file__).parents[2]
    code = f"import sys; sys.path.insert(0, {str(repository)!r}); from megatrain.cli.main import main; main()"
    return run_command([sys.executable, "-c", code, *words], folder)


def test_the_doctor_finds_the_gpu(tmp_path):
    assert ", CUDA " in megatrain(tmp_path, "doctor")


@pytest.mark.parametrize("stage", ["pretrain", "sft", "dpo", "reward", "rl", "distill"])
def test_each_demo_plans_its_micro_batch_and_finishes(tmp_path, stage):
    megatrain(tmp_path, stage, "--output_dir", "run", "--train.max_steps", "6", "--log.every", "1")
    log = (tmp_path / "run" / "train.log").read_text()
    assert status(tmp_path / "run")["status"] == "finished" and len(column(tmp_path / "run", "loss")) == 6
    assert "for a peak of about" in log and "falls back" not in log
    if stage == "sft":
        assert megatrain(tmp_path, "generate", "run", "--prompt", "Hello", "--max_new_tokens", "8").strip()
