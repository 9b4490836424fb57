import multiprocessing
import os
import shlex
import signal
import time
from functools import partial

from megatrain.cli.main import main
from megatrain.health.stopping import StopWatcher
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
from tests.runs import ZERO, column, settings_for, status


def test_each_way_of_stopping_one_rank_ends_the_step_and_saves_on_all(assets, tmp_path):
    run = tmp_path / "run"
    settings = settings_for(
        assets, "pretrain", run, ZERO[2] | {"train.max_steps": 7, "checkpoint.keep": None}
    )
    signals = [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP]
    incidents = [
        Incident(step, partial(signal_self, number), step % 2) for step, number in enumerate(signals, 1)
    ]
    incidents.append(Incident(5, (run / "STOP").touch))
    timed = (settings | {"train.time_limit": "0.001 s"}, Incident(6, partial(signal_self, signal.SIGKILL)))
    last = (settings, Incident(7, (run / "STOP").touch))
    whole = settings | {"output_dir": str(tmp_path / "whole")}
    assert not any(attempt(2, *((settings, each) for each in incidents), timed, last, whole))
    reasons = [*(number.name for number in signals), "the STOP file", "train.time_limit"]
    for step, reason in zip([1, 2, 3, 4, 5, 5], reasons, strict=True):
        assert f"Stopped at step {step} by {reason}, and saved" in log_of(run)
    assert saved_steps(run) == [1, 2, 3, 4, 5, 7]
    assert not (run / "STOP").exists()
    assert_same_run(run, tmp_path / "whole")


def test_a_stopped_run_exits_with_0_and_prints_a_command_that_resumes_it(assets, tmp_path):
    run = tmp_path / "my run; $HOME"
    settings = settings_for(assets, "pretrain", run, {"resume": "never", "train.stop_after": 2})
    codes, (output,) = run_command(1, settings)
    assert codes == [0] and status(run) == {"status": "stopped", "step": 2, "reason": "train.stop_after"}
    words = shlex.split(output.split("To resume: ")[1])
    assert words[:4] == ["python", "-m", "megatrain", "pretrain"]
    run_on_ranks(1, main, words[3:])
    assert status(run)["status"] == "finished" and saved_steps(run) == [2, 4]


def test_a_signal_cuts_an_evaluation_short_and_the_stop_file_does_not(assets, tmp_path):
    changes = {"data.eval": str(assets / "text_eval.jsonl"), "eval.every": 1, "train.batch_size": 1}
    settings = settings_for(assets, "pretrain", tmp_path, changes)
    by_signal = Incident(1, partial(signal_self, signal.SIGTERM), during="score")
    attempt(1, (settings, by_signal), (settings, Incident(2, (tmp_path / "STOP").touch, during="score")))
    assert saved_steps(tmp_path) == [1, 2] and len(column(tmp_path, "eval_loss")) == 1
    assert "evaluation of step 1 was cut short" in log_of(tmp_path)


def hang(marker):
    marker.touch()
    time.sleep(200)


def test_a_second_ctrl_c_exits_at_once_even_inside_a_collective(assets, tmp_path):
    settings, stuck = (
        settings_for(assets, "pretrain", tmp_path),
        Incident(2, partial(hang, tmp_path / "hung"), 1),
    )
    with started_ranks(2, command_here, settings, stuck) as (processes, folder):
        wait_for((tmp_path / "hung").exists)
        time.sleep(0.3)
        os.kill(processes[0].pid, signal.SIGINT)
        wait_for(lambda: "Ctrl-C again" in (folder / "0.output").read_text())
        time.sleep(0.4)
        os.kill(processes[0].pid, signal.SIGINT)
        assert wait_for(lambda: processes[0].exitcode) == 130


def terminate_a_forked_child():
    watcher, context = StopWatcher(None, None), multiprocessing.get_context("fork")
    with watcher.catching_signals():
        ready = context.Event()
        child = context.Process(target=lambda: (ready.set(), time.sleep(20)))
        child.start()
        ready.wait()
        child.terminate()
        child.join()
        return child.exitcode, watcher.stop_request()


def test_a_process_forked_by_the_users_code_can_be_terminated():
    assert run_on_ranks(1, terminate_a_forked_child) == [(-signal.SIGTERM, None)]


def test_a_hang_up_is_ignored_under_nohup():
    previous, watcher = signal.signal(signal.SIGHUP, signal.SIG_IGN), StopWatcher(None, None)
    try:
        with watcher.catching_signals():
            signal_self(signal.SIGHUP)
            assert watcher.stop_request() is None
    finally:
        signal.signal(signal.SIGHUP, previous)
