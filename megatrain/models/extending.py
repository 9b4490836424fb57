"""Changing a module that a library has built, without touching its class or its parameters' names."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

from torch import nn


def extend(module: nn.Module, mixin: type, **state: Any) -> None:
    """Make the module an instance of a subclass in which the mixin comes first, and give it `state`."""
    kind: Any = type(module)
    module.__class__ = kind if issubclass(kind, mixin) else _subclass(mixin, kind)
    vars(module).update(state)


@cache  # Like modules share one class, and so one compiled graph.
def _subclass(mixin: type, kind: type) -> type:
    return type(kind.__name__, (mixin, kind), {"__module__": kind.__module__})


def variant(module: nn.Module, **attributes: Any) -> Any:
    """A module of the library's own class that shares all with this one, but for those attributes."""
    original = [kind for kind in type(module).__mro__ if kind.__name__ == type(module).__name__][-1]
    other: Any = object.__new__(original)
    vars(other).update(vars(module) | attributes)
    return other


@contextmanager
def lending(slots: dict[str, Any], tensors: Mapping[str, Any]) -> Iterator[None]:
    """For a while, put other tensors among a module's parameters or buffers."""
    before = dict(slots)
    slots.update(tensors)
    try:
        yield
    finally:
        slots.clear()
        slots.update(before)


@contextmanager
def replacing(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Give an attribute another value for a while."""
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
