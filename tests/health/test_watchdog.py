"""A hung run ends and names the rank at fault, a healthy one goes on, and a dead one is not `running`."""

import gc
import os
import signal
import subprocess
import threading
import time
from functools import partial

import pytest
import torch
import torch.distributed as dist

from megatrain.distributed import agreement
from megatrain.distributed.internals import Collective
from megatrain.distributed.mesh import join_mesh
from megatrain.health import links, stalls, stragglers, watchdog
from megatrain.learning.learner import Learner
from megatrain.monitor import liveness
from megatrain.monitor.run_folder import KILLED, RunFolder
from tests.health.incidents import Incident, command_here, log_of, signal_self, wait_for
from tests.ranks import run_on_ranks, started_ranks
from tests.running.test_hosts import hosts  # noqa: F401
from tests.runs import settings_for, status


def hurry(limit_s):
    watchdog.BEAT_S, watchdog.GRACE_S, agreement.MEETING_S = 0.1, 0.3, 0.1
    watchdog.PATIENCE_S, watchdog.LEAST_LIMIT_S = limit_s / 2, limit_s


def in_a_step(folder, work, limit_s=1.5):
    """Each rank does `work` under a watchdog that has no patience."""
    hurry(limit_s)
    mesh = join_mesh("cpu").split(tensor=2)
    dog = watchdog.Watchdog(mesh, timeout_s=1)
    with dog.watching(lambda reason: (folder / f"{mesh.world.rank}.reason").write_text(reason)):
        dog.met(0, 0)
        work(mesh, dog)


def reasons_for_the_end(folder, work, survivors):
    with started_ranks(4, in_a_step, folder, work) as (ranks, _):
        assert [wait_for(lambda rank=rank: ranks[rank].exitcode, 60) for rank in survivors] == [1] * len(
            survivors
        )
    return {path.read_text() for path in folder.glob("*.reason")}


def stay_away_from_asynchronous_collectives(mesh, _):
    """As under NCCL, no stack shows a collective. Rank 2 also fails to join one, because it waits for 3."""
    if mesh.world.rank != 3:
        work = dist.all_reduce(torch.ones(1), group=mesh.tensor.device_group, async_op=True)
        while not work.is_completed():
            time.sleep(0.5)
        dist.all_reduce(torch.ones(1), async_op=True)
    time.sleep(500)


def befall(number, victim, mesh, _):
    """No rank is in a collective, from which gloo would raise an error."""
    mesh.world.gather(0)
    if mesh.world.rank == victim:
        signal_self(number)
    mesh.world.gather(0) if number == signal.SIGSTOP else time.sleep(500)


@pytest.mark.parametrize(
    ("work", "survivors", "cause"),
    [
        (stay_away_from_asynchronous_collectives, [0, 1, 2, 3], "Stuck: rank 3 on"),
        (partial(befall, signal.SIGSTOP, 2), [0, 1, 3], "answer from rank 2 on"),
        (partial(befall, signal.SIGKILL, 0), [1, 2, 3], "lost contact with another rank. Rank 0 on"),
    ],
)
def test_every_rank_ends_and_only_the_one_at_fault_is_named(tmp_path, work, survivors, cause):
    reasons = reasons_for_the_end(tmp_path, work, survivors)
    assert reasons and all(cause in reason and reason.lower().count(" on ") == 1 for reason in reasons)


def lose_the_stores_host(folder, places):
    def vanish(mesh, _):
        mesh.world.gather(0)
        if mesh.world.is_first:
            places[0].plug(False)
            signal_self(signal.SIGSTOP)
        mesh.world.gather(0)

    places[int(os.environ["RANK"])].enter()
    os.environ["MASTER_ADDR"], links.LOST_S = places[0].address, 1
    in_a_step(folder, vanish, limit_s=100)


def test_a_host_that_vanishes_with_the_store_ends_the_other_at_once(tmp_path, hosts):  # noqa: F811
    with started_ranks(2, lose_the_stores_host, tmp_path, hosts) as (ranks, _):
        assert wait_for(lambda: ranks[1].exitcode, 60) == 1
    assert f"Rank 0 on {hosts[0].name} is cut off" in (tmp_path / "1.reason").read_text()


def stay_in_one_operation():
    """As in a long backward pass on a CPU, the stack stays the same."""
    matrix = torch.ones(1024, 1024)
    layer = torch.nn.Linear(1024, 1024, bias=False)
    deadline = time.monotonic() + 2.5
    while time.monotonic() < deadline:
        layer(matrix)


def take_long_in_every_way(mesh, dog):
    def until_the_limit_has_passed(work):
        deadline = time.monotonic() + 2.5
        while mesh.world.rank == 1 and time.monotonic() < deadline:
            work()
        mesh.world.gather(0)

    def compute():
        time.sleep(0.3)
        time.sleep(0.3)

    mesh.world.on_rank_zero(partial(time.sleep, 2.5))  # A download, or a save.
    until_the_limit_has_passed(compute)
    until_the_limit_has_passed(partial(subprocess.run, ["sleep", "2.5"]))  # A compiler.
    until_the_limit_has_passed(stay_in_one_operation)
    with dog.paused():
        until_the_limit_has_passed(partial(time.sleep, 2.5))  # A hook of the user's.


