"""A group of ranks. They agree on host values over gloo, and so never wait for a device to do it."""

import json
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist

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
    device_group: dist.ProcessGroup | None = None
    """The group for collectives on the device's tensors."""

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def gather_integers(self, values: Sequence[int]) -> list[list[int]]:
        """Every rank's values, in rank order, with one collective."""
        return self._gather(torch.tensor(values, dtype=torch.int64)).tolist()

    def gather(self, value: Any) -> list[Any]:
        """Every rank's JSON value, in rank order."""
        text = json.dumps(value).encode()
        lengths = [length for (length,) in self.gather_integers([len(text)])]
        padded = torch.frombuffer(bytearray(text.ljust(max(lengths))), dtype=torch.uint8)
        return [json.loads(part.tobytes()) for part in self._gather(padded).numpy()]

    def gather_objects(self, value: T) -> list[T]:
        """Like `gather`, for values that hold arrays."""
        parts = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(parts, value, group=self.host_group)
        return parts

    def share_of(self, count: int) -> slice:
        """This rank's part of so many items. The ranks' parts follow each other."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def broadcast(self, value: Any, sender: int = 0) -> Any:
        """One rank's JSON value."""
        text = json.dumps(value).encode() if self.rank == sender else b""
        length = self.reduce_integers([len(text)], "max")[0]
        content = torch.frombuffer(bytearray(text.ljust(length)), dtype=torch.uint8)
        if self.size > 1:
            dist.broadcast(content, group=self.host_group, group_src=sender)
        return json.loads(content.numpy().tobytes())

    def reduce_integers(self, values: Sequence[int], how: Literal["sum", "max"]) -> list[int]:
        totals = torch.tensor(values, dtype=torch.int64)
        if self.size > 1 and len(values):
            dist.all_reduce(totals, dist.ReduceOp.SUM if how == "sum" else dist.ReduceOp.MAX, self.host_group)
        return totals.tolist()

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

    def _gather(self, tensor: torch.Tensor) -> torch.Tensor:
        parts = tensor.repeat(self.size, 1)
        if self.size > 1:
            dist.all_gather(list(parts), tensor, group=self.host_group)
        return parts


def describe(error: BaseException) -> str:
    return str(error) if isinstance(error, UserError | PeerFailure) else f"{type(error).__name__}: {error}"
