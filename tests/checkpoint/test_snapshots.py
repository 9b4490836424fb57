"""Snapshots on real ranks. Each host's /dev/shm is a folder, which is emptied when the host is lost."""

import errno
import os
import shutil
from contextlib import contextmanager, nullcontext, suppress
from unittest.mock import patch

import pytest

from megatrain.checkpoint import shared_memory, snapshots
from megatrain.checkpoint.peers import Hosts
from megatrain.checkpoint.snapshots import Snapshots
from megatrain.checkpoint.writer import Contents
from megatrain.config.checkpoint import CheckpointConfig
from megatrain.distributed.mesh import join_mesh
from megatrain.monitor.run_folder import RunFolder
from tests.checkpoint.saving import assert_holds, flat_shard, start_save, store_at, tensors_at
from tests.ranks import run_on_ranks

HOSTS = [[0], [1, 2], [3]]


class Crash(Exception):
    pass


class Cluster:
    def __init__(self, folder, ranks):
        self.folder, self.ranks = folder, ranks
        self.host = next(number for number, host in enumerate(HOSTS) if ranks.rank in host)
        os.environ["LOCAL_RANK"] = str(HOSTS[self.host].index(ranks.rank))
        shared_memory.ROOT = folder / str(self.host)
        shared_memory.ROOT.mkdir(parents=True, exist_ok=True)
        self.once(lambda: RunFolder(str(folder)).set_run_id("run"))

    def once(self, action):
        self.ranks.gather(None)
        self.ranks.on_rank_zero(lambda: action() and None)

    def lose(self, *hosts):
        self.once(lambda: [shutil.rmtree(each) for host in hosts for each in self.files(f"{host}/*")])

    def files(self, pattern):
        return sorted(self.folder.glob(pattern))

    @contextmanager
    def launch(self):
        """It ends in a crash."""
        with suppress(Crash), store_at(self.folder / "checkpoints", self.ranks) as self.store:
            self.snapshots = Snapshots(CheckpointConfig(snapshot_every=1), self.store, self.ranks)
            with self.snapshots.kept():
                yield
                raise Crash
        self.ranks.gather(None)

    def take(self, step, run="run"):
        rank = self.ranks.rank
        shards = {key: flat_shard(each, rank, self.ranks.size) for key, each in tensors_at(step).items()}
        contents = Contents.of(rank, shards, {"step": step}, {"config.json": b"{}"}, {f"own/{rank}": step})
        self.snapshots.take(step, contents, run, in_background=True)
        self.snapshots.settle()

    def save(self, step):
        start_save(self.store, step, self.ranks)
        self.store.wait()

    def resumed(self):
        """The step of the snapshot that a new launch gets, all of which each rank can read."""
        with self.launch():
            found = self.snapshots.newer_than(self.store.newest_usable(), RunFolder(str(self.folder)))
            if found:
                assert_holds(found, step := found.state["step"])
                assert dict(found.entries("own/")) == dict.fromkeys("0123", step)
                assert found.model_files() == {"config.json": b"{}"}
            self.ranks.gather(None)
        return found and step


def flip_last_byte(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def meet_each_mishap(folder):
    ranks, found = join_mesh("cpu").world, {}

    def cluster_with_snapshots(name, run="run"):
        cluster = Cluster(folder / name, ranks)
        with cluster.launch():
            for step in (1, 2, 3):
                cluster.take(step, run)
        return cluster

    cluster = cluster_with_snapshots("whole")
    found["held"] = [path.parts[-2:] for path in cluster.files(f"{cluster.host}/*/*/*")]
    found["modes"] = {path.stat().st_mode & 0o777 for path in cluster.files("[012]/*")}
    cluster.lose(0)
    found["rank 0's host lost"] = cluster.resumed()
    cluster.lose(1)
    found["and the one with its copy"] = cluster.resumed()

    cluster = cluster_with_snapshots("unfinished")
    cluster.once(lambda: [each.unlink() for each in cluster.files("2/*/3/2/receipt.json")])
    cluster.lose(1)
    found["lost before it was copied"] = cluster.resumed()

    cluster = cluster_with_snapshots("damaged")
    cluster.once(lambda: flip_last_byte(cluster.files("1/*/3/1/*.safetensors")[0]))
    found["a damaged original"] = cluster.resumed()
    cluster.once(lambda: flip_last_byte(cluster.files("2/*/3/1/*.safetensors")[0]))
    found["and a damaged copy"] = cluster.resumed()
    cluster.once(lambda: [each.chmod(0o777) for each in cluster.files("[012]/*")])
    found["folders that others can write"] = cluster.resumed()

    found["another run's"] = cluster_with_snapshots("another", run="other").resumed()

    cluster = Cluster(folder / "saved", ranks)
    with cluster.launch():
        cluster.save(1)
        cluster.save(2)
        cluster.take(3)
    found["newer than the checkpoint"] = cluster.resumed()
    cluster.once(lambda: (cluster.folder / "checkpoints/step_000002/superseded").touch())
    found["after a checkpoint that was given up"] = cluster.resumed()
    with cluster.launch():
        cluster.take(4)
        cluster.save(5)
    found["older than the checkpoint"] = cluster.resumed()

    cluster = Cluster(folder / "full", ranks)
    with cluster.launch():
        cluster.take(1)
        full = patch.object(snapshots, "write_part", side_effect=OSError(errno.ENOSPC, "No space left"))
        with full if ranks.rank == 1 else nullcontext():
            cluster.take(2)
    found["memory that fills up"] = cluster.resumed()
    with cluster.launch():
        cluster.take(3)
        cluster.snapshots.forget()
    found["forgotten"] = cluster.resumed()

    hosts = Hosts(ranks, "megatrain-run-")
    (shared_memory.ROOT / "megatrain-run-a").mkdir(exist_ok=True)
    for name in ("megatrain-run-a/file", "private"):
        (shared_memory.ROOT / name).write_text("0123456789")
    hosts.connect()
    peer = hosts._peers[3]
    assert b"".join(peer.read("megatrain-run-a/file", 2, 5)) == b"234"
    for asker, path in [
        (peer._replace(secret="guessed"), "megatrain-run-a/file"),
        *((peer, path) for path in ("private", "megatrain-run-a/../private", str(folder / "full/2/private"))),
    ]:
        with pytest.raises(FileNotFoundError):
            list(asker.read(path))
    ranks.gather(None)
    return found


def test_a_restart_gets_the_newest_whole_snapshot_of_its_own_history(tmp_path):
    results = run_on_ranks(4, meet_each_mishap, tmp_path)
    # Two snapshots, of its own ranks and of one other host's.
    for rank, parts in enumerate(["03", "012", "012", "123"]):
        assert sorted(results[rank].pop("held")) == [(serial, part) for serial in "23" for part in parts]
    expected = {
        "modes": {0o700},
        "rank 0's host lost": 3,
        "and the one with its copy": None,
        "lost before it was copied": 2,
        "a damaged original": 3,
        "and a damaged copy": 2,
        "folders that others can write": None,
        "another run's": None,
        "newer than the checkpoint": 3,
        "after a checkpoint that was given up": None,
        "older than the checkpoint": None,
        "memory that fills up": 1,
        "forgotten": None,
    }
    assert results == [expected] * 4
