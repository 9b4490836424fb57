"""What another trainer's checkpoint holds. Its pickles never run: all but plain data becomes inert."""

import collections
import io
import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from megatrain.errors import UserError

MOMENTS = ("exp_avg", "exp_avg_sq")
_PLAIN_DATA = {("torch", "Size"): torch.Size, ("collections", "OrderedDict"): collections.OrderedDict}
_FAULTS = (pickle.UnpicklingError, OSError, EOFError, RuntimeError, ValueError, TypeError, AttributeError)
Readers = dict[str, Callable[[], torch.Tensor]]


@dataclass
class ForeignCheckpoint:
    kind: str
    weights: Readers
    moments: dict[str, Readers] = field(default_factory=dict)
    """Adam's two moments by parameter, or nothing."""
    optimizer_step: int = 0
    step: int | None = None
    is_mixed: bool = False
    """The weights had no section of their own, so other state may be among them."""


class Inert:
    """Stands in for any class or function that a pickle names. It keeps attributes, and does nothing."""

    def __init__(self, *arguments: object, **keywords: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        if isinstance(state, dict):
            vars(self).update(state)


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _PLAIN_DATA.get((module, name), Inert)


def load_pickle(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            return _InertUnpickler(file).load()
    except _FAULTS as error:
        raise _unreadable(path, error) from None


def load_torch_file(path: Path) -> Any:
    """What `torch.save` wrote, with its tensors mapped rather than read."""
    try:
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        with torch.serialization.safe_globals([(type("Inert", (Inert,), {}), name) for name in names]):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except _FAULTS as error:
        raise _unreadable(path, error) from None


def load_tensor(path: Path, start: int, length: int) -> torch.Tensor:
    """A tensor that `torch.save` wrote into part of a file."""
    try:
        with path.open("rb") as file:
            file.seek(start)
            return torch.load(io.BytesIO(file.read(length)), map_location="cpu", weights_only=True)
    except _FAULTS as error:
        raise _unreadable(path, error) from None


def _unreadable(path: Path, error: Exception) -> UserError:
    # PyTorch wraps its reason in advice to turn the protection off.
    reason = str(error.__context__ or error).strip().partition("\n")[0]
    return UserError(f"can't read {path}, which is missing, damaged or more than plain data: {reason!r}")
