"""Safetensors files of boxes, in the layout that torch.distributed.checkpoint reads."""

import hashlib
import json
import math
import struct
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch

from megatrain.checkpoint.manifest import (
    DamagedCheckpoint,
    Part,
    Shape,
    StoredBox,
    StoredFile,
    StoredTensor,
    tensor_file,
)
from megatrain.distributed.shards import Box, Shard
from megatrain.io.storage import CHUNK_BYTES, Folder

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "BOOL": torch.bool,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def boxes_to_save(shard: Shard) -> list[Box]:
    return [] if shard.is_replica else [box for box in shard.boxes if box.values.numel()]


def write_shards(folder: Folder, tensors: Mapping[str, Shard], part: int) -> Part:
    """Write one rank's shards. A file holds a key once, so a tensor's k-th box goes to the k-th file."""
    by_file: dict[int, dict[str, Box]] = {}
    listing: list[tuple[str, Shape, str | None]] = []
    for key, shard in tensors.items():
        saved = boxes_to_save(shard)
        typed = saved if math.prod(shard.shape) else shard.boxes
        listing.append((key, tuple(shard.shape), DTYPE_NAMES[typed[0].values.dtype] if typed else None))
        for index, box in enumerate(saved):
            by_file.setdefault(index, {})[key] = box
    files, stored, numbers = {}, [], {key: number for number, key in enumerate(tensors)}
    for index, boxes in by_file.items():
        sharding = json.dumps({key: {"saved_offsets": box.offsets} for key, box in boxes.items()})
        values, name = {key: box.values for key, box in boxes.items()}, tensor_file(part, index)
        header, starts = _lay_out(values, {"DCP_VERSION": "1.0", "DCP_SHARDING_INFO": sharding})
        files[name] = write_checksummed(folder, name, _chunks(header, [values[key] for key in starts]))
        stored += [
            StoredBox(numbers[key], index, starts[key], box.offsets, box.values.shape)
            for key, box in boxes.items()
        ]
    return Part.of(part, files, listing, stored)


def write_checksummed(folder: Folder, name: str, chunks: Iterable[bytes | memoryview]) -> StoredFile:
    digest, size = hashlib.sha256(), 0

    def counted() -> Iterator[bytes | memoryview]:
        nonlocal size
        for chunk in chunks:
            digest.update(chunk)
            size += len(chunk)
            yield chunk

    folder.write(name, counted())
    return StoredFile(size, digest.hexdigest())


def write_safetensors(folder: Folder, name: str, tensors: Mapping[str, torch.Tensor]) -> None:
    """An ordinary safetensors file, written straight from the tensors' memory and synced."""
    header, starts = _lay_out(tensors, {})
    folder.write(name, _chunks(header, [tensors[key] for key in starts]))


def _lay_out(tensors: Mapping[str, torch.Tensor], metadata: dict[str, str]) -> tuple[bytes, dict[str, int]]:
    """A file's header, and the byte at which each tensor starts, in the file's order."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt", **metadata}}
    starts, at = {}, 0
    # Widest elements first, so that every tensor is aligned.
    for key, tensor in sorted(tensors.items(), key=lambda item: -item[1].element_size()):
        span = [at, at + tensor.nbytes]
        entries[key] = {"dtype": DTYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
        starts[key], at = span
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    header = struct.pack("<Q", len(text)) + text
    return header, {key: len(header) + start for key, start in starts.items()}


def _chunks(header: bytes, tensors: list[torch.Tensor]) -> Iterator[bytes | memoryview]:
    yield header
    for tensor in tensors:
        data = _bytes_of(tensor.detach().cpu().contiguous())
        yield from (data[at : at + CHUNK_BYTES] for at in range(0, len(data), CHUNK_BYTES))


def _bytes_of(contiguous: torch.Tensor) -> memoryview:
    return contiguous.as_strided((contiguous.numel(),), (1,)).view(torch.uint8).numpy().data


class RangedRead(NamedTuple):
    """One run of bytes in a file, and the memory that it fills."""

    file: str
    start: int
    dtype: torch.dtype
    strides: list[int]
    target: torch.Tensor

    def run(self, folder: Folder) -> None:
        last = sum((size - 1) * stride for size, stride in zip(self.target.shape, self.strides, strict=True))
        values = torch.empty(last + 1, dtype=self.dtype, device="cpu")
        if folder.read_into(self.file, self.start, _bytes_of(values)) != values.nbytes:
            raise DamagedCheckpoint(folder.path, f"{self.file} is cut short")
        self.target.copy_(values.as_strided(self.target.shape, self.strides))


def plan_reads(tensor: StoredTensor, wanted: Iterable[Box]) -> Iterator[RangedRead]:
    """The reads that fill boxes: one for each stored box that they overlap, cut up where that is large."""
    dtype, stored = DTYPES[tensor.dtype], tensor.boxes()
    offsets, shapes = np.split(stored[:, 3:], 2, axis=1)
    for box in wanted:
        corner = np.array(box.offsets, np.int64)
        lows = np.maximum(offsets, corner)
        highs = np.minimum(offsets + shapes, corner + np.array(box.values.shape, np.int64))
        for row in np.flatnonzero((lows < highs).all(axis=1)).tolist():
            part, index, start = stored[row, :3].tolist()
            sides = map(slice, (lows[row] - corner).tolist(), (highs[row] - corner).tolist())
            strides = [math.prod(shapes[row, axis + 1 :].tolist()) for axis in range(len(corner))]
            start += int(((lows[row] - offsets[row]) * strides).sum()) * dtype.itemsize
            target = box.values.detach()[tuple(sides)]
            yield from _in_chunks(RangedRead(tensor_file(part, index), start, dtype, strides, target))


def _in_chunks(read: RangedRead) -> Iterator[RangedRead]:
    if not read.strides:
        yield read
        return
    row_bytes = read.strides[0] * read.dtype.itemsize
    rows = max(1, CHUNK_BYTES // row_bytes)
    for row in range(0, len(read.target), rows):
        yield read._replace(start=read.start + row * row_bytes, target=read.target[row : row + rows])
