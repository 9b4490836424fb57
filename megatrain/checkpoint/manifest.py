"""The manifest: what a checkpoint holds, where each box of a tensor lies, and every file's checksum."""

import hashlib
import json
import math
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from megatrain.errors import UserError

MANIFEST = "manifest.json"
STATE = "state.json"
MODEL_FOLDER = "model"
FORMAT = "megatrain"
VERSION = 1


class DamagedCheckpoint(UserError):
    def __init__(self, path: str, fault: str) -> None:
        super().__init__(f"the checkpoint {path} is damaged: {fault}")
        self.fault = fault


class StoredFile(NamedTuple):
    size: int
    sha256: str


class StoredBox(NamedTuple):
    file: str
    start: int
    offsets: list[int]
    shape: list[int]


@dataclass
class StoredTensor:
    shape: tuple[int, ...]
    dtype: str
    boxes: list[StoredBox]


@dataclass
class Manifest:
    """Of a whole checkpoint, or of one rank's part while it is being saved."""

    files: dict[str, StoredFile]
    tensors: dict[str, StoredTensor]

    def absorb(self, part: "Manifest") -> None:
        self.files.update(part.files)
        for key, tensor in part.tensors.items():
            known = self.tensors.setdefault(key, StoredTensor(tensor.shape, tensor.dtype, []))
            if not known.boxes:
                known.dtype = tensor.dtype
            if known.shape != tensor.shape or (tensor.boxes and known.dtype != tensor.dtype):
                raise ValueError(f"the ranks disagree on the shape or type of {key}")
            known.boxes += tensor.boxes

    def check_coverage(self) -> None:
        for key, tensor in self.tensors.items():
            stored, whole = sum(math.prod(box.shape) for box in tensor.boxes), math.prod(tensor.shape)
            if stored != whole:
                raise ValueError(f"the ranks hold {stored} elements of {key}, which has {whole}")

    def encode(self) -> bytes:
        content = {
            "format": FORMAT,
            "version": VERSION,
            "files": {name: file._asdict() for name, file in self.files.items()},
            "tensors": {key: vars(tensor) for key, tensor in self.tensors.items()},
        }
        return _canonical({**content, "sha256": hashlib.sha256(_canonical(content)).hexdigest()})

    @classmethod
    def decode(cls, data: bytes, path: str) -> "Manifest":
        try:
            content = json.loads(data)
            checksum = content.pop("sha256")
            if checksum != hashlib.sha256(_canonical(content)).hexdigest():
                raise DamagedCheckpoint(path, f"{MANIFEST} doesn't match its own checksum")
            if (content["format"], content["version"]) != (FORMAT, VERSION):
                raise UserError(
                    f"the checkpoint {path} has format version {content['version']!r}, and this megatrain "
                    f"reads version {VERSION}; upgrade megatrain"
                )
            files = {_inside(name): StoredFile(**file) for name, file in content["files"].items()}
            return cls(files, {key: _tensor(entry, files) for key, entry in content["tensors"].items()})
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise DamagedCheckpoint(path, f"{MANIFEST} can't be read ({error!r})") from None


def _canonical(content: dict[str, Any]) -> bytes:
    return json.dumps(content, sort_keys=True, separators=(",", ":")).encode()


def _inside(name: str) -> str:
    if name.startswith("/") or "//" in name or ".." in PurePosixPath(name).parts:
        raise ValueError(f"{name} lies outside the checkpoint")
    return name


def _tensor(entry: dict[str, Any], files: dict[str, StoredFile]) -> StoredTensor:
    boxes = [StoredBox(*box) for box in entry["boxes"]]
    if any(box.file not in files for box in boxes):
        raise ValueError("a tensor lies in a file that is not listed")
    return StoredTensor(tuple(entry["shape"]), entry["dtype"], boxes)
