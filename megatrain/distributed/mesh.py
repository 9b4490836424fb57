"""The mesh of a run's ranks, and joining it under any launcher or none."""

import os
import secrets
import time
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from megatrain.distributed.agreement import Ranks
from megatrain.errors import UserError

_ALONE = Ranks()


@dataclass(frozen=True)
class Mesh:
    """Each question about the ranks has one group here. Only agreements and checkpoints concern the world."""

    device: torch.device
    local_size: int = 1
    """Ranks on this host."""
    world: Ranks = _ALONE
    data: Ranks = _ALONE
    """They read other rows."""
    shard: Ranks = _ALONE
    """They shard the same weights, and sum their gradients."""
    loss: Ranks = _ALONE
    """They hold different terms of the loss, and so sum it."""
    activations: Ranks = _ALONE
    """They hold different activations, and so draw different dropout masks."""

    @classmethod
    def data_parallel(cls, ranks: Ranks, device: torch.device, local_size: int) -> "Mesh":
        return cls(device, local_size, ranks, ranks, ranks, ranks, ranks)

    def sharding(self, shards: int) -> DeviceMesh:
        """Collective. The `shard` group as replicas of so many shards."""
        shape = (self.shard.size // shards, shards)
        return init_device_mesh(self.device.type, shape, mesh_dim_names=("replicate", "shard"))


def join_mesh(device_name: str = "auto", timeout_s: float = 1800) -> Mesh:
    """Start the process group, or reuse the one that is running."""
    device = pick_device(device_name)
    timeout = timedelta(seconds=timeout_s)
    # FSDP's mesh and DeepSpeed make groups of their own, which take these defaults.
    vars(distributed_c10d).update(default_pg_timeout=timeout, default_pg_nccl_timeout=timeout)
    if not dist.is_initialized():
        _start_process_group(device, timeout)
    rank, size = dist.get_rank(), dist.get_world_size()
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or size)
    if "OMP_NUM_THREADS" not in os.environ and local_size > 1:
        # The deepspeed launcher leaves every rank with a thread for each core.
        torch.set_num_threads(max(1, torch.get_num_threads() // local_size))
    host_group = dist.new_group(backend="gloo", timeout=timeout) if size > 1 else None
    return Mesh.data_parallel(Ranks(rank, size, host_group, dist.group.WORLD), device, local_size)


def pick_device(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index, count = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
    if index >= count:
        raise UserError(
            f"device: local rank {index} needs a GPU of its own, and PyTorch sees {count}; "
            "start fewer ranks, or set device: cpu"
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _start_process_group(device: torch.device, timeout: timedelta) -> None:
    store: dist.Store
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        try:
            shared, rank, size = next(dist.rendezvous("env://", timeout=timeout))
            store = dist.PrefixStore(_agree_on_fresh_prefix(shared, rank, size, timeout), shared)
        except (dist.DistError, TimeoutError) as error:
            address = f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}"
            raise UserError(
                f"the ranks didn't meet at {address} ({str(error).splitlines()[0]}); check that every host "
                "has started and reaches that port, or raise distributed.timeout"
            ) from None
    else:
        store, rank, size = dist.HashStore(), 0, 1
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)


def _agree_on_fresh_prefix(store: dist.Store, rank: int, size: int, timeout: timedelta) -> str:
    """torchrun's store outlives a restart, with the dead ranks' addresses still in it.

    Its restart count can differ between hosts, so the first rank answers each other rank's random token.
    """
    token = secrets.token_hex(8)
    if rank > 0:
        store.set(f"megatrain/asking/{rank}", token)
        prefix = store.get(f"megatrain/answer/{token}").decode()
        store.add(f"{prefix}/answered", 1)
        return prefix
    deadline = time.monotonic() + timeout.total_seconds()
    while (answered := store.add(f"{token}/answered", 0)) < size - 1:
        if time.monotonic() > deadline:
            raise TimeoutError(f"only {answered + 1} of {size} arrived")
        asking = store.multi_get([f"megatrain/asking/{other}" for other in range(1, size)])
        answers = [f"megatrain/answer/{each.decode()}" for each in asking]
        store.multi_set(answers, [token] * len(answers))  # type: ignore[attr-defined]
        time.sleep(0.02)
    return token
