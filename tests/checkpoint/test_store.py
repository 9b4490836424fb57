import errno
import itertools
import os
import threading
import time
from contextlib import suppress

import pytest
import torch

from megatrain.checkpoint import store as store_module
from megatrain.checkpoint.reader import Checkpoint
from megatrain.checkpoint.series import remove_checkpoint
from megatrain.checkpoint.writer import HostCopy
from megatrain.distributed.shards import Shard
from megatrain.errors import UserError
from megatrain.io.storage import Folder
from tests.checkpoint.saving import (
    assert_holds,
    axis_shard,
    names_in,
    on_threads,
    save_steps,
    start_save,
    steps_in,
    store_at,
    tensors_at,
)

TENSORS = "rank_00000_0.safetensors"


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def newest(location):
    with store_at(location) as store:
        return store.newest_usable()


def test_training_goes_on_while_the_save_is_written(tmp_path, monkeypatch):
    may_write, write_part = threading.Event(), store_module.write_part
    monkeypatch.setattr(store_module, "write_part", lambda *given: may_write.wait(60) and write_part(*given))
    tensors, state = tensors_at(1), {"metadata": {"note": "before"}}
    with store_at(tmp_path) as store:
        store.save(1, {key: Shard.whole(value) for key, value in tensors.items()}, state, {})
        tensors["model/matrix"].zero_()
        state["metadata"]["note"] = "after"
        assert names_in(tmp_path) == []
        may_write.set()
    assert_holds(newest(tmp_path), 1)
    assert newest(tmp_path).state == {"metadata": {"note": "before"}}


def test_three_ranks_complete_a_save_without_the_loops_help(location):
    def work(ranks):
        with store_at(location, ranks, keep=1) as store:
            assert store.newest_usable() is None
            start_save(store, 1, ranks)
            start_save(store, 2, ranks)
            eventually(lambda: names_in(location) == ["latest", "step_000002"])
            return store.newest_usable().path

    assert on_threads(3, work) == [f"{location}/step_000002"] * 3
    assert Folder.at(location).read("latest") == b"step_000002\n"
    assert_holds(Checkpoint.open(location), 2)
    assert ".owner" not in Folder.at(location).names()


def test_a_blocking_save_is_complete_on_return(tmp_path):
    with store_at(tmp_path, background=False) as store:
        start_save(store, 1)
        assert_holds(Checkpoint.open(tmp_path), 1)


def test_host_buffers_are_reused():
    host, shards = HostCopy(), {"model/a": Shard.whole(torch.ones(3, 4).T)}
    first, second = (host.take(shards)["model/a"].boxes[0].values for _ in range(2))
    assert first.data_ptr() == second.data_ptr()
    assert first.is_contiguous()


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_strided_device_shards_save_through_pinned_memory_and_load(tmp_path):
    tensor = torch.randn(64, 48, device="cuda")
    assert HostCopy().take({"model/a": Shard.whole(tensor.T)})["model/a"].boxes[0].values.is_pinned()
    with store_at(tmp_path) as store:
        store.save(1, {"model/a": Shard.whole(tensor.T)}, {}, {})
    loaded = torch.zeros_like(tensor)
    Checkpoint.open(tmp_path).load_into({"model/a": Shard.whole(loaded.T)}, "model/")
    assert torch.equal(loaded, tensor)


def flip(folder, name, at):
    data = bytearray(folder.read(name))
    data[at] ^= 1
    folder.write(name, [bytes(data)])


