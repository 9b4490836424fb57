"""A group of ranks. They agree on host values over gloo, and so never wait for a device to do it."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from megatrain.errors import UserError

T = TypeVar("T")
Number = TypeVar("Number", int, float)


class PeerFailure(Exception):
    """Another rank hit an unexpected exception, and has shown its traceback."""


@dataclass(frozen=True)
class Ranks:
    """A group of a run's processes. `Ranks()` is a lone process and needs no process group."""

    rank: int = 0
    size: int = 1
    host_group: dist.ProcessGroup | None = None
    device_group: dist.ProcessGroup | None = None
    """For collectives on the device's tensors."""

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def gather_integers(self, values: Sequence[int]) -> list[list[int]]:
        """Every rank's values, in rank order, with one collective."""
        return [part.tolist() for part in self._gather(torch.tensor(values, dtype=torch.int64))]

    def gather(self, value: Any) -> list[Any]:
        """Every rank's JSON value, in rank order."""
        text = json.dumps(value).encode()
        lengths = [length for (length,) in self.gather_integers([len(text)])]
        padded = torch.frombuffer(bytearray(text.ljust(max(lengths))), dtype=torch.uint8)
        return [json.loads(part.numpy().tobytes()) for part in self._gather(padded)]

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

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """Run `work` on the first rank alone, and give every rank its JSON result or its error."""
        with self.together():
            result = work() if self.is_first else None
        return self.gather(result)[0]

    def raise_any(self, error: Exception | None) -> None:
        """Each rank brings its error or None; if there is any, every rank raises."""
        report = None if error is None else [isinstance(error, UserError), describe(error)]
        failures = [(rank, *report) for rank, report in enumerate(self.gather(report)) if report]
        if not failures:
            return
        rank, is_user_error, message = failures[0]
        if error is not None and rank == self.rank:
            raise error
        raise UserError(message) if is_user_error else PeerFailure(f"rank {rank}: {message}")

    def _gather(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        if self.size == 1:
            return [tensor]
        parts = [torch.empty_like(tensor) for _ in range(self.size)]
        dist.all_gather(parts, tensor, group=self.host_group)
        return parts


def describe(error: BaseException) -> str:
    return str(error) if isinstance(error, UserError | PeerFailure) else f"{type(error).__name__}: {error}"
