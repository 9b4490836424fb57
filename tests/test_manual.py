"""The README's commands run, and the manual stays true to the code."""

import json
import os
import random
import re
import shlex
import sys
from pathlib import Path

import pytest
from transformers import AutoConfig

from megatrain.cli.main import COMMANDS, main
from megatrain.config.resolve import read_command
from megatrain.config.stages import STAGES
from tests.architectures import load_plainly
from tests.launching import run_command
from tests.ranks import free_port, started_ranks
from tests.runs import column, status
from tools.config_reference import PAGE, page_with_reference

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def readme_commands(*programs):
    blocks = re.findall(r"```bash\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    commands = [shlex.split(line, comments=True) for line in "".join(blocks).replace("\\\n", "").splitlines()]
    return [words for words in commands if words and words[0] in programs]


@pytest.mark.sweep
def test_the_readmes_demos_train_under_both_launchers(tmp_path):
    (tmp_path / "launch").symlink_to(ROOT / "launch")
    for launcher, *rest in readme_commands("deepspeed", "torchrun"):
        address = ["--master_addr", "127.0.0.1", "--master_port", str(free_port())]
        output = run_command([launcher, *address, *rest, "--train.max_steps", "12"], tmp_path)
        assert "Sample: Return the" in output
    runs = [tmp_path / "runs" / f"pretrain-{engine}" for engine in ("deepspeed", "fsdp")]
    assert column(runs[0], "batch_hash") == column(runs[1], "batch_hash")
    assert all(column(run, "loss")[-1] < column(run, "loss")[0] - 0.5 for run in runs)


def run_in(folder, commands):
    os.chdir(folder)
    small = ["--train.max_steps=2", "--train.batch_size=2", "--data.seq_len=128"]  # Kernels are timed on it.
    for words in commands:
        main(words[1:] + small * (words[1] in STAGES))
    sys.stdout.flush()


def test_the_readme_leads_from_own_data_to_a_chat_model(assets, tmp_path):
    try:
        AutoConfig.from_pretrained("HuggingFaceTB/SmolLM2-135M")
    except OSError:
        pytest.skip("needs SmolLM2's config from the hub")
    generator = random.Random(0)
    texts = [" ".join("".join(generator.choices("etaoinshrdlu", k=5)) for _ in range(50)) for _ in range(100)]
    (tmp_path / "corpus.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    (tmp_path / "chats.jsonl").symlink_to(assets / "chats.jsonl")
    with started_ranks(1, run_in, tmp_path, readme_commands("megatrain")) as ((process,), logs):
        process.join()
        assert process.exitcode == 0, [
            path.read_text() for path in (*logs.glob("*.output"), *logs.glob("*.error"))
        ]
    assert status(tmp_path / "runs/chat")["status"] == "finished"
    assert load_plainly(tmp_path / "my-model").config.num_hidden_layers == 2


@pytest.mark.sweep
def test_the_readmes_make_targets_do_their_jobs(tmp_path):
    """In this environment, with two steps to a stage, and a suite of one test."""
    for name in ("Makefile", "launch"):
        (tmp_path / name).symlink_to(ROOT / name)
    pipeline = re.sub(r"max_steps: \d+", "max_steps: 2", (ROOT / "configs/pipeline.yaml").read_text())
    files = {"configs/pipeline.yaml": pipeline, "tests/test_it.py": "def test_it():\n    open('tested', 'w')"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    choices = ["--old-file=.venv/installed", "--old-file=.venv/installed-dev", "ARGS=--train.max_steps 2"]
    for words in readme_commands("make"):
        run_command([*words, *choices], tmp_path, PYTEST_XDIST_AUTO_NUM_WORKERS="0")
    assert status(tmp_path / "runs/pretrain-deepspeed")["status"] == "finished"
    stages = sorted(path.parent for path in tmp_path.glob("runs/pipeline/*/metrics.jsonl"))
    assert [(status(stage)["status"], status(stage)["step"]) for stage in stages] == [("finished", 2)] * 5
    assert (tmp_path / "runs/pipeline/report.html").exists() and (tmp_path / "tested").exists()


def test_the_configuration_page_is_what_the_schema_says():
    assert PAGE.read_text() == page_with_reference(), "run python tools/config_reference.py"


def test_every_link_leads_somewhere_and_every_page_and_command_is_listed():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            text = (page.parent / target if target else page).read_text(errors="replace")  # Or a picture.
            headings = [
                re.sub(r"[^\w -]", "", line).strip().lower() for line in re.findall(r"(?m)^#+ .*", text)
            ]
            assert not anchor or anchor in [heading.replace(" ", "-") for heading in headings], (page, anchor)
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()] == []
    assert [
        name for name in COMMANDS if f"`{name}" not in (ROOT / "docs/getting-started.md").read_text()
    ] == []


@pytest.mark.parametrize(
    ("name", "stage"), [*((stage, stage) for stage in STAGES if stage != "rl"), ("grpo", "rl")]
)
def test_each_stages_example_config_parses(name, stage):
    assert read_command(stage, ["--config", str(ROOT / "configs" / f"{name}.yaml")]).config.model.path
