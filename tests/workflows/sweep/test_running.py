import os
import signal
import sys
import threading
import time
from pathlib import Path

import pytest

import megatrain
from megatrain.cli.main import main
from megatrain.errors import UserError
from megatrain.workflows.launching import Launcher
from megatrain.workflows.sweep import running
from megatrain.workflows.sweep.grid import read_sweep
from tests.ranks import run_on_ranks
from tests.runs import assert_identical, column, status, tensors
from tests.workflows.sweep.sweeps import run, write_sweep, written
from tests.workflows.test_launching import signal_when


def train_alone(stage, files):
    for file in files:
        megatrain.train(stage, file, {"output_dir": f"{file.parent}.alone"})


def assert_as_if_alone(stage, folders):
    run_on_ranks(1, train_alone, stage, [folder / "settings.yaml" for folder in folders])
    for folder in folders:
        assert_identical(tensors(folder), tensors(f"{folder}.alone"))


def test_a_sweep_resumes_keeps_a_diverged_run_and_runs_only_what_is_new(assets, tmp_path):
    (data := tmp_path / "text.jsonl").write_bytes((assets / "text.jsonl").read_bytes())
    shared = {"data.train": str(data), "guard.max_skips": 2}
    (tmp_path / "out").mkdir()
    for name in ("sweep.json", "report.html"):
        (tmp_path / "out" / name).write_text("mine")

    _, first = run(assets, tmp_path, {"optim.lr": [0.01, 1e30]}, shared | {"train.stop_after": 3})
    assert [each["status"] for each in first["runs"]] == ["stopped", "diverged"] and not first["best"]
    assert [path.read_text() for path in (tmp_path / "out").glob("*kept*/*.json")] == ["mine"]
    assert (tmp_path / "out/report.kept_1.html").read_text() == "mine"

    launched, second = run(assets, tmp_path, {"optim.lr": [1e-5, 0.01, 1e30], "seed": [0]}, shared)
    assert len(launched) == 2 and [each["folder"] for each in second["runs"][1:]] == [
        each["folder"] for each in first["runs"]
    ]
    best = second["best"]
    assert best == second["runs"][1] and best["settings"] == {"optim.lr": 0.01, "seed": 0}
    assert best["metrics"]["eval_loss"] == column(best["folder"], "eval_loss")[-1]
    assert "Resuming from" in Path(best["folder"], "train.log").read_text()
    assert f"{Path(second['runs'][2]['folder']).name} diverged" in second["notes"][0]

    assert run(assets, tmp_path, {"optim.lr": [0.01, 1e30]}, shared | {"log.every": 2})[0] == []
    data.write_bytes(data.read_bytes() + b'{"text": "a cat"}\n')
    assert len(run(assets, tmp_path, {"optim.lr": [0.01]}, shared)[0]) == 1
    assert [status(each)["status"] for each in (tmp_path / "out/earlier.runs").iterdir()] == ["finished"]


@pytest.mark.parametrize(
    ("stage", "key", "lengths", "shared"),
    [
        ("pretrain", "train.max_steps", [4, 6, 7], {"optim.warmup": "37.5%"}),
        pytest.param(
            "pretrain",
            "train.max_tokens",
            [650, 660, 1900],
            {"ds_config": "zero2.json"},
            marks=pytest.mark.sweep,
        ),
        pytest.param(
            "sft",
            "train.max_steps",
            [4, 8, 12],
            {"lora.rank": 2, "lora.dropout": 0.1, "optim.decay": 1, "data.eval": None},
            marks=pytest.mark.sweep,
        ),
    ],
)
def test_runs_that_share_a_trunk_have_the_weights_of_unshared_ones(
    assets, tmp_path, stage, key, lengths, shared
):
    shared = {"optim.schedule": "wsd", "optim.warmup": 3, "optim.decay": "50%", "checkpoint.keep": 1} | shared
    shared |= {"train.max_steps": None, "checkpoint.every": 1}
    run(assets, tmp_path, {key: lengths[:2]}, shared, stage=stage)
    launched, found = run(assets, tmp_path, {key: lengths[::-1]}, shared, stage=stage)
    folders = [Path(each["folder"]) for each in found["runs"]]
    assert len(launched) == 1 and [column(folder, "step")[0] > 1 for folder in folders] == [True, True, False]
    assert_as_if_alone(stage, folders[:1])  # It branched from a branch.


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("stage", "axis", "metric"),
    [
        ("dpo", {"dpo.beta": [0.1, 0.5]}, "eval_accuracy"),
        ("reward", {"optim.lr": [0.001, 0.01]}, "eval_loss"),
        ("distill", {"distill.temperature": [1, 2]}, "eval_cross_entropy"),
        ("rl", {"optim.lr": [0.001, 0.01]}, "eval_reward"),
    ],
)
def test_every_stage_is_swept_and_its_branches_end_as_unshared_runs(assets, tmp_path, stage, axis, metric):
    data = "pairs" if stage in ("dpo", "reward") else "chats"
    (tmp_path / "eval.jsonl").write_text("".join((assets / f"{data}.jsonl").read_text().splitlines(True)[:5]))
    (tmp_path / "score.py").write_text(
        "def score(completions, **_):\n    return [len(str(c)) for c in completions]"
    )
    shared = {"data.eval": str(tmp_path / "eval.jsonl"), "optim.schedule": "wsd", "optim.decay": "50%"}
    shared |= {"optim.warmup": "10%"} | {
        "distill": {"distill.teacher": str(assets / "qwen3"), "distill.sft_weight": 0.1},
        "rl": {"rl.reward": f"{tmp_path}/score.py:score", "rl.group_size": 2, "rl.max_new_tokens": 3},
    }.get(stage, {})
    _, found = run(assets, tmp_path, axis | {"train.max_steps": [2, 3]}, shared, stage=stage)
    assert found["compared_by"] == metric and {each["status"] for each in found["runs"]} == {"finished"}
    scores = [each["metrics"][metric] for each in found["runs"]]
    assert found["best"]["metrics"][metric] == (max if stage in ("dpo", "rl") else min)(scores)
    longer = Path(found["runs"][-1]["folder"])
    assert column(longer, "step")[0] == (1 if stage == "rl" else 2)
    assert_as_if_alone(stage, [longer])


