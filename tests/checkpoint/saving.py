"""Stores, sharded tensors and ranks for the tests of saving."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import torch

from megatrain.checkpoint.store import CheckpointStore
from megatrain.config.checkpoint import CheckpointConfig
from megatrain.distributed.agreement import Ranks
from megatrain.distributed.shards import Box, Shard
from megatrain.io.storage import Folder

ALONE = Ranks()
SHAPES = {"model/matrix": (7, 5), "model/experts": (3, 4, 5), "model/tiny": (1,), "optimizer/count": ()}


def tensors_at(step):
    generator = torch.Generator().manual_seed(step)
    return {key: torch.randn(shape, generator=generator) for key, shape in SHAPES.items()}


def flat_shard(tensor, rank, size):
    """As ZeRO divides a tensor."""
    start, end = (tensor.numel() * part // size for part in (rank, rank + 1))
    return Shard.from_flat_range(tuple(tensor.shape), start, tensor.view(-1)[start:end])


def axis_shard(tensor, rank, size, axis=0):
    """As FSDP divides a tensor, or along another axis."""
    if not tensor.ndim:
        return Shard.whole(tensor, is_replica=rank > 0)
    axis %= tensor.ndim
    start, end = (tensor.shape[axis] * part // size for part in (rank, rank + 1))
    offsets = tuple(start if each == axis else 0 for each in range(tensor.ndim))
    return Shard(tuple(tensor.shape), (Box(offsets, tensor.narrow(axis, start, end - start)),))


def store_at(location, ranks=ALONE, **settings):
    return closing(CheckpointStore(CheckpointConfig(dir=str(location), **settings), "unused", ranks))


def start_save(store, step, ranks=ALONE, seed=None, **state):
    tensors = tensors_at(step if seed is None else seed)
    shards = {key: flat_shard(tensor, ranks.rank, ranks.size) for key, tensor in tensors.items()}
    store.save(step, shards, {"progress": {"step": step}, **state}, {"config.json": b"{}"})


def save_steps(location, steps, **settings):
    with store_at(location, **settings) as store:
        for step in steps:
            start_save(store, step)
        store.wait()


def assert_holds(checkpoint, seed):
    stored = {key: checkpoint.read(key) for key in checkpoint.shapes}
    torch.testing.assert_close(stored, tensors_at(seed), rtol=0, atol=0)


def names_in(location):
    return [name for name in Folder.at(location).names() if name != ".owner"]


def steps_in(location):
    return [int(name.removeprefix("step_")) for name in names_in(location) if name != "latest"]


def on_threads(size, work):
    """Run `work(ranks)` as `size` ranks in this process, and return their results or exceptions."""
    barrier, slots = threading.Barrier(size, timeout=60), [None] * size

    class ThreadRanks(Ranks):
        def gather(self, value):
            assert threading.current_thread().name != "checkpoint-save", "a collective in the background"
            slots[self.rank] = json.dumps(value)
            barrier.wait()
            parts = list(map(json.loads, slots))
            barrier.wait()
            return parts

        def broadcast(self, value, sender=0):
            return self.gather(value if self.rank == sender else None)[sender]

        def reduce_integers(self, values, how):
            return list(map(sum if how == "sum" else max, zip(*self.gather(values), strict=True)))

    with ThreadPoolExecutor(size, "rank") as pool:
        futures = [pool.submit(work, ThreadRanks(rank, size)) for rank in range(size)]
        return [future.exception() or future.result() for future in futures]
