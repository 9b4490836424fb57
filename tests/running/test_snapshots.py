"""Runs that go on from the hosts' memory: after a crash, and after a kill in a stop signal's save."""

import json
import os
import shutil
import signal
import time
from functools import partial
from unittest.mock import patch

import fsspec
import pytest

from megatrain.checkpoint import handover, shared_memory, store
from megatrain.checkpoint.reader import Checkpoint
from megatrain.distributed.mesh import join_mesh
from megatrain.health.failure import RunFailed
from megatrain.training.saving import Saver
from tests.health.incidents import (
    Incident,
    assert_same_run,
    attempt,
    command_here,
    log_of,
    run_command,
    saved_steps,
    signal_self,
    wait_for,
)
from tests.ranks import run_on_ranks, started_ranks
from tests.runs import ZERO, column, settings_for, status, train_here
from tests.tasks.rl.conftest import toy  # noqa: F401
from tests.tasks.rl.toy_runs import toy_settings

SNAPSHOTS = {"checkpoint.snapshot_every": 2}


def in_memory(run):
    return list(shared_memory.ROOT.glob(f"{shared_memory.prefix_of(str(run / 'checkpoints'))}*"))


def crash_in_step_4(saver, settle=Saver.settle):
    assert saver._state.progress.step < 4
    settle(saver)


def crash_and_go_on(runs):
    for stage, settings in runs:
        with pytest.raises(RunFailed), patch.object(Saver, "settle", crash_in_step_4):
            train_here(stage, settings | SNAPSHOTS)
        train_here(stage, settings | SNAPSHOTS, settings | {"output_dir": settings["output_dir"] + "-whole"})


def test_each_stage_goes_on_from_its_snapshot_as_if_unbroken(assets, toy, tmp_path):  # noqa: F811
    changes = {
        "pretrain": {"optim.average": 3},
        "sft": {"lora.rank": 2},
        "dpo": ZERO[2],
        "reward": {},
        "distill": {"distill.teacher": str(assets / "qwen3")},
    }
    runs = [(stage, settings_for(assets, stage, tmp_path / stage, changes[stage])) for stage in changes]
    runs.append(("rl", toy_settings(toy, tmp_path / "rl", {"train.max_steps": 4})))
    run_on_ranks(1, crash_and_go_on, runs)
    for stage, _ in runs:
        assert "Resuming from the snapshot of step 2" in log_of(tmp_path / stage)
        assert_same_run(tmp_path / stage, tmp_path / f"{stage}-whole")
        assert not in_memory(tmp_path / stage)


def test_a_snapshot_outlives_its_run_folder_only_if_the_checkpoints_folder_does(assets, tmp_path):
    replaced = settings_for(assets, "pretrain", tmp_path / "replaced", SNAPSHOTS)
    replaced["checkpoint.dir"] = str(tmp_path / "saved")
    removed = settings_for(assets, "pretrain", tmp_path / "removed", SNAPSHOTS)
    for settings in (replaced, removed):
        assert run_command(1, settings, Incident(4, partial(signal_self, signal.SIGKILL)))[0] == [-9]
        shutil.rmtree(settings["output_dir"])
    assert in_memory(tmp_path / "removed") and attempt(1, replaced, removed) == [None, None]
    assert "Resuming" not in log_of(tmp_path / "removed") and not in_memory(tmp_path / "removed")
    assert column(tmp_path / "replaced", "loss") == column(tmp_path / "removed", "loss")[2:]


def shrink_memory():
    patch.object(shared_memory, "free_bytes", lambda prefix: 100_000).start()


def test_too_small_a_memory_refuses_snapshots_at_once_but_no_stop(assets, tmp_path):
    run = settings_for(assets, "pretrain", tmp_path)
    stop = Incident(2, partial(signal_self, signal.SIGTERM))
    refused, stopped = attempt(1, shrink_memory, run | {"checkpoint.snapshot_every": 100}, (run, stop))
    assert "has room for 0.1 MB, and snapshots need" in refused and "--shm-size" in refused
    assert stopped is None and saved_steps(tmp_path) == [2] and not in_memory(tmp_path)
    assert "This save is lost if the launcher doesn't wait" in log_of(tmp_path)


