"""The mesh of a run's ranks, and joining it under any launcher or none."""

import atexit
import itertools
import os
import resource
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.distributed.device_mesh import DeviceMesh

from megatrain.distributed import elastic
from megatrain.distributed.agreement import Ranks
from megatrain.errors import UserError

T = TypeVar("T")

_ALONE = Ranks()
_ENVIRONMENT = {
    # Otherwise each gloo group opens a socket to every one of its ranks.
    "TORCH_GLOO_LAZY_INIT": "1",
    # The flight recorder then knows which collectives a GPU has reached, and the watchdog which GPU hangs.
    "TORCH_NCCL_ENABLE_TIMING": "1",
}


class Degrees(NamedTuple):
    """The mesh's axes, outermost first: tensor ranks talk the most, so they are neighbours on a host."""

    pipeline: int = 1
    data: int = 1
    context: int = 1
    tensor: int = 1


@dataclass(frozen=True)
class Mesh:
    """Each question about the ranks has one group here. Only agreements and checkpoints concern the world."""

    device: torch.device
    local_size: int = 1
    """Ranks on this host."""
    world: Ranks = _ALONE
    degrees: Degrees = Degrees()  # noqa: RUF009
    groups: dict[Any, Ranks] = field(default_factory=dict, compare=False, repr=False)
    """Those made so far, by their partition of the world."""
    expert_degree: int = 1
    """No axis of its own: so many neighbours share out the experts, whichever axes they lie on."""

    @classmethod
    def data_parallel(cls, ranks: Ranks, device: torch.device, local_size: int) -> "Mesh":
        return cls(device, local_size, ranks, Degrees(data=ranks.size))

    def split(self, context: int = 1, tensor: int = 1, pipeline: int = 1, expert: int = 1) -> "Mesh":
        """Collective. The same ranks with the model split among them; data takes those that are left."""
        size, together = self.world.size, context * tensor * pipeline
        if size % together:
            raise UserError(
                f"parallel: context {context} × tensor {tensor} × pipeline {pipeline} takes {together} ranks "
                f"for each row, but the run has {size}; start a multiple of {together}, or split less"
            )
        stage = size // pipeline
        degrees = [n for n in range(1, stage + 1) if stage % n == 0 and max(n, tensor) % min(n, tensor) == 0]
        if expert not in degrees:
            raise UserError(
                f"parallel.expert: {expert} must divide the {stage} ranks that hold a layer, and divide "
                f"parallel.tensor or be a multiple of it; the degrees that do are {degrees}"
            )
        mesh = replace(
            self, degrees=Degrees(pipeline, size // together, context, tensor), expert_degree=expert
        )
        for name, member in vars(Mesh).items():
            if isinstance(member, cached_property):
                getattr(mesh, name)  # All ranks must make the groups in one order.
        return mesh

    @cached_property
    def data(self) -> Ranks:
        """They read other rows."""
        return self.along("data")

    @cached_property
    def replica(self) -> Ranks:
        """They read the same rows."""
        return self.along("pipeline", "context", "tensor")

    @cached_property
    def context(self) -> Ranks:
        """They hold other tokens of the same rows, and meet in attention's all-to-all (Ulysses)."""
        return self.along("context")

    @cached_property
    def tensor(self) -> Ranks:
        """They hold other heads, features and vocabulary of the same layers."""
        return self.along("tensor")

    @cached_property
    def pipeline(self) -> Ranks:
        """They hold other blocks."""
        return self.along("pipeline")

    @cached_property
    def sequence(self) -> Ranks:
        """They hold other tokens of the same rows between blocks."""
        return self.along("context", "tensor")

    @cached_property
    def expert(self) -> Ranks:
        """They hold other experts of the same layers, and other tokens."""
        return self.holding(
            layer=np.arange(self._held_grid["layer"]).reshape(-1, self.expert_degree).tolist()
        )

    @cached_property
    def layer(self) -> Ranks:
        """Their slices make up a layer: the tensor or the expert ranks, whichever are more."""
        return self.holding(layer=[range(self._held_grid["layer"])])

    @cached_property
    def model(self) -> Ranks:
        """Their slices make up the model."""
        return self.holding(pipeline=[range(self.degrees.pipeline)], layer=[range(self._held_grid["layer"])])

    @cached_property
    def shard(self) -> Ranks:
        """They shard the same weights, and sum their gradients."""
        return self.holding(shard=[range(self._held_grid["shard"])])

    @cached_property
    def loss(self) -> Ranks:
        """They hold different terms of the loss, and so sum it."""
        return self.along("pipeline", "data")

    def without_experts(self) -> "Mesh":
        """The mesh as the other weights see it: all ranks with one tensor slice are its `shard` group."""
        return replace(self, expert_degree=1)

    @property
    def splits_model(self) -> bool:
        return self.replica.size * self.expert.size > 1

    @property
    def activations(self) -> Ranks:
        """They hold different activations, and so draw different dropout masks."""
        return self.world

    def by_data_rank(self, values: Sequence[T]) -> list[list[T]]:
        """The values of each data rank's `replica` group, out of a value for each rank of the world."""
        grid = np.arange(self.world.size).reshape(self.degrees).swapaxes(0, 1).reshape(self.degrees.data, -1)
        return [[values[rank] for rank in replica] for replica in grid.tolist()]

    def along(self, *axes: str) -> Ranks:
        """Collective at first. The ranks that differ from this one on those axes alone."""
        sizes = self.degrees._asdict()
        return self._cell(sizes, {axis: [range(sizes[axis])] for axis in axes})

    def holding(self, **parts: Sequence[Sequence[int]]) -> Ranks:
        """Collective at first. The ranks in this one's part of each named axis: pipeline, shard or layer."""
        return self._cell(self._held_grid, parts)

    @property
    def _held_grid(self) -> dict[str, int]:
        pipeline, layer = self.degrees.pipeline, max(self.degrees.tensor, self.expert_degree)
        return {"pipeline": pipeline, "shard": self.world.size // (pipeline * layer), "layer": layer}

    def _cell(self, axes: dict[str, int], parts: dict[str, Sequence[Sequence[int]]]) -> Ranks:
        grid = np.arange(self.world.size).reshape(*axes.values())
        by_axis = [parts.get(axis, [[index] for index in range(size)]) for axis, size in axes.items()]
        members = (tuple(grid[np.ix_(*cell)].ravel().tolist()) for cell in itertools.product(*by_axis))
        partition = tuple(each for each in members if len(each) > 1)
        if partition not in self.groups:
            self.groups[partition] = self._join(partition)
        return self.groups[partition]

    def _join(self, partition: Sequence[Sequence[int]]) -> Ranks:
        if not partition:
            return _ALONE
        if len(partition[0]) == self.world.size:
            return self.world
        lists = [list(each) for each in partition]
        world, group = self.world, None
        if world.device_group is not None:  # The planner's mesh has no processes behind it.
            group = dist.new_subgroups_by_enumeration(lists)[0]
        if (own := next((each for each in lists if world.rank in each), None)) is None:
            return _ALONE
        tag = world.tag + 1 + len(self.groups)
        ranks = Ranks(own.index(world.rank), len(own), world.host_group, group, own, tag)
        return ranks if group is None else _connected(ranks, self.device)

    def hybrid(self, shards: int) -> tuple[Ranks, Ranks]:
        """Collective at first. The `shard` group as replicas of so many shards (HSDP).

        It gives the ranks that hold this one's shard, and those that hold the rest of its replica.
        """
        places = np.arange(self.shard.size).reshape(-1, shards)
        return self.holding(shard=places.T.tolist()), self.holding(shard=places.tolist())

    def sharding(self, shards: int) -> DeviceMesh:
        """Collective at first. `hybrid`'s groups for an engine, with a `replicate` axis if there are any."""
        across, within = self.hybrid(shards)
        group = within.device_group or self._lone_group()
        if across.device_group is None:
            return DeviceMesh.from_group(group, self.device.type, mesh_dim_names=("shard",))
        grid = torch.tensor(self.shard.members or range(self.world.size)).view(-1, shards)
        names = ("replicate", "shard")
        return DeviceMesh.from_group(
            [across.device_group, group], self.device.type, grid, mesh_dim_names=names
        )

    def _lone_group(self) -> Any:
        """Both engines ask for a group to shard over, even if that is one rank."""
        if self.world.size == 1:
            return self.world.device_group
        if "alone" not in self.groups:
            group = dist.new_subgroups_by_enumeration([[rank] for rank in range(self.world.size)])[0]
            self.groups["alone"] = Ranks(device_group=group)
        return self.groups["alone"].device_group


def join_mesh(device_name: str = "auto", timeout_s: float = 1800) -> Mesh:
    """Start the process group, or reuse the one that is running."""
    device = pick_device(device_name)
    timeout = timedelta(seconds=timeout_s)
    # Later groups take these defaults, including any that DeepSpeed makes.
    vars(distributed_c10d).update(default_pg_timeout=timeout, default_pg_nccl_timeout=timeout)
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    if not dist.is_initialized():
        _start_process_group(device, timeout)
    size = dist.get_world_size()
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or size)
    if "OMP_NUM_THREADS" not in os.environ and local_size > 1:
        # The deepspeed launcher leaves every rank with a thread for each core.
        torch.set_num_threads(max(1, torch.get_num_threads() // local_size))
    return replace(_world_mesh(dist.group.WORLD, device, timeout), local_size=local_size)


@lru_cache(1)
def _world_mesh(group: Any, device: torch.device, timeout: timedelta) -> Mesh:
    """A process's runs and plans share their groups."""
    rank, size = dist.get_rank(), dist.get_world_size()
    host_group = group if "gloo" in dist.get_backend_config() else dist.new_group(backend="gloo")
    host_group.set_timeout(timeout)
    return Mesh.data_parallel(_connected(Ranks(rank, size, host_group, group), device), device, 1)


atexit.register(_world_mesh.cache_clear)  # A group can't end its threads once the interpreter has gone.


def _connected(ranks: Ranks, device: torch.device) -> Ranks:
    """Collective. Gloo notices a neighbour's death only after the first message has connected them."""
    ranks.reduce_integers([0], "max")
    if device.type == "cpu":
        ranks.all_reduce(torch.zeros(1))
    return ranks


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
    if rendezvous := elastic.rendezvous_store():
        _find_first_rank(rendezvous, timeout)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        # PyTorch's store has a client on each rank, and without torchrun the first rank serves them all.
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)
        with _meeting(f"at {os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}"):
            shared, rank, size = next(dist.rendezvous("env://", timeout=timeout))
            store = dist.PrefixStore(_agree_on_fresh_prefix(shared, rank, size, timeout), shared)
    else:
        store, rank, size = dist.HashStore(), 0, 1
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)


@contextmanager
def _meeting(place: str) -> Iterator[None]:
    try:
        yield
    except (dist.DistError, TimeoutError) as error:
        raise UserError(
            f"the ranks didn't meet {place} ({str(error).splitlines()[0]}); check that every host "
            "has started and reaches that port, or raise distributed.timeout"
        ) from None


def _find_first_rank(rendezvous: dist.Store, timeout: timedelta) -> None:
    """Only the first rank's own agent is sure to have given it the right address."""
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    rendezvous.set_timeout(timeout)
    store = dist.PrefixStore(f"megatrain/{os.environ['TORCHELASTIC_RUN_ID']}", rendezvous)
    with _meeting("at --rdzv-endpoint"):
        if rank == 0:
            elastic.announce(rendezvous)
        prefix = _agree_on_fresh_prefix(store, rank, size, timeout)
        for name in ("MASTER_ADDR", "MASTER_PORT"):
            if rank == 0:
                store.set(f"{prefix}/{name}", os.environ[name])
            os.environ[name] = store.get(f"{prefix}/{name}").decode()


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
