"""Nested rows: batching them, moving them and digesting them."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megatrain.errors import UserError
from megatrain.kernels.packing import Packed


def collate(values: Sequence[Any], path: str = "row") -> Any:
    """Mappings, tuples and dataclasses go field by field; numeric values are stacked; the rest is listed."""
    kinds = list(dict.fromkeys(map(_kind, values)))
    if len(kinds) > 1:
        raise UserError(
            f"{path} is {kinds[0]} in one row and {kinds[1]} in another. Give every row the same fields, "
            "and put what only some rows have in a list, which may be empty"
        )
    if _is_numeric(values[0]):
        return _stacked([_as_tensor(value) for value in values], path)
    if (first := _fields_of(values[0])) is None:
        return list(values)
    rows = [_fields_of(value) or {} for value in values]
    return _rebuilt(
        values[0], {key: collate([row[key] for row in rows], f"{path}[{key!r}]") for key in first}
    )


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, Packed):  # It is made on its device.
        return value
    if isinstance(value, list):
        return [map_tensors(function, each) for each in value]
    if (inner := _fields_of(value)) is None:
        return value
    return _rebuilt(value, {key: map_tensors(function, each) for key, each in inner.items()})


class _TypeName(bytes):
    """What a digest takes of an object whose content it can't read."""


def whole_digest(row: Any) -> bytes | None:
    """The row's digest, if a row with the same one is the same row."""
    return None if any(isinstance(part, _TypeName) for part in _contents(row)) else digest(row)


def digest(row: Any) -> bytes:
    hasher = hashlib.blake2b(digest_size=16)
    for part in _contents(row):
        hasher.update(len(part).to_bytes(8))
        hasher.update(part)
    return hasher.digest()


def _contents(value: Any) -> Iterator[bytes]:
    inner = dict(enumerate(value)) if isinstance(value, list) else _fields_of(value)
    if inner is not None:
        for key in sorted(inner, key=str):
            yield repr(key).encode()
            yield from _contents(inner[key])
    elif isinstance(value, Tensor):
        yield value.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes()
    elif isinstance(value, bytes | str | int | float | None):
        yield value if isinstance(value, bytes) else ascii(value).encode()
    elif not (array := np.asarray(value)).dtype.hasobject:
        yield array.tobytes()
    else:  # Another object's text may hold its address, which differs between ranks.
        yield _TypeName(type(value).__name__.encode())


def _is_numeric(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biufc"
    return isinstance(value, Tensor | int | float)


def _kind(value: Any) -> str:
    if (inner := _fields_of(value)) is not None:
        return f"a structure with the fields {sorted(map(str, inner))}"
    return "numeric" if _is_numeric(value) else "text, a list or None"


def _as_tensor(value: Any) -> Tensor:
    tensor = value if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
    return tensor.float() if tensor.dtype == torch.float64 and tensor is not value else tensor


def _stacked(tensors: list[Tensor], path: str) -> Tensor:
    """Padded at their ends with zeros, so that a mask of ones pads to the right mask."""
    if len({tensor.ndim for tensor in tensors}) > 1:
        raise UserError(f"{path} has different numbers of dimensions in different rows")
    shape = [max(sizes) for sizes in zip(*(tensor.shape for tensor in tensors), strict=True)]

    def padded(tensor: Tensor) -> Tensor:
        if list(tensor.shape) == shape:
            return tensor
        whole = tensor.new_zeros(shape)
        whole[tuple(map(slice, tensor.shape))] = tensor
        return whole

    return torch.stack([padded(tensor) for tensor in tensors])


def _fields_of(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, tuple):
        return dict(enumerate(value))
    if is_dataclass(value) and not isinstance(value, type):
        return {each.name: getattr(value, each.name) for each in fields(value)}
    return None


def _rebuilt(like: Any, inner: dict[Any, Any]) -> Any:
    if isinstance(like, Mapping):
        return inner
    if isinstance(like, tuple):
        return getattr(like, "_make", tuple)(inner.values())
    rebuilt = copy(like)
    for name, value in inner.items():
        object.__setattr__(rebuilt, name, value)
    return rebuilt
