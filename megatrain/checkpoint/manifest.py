"""The manifest: what a checkpoint holds, where each box of a tensor lies, and every file's checksum."""

import base64
import hashlib
import json
import math
import re
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from megatrain.errors import UserError
from megatrain.io.integer_table import Table, pack_table, unpack_table

MANIFEST = "manifest.json"
STATE = "state.json"
MODEL_FOLDER = "model"
GROWN_FROM = "grown_from"
"""The checkpoint without tensors that a grown model's folder has: its run's place in the data."""
FORMAT = "megatrain"
VERSION = 2
_BOXES_AT_ONCE = 1 << 18

Shape = Sequence[int]


class DamagedCheckpoint(UserError):
    def __init__(self, path: str, fault: str) -> None:
        super().__init__(f"the checkpoint {path} is damaged: {fault}")
        self.fault = fault


class StoredFile(NamedTuple):
    size: int
    sha256: str


class StoredBox(NamedTuple):
    tensor: int
    file: int
    start: int
    offsets: Shape
    shape: Shape


@dataclass
class StoredTensor:
    shape: tuple[int, ...]
    dtype: str
    tables: list[str] = field(default_factory=list)
    """The boxes are packed, as thousands of ranks make millions of them."""

    def boxes(self) -> Table:
        """A row for each: its file's two numbers, its first byte, its offsets and its shape."""
        columns = 3 + 2 * len(self.shape)
        return np.concatenate(
            [np.zeros((0, columns), np.int64), *(unpack_table(t, columns) for t in self.tables)]
        )


@dataclass
class Manifest:
    files: dict[str, StoredFile] = field(default_factory=dict)
    tensors: dict[str, StoredTensor] = field(default_factory=dict)
    entries: dict[str, int] = field(default_factory=dict)
    """The rank that has each value which a rank saved by itself."""

    def encode(self) -> bytes:
        content = {
            "format": FORMAT,
            "version": VERSION,
            "files": {name: file._asdict() for name, file in self.files.items()},
            "tensors": {key: vars(tensor) for key, tensor in self.tensors.items()},
            "entries": self.entries,
        }
        return _canonical({**content, "sha256": hashlib.sha256(_canonical(content)).hexdigest()})

    @classmethod
    def decode(cls, data: bytes, path: str) -> "Manifest":
        try:
            content = json.loads(data)
            checksum = content.pop("sha256")
            if checksum != hashlib.sha256(_canonical(content)).hexdigest():
                raise DamagedCheckpoint(path, f"{MANIFEST} doesn't match its own checksum")
            if content["format"] != FORMAT or content["version"] not in range(1, VERSION + 1):
                raise UserError(
                    f"the checkpoint {path} has format version {content['version']!r}, and this megatrain "
                    f"reads up to version {VERSION}; upgrade megatrain"
                )
            files = {_inside(name): StoredFile(**file) for name, file in content["files"].items()}
            tensors = {key: _tensor(entry) for key, entry in content["tensors"].items()}
            return cls(files, tensors, content.get("entries", {}))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise DamagedCheckpoint(path, f"{MANIFEST} can't be read ({error!r})") from None


class Part(NamedTuple):
    """What one rank has written."""

    number: int
    files: dict[str, StoredFile]
    entries: list[str]
    tensors: str
    """Each one's key, shape and type, as compressed JSON. Most ranks have the same."""
    boxes: str
    """A packed table of a tensor's place in that list and then `StoredTensor.boxes`, padded to `axes`."""
    axes: int

    @classmethod
    def of(
        cls,
        number: int,
        files: dict[str, StoredFile],
        tensors: list[tuple[str, Shape, str | None]],
        boxes: list[StoredBox],
    ) -> "Part":
        axes = max((len(shape) for _, shape, _ in tensors), default=0)
        rows = [
            [box.tensor, number, box.file, box.start, *box.offsets, *[0] * gap, *box.shape, *[1] * gap]
            for box in boxes
            for gap in [axes - len(box.shape)]
        ]
        listing = base64.b64encode(zlib.compress(json.dumps(tensors).encode())).decode()
        return cls(number, files, [], listing, pack_table(np.reshape(rows, (-1, 4 + 2 * axes))), axes)


