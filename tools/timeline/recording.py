"""Notes a step's kernels and collectives on their streams, with each wait where the code has it."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import FakeWork
from torch.distributed.distributed_c10d import _resolve_process_group
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass_type
from torch.utils._pytree import tree_leaves

from megatrain.distributed.mesh import Mesh
from megatrain.planning.links import Transfer, exchange_transfer, ring_transfer
from tools.timeline import costs
from tools.timeline.schedule import DEVICE, Work

_KINDS = {
    "all_gather_into_tensor": "all-gather",
    "_allgather_base_": "all-gather",
    "reduce_scatter_tensor": "reduce-scatter",
    "_reduce_scatter_base_": "reduce-scatter",
    "all_reduce": "all-reduce",
    "allreduce_": "all-reduce",
    "all_to_all_single": "all-to-all",
    "broadcast_": "broadcast",
    "send": "send",
    "recv_": "receive",
}


class Streams:
    """CUDA's streams and events, as the work that each has to wait for."""

    def __init__(self) -> None:
        self.current, self.repeats = "compute", 1.0
        self.clear()

    def clear(self) -> None:
        self.works: list[Work] = []
        self._tails: dict[str, frozenset[int]] = {}
        self._launch: tuple[int | None, float] = None, 0.0

    def event(self, stream: str) -> frozenset[int]:
        return self._tails.get(stream, frozenset())

    def wait(self, stream: str, event: frozenset[int]) -> None:
        self._tails[stream] = self.event(stream) | event

    def add(
        self, name: str, stream: str, resource: str, seconds: float, launch_s: float, cause: str = ""
    ) -> None:
        self._launch = self._launch[0], self._launch[1] + launch_s
        after = tuple(self.event(stream))
        self._tails[stream] = frozenset([len(self.works)])
        self.works.append(Work(name, stream, resource, seconds, after, self._launch, cause, self.repeats))

    def synchronize(self, function: str) -> None:
        """The host waits for the current stream, and launches nothing meanwhile."""
        self.wait("host", self.event(self.current))
        self.add(function, "host", "host", 0.0, 0.0, f"the host's wait in {function}")
        self._launch = len(self.works) - 1, 0.0

    @contextmanager
    def on(self, stream: str) -> Iterator[None]:
        before, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = before


class Recorder(TorchDispatchMode):
    """Kernels and links are an H100 cluster's. A real CPU's kernels are timed instead."""

    def __init__(self, streams: Streams, mesh: Mesh) -> None:
        super().__init__()
        self.streams, self._mesh = streams, mesh
        streams.clear()
        self.fusable: list[int] = []
        """The work that is neither a matmul, attention nor a collective."""
        self._pending: dict[Any, frozenset[int]] = {}
        self._launch_s = costs.LAUNCH_S * (mesh.device.type == "cuda")
        # The last name of a group wins, where one group has several jobs.
        jobs = {"replica": "the splits", "sequence": "the splits", "expert": "experts"}
        jobs |= {"pipeline": "pipeline", "context": "context", "tensor": "tensor"}
        self._jobs = {getattr(mesh, name).device_group: job for name, job in jobs.items()}

    @contextmanager
    def recording(self) -> Iterator[None]:
        def noting(wait: Callable[..., Any]) -> Callable[..., Any]:
            def noted(work: dist.Work, *args: Any) -> Any:
                self._wait_for(work)
                return wait(work, *args)

            return noted

        kind = FakeWork if self._mesh.device.type == "cuda" else dist.Work
        with patch.object(kind, "wait", noting(kind.wait)), self:
            yield

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(is_traceable_wrapper_subclass_type(kind) for kind in types):
            return NotImplemented
        if operator._opname == "wait_tensor":
            self._wait_for(args[0].untyped_storage()._cdata)
        began, result = time.perf_counter(), operator(*args, **kwargs or {})
        seconds = time.perf_counter() - began
        if operator._opname in _KINDS and "c10d" in operator.namespace:
            self._add_collective(operator, args, result)
        elif (
            "c10d" not in operator.namespace and costs.has_kernel(operator) and self._is_ours((args, result))
        ):
            is_heavy = True
            if self._mesh.device.type == "cuda":
                seconds, is_heavy = costs.kernel_s(operator, args, kwargs, result)
            self.fusable += [] if is_heavy else [len(self.streams.works)]
            self.streams.add(operator._opname, self.streams.current, DEVICE, seconds, self._launch_s)
        return result

    def transfer(self, kind: str, sizes: Sequence[float], members: Sequence[int]) -> Transfer:
        """`sizes` has the bytes for each member. In a ring they all go by way of the next one."""
        own, per_host = self._mesh.world.rank, self._mesh.local_size
        are_near = [member // per_host == own // per_host for member in members]
        if kind not in ("all-to-all", "send", "receive"):
            return ring_transfer(sum(sizes), len(members), sum(are_near))
        near = sum(size for size, is_near in zip(sizes, are_near, strict=True) if is_near)
        return exchange_transfer(near, sum(sizes) - near)

    def _is_ours(self, values: Any) -> bool:
        tensors = (each for each in tree_leaves(values) if isinstance(each, Tensor))
        return any(each.device.type == self._mesh.device.type for each in tensors)

    def _add_collective(self, operator: Any, args: Any, result: Any) -> None:
        if not self._is_ours(args):  # An agreement between hosts.
            return
        named = dict(zip((each.name for each in operator._schema.arguments), args, strict=False))
        kind, is_functional = _KINDS[operator._opname], "group_name" in named
        unbox = _resolve_process_group if is_functional else dist.ProcessGroup.unbox
        group = unbox(named["group_name" if is_functional else "process_group"])
        members, peer = dist.get_process_group_ranks(group), named.get("dst", named.get("src"))
        tensors = [each for each in tree_leaves((args, result)) if isinstance(each, Tensor)]
        sizes = _bytes_by_member(kind, tensors, len(members), peer, named.get("input_split_sizes"))
        sizes[group.rank()] = 0
        link, *times = self.transfer(kind, sizes, members)
        is_sharding = operator._opname.endswith("base_")
        job = "sharding" if is_sharding else self._jobs.get(group, "data parallelism")
        stream = current = self.streams.current
        if is_async := named.get("async_op", True):  # NCCL has a stream for each group, and for each peer.
            stream = f"{job} {group.group_name}" + ("" if peer is None else f" with {peer}")
            self.streams.wait(stream, self.streams.event(current))
        resource = link.name + " inbound" * (kind == "receive")
        self.streams.add(kind, stream, resource, sum(times), self._launch_s, f"{job}: {kind}")
        if is_async:
            key = (
                result.untyped_storage()._cdata if is_functional else dist.Work.unbox(tree_leaves(result)[-1])
            )
            self._pending[key] = self.streams.event(stream)

    def _wait_for(self, key: Any) -> None:
        self.streams.wait(self.streams.current, self._pending.pop(key, frozenset()))


def _bytes_by_member(
    kind: str, tensors: list[Tensor], ranks: int, peer: int | None, rows: Sequence[int] | None
) -> list[float]:
    if rows is not None:
        return [count * tensors[0].nbytes / max(1, sum(rows)) for count in rows]
    whole = max(each.nbytes for each in tensors)
    if peer is not None:
        return [whole * (rank == peer) for rank in range(ranks)]
    return [whole / ranks * (2 if kind == "all-reduce" else 1)] * ranks
