"""The commands, config keys, shipped files and Python names that the manual shows keep working."""

import dataclasses
import inspect
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from operator import attrgetter
from pathlib import Path

import pytest
import yaml

import megatrain
from megatrain.data.tokenizer.loading import load_tokenizer
from tests.ranks import ENVIRONMENT, free_port
from tests.released.archive import STORED, unpack, unpack_runs
from tests.released.runs import close_to, read_lines
from tests.released.surface import COMMANDS, TRAINING, observe, run

ROOT = Path(__file__).parents[2]
_INTERNAL = ("state.", "files.checkpoints/step_")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return unpack(STORED / "d111625/shipped.tar.xz", unpack_runs(tmp_path_factory.mktemp("surface")))


@pytest.fixture(scope="module")
def recorded(folder):
    return json.loads((folder / "recorded.json").read_text())


@pytest.fixture(scope="module")
def observed(folder):
    return observe(folder)


@pytest.mark.parametrize("case", [*TRAINING, *COMMANDS, "help", "choices"])
def test_what_the_manual_shows_still_runs_and_keeps_its_keys_files_and_output(recorded, observed, case):
    assert isinstance(observed[case], dict), observed[case]
    shown = {key: value for key, value in recorded[case].items() if not key.startswith(_INTERNAL)}
    assert sorted(shown.keys() - observed[case].keys()) == []
    # A default may change, with a step in the changelog.
    expected = {key: value for key, value in shown.items() if not key.startswith("config.")}
    assert {key: observed[case][key] for key in expected} == close_to(expected)


def test_a_copy_of_the_slurm_script_stops_the_run_when_time_is_up_and_requeues(folder, tmp_path):
    stand_ins = {
        "srun": 'shift; exec "$@"',
        "scontrol": f'if [[ $1 == show ]]; then echo 127.0.0.1; else echo "$@" > {tmp_path}/asked; fi',
    }
    for name, script in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{script}\n")
        (tmp_path / name).chmod(0o755)
    job = {
        "SLURM_JOB_ID": "7",
        "SLURM_JOB_NUM_NODES": "1",
        "SLURM_JOB_NODELIST": "here",
        "RANKS_PER_NODE": "1",
    }
    job |= {"PORT": str(free_port()), "PET_LOCAL_ADDR": "127.0.0.1", "PYTHONPATH": str(ROOT)}
    job["PATH"] = os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]])
    out = tmp_path / "run"
    words = ["bash", "launch/slurm.sh", out, "launch/pretrain.py", "--config", "runs/start/config.yaml"]
    words += ["--train.max_steps", "1000000", "--train.time_limit", "4 min", "--compile", "false"]
    script = subprocess.Popen(words, cwd=folder, env=os.environ | ENVIRONMENT | job, start_new_session=True)
    try:
        while not ((out / "metrics.jsonl").exists() and (out / "metrics.jsonl").read_text()):
            assert script.poll() is None
            time.sleep(0.05)
        script.send_signal(signal.SIGUSR1)
        assert script.wait(timeout=200) == 0
    finally:
        with suppress(ProcessLookupError):
            os.killpg(script.pid, signal.SIGTERM)
    assert (tmp_path / "asked").read_text() == "requeue 7\n"
    assert "STOP" in json.loads((out / "status.json").read_text())["reason"]


def new_pieces(trained, released):
    """Those under an id that had another piece. One made room for U+2581, for llama.cpp's sake."""
    new, old = (load_tokenizer(str(each / "tokenizer.model")).get_vocab() for each in (trained, released))
    assert len(new) == len(old)
    return [piece for piece, index in new.items() if old.get(piece) != index]


def test_the_tools_that_the_manual_names_run_their_commands(folder, tmp_path):
    assert "files match" in run(f"{ROOT}/tools/convert_checkpoint.py inspect {folder}/runs/mix --verify")
    run(f"{ROOT}/tools/train_tokenizer.py {folder}/data/text.jsonl --vocab_size 300 --out {tmp_path}")
    assert new_pieces(tmp_path, folder / "models/llama") == ["\u2581"]


def test_the_tokenizer_functions_stay_where_the_manual_put_them(folder, tmp_path, monkeypatch):
    # The manual names no way to make a `data` section, so users have had to import its class.
    from megatrain.config.data import DataConfig
    from megatrain.data.tokenizer.corpus import read_texts
    from megatrain.data.tokenizer.training import train_tokenizer

    monkeypatch.chdir(folder)
    texts = list(
        read_texts(data=DataConfig(**yaml.safe_load(Path("runs/start/config.yaml").read_text())["data"]))
    )
    assert texts == [record["text"] for record in read_lines("data/text.jsonl")]
    train_tokenizer(texts=iter(texts), out=tmp_path, vocab_size=300)
    assert new_pieces(tmp_path, Path("models/llama")) == ["\u2581"]


def assert_takes(function, released):
    parameters = [
        each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()
    ]
    count = len(released.split())
    assert " ".join(map(str, parameters[:count])) == released
    assert [each for each in parameters[count:] if each.default is each.empty and "*" not in str(each)] == []


SIGNATURES = {
    "train": "task config *overrides",
    "Task.model": "self",
    "Task.loss": "self model batch step",
    "Task.encode": "self record",
    "Task.weight": "self row",
    "Task.collate": "self rows",
    "Task.blocks": "self model",
    "Task.on_step_end": "self event",
    "Task.on_epoch_end": "self event",
    "Task.sample": "self model event",
    "Step.uniform": "self name shape=()",
    "Step.normal": "self name shape=()",
    "Event.weights": "self",
}
FIELDS = {
    "Step": "number training device",
    "Event": "step epoch metrics skipped rank device output_dir tensorboard",
    "Outcome": "finished step final metrics",
}


def test_the_public_names_keep_their_signatures_and_fields():
    assert set(megatrain.__all__) >= {
        "Event",
        "LanguageTask",
        "Outcome",
        "Step",
        "Task",
        "UserError",
        "train",
    }
    for name, released in SIGNATURES.items():
        assert_takes(attrgetter(name)(megatrain), released)
    for name, released in FIELDS.items():
        assert {field.name for field in dataclasses.fields(getattr(megatrain, name))} >= set(released.split())
    assert megatrain.Task.__abstractmethods__ == {"model", "loss"}
    with pytest.raises(megatrain.UserError, match="optim.lr"):
        megatrain.train("sft", {"data.train": "chats.jsonl", "optim.lr": "high"})