class Counting(Launcher):
    """Trains nothing, and notes what runs at the same time."""

    def __init__(self):
        super().__init__()
        self.now, self.seen, self.lock = [], [], threading.Lock()

    def launch(self, words, ranks, launcher, variables, output):
        with self.lock:
            self.now.append(variables)
            self.seen.append(list(self.now))
        time.sleep(0.2)
        with self.lock:
            self.now.remove(variables)
        return 3


@pytest.mark.parametrize(
    ("gpus", "top", "most"),
    [
        ([], {}, [{"OMP_NUM_THREADS": "1"}] * 4),
        ([], {"at_once": 2}, [{"OMP_NUM_THREADS": "2"}] * 2),
        ([], {"launcher": "env"}, [{}]),
        (
            "45678",
            {"ranks": 2},
            [{"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": x} for x in ("4,5", "6,7")],
        ),
        ("45", {"at_once": 4}, [{"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": x} for x in "4455"]),
    ],
)
def test_runs_are_packed_and_a_failure_leaves_the_rest_to_run(assets, tmp_path, monkeypatch, gpus, top, most):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(running, "core_count", lambda: 4)
    monkeypatch.setattr(running, "_visible_gpus", lambda: list(gpus))
    monkeypatch.setattr(running, "_check", lambda runs: None)
    path, launcher = (
        write_sweep(assets, tmp_path, {"seed": [*range(5)]}, {"device": "auto"}, **top),
        Counting(),
    )
    with pytest.raises(UserError, match="these runs failed(.|\n)*status 3; see .*launch.log"):
        running.run_sweep(read_sweep(path), launcher)
    assert len(launcher.seen) == 5 and sorted(max(launcher.seen, key=len), key=str) == most
    assert {each["status"] for each in written(tmp_path)["runs"]} == {"failed"}


def test_a_signal_reaches_each_running_launcher_and_starts_no_other(assets, tmp_path, capsys):
    script = "import signal, sys, time\nsignal.signal(15, lambda *_: sys.exit('saved'))\n"
    script += "print('ready', *sys.argv[1:3], flush=True)\ntime.sleep(100)"
    path = write_sweep(
        assets, tmp_path, {"seed": [0, 1, 2]}, launcher=[sys.executable, "-c", script], at_once=2
    )

    def logs():
        return [each.read_text() for each in tmp_path.glob("out/*/launch.log")]

    signal_when(lambda: sum("ready megatrain pretrain" in log for log in logs()) == 2, signal.SIGTERM)
    main(["sweep", str(path)])
    assert ["saved" in log for log in logs()] == [True, True]
    assert "Run the sweep again to resume" in capsys.readouterr().out


@pytest.mark.sweep
def test_real_processes_train_side_by_side_and_save_on_a_signal(assets, tmp_path):
    path = write_sweep(assets, tmp_path, {"seed": [0, 1, 2]}, {"train.max_steps": 10**6}, at_once=2)
    signal_when(lambda: len(list(tmp_path.glob("out/*/metrics.jsonl"))) == 2, signal.SIGTERM)
    main(["sweep", str(path)])
    runs = written(tmp_path)["runs"]
    assert [each["status"] for each in runs] == ["stopped", "stopped", "not started"]
    assert all(os.path.exists(f"{each['folder']}/checkpoints/latest") for each in runs[:2])
