"""Ranks on different hosts: two network namespaces joined by a virtual cable."""

import ctypes
import os
import secrets
import shutil
import subprocess
import time
from datetime import timedelta
from functools import partial

import pytest
import torch.distributed as dist

from megatrain.distributed.mesh import join_mesh
from tests.health.incidents import Incident, command_here, log_of, wait_for
from tests.ranks import run_on_ranks, started_ranks
from tests.runs import ZERO, column, relative_error, settings_for, status, tensors, train

ADDRESSES = ["10.99.0.1", "10.99.0.2"]


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


@pytest.fixture
def hosts():
    names = [f"megatrain-{secrets.token_hex(4)}" for _ in ADDRESSES]
    if not shutil.which("ip"):
        pytest.skip("needs iproute2's `ip`")
    try:
        try:
            for name in names:
                ip("netns", "add", name)
            ip(
                "-n",
                names[0],
                "link",
                "add",
                "cable",
                "type",
                "veth",
                "peer",
                "name",
                "cable",
                "netns",
                names[1],
            )
        except subprocess.CalledProcessError as error:
            pytest.skip(f"can't make network namespaces: {error.stderr.decode().strip()}")
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "cable")
            for device in ("lo", "cable"):
                ip("-n", name, "link", "set", device, "up")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


def command_on_own_host(hosts, settings, incident=None):
    with open(f"/run/netns/{hosts[int(os.environ['RANK'])]}") as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
    place = {
        "MASTER_ADDR": ADDRESSES[0],
        "GLOO_SOCKET_IFNAME": "cable",
        "LOCAL_RANK": "0",
        "LOCAL_WORLD_SIZE": "1",
    }
    command_here(settings, incident, place)


def vanish(host, checkpoint):
    """As in a power cut, the other host gets no word of it."""
    wait_for(checkpoint.exists)
    ip("-n", host, "link", "set", "cable", "down")
    time.sleep(500)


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
