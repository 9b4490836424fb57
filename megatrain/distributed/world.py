"""Joining the other ranks, under any launcher or none."""

import os
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from megatrain.config.errors import UserError
from megatrain.distributed.agreement import Ranks


@dataclass(frozen=True)
class World:
    ranks: Ranks
    """Every process, for agreements and checkpoints."""
    device: torch.device
    local_size: int
    """Ranks on this host."""

    @property
    def data_rank(self) -> int:
        """Which share of each global batch this process trains on."""
        return self.ranks.rank

    @property
    def data_size(self) -> int:
        """How many shares a global batch has."""
        return self.ranks.size


def join_world(device_name: str = "auto", timeout_s: float = 1800) -> World:
    """Start the process group, or reuse the one that is running."""
    device = pick_device(device_name)
    if not dist.is_initialized():
        _start_process_group(device, timedelta(seconds=timeout_s))
    rank, size = dist.get_rank(), dist.get_world_size()
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or size)
    if "OMP_NUM_THREADS" not in os.environ and local_size > 1:
        # The deepspeed launcher leaves every rank with a thread for each core.
        torch.set_num_threads(max(1, torch.get_num_threads() // local_size))
    host_group = dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout_s)) if size > 1 else None
    return World(Ranks(rank, size, host_group), device, local_size)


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
        shared, rank, size = next(dist.rendezvous("env://", timeout=timeout))
        # torchrun's store outlives a restart, with the dead ranks' addresses still in it.
        store = dist.PrefixStore(f"attempt{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", shared)
    else:
        store, rank, size = dist.HashStore(), 0, 1
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
