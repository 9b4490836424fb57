"""Ranks on different hosts: network namespaces on a virtual switch."""

import json
import os
import subprocess
import time
from contextlib import ExitStack
from datetime import timedelta
from functools import partial
from types import SimpleNamespace

import pytest
import torch.distributed as dist
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import DynamicRendezvousHandler

from megatrain.distributed import elastic
from megatrain.distributed.mesh import join_mesh
from tests.health.incidents import Incident, command_here, log_of, wait_for
from tests.ranks import run_on_ranks, started_ranks
from tests.runs import ZERO, column, relative_error, settings_for, status, tensors, train
from tools import lost_hosts
from tools.namespaces import network
from tools.soaking import make_inputs


@pytest.fixture
def hosts():
    with ExitStack() as stack:
        try:
            made = stack.enter_context(network(2))
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"can't make network namespaces: {error}")
        yield made


def command_on_own_host(hosts, settings, incident=None):
    hosts[int(os.environ["RANK"])].enter()
    place = {"MASTER_ADDR": hosts[0].address, "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    command_here(settings, incident, place)


def vanish(host, checkpoint):
    wait_for(checkpoint.exists)
    host.plug(False)
    time.sleep(500)


def lose_a_host(folder):
    loss = lost_hosts.Loss("FSDP", "cut off", victim=0, step=5)
    lost_hosts.soak(folder, make_inputs(folder, dropout=0.1), [loss])


def test_three_hosts_lose_the_first_and_end_as_a_planned_stop_and_resume_does(hosts, tmp_path):
    """The soak compares the two runs, counts the steps that were lost, and looks in each /dev/shm."""
    run_on_ranks(1, lose_a_host, tmp_path, timeout_s=400)
    assert json.loads((tmp_path / "loss_1.json").read_text())["steps"] <= lost_hosts.EVERY


def test_a_run_on_two_hosts_loses_one_and_resumes_on_the_other_alone(assets, tmp_path, hosts):
    run, whole = tmp_path / "run", tmp_path / "whole"
    changes = ZERO[3] | {"train.max_steps": 6, "checkpoint.every": 2, "distributed.timeout": "6 s"}
    settings = settings_for(assets, "pretrain", run, changes)
    loss = Incident(4, partial(vanish, hosts[1], run / "checkpoints/latest"), rank=1)
    with started_ranks(2, command_on_own_host, hosts, settings, loss) as (ranks, _):
        assert wait_for(lambda: ranks[0].exitcode) == 1
    assert status(run)["step"] == 3 and "lost contact" in status(run)["reason"]
    run_on_ranks(1, command_on_own_host, hosts, settings)
    train(1, "pretrain", settings_for(assets, "pretrain", whole, {"train.max_steps": 6}))
    assert "on 2 cpu ranks" in log_of(run) and f"Resuming from {run}/checkpoints/step_000002" in log_of(run)
    assert column(run, "batch_hash") == column(whole, "batch_hash")
    assert column(run, "loss") == pytest.approx(column(whole, "loss"), abs=1e-4)
    assert relative_error(tensors(run), tensors(whole)) < 1e-5


def meet_through(port, restart_counts):
    rank = int(os.environ["RANK"])
    os.environ.update(MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="True")
    os.environ.update(TORCHELASTIC_RESTART_COUNT=str(restart_counts[rank]))
    time.sleep(0.2 * rank)
    return join_mesh("cpu", timeout_s=30).world.gather(rank)


def test_ranks_meet_again_in_torchruns_old_store_whatever_their_hosts_restart_counts():
    store = dist.TCPStore(
        "127.0.0.1", 0, is_master=True, wait_for_workers=False, timeout=timedelta(seconds=30)
    )
    for counts in ([0, 0, 0], [0, 0, 0], [1, 0, 2]):
        assert run_on_ranks(3, meet_through, store.port, counts) == [[0, 1, 2]] * 3


def meet_after_a_change_of_the_first_host(rendezvous_port, port):
    words = f"--nnodes 2:3 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{rendezvous_port} -m megatrain"
    elastic._torchrun_arguments = lambda: [words.split()]
    os.environ["TORCHELASTIC_RUN_ID"] = "job"
    # Only the new first rank's agent knows its port. Nothing listens on the others'.
    return meet_through(port if os.environ["RANK"] == "0" else os.environ["MASTER_PORT"], [1, 1])


def test_ranks_find_a_new_first_rank_and_leave_its_address_for_an_agent_that_joins():
    rendezvous, store = (dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False) for _ in "ab")
    assert run_on_ranks(2, meet_after_a_change_of_the_first_host, rendezvous.port, store.port) == [[0, 1]] * 2
    agent = SimpleNamespace(_settings=SimpleNamespace(run_id="job"))
    agent._state_holder = SimpleNamespace(state=SimpleNamespace(round=1))
    next_round = DynamicRendezvousHandler._wrap_store(agent, rendezvous)
    assert next_round.check(["MASTER_ADDR"]) and int(next_round.get("MASTER_PORT")) == store.port
