"""A group of ranks. They agree on host values over gloo, and so never wait for a device to do it."""

import json
import pickle
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist

from megatrain.distributed.tree import Tree
from megatrain.errors import UserError

T = TypeVar("T")
Number = TypeVar("Number", int, float)

MEETING_S = 1.0


class PeerFailure(Exception):
    """Another rank hit an unexpected exception, and has shown its traceback."""


@dataclass(frozen=True)
class Ranks:
    """A group of a run's processes. `Ranks()` is a single process and needs no process group."""

    rank: int = 0
    size: int = 1
    host_group: dist.ProcessGroup | None = None
    """The world's gloo group, which carries every group's agreements."""
    device_group: dist.ProcessGroup | None = None
    """The group for collectives on the device's tensors."""
    members: Sequence[int] = field(default=(), compare=False, repr=False)
    """Their ranks in the world, unless they are the world."""
    tag: int = field(default=1, compare=False)
    """It keeps this group's agreements apart from other messages between the same two ranks."""

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def gather_integers(self, values: Sequence[int]) -> list[list[int]]:
        """Every rank's values, in rank order, with one collective."""
        return self._gather(torch.tensor(values, dtype=torch.int64)).tolist()

    def gather(self, value: Any) -> list[Any]:
        """Every rank's JSON value, in rank order."""
        return list(map(json.loads, self._gather_bytes(json.dumps(value).encode())))

    def gather_objects(self, value: T) -> list[T]:
        """Like `gather`, for values that hold arrays."""
        return list(map(pickle.loads, self._gather_bytes(pickle.dumps(value)))) if self.size > 1 else [value]

    def share_of(self, count: int) -> slice:
        """This rank's part of so many items. The ranks' parts follow each other."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def broadcast(self, value: Any, sender: int = 0) -> Any:
        """One rank's JSON value."""
        text = json.dumps(value).encode() if self.rank == sender else b""
        length = self.reduce_integers([len(text)], "max")[0]
        content = _padded(text, length)
        # A tree with another root would need other connections.
        content = self._tree.all_reduce(content, torch.maximum) if sender else self._tree.broadcast(content)
        return json.loads(content.numpy().tobytes())

    def reduce_integers(self, values: Sequence[int], how: Literal["sum", "max"]) -> list[int]:
        own, combine = torch.tensor(values, dtype=torch.int64), torch.add if how == "sum" else torch.maximum
        return self._tree.all_reduce(own, combine).tolist() if len(values) else []

    def reduce_counts(self, counts: Mapping[str, int], how: Literal["sum", "max"]) -> dict[str, int]:
        """Each key's sum or maximum over the ranks that have it, with no rank's values parsed."""
        keys = self.broadcast(list(counts))
        others = [key for key in counts if key not in keys]
        if self.reduce_integers([len(others)], "max")[0]:
            keys += dict.fromkeys(key for part in self.gather(others) for key in part)
        absent = 0 if how == "sum" else -(2**63)
        totals = self.reduce_integers([counts.get(key, absent) for key in keys], how)
        return dict(zip(keys, totals, strict=True))

    def add_up(self, values: Mapping[str, Number]) -> dict[str, Number]:
        """Each key's sum over the ranks that have it."""
        totals: dict[str, Number] = {}
        for part in self.gather(values):
            totals |= {key: totals.get(key, 0) + value for key, value in part.items()}
        return totals

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        """Sum a tensor of the device in place."""
        if self.size > 1:
            dist.all_reduce(tensor, group=self.device_group)
        return tensor

    def exchange(self, sent: Mapping[int, torch.Tensor], received: Mapping[int, torch.Tensor]) -> None:
        """An all-to-all of the device's tensors, by rank. One tensor can go to many ranks without a copy."""
        operations = [
            dist.P2POp(operation, tensors[rank], group=self.device_group, group_peer=rank)
            for rank in sorted({*sent, *received} - {self.rank})  # A first message waits for its connection.
            for operation, tensors in ((dist.irecv, received), (dist.isend, sent))
            if rank in tensors
        ]
        if self.rank in sent:
            received[self.rank].copy_(sent[self.rank])
        for work in dist.batch_isend_irecv(operations) if operations else ():
            work.wait()

    @contextmanager
    def together(self) -> Iterator[None]:
        """Run a block that has no collectives in it. If it raises on one rank, it raises on all."""
        try:
            yield
        except Exception as error:
            self.raise_any(error)
        else:
            self.raise_any(None)

    @contextmanager
    def patiently(self) -> Iterator[None]:
        """Runs a block as `together` does, however long it takes: a thread keeps meeting the other ranks."""
        done = threading.Event()

        def meet_until_all_are_done() -> None:
            while self.reduce_integers([not done.wait(MEETING_S)], "max")[0]:
                pass

        with self.together(), ThreadPoolExecutor(1, "megatrain-meetings") as pool:
            meetings = pool.submit(meet_until_all_are_done)
            try:
                yield
            finally:
                done.set()
                meetings.result()

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """Run `work` on the first rank alone, however long, and give every rank its JSON result or error."""
        with self.patiently():
            result = work() if self.is_first else None
        return self.broadcast(result)

    def raise_any(self, error: Exception | None) -> None:
        """Each rank brings its error or None; if there is any, every rank raises."""
        rank = self.size - self.reduce_integers([0 if error is None else self.size - self.rank], "max")[0]
        if rank == self.size:
            return
        report = None if error is None else [isinstance(error, UserError), describe(error)]
        is_user_error, message = self.broadcast(report, rank)
        if error is not None and rank == self.rank:
            raise error
        raise UserError(message) if is_user_error else PeerFailure(f"rank {rank}: {message}")

    @property
    def _tree(self) -> Tree:
        return Tree(self.rank, self.members or range(self.size), self.host_group, self.tag)

    def _gather(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._tree.all_gather(tensor)

    def _gather_bytes(self, content: bytes) -> list[bytes]:
        lengths = [length for (length,) in self.gather_integers([len(content)])]
        parts = self._gather(_padded(content, max(lengths))).numpy()
        return [part[:length].tobytes() for part, length in zip(parts, lengths, strict=True)]


def _padded(content: bytes, length: int) -> torch.Tensor:
    return torch.frombuffer(bytearray(content.ljust(length, b"\0")), dtype=torch.uint8)


def describe(error: BaseException) -> str:
    return str(error) if isinstance(error, UserError | PeerFailure) else f"{type(error).__name__}: {error}"