DAMAGE = {
    "a flipped bit": lambda folder: flip(folder, TENSORS, -3),
    "a short file": lambda folder: folder.write(TENSORS, [folder.read(TENSORS)[:-1]]),
    "a lost file": lambda folder: folder.remove_file(TENSORS),
    "a changed state": lambda folder: flip(folder, "state.json", 5),
    "a changed config": lambda folder: flip(folder, "model/config.json", 0),
    "a changed offset": lambda folder: flip(
        folder, "manifest.json", folder.read("manifest.json").index(b"tables") + 12
    ),
    "a short manifest": lambda folder: folder.write("manifest.json", [b"{"]),
    "a lost manifest": lambda folder: folder.remove_file("manifest.json"),
    "a lost folder": remove_checkpoint,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_reported_passed_over_and_replaced(location, caplog, damage):
    save_steps(location, [1, 2])
    DAMAGE[damage](Folder.at(location) / "step_000002")
    with store_at(location) as store:
        assert_holds(store.newest_usable(), 1)
        assert f"{location}/step_000002 is damaged" in caplog.text
        start_save(store, 2, seed=7)
        store.wait()
        assert_holds(store.newest_usable(), 7)
    assert names_in(location) == ["latest", "step_000001", "step_000002"]


def test_ranks_agree_on_damage_that_only_one_of_them_checks(tmp_path):
    save_steps(tmp_path, [1, 2])
    flip(Folder.at(tmp_path) / "step_000002", TENSORS, -1)

    def work(ranks):
        with store_at(tmp_path, ranks) as store:
            return store.newest_usable().state["progress"]["step"]

    assert on_threads(3, work) == [1, 1, 1]


def test_a_run_with_no_usable_checkpoint_stops_rather_than_starting_over(location):
    save_steps(location, [1])
    (Folder.at(location) / "step_000001").remove_file("manifest.json")
    with pytest.raises(UserError, match=r"(?s)no checkpoint in .* is usable.*step_000001"):
        newest(location)


def test_storage_that_doesnt_answer_is_not_taken_for_damage(tmp_path, monkeypatch):
    save_steps(tmp_path, [1, 2])

    def refuse(*given):
        raise PermissionError("denied")

    monkeypatch.setattr(Folder, "read_into", refuse)
    with pytest.raises(UserError, match=r"can't read the checkpoint .*step_000002.*denied"):
        newest(tmp_path)


@pytest.mark.parametrize("full_rank", [0, 2])
def test_a_full_disk_on_one_rank_fails_all_with_the_path_and_keeps_the_last_save(
    tmp_path, monkeypatch, full_rank
):
    save_steps(tmp_path, [1])
    write = Folder.write

    def write_until_full(folder, name, chunks):
        if name.startswith(f"rank_{full_rank:05d}"):
            write(folder, name, itertools.islice(chunks, 1))
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write(folder, name, chunks)

    def work(ranks):
        with store_at(tmp_path, ranks, keep=1) as store:
            start_save(store, 2, ranks)
            if ranks.rank == full_rank:
                eventually(store.failure)
            store.wait()

    monkeypatch.setattr(Folder, "write", write_until_full)
    for error in on_threads(3, work):
        assert isinstance(error, UserError)
        assert f"{tmp_path}/step_000002" in str(error)
        assert "No space left" in str(error)
    assert names_in(tmp_path) == ["latest", "step_000001"]
    assert_holds(newest(tmp_path), 1)


def die_after(patch, count):
    """From the `count`-th change to storage on, none happens, as if the process had been killed."""
    calls = itertools.count()

    def mortal(function):
        def call(*given):
            if next(calls) >= count:
                raise OSError("killed")
            return function(*given)

        return call

    for name in ("write", "publish", "copy_file", "rename_file", "remove_file"):
        patch.setattr(Folder, name, mortal(getattr(Folder, name)))
    patch.setattr(os, "rename", mortal(os.rename))
    return lambda: next(calls) > count


@pytest.mark.parametrize("step", [1, 2], ids=["the same step", "a new step"])
@pytest.mark.parametrize("scheme", ["", "memory://"], ids=["with renames", "without"])
def test_a_kill_at_any_point_of_a_save_leaves_the_old_checkpoint_or_the_new(tmp_path, caplog, scheme, step):
    outcomes = []
    for count in itertools.count():
        location = f"{scheme}{tmp_path}/{count}"
        save_steps(location, [1])
        with store_at(location, keep=1, background=False) as store, pytest.MonkeyPatch.context() as patch:
            store.claim()
            was_killed = die_after(patch, count)
            with suppress(UserError):
                start_save(store, step, seed=7, is_new=True)
        survivor = newest(location)
        outcomes.append(survivor.state.get("is_new", False))
        assert_holds(survivor, 7 if outcomes[-1] else 1)
        save_steps(location, [3], keep=1)
        assert names_in(location) == ["latest", "step_000003"]
        if not was_killed():
            break
    assert outcomes == sorted(outcomes)
    assert (outcomes[0], outcomes[-1]) == (False, True)
    assert "damaged" not in caplog.text


def test_a_run_killed_in_its_first_save_starts_afresh(location):
    root = Folder.at(location)
    (root / ("step_000005.saving-ab12" if root.is_local else "step_000005")).write(TENSORS, [b"half"])
    assert newest(location) is None


def test_shards_that_dont_cover_a_tensor_never_become_a_checkpoint(tmp_path):
    with store_at(tmp_path) as store:
        store.save(1, {"model/a": axis_shard(torch.ones(4), 0, 2)}, {}, {})
        with pytest.raises(UserError, match="2 elements of model/a, which has 4"):
            store.wait()
    assert steps_in(tmp_path) == []


def test_closing_doesnt_wait_for_ever_for_a_rank_that_died(tmp_path, monkeypatch):
    monkeypatch.setattr(store_module, "CLOSING_S", 0.05)
    monkeypatch.setattr(store_module.Receipts, "leave", lambda *given: None)

    def work(ranks):
        with store_at(tmp_path, ranks) as store:
            start_save(store, 1, ranks)

    assert on_threads(2, work) == [None, None]
    assert newest(tmp_path) is None


def test_a_folder_that_the_hosts_dont_share_is_refused_at_the_start(tmp_path, monkeypatch):
    monkeypatch.setattr(store_module, "VISIBILITY_S", 0.05)

    def work(ranks):
        with store_at(tmp_path / f"host{ranks.rank}", ranks) as store:
            store.newest_usable()

    assert all("shared file system" in str(error) for error in on_threads(2, work))
