"""When a run saves, what it keeps, and who owns its folder."""

import itertools
import os
import time
from functools import partial
from unittest.mock import patch

import fsspec

from megatrain.checkpoint.reader import Checkpoint
from megatrain.io.storage import Folder
from megatrain.training.evaluation import Evaluator
from megatrain.training.intake import Intake
from tests.checkpoint.conftest import s3_server, s3_settings, s3_url  # noqa: F401
from tests.health.incidents import (
    Incident,
    assert_same_run,
    attempt,
    command_here,
    log_of,
    saved_steps,
    signal_self,
    wait_for,
)
from tests.ranks import started_ranks
from tests.runs import ZERO, assert_identical, column, settings_for, status, tensors, train

ALL = {"checkpoint.keep": None, "train.max_steps": 8}


def let_each_step_take_a_minute():
    """By the intake's clock, which is the one that intervals follow."""
    minutes = itertools.count()
    intake_report = Intake._report

    def report(*arguments):
        return intake_report(*arguments)._replace(elapsed_ms=60_000 * next(minutes))

    Intake._report = report


def test_checkpoints_come_at_each_kind_of_interval(assets, tmp_path):
    expected = {3: [3, 6, 8], "25%": [2, 4, 6, 8], "400 tokens": [3, 5, 8], None: [8]}
    settings = partial(settings_for, assets, "pretrain")
    runs = [settings(tmp_path / str(every), ALL | {"checkpoint.every": every}) for every in expected]
    timed = settings(tmp_path / "timed", ALL | {"checkpoint.every": "3 min"})
    attempt(1, *runs, let_each_step_take_a_minute, timed)
    assert {every: saved_steps(tmp_path / str(every)) for every in expected} == expected
    assert saved_steps(tmp_path / "timed") == [4, 7, 8]


def test_an_epochs_checkpoint_comes_with_the_step_that_reads_its_last_row(assets, tmp_path):
    changes = ALL | {"checkpoint.every": "1 epoch", "checkpoint.metadata": {"note": ["mine", 1]}}
    train(1, "sft", settings_for(assets, "sft", tmp_path, changes | {"train.batch_size": 8}))
    assert saved_steps(tmp_path) == [3, 6, 8]
    state = Checkpoint.open(tmp_path).state
    assert state["metadata"] == {"note": ["mine", 1]}
    assert (state["progress"]["epoch"], state["progress"]["batch_offset"]) == (2, 2)


def score_steps_as(losses):
    patch.object(Evaluator, "run", lambda _, step, stop_request: {"eval_loss": losses[step - 1]}).start()


def test_permanent_and_best_checkpoints_outlive_pruning_and_a_resume(assets, tmp_path):
    changes = {"checkpoint.every": 5, "checkpoint.keep": 1, "checkpoint.permanent_every": 4}
    changes |= {"checkpoint.keep_best": True, "data.eval": str(assets / "text_eval.jsonl"), "eval.every": 1}
    run = settings_for(assets, "pretrain", tmp_path, changes | {"train.max_steps": 9})
    scores = partial(score_steps_as, [float("nan"), 3, 1, 4, 5, 6, 2, 7, 8])
    errors = attempt(1, run | {"data.eval": None}, scores, run | {"train.stop_after": 6}, run)
    assert "needs an evaluation set" in errors[0] and errors[1:] == [None, None]
    assert saved_steps(tmp_path) == [3, 4, 8, 9]
    assert "step_000007" not in log_of(tmp_path), "the best so far came back with the checkpoint"


def die_before_the_manifest():
    patch("megatrain.checkpoint.store.seal", lambda *_: signal_self(9)).start()


def test_a_run_killed_during_a_save_resumes_from_the_checkpoint_before(assets, tmp_path):
    run = settings_for(assets, "pretrain", tmp_path / "run", {"checkpoint.every": 1, "checkpoint.keep": 1})
    blocking = run | {"checkpoint.background": False}
    with started_ranks(1, command_here, blocking, Incident(3, die_before_the_manifest)) as ((rank,), _):
        assert wait_for(lambda: rank.exitcode) == -9
    assert list((tmp_path / "run/checkpoints").glob("step_000003.saving-*"))
    with (tmp_path / "run/metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "lo')
    train(1, "pretrain", run, run | {"output_dir": str(tmp_path / "whole")})
    assert "step_000002" in log_of(tmp_path / "run").split("Resuming from")[1].splitlines()[0]
    assert_same_run(tmp_path / "run", tmp_path / "whole")


def test_a_second_run_is_refused_a_live_runs_folder_and_leaves_it_alone(assets, tmp_path):
    run = settings_for(assets, "pretrain", tmp_path)
    with started_ranks(1, command_here, run, Incident(2, partial(time.sleep, 500))):
        wait_for(lambda: (tmp_path / "status.json").exists() and status(tmp_path)["step"] == 1)
        errors = attempt(1, run, run | {"resume": "never"})
        assert all("another run (process" in error for error in errors)
        assert status(tmp_path)["status"] == "running" and len(column(tmp_path, "loss")) == 1
    assert attempt(1, run) == [None], "the lock goes with the killed process"


def use_s3(settings):
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    fsspec.config.conf["s3"] = settings


def test_a_run_saves_to_s3_and_resumes_from_there_in_an_empty_folder(assets, tmp_path, s3_url, s3_settings):  # noqa: F811
    remote = ZERO[3] | {"checkpoint.dir": s3_url, "checkpoint.every": 1, "checkpoint.keep": 2}
    first, second = (
        settings_for(assets, "pretrain", tmp_path / name, remote) for name in ("first", "second")
    )
    second["resume"] = "required"  # Without it, they are another run's checkpoints.
    whole = settings_for(assets, "pretrain", tmp_path / "whole", ZERO[3])
    assert not any(attempt(2, partial(use_s3, s3_settings), first | {"train.stop_after": 2}, second, whole))
    assert column(tmp_path / "second", "loss") == column(tmp_path / "whole", "loss")[2:]
    assert_identical(tensors(s3_url, ""), tensors(tmp_path / "whole", ""))
    assert sorted(Folder.at(s3_url).names()) == ["latest", "step_000003", "step_000004"]
    assert (tmp_path / "second/final/model.safetensors").exists()
    assert not (tmp_path / "second/checkpoints").exists()
