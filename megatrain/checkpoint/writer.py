"""Writing one checkpoint. Ranks tell the first that they are done through files, not collectives."""

import json
import math
import time
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import torch

from megatrain.checkpoint.manifest import MANIFEST, MODEL_FOLDER, STATE, ManifestBuilder, Part, entry_file
from megatrain.checkpoint.tensor_files import boxes_to_save, write_checksummed, write_shards
from megatrain.distributed.shards import Box, Shard
from megatrain.io.owned import written_aside
from megatrain.io.storage import Folder

PART_BYTES = 1 << 30
_ALIGNMENT = 64
_PARALLEL_REQUESTS = 32
_RECEIPTS_AT_ONCE = 256


class HostCopy:
    """A rank's shards in host memory, from which a save is written while training goes on.

    The buffer is kept between saves: faulting in or pinning fresh pages takes longer than the copy.
    """

    def __init__(self) -> None:
        self._buffer = torch.empty(0, dtype=torch.uint8, device="cpu")

    def take(self, tensors: Mapping[str, Shard]) -> dict[str, Shard]:
        saved = {key: boxes_to_save(shard) for key, shard in tensors.items()}
        values = [box.values for boxes in saved.values() for box in boxes]
        starts = list(accumulate((-(-each.nbytes // _ALIGNMENT) * _ALIGNMENT for each in values), initial=0))
        devices = {each.device for each in values if each.is_cuda}
        if len(self._buffer) < starts[-1]:
            self._buffer = torch.empty(starts[-1], dtype=torch.uint8, device="cpu")
            if devices:
                _pin(self._buffer)
        copies = (
            self._buffer[at : at + each.nbytes]
            .view(each.dtype)
            .view(each.shape)
            .copy_(each.detach(), each.is_cuda)
            for at, each in zip(starts, values, strict=False)
        )
        shards = {
            key: Shard(tensors[key].shape, tuple(Box(box.offsets, next(copies)) for box in boxes))
            for key, boxes in saved.items()
        }
        for device in devices:
            torch.cuda.synchronize(device)
        return shards


def _pin(buffer: torch.Tensor) -> None:
    """Pin it in place, since PyTorch's pinned allocator rounds each size up to a power of two."""
    runtime: Any = torch.cuda.cudart()
    torch.cuda.check_error(runtime.cudaHostRegister(buffer.data_ptr(), buffer.nbytes, 0))
    weakref.finalize(buffer, runtime.cudaHostUnregister, buffer.data_ptr()).atexit = False


def small_files(state: Mapping[str, Any], files: Mapping[str, bytes]) -> dict[str, bytes]:
    model_files = {f"{MODEL_FOLDER}/{name}": data for name, data in files.items()}
    return {STATE: json.dumps(state, indent=1).encode() + b"\n", **model_files}


class Contents(NamedTuple):
    """What one rank saves, as `write_part` takes it."""

    tensors: Mapping[str, Shard]
    files: Mapping[str, bytes]
    entries: Sequence[str]

    @classmethod
    def of(
        cls,
        rank: int,
        tensors: Mapping[str, Shard],
        state: Mapping[str, Any],
        files: Mapping[str, bytes],
        entries: Mapping[str, Any] | None,
    ) -> "Contents":
        """`state` and `files` count on the first rank. `entries` are JSON values of each rank's own."""
        own = {entry_file(rank): json.dumps(entries).encode()} if entries else {}
        return cls(tensors, ({} if rank else small_files(state, files)) | own, list(entries or ()))


def write_part(
    folder: Folder,
    number: int,
    tensors: Mapping[str, Shard],
    files: Mapping[str, bytes],
    entries: Sequence[str] = (),
) -> Part:
    """`entries` are the keys in the rank's own JSON file, which is among `files`."""
    part = write_shards(folder, tensors, number)
    part.files.update({name: write_checksummed(folder, name, [data]) for name, data in files.items()})
    return part._replace(entries=list(entries))


def seal(folder: Folder, parts: ManifestBuilder) -> None:
    """Write the manifest, which makes the checkpoint complete."""
    manifest = parts.finish()
    (folder / MODEL_FOLDER).sync()
    folder.sync()
    folder.publish(MANIFEST, manifest.encode())
    folder.sync()


class Receipts:
    """Each rank but the first leaves the description of its part, once that part is safely written."""

    def __init__(self, folder: Folder, token: str) -> None:
        self._folder, self._token = folder, token
        self._deadline = math.inf

    def leave(self, part: Part) -> None:
        self._folder.publish(self._name(part.number), json.dumps(part).encode())

    def give_up_in(self, seconds: float) -> None:
        self._deadline = min(self._deadline, time.monotonic() + seconds)

    def collect(self, manifest: ManifestBuilder, rank_count: int) -> None:
        """Wait for the other ranks, and add their parts to `manifest`."""
        names = [self._name(rank) for rank in range(1, rank_count)]
        pause_s = 0.005
        while names and (missing := set(names) - set(self._folder.names())):
            if time.monotonic() > self._deadline:
                raise TimeoutError(f"the files of {len(missing)} of {rank_count} ranks never appeared")
            time.sleep(pause_s)
            pause_s = min(1.3 * pause_s, 0.5)
        with ThreadPoolExecutor(_PARALLEL_REQUESTS) as pool:
            each_of: Any = map if self._folder.is_local else pool.map
            for first in range(0, len(names), _RECEIPTS_AT_ONCE):
                for receipt in list(each_of(self._take, names[first : first + _RECEIPTS_AT_ONCE])):
                    manifest.add(Part(*json.loads(receipt)))

    def _take(self, name: str) -> bytes:
        receipt = self._folder.read(name) or b""
        self._folder.remove_file(name)
        return receipt

    def _name(self, rank: int) -> str:
        return f"rank_{rank:05d}.{self._token}.done"


def write_checkpoint(
    out: Path,
    tensors: Iterable[tuple[str, torch.Tensor]],
    state: Mapping[str, Any],
    files: Mapping[str, bytes],
    entries: Mapping[str, Any] | None = None,
) -> None:
    """Write whole tensors as a checkpoint, from one process that holds only one file's worth at a time."""
    with written_aside(out) as aside:
        folder, manifest = Folder.at(aside), ManifestBuilder()
        for part, batch in enumerate(in_batches(tensors, PART_BYTES)):
            manifest.add(write_part(folder, part, {key: Shard.whole(batch[key]) for key in batch}, {}))
        manifest.add(write_part(folder, 0, *Contents.of(0, {}, state, files, entries)))
        seal(folder, manifest)


def in_batches(
    tensors: Iterable[tuple[str, torch.Tensor]], most_bytes: int
) -> Iterator[dict[str, torch.Tensor]]:
    """Groups of at most `most_bytes`, or of one tensor. A group is emptied when the next is asked for."""
    batch: dict[str, torch.Tensor] = {}
    size = 0
    for key, tensor in tensors:
        if batch and size + tensor.nbytes > most_bytes:
            yield batch
            batch.clear()
            size = 0
        batch[key] = tensor
        size += tensor.nbytes
    if batch:
        yield batch
