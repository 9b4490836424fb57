"""The real clients, offline; and trackers that fail."""

import importlib.util
import json
import os
import sys
import threading
import time
from types import SimpleNamespace

import pytest

from megatrain.config.loading import build_config, nest
from megatrain.errors import UserError
from megatrain.monitor.metrics import MetricsLog
from megatrain.monitor.run_folder import RunFolder
from megatrain.monitor.trackers import background
from tests.ranks import run_on_ranks
from tests.runs import column, settings_for, status, train_here

OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}


def needs(client):
    return pytest.mark.skipif(not importlib.util.find_spec(client), reason=f"{client} is not installed")


def stopped_and_resumed(assets, folder, changes):
    shared = {"log.project": "demo", "log.run_name": "first try", "log.upload": "checkpoints"}
    shared |= {"log.prompts": ["the cat"], "log.sample_tokens": 2, "checkpoint.every": 2}
    settings = settings_for(assets, "pretrain", folder / "run", shared | changes)
    return [settings | {"train.stop_after": 2}, settings]


def train_offline(folder, runs):
    os.environ.update(
        OFFLINE, **{f"WANDB_{kind}_DIR": str(folder / kind) for kind in ("CONFIG", "DATA", "CACHE")}
    )
    train_here("pretrain", *runs)


def wandb_records(path):
    """A `.wandb` file is a header and then LevelDB's log: blocks of 32 KiB with records in fragments."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, whole = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        whole, at = whole + data[at + 7 : at + 7 + size], at + 7 + size
        at += -at % 32768 if -at % 32768 < 7 else 0
        if kind in (1, 4):
            yield Record.FromString(whole)
            whole = b""


@needs("wandb")
def test_weights_and_biases_gets_one_run_across_a_resume(assets, tmp_path):
    changes = {"log.trackers": "wandb", "log.entity": "team"}
    run_on_ranks(1, train_offline, tmp_path, stopped_and_resumed(assets, tmp_path, changes))
    files = sorted((tmp_path / "run/wandb").glob("offline-run-*/*.wandb"))
    records = [record for file in files for record in wandb_records(file)]

    def of_kind(kind):
        return [getattr(record, kind) for record in records if record.WhichOneof("record_type") == kind]

    run_id = (tmp_path / "run/wandb_id.txt").read_text()
    assert len(files) == 2
    assert {(run.run_id, run.entity, run.project, run.display_name) for run in of_kind("run")} == {
        (run_id, "team", "demo", "first try")
    }
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in each.item}
        for each in of_kind("history")
    ]
    losses = [(row["step"], row["loss"]) for row in rows if "loss" in row]
    assert losses == list(enumerate(column(tmp_path / "run", "loss"), 1))
    assert [row["step"] for row in rows if "samples" in row] == [4]
    models = [each for each in of_kind("artifact") if each.type == "model"]
    assert [set(each.aliases) - {"latest"} for each in models] == [
        {"step_000002"},
        {"step_000004"},
        {"final"},
    ]
    assert "model.safetensors" in [entry.path for entry in models[-1].manifest.contents]
    assert [each.exit_code for each in of_kind("exit")] == [0, 0]


def train_and_read_aim(folder, runs):
    import aim

    train_here("pretrain", *runs)
    assert aim.Repo(str(folder / "aim")).list_all_runs() == [(folder / "run/aim_id.txt").read_text()]
    run = aim.Run((folder / "run/aim_id.txt").read_text(), repo=str(folder / "aim"))
    losses = sorted(
        (step, each[0]) for step, each in run.get_metric("loss", aim.storage.context.Context({})).data.items()
    )
    found = run.name, run.experiment, run["config"]["train"]["max_steps"], losses
    run.close()
    return found


@needs("aim")
def test_aim_gets_one_run_across_a_resume(assets, tmp_path):
    changes = {
        "log.trackers": ["aim"],
        "log.aim_repo": str(tmp_path / "aim"),
        "log.aim_artifacts": str(tmp_path / "kept"),
    }
    (found,) = run_on_ranks(1, train_and_read_aim, tmp_path, stopped_and_resumed(assets, tmp_path, changes))
    assert found == ("first try", "demo", 4, list(enumerate(column(tmp_path / "run", "loss"), 1)))
    assert sorted(path.name for path in tmp_path.glob("kept/*/*")) == ["final", "step_000002", "step_000004"]
    assert "warning" not in (tmp_path / "run/train.log").read_text().lower()


def fake_client(name, make):
    sys.modules[name] = SimpleNamespace(__spec__=name)
    sys.modules[f"megatrain.monitor.trackers.{name}"] = SimpleNamespace(**{background.TRACKERS[name]: make})


def fail(*arguments, **options):
    raise ConnectionError("no route")


def train_with_broken_loggers(settings):
    from torch.utils.tensorboard import SummaryWriter

    SummaryWriter.add_scalar, background.CLOSING_S = fail, 0.2
    fake_client("aim", lambda run: SimpleNamespace(id="1", write=fail, close=fail))
    fake_client("wandb", lambda run: time.sleep(1000))
    train_here("pretrain", settings)


def test_loggers_that_fail_or_hang_do_not_stop_training(assets, tmp_path):
    changes = {"log.trackers": ["aim", "wandb"], "log.tensorboard": True}
    run_on_ranks(1, train_with_broken_loggers, settings_for(assets, "pretrain", tmp_path, changes))
    assert status(tmp_path)["status"] == "finished" and len(column(tmp_path, "loss")) == 4
    log = (tmp_path / "train.log").read_text()
    assert [log.count(words) for words in ("without TensorBoard", "aim failed", "wandb isn't answering")] == [
        1,
        1,
        1,
    ]


def test_a_tracker_that_does_not_start_is_left_out_and_a_fresh_run_gets_a_new_id(
    tmp_path, monkeypatch, caplog
):
    offered, module = [], "megatrain.monitor.trackers.aim"
    monkeypatch.setitem(
        sys.modules, module, SimpleNamespace(AimTracker=lambda run: fail(offered.append(run.earlier_id)))
    )
    (tmp_path / "aim_id.txt").write_text("earlier")
    for step in (0, 5):
        log = MetricsLog(
            RunFolder(str(tmp_path)), step, build_config({"log": {"trackers": "aim", "tensorboard": False}})
        )
        log.write(step + 1, {"loss": 1.0})
        log.close()
    assert offered == [None, "earlier"] and column(tmp_path, "step") == [1, 6]
    assert caplog.text.count("without aim, which didn't start: ConnectionError: no route") == 2
    assert "aim" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"log.trackers": "aim"}, r"aim is not installed; run pip install 'megatrain\[aim\]'"),
        ({"log.upload": "final"}, "set log.trackers"),
        ({"log.upload": "final", "log.trackers": "aim"}, "set log.aim_artifacts"),
        ({"log.profile": [3, 2]}, "first <= last"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "aim", None)
    with pytest.raises(UserError, match=message):
        background.check_trackers(build_config(nest(settings)))
