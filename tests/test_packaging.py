"""The built wheel, used outside the checkout."""

import sys
from pathlib import Path

from tests.launching import run_command
from tests.runs import status

ROOT = Path(__file__).parents[1]
DEMOS = """
import sys
import megatrain
from megatrain.cli.main import main

assert megatrain.__file__.startswith(sys.argv[1])
main(["pretrain", "--train.max_steps", "2"])
assert not {"deepspeed", "datasets"} & sys.modules.keys(), "FSDP on JSONL needs neither"
main(["pretrain", "--train.max_steps", "2", "--ds_config", "zero3.json"])
"""


def test_the_wheel_runs_the_demo_on_both_engines(tmp_path):
    pip, site = [sys.executable, "-m", "pip", "-q"], tmp_path / "site"
    run_command([*pip, "wheel", "--no-deps", "--no-index", "--no-build-isolation", ROOT], tmp_path)
    run_command(
        [*pip, "install", "--no-deps", "--no-index", "--target", site, *tmp_path.glob("*.whl")], tmp_path
    )
    assert len(list(site.glob("megatrain/**/*.cpp"))) == len(list(ROOT.glob("megatrain/**/*.cpp"))) > 0
    run_command([sys.executable, "-c", DEMOS, site], tmp_path, PYTHONPATH=str(site))
    for engine in ("fsdp", "deepspeed"):
        assert status(tmp_path / "runs" / f"pretrain-{engine}")["status"] == "finished"


def test_help_and_mistakes_in_settings_load_no_heavy_library(tmp_path):
    script = """
import contextlib, sys
from megatrain.cli.main import main
for words in (["--help"], ["sft", "--help"], ["sft", "--optim.rate", "1"]):
    with contextlib.suppress(SystemExit):
        main(words)
assert not {"torch", "transformers", "numpy"} & sys.modules.keys()
"""
    assert "pretrain" in run_command([sys.executable, "-c", script], tmp_path)