class ManifestBuilder:
    """It joins the ranks' parts, and never has a Python object for each box."""

    def __init__(self) -> None:
        self._manifest = Manifest()
        self._numbers: dict[str, int] = {}
        self._listings: dict[str, Table] = {}
        self._typed: set[str] = set()
        self._elements: Counter[str] = Counter()
        self._pending: list[Table] = []
        self._pending_count = 0

    def add(self, part: Part) -> None:
        manifest = self._manifest
        manifest.files.update({name: StoredFile(*file) for name, file in part.files.items()})
        for key in part.entries:
            manifest.entries.setdefault(key, part.number)
        if part.tensors not in self._listings:
            listing = json.loads(zlib.decompress(base64.b64decode(part.tensors)))
            self._listings[part.tensors] = np.array([self._enter(*tensor) for tensor in listing], np.int64)
        boxes = unpack_table(part.boxes, 4 + 2 * part.axes)
        boxes[:, 0] = self._listings[part.tensors][boxes[:, 0]]
        if self._pending and (
            self._pending_count > _BOXES_AT_ONCE or self._pending[0].shape[1] != boxes.shape[1]
        ):
            self._pack()
        self._pending_count += len(boxes)
        self._pending.append(boxes)

    def finish(self) -> Manifest:
        self._pack()
        for key, tensor in self._manifest.tensors.items():
            if self._elements[key] != (whole := math.prod(tensor.shape)):
                raise ValueError(f"the ranks hold {self._elements[key]} elements of {key}, which has {whole}")
        return self._manifest

    def _enter(self, key: str, shape: Shape, dtype: str | None) -> int:
        known = self._manifest.tensors.setdefault(key, StoredTensor(tuple(shape), "F32"))
        if dtype and key not in self._typed:
            known.dtype = dtype
            self._typed.add(key)
        if known.shape != tuple(shape) or dtype not in (None, known.dtype):
            raise ValueError(f"the ranks disagree on the shape or type of {key}")
        return self._numbers.setdefault(key, len(self._numbers))

    def _pack(self) -> None:
        if not self._pending:
            return
        boxes, self._pending, self._pending_count = np.concatenate(self._pending), [], 0
        boxes, axes = boxes[np.argsort(boxes[:, 0], kind="stable")], (boxes.shape[1] - 4) // 2
        bounds = np.searchsorted(boxes[:, 0], np.arange(len(self._numbers) + 1)).tolist()
        for (key, tensor), (first, end) in zip(self._manifest.tensors.items(), pairwise(bounds), strict=True):
            if first < end:
                own, count = boxes[first:end], len(tensor.shape)
                shapes = own[:, 4 + axes : 4 + axes + count]
                tensor.tables.append(pack_table(np.hstack([own[:, 1 : 4 + count], shapes])))
                self._elements[key] += int(shapes.prod(axis=1).sum())


def tensor_file(part: int, index: int) -> str:
    return f"rank_{part:05d}_{index}.safetensors"


def entry_file(part: int) -> str:
    return f"rank_{part:05d}.json"


def _canonical(content: dict[str, Any]) -> bytes:
    return json.dumps(content, sort_keys=True, separators=(",", ":")).encode()


def _inside(name: str) -> str:
    if name.startswith("/") or "//" in name or ".." in PurePosixPath(name).parts:
        raise ValueError(f"{name} lies outside the checkpoint")
    return name


def _tensor(entry: dict[str, Any]) -> StoredTensor:
    tensor = StoredTensor(tuple(entry["shape"]), entry["dtype"], entry.get("tables", []))
    if boxes := entry.get("boxes"):  # Version 1 lists them one by one.
        rows = [
            [*map(int, re.findall(r"\d+", file)), start, *offsets, *shape]
            for file, start, offsets, shape in boxes
        ]
        tensor.tables = [pack_table(rows)]
    return tensor
