"""Safetensors files of boxes, in the layout that torch.distributed.checkpoint reads."""

import hashlib
import json
import math
import struct
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import torch

from megatrain.checkpoint.manifest import DamagedCheckpoint, Manifest, StoredBox, StoredFile, StoredTensor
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
    "BOOL": torch.bool,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def boxes_to_save(shard: Shard) -> list[Box]:
    return [] if shard.is_replica else [box for box in shard.boxes if box.values.numel()]


def write_shards(folder: Folder, tensors: Mapping[str, Shard], part: int) -> Manifest:
    """Write one rank's shards. A file holds a key once, so a tensor's k-th box goes to the k-th file."""
    manifest = Manifest({}, {})
    files: dict[int, dict[str, Box]] = {}
    for key, shard in tensors.items():
        dtype = shard.boxes[0].values.dtype if shard.boxes else torch.float32
        manifest.tensors[key] = StoredTensor(tuple(shard.shape), DTYPE_NAMES[dtype], [])
        for index, box in enumerate(boxes_to_save(shard)):
            files.setdefault(index, {})[key] = box
    for index, boxes in files.items():
        _write_boxes(folder, f"rank_{part:05d}_{index}.safetensors", boxes, manifest)
    return manifest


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


def _write_boxes(folder: Folder, name: str, boxes: dict[str, Box], manifest: Manifest) -> None:
    sharding = json.dumps({key: {"saved_offsets": box.offsets} for key, box in boxes.items()})
    values = {key: box.values for key, box in boxes.items()}
    header, starts = _lay_out(values, {"DCP_VERSION": "1.0", "DCP_SHARDING_INFO": sharding})
    manifest.files[name] = write_checksummed(folder, name, _chunks(header, [values[key] for key in starts]))
    for key, box in boxes.items():
        stored = StoredBox(name, starts[key], list(box.offsets), list(box.values.shape))
        manifest.tensors[key].boxes.append(stored)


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


def plan_reads(tensor: StoredTensor, wanted: Box) -> Iterator[RangedRead]:
    """The reads that fill `wanted`: one for each stored box that it overlaps, cut up where that is large."""
    dtype = DTYPES[tensor.dtype]
    for stored in tensor.boxes:
        lows = [max(ours.start, at) for ours, at in zip(wanted.slices, stored.offsets, strict=True)]
        ends = [at + size for at, size in zip(stored.offsets, stored.shape, strict=True)]
        highs = [min(ours.stop, end) for ours, end in zip(wanted.slices, ends, strict=True)]
        if any(low >= high for low, high in zip(lows, highs, strict=True)):
            continue
        overlap = zip(lows, highs, wanted.offsets, strict=True)
        target = wanted.values.detach()[tuple(slice(low - at, high - at) for low, high, at in overlap)]
        strides = [math.prod(stored.shape[axis + 1 :]) for axis in range(len(stored.shape))]
        first = sum(
            (low - at) * stride for low, at, stride in zip(lows, stored.offsets, strides, strict=True)
        )
        yield from _in_chunks(
            RangedRead(stored.file, stored.start + first * dtype.itemsize, dtype, strides, target)
        )


def _in_chunks(read: RangedRead) -> Iterator[RangedRead]:
    if not read.strides:
        yield read
        return
    row_bytes = read.strides[0] * read.dtype.itemsize
    rows = max(1, CHUNK_BYTES // row_bytes)
    for row in range(0, len(read.target), rows):
        yield read._replace(start=read.start + row * row_bytes, target=read.target[row : row + rows])