def take_the_name_and_stop(run):
    """Another user can read the launch's name, and make its folder before the run does."""
    launch = json.loads((run / "checkpoints/.owner").read_text())["token"]
    (shared_memory.ROOT / f"{shared_memory.prefix_of(str(run / 'checkpoints'))}{launch}-0").mkdir(0o755)
    signal_self(signal.SIGTERM)


def test_no_state_goes_into_a_folder_that_isnt_private_and_the_save_is_still_made(assets, tmp_path):
    stop = Incident(2, partial(take_the_name_and_stop, tmp_path))
    assert attempt(1, (settings_for(assets, "pretrain", tmp_path), stop)) == [None]
    (planted,) = in_memory(tmp_path)
    planted.rmdir()
    assert saved_steps(tmp_path) == [2] and "is in memory" not in log_of(tmp_path)


def run_with_endless_saves(settings, hands_over, s3):
    """Storage takes the first rank's part, and never the second's."""
    if os.environ["RANK"] == "1":
        patch.object(store, "write_part", lambda *_: time.sleep(1000)).start()
    if not hands_over:  # The process that takes over would spend a long time on imports.
        patch.object(handover, "_PROGRAM", "").start()
    if s3:
        os.environ.update(FSSPEC_S3=json.dumps(s3), AWS_EC2_METADATA_DISABLED="true")
        fsspec.config.conf["s3"] = s3
    os.setsid()
    command_here(settings)


def stop_and_kill(settings, run, moment, hands_over=False, s3=None):
    """As a launcher does it: SIGTERM, and later SIGKILL, to each rank's process group."""
    with started_ranks(2, run_with_endless_saves, settings, hands_over, s3) as (ranks, _):
        wait_for(lambda: (run / "train.log").exists() and moment in log_of(run))
        for number, awaited in ((signal.SIGTERM, "is in memory"), (signal.SIGKILL, "")):
            for rank in ranks:
                os.killpg(rank.pid, number)
            wait_for(lambda awaited=awaited: awaited in log_of(run))
            time.sleep(0.2)
    assert not saved_steps(run)
    return len(column(run, "loss"))


def finish_save(run):
    (part,) = (part for each in in_memory(run) for part in each.glob(f"*/{os.environ['RANK']}"))
    join_mesh("cpu").world.gather(None)
    handover.finish(str(part), str(run / "checkpoints"), str(run), "SIGTERM")


def test_a_stop_signals_save_survives_a_kill_by_default_however_slow_the_storage(assets, tmp_path):
    resumed, finished, whole = (tmp_path / name for name in ("resumed", "finished", "whole"))
    settings = partial(settings_for, assets, "pretrain")
    # The signal comes while the run waits for its last save.
    assert stop_and_kill(settings(resumed), resumed, "Saving") == 4
    errors = attempt(2, settings(resumed, {"parallel.tensor": 4}), settings(resumed), settings(whole))
    assert "takes 4 ranks for each row, but the run has 2" in errors[0] and errors[1:] == [None, None]
    assert "Resuming from the snapshot of step 4" in log_of(resumed) and not in_memory(resumed)
    assert_same_run(resumed, whole)

    # It comes while the run waits for an earlier step's save, and no launch follows.
    endless = {"train.max_steps": 10**6, "checkpoint.every": 1}
    step = stop_and_kill(settings(finished, endless), finished, "step 2 ")
    run_on_ranks(2, finish_save, finished)
    assert saved_steps(finished) == [step] and not in_memory(finished)
    assert sorted(os.listdir(finished / "checkpoints")) == ["latest", f"step_{step:06d}"]
    assert (status(finished)["status"], status(finished)["step"]) == ("stopped", step)
    Checkpoint.open(finished).verify()


@pytest.mark.sweep
def test_a_killed_runs_save_is_finished_by_processes_that_outlive_it(assets, tmp_path):
    settings = settings_for(assets, "pretrain", tmp_path, {"train.max_steps": 10**6})
    step = stop_and_kill(settings, tmp_path, "step 2 ", hands_over=True)
    wait_for(lambda: not in_memory(tmp_path), patience_s=400)
    assert saved_steps(tmp_path) == [step] and status(tmp_path)["status"] == "stopped"
    Checkpoint.open(tmp_path).verify()