def test_long_work_is_no_hang(tmp_path):
    assert run_on_ranks(2, in_a_step, tmp_path, take_long_in_every_way) == [None, None]


def answer(*unfinished, called=5, is_in_call=False):
    collectives = [Collective("0", called, "nccl:all_reduce", each, False) for each in unfinished]
    own = {"called": {"0": called}, "unfinished": collectives, "is_in_call": is_in_call}
    return own | {"is_patient": False, "stack": "loss.item()"}


@pytest.mark.parametrize(
    ("second", "verdict"),
    [
        (answer(called=4), "Stuck: rank 1 on b."),
        (
            answer(False, is_in_call=True),
            "Stuck: the GPU of rank 1 on b, which hasn't reached nccl:all_reduce.",
        ),
        (answer(called=4, is_in_call=True), "Stuck: rank 1 on b."),
        (answer(True), "Every rank waits for nccl:all_reduce, so look at the network."),
    ],
)
def test_nccls_records_name_a_stuck_host_thread_or_gpu_or_else_the_network(second, verdict):
    stall = stalls.judge({0: answer(True, False), 1: second, 2: answer(True)}, "abc")
    assert (stall.who, stall.is_hang) == (verdict, True)


def test_a_slow_gpu_is_named_and_a_larger_share_is_no_fault():
    found = [[40e6, 100, 1000], [40e6, 150, 1000], [60e6, 100, 1500], [60e6, 101, 1000]]
    assert stragglers.slow_ranks(found, 60).keys() == {1, 3}


def hang_for_good():
    while True:
        time.sleep(0.2)


def dawdle_and_hang(folder, settings):
    stragglers.COMPARE_EVERY_S, real, limits = 0.1, Learner.train, watchdog.Watchdog._limits_s
    watchdog.Watchdog._limits_s = lambda dog: (0.5, 1) if (folder / "late").exists() else limits(dog)
    watchdog.BEAT_S, watchdog.PATIENCE_S = 0.1, 2

    def train(*arguments):
        began = time.monotonic()
        result = real(*arguments)
        if os.environ["RANK"] == "1" and "holding up" not in log_of(folder):
            time.sleep(min(3, max(0.4, time.monotonic() - began)))
        return result

    Learner.train = train
    command_here(settings, Incident(14, lambda: ((folder / "late").touch(), hang_for_good()), rank=1))


def test_a_run_names_a_slow_rank_and_ends_with_the_stack_of_a_stuck_one(assets, tmp_path):
    changes = {"model.fast_path": False, "train.max_steps": 14, "train.batch_size": 4}
    with started_ranks(2, dawdle_and_hang, tmp_path, settings_for(assets, "pretrain", tmp_path, changes)) as (
        ranks,
        _,
    ):
        assert [wait_for(lambda each=each: each.exitcode) for each in ranks] == [1, 1]
    assert "in hang_for_good" in log_of(tmp_path) and "Rank 1 on" in log_of(tmp_path)
    assert status(tmp_path)["step"] == 13 and "Stuck: rank 1" in status(tmp_path)["reason"]


def run_and_die(folder):
    run = RunFolder(str(folder))
    run.lock()
    run.write_status("running", 7)
    assert run.status()["status"] == "running"
    if not os.fork():  # A worker of the user's, which outlives the run.
        wait_for(lambda: status(folder)["status"] == "failed", 60)
        os._exit(0)
    signal_self(signal.SIGKILL)


def test_the_status_file_of_a_killed_run_says_so(tmp_path):
    with started_ranks(1, run_and_die, tmp_path):
        wait_for(lambda: (tmp_path / "status.json").exists() and status(tmp_path)["status"] == "failed", 50)
    assert status(tmp_path) == {"status": "failed", "step": 7, "reason": KILLED}


def test_a_reader_knows_a_run_whose_host_is_gone_by_its_heartbeat(tmp_path, monkeypatch):
    monkeypatch.setattr(liveness, "HEARTBEAT_S", 0.05)
    run, reader, file = RunFolder(str(tmp_path)), RunFolder(str(tmp_path)), tmp_path / "status.json"
    run.lock()
    run.write_status("running", 7)
    os.utime(file, (0, 0))
    wait_for(lambda: reader.status()["status"] == "running", 20)
    run.unlock()
    assert status(tmp_path)["reason"] == KILLED
    file.write_text('{"status": "running", "step": 7, "host": "elsewhere", "pid": 1}')
    assert reader.status()["status"] == "running"
    os.utime(file, (time.time() - 2 * liveness.SILENCE_S,) * 2)
    assert reader.status() == {"status": "failed", "step": 7, "reason": KILLED}


def read_a_busy_threads_stack():
    """Each collection lets the thread run on, and free the memory of its deep stack."""

    def dive(depth):
        return dive(depth - 1) if depth else time.sleep(0)

    def work():
        while True:
            dive(900)
            dive(3)

    (thread := threading.Thread(target=work, daemon=True)).start()
    gc.callbacks.append(lambda *_: time.sleep(0))
    gc.set_threshold(1)
    return {
        call.code.co_name for _ in range(30) for call in stalls.stacks_of(thread.ident)[0]
    }, gc.isenabled()


def test_reading_the_loops_stack_survives_garbage_collection():
    ((functions, collects),) = run_on_ranks(1, read_a_busy_threads_stack, timeout_s=60)
    assert "work" in functions and collects
