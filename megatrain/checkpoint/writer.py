"""Writing one checkpoint. Ranks tell the first that they are done through files, not collectives."""

import glob
import json
import math
import os
import secrets
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from megatrain.checkpoint.manifest import MANIFEST, MODEL_FOLDER, STATE, Manifest
from megatrain.checkpoint.tensor_files import boxes_to_save, write_checksummed, write_shards
from megatrain.distributed.shards import Box, Shard
from megatrain.errors import UserError
from megatrain.io.storage import Folder, storage_errors

PART_BYTES = 1 << 30


class HostCopy:
    """A rank's shards in host memory, from which a save is written while training goes on.

    Buffers are kept between saves: faulting in or pinning fresh pages takes longer than the copy.
    """

    def __init__(self) -> None:
        self._buffers: dict[tuple[str, int], torch.Tensor] = {}

    def take(self, tensors: Mapping[str, Shard]) -> dict[str, Shard]:
        spare, self._buffers = self._buffers, {}
        copies, devices = {}, set()
        for key, shard in tensors.items():
            boxes = []
            for index, box in enumerate(boxes_to_save(shard)):
                buffer = self._buffers[key, index] = _buffer_for(box.values, spare.pop((key, index), None))
                boxes.append(
                    Box(box.offsets, buffer.copy_(box.values.detach(), non_blocking=box.values.is_cuda))
                )
                devices.add(box.values.device)
            copies[key] = Shard(shard.shape, tuple(boxes))
        for device in devices:
            if device.type == "cuda":
                torch.cuda.synchronize(device)
        return copies


def _buffer_for(values: torch.Tensor, spare: torch.Tensor | None) -> torch.Tensor:
    if spare is not None and (spare.shape, spare.dtype) == (values.shape, values.dtype):
        return spare
    return torch.empty(values.shape, dtype=values.dtype, device="cpu", pin_memory=values.is_cuda)


def small_files(state: Mapping[str, Any], files: Mapping[str, bytes]) -> dict[str, bytes]:
    model_files = {f"{MODEL_FOLDER}/{name}": data for name, data in files.items()}
    return {STATE: json.dumps(state, indent=1).encode() + b"\n", **model_files}


def write_part(
    folder: Folder, part: int, tensors: Mapping[str, Shard], files: Mapping[str, bytes]
) -> Manifest:
    manifest = write_shards(folder, tensors, part)
    manifest.files.update({name: write_checksummed(folder, name, [data]) for name, data in files.items()})
    return manifest


def seal(folder: Folder, manifest: Manifest) -> None:
    """Write the manifest, which makes the checkpoint complete."""
    manifest.check_coverage()
    (folder / MODEL_FOLDER).sync()
    folder.sync()
    folder.publish(MANIFEST, manifest.encode())
    folder.sync()


class Receipts:
    """Each rank but the first leaves the manifest of its part, once that part is safely written."""

    def __init__(self, folder: Folder, token: str) -> None:
        self._folder, self._token = folder, token
        self._deadline = math.inf

    def leave(self, rank: int, part: Manifest) -> None:
        self._folder.publish(self._name(rank), part.encode())

    def give_up_in(self, seconds: float) -> None:
        self._deadline = min(self._deadline, time.monotonic() + seconds)

    def collect(self, manifest: Manifest, rank_count: int) -> None:
        """Wait for the other ranks, and add their parts to `manifest`."""
        names = [self._name(rank) for rank in range(1, rank_count)]
        pause_s = 0.005
        while names and (missing := set(names) - set(self._folder.names())):
            if time.monotonic() > self._deadline:
                raise TimeoutError(f"the files of {len(missing)} of {rank_count} ranks never appeared")
            time.sleep(pause_s)
            pause_s = min(1.3 * pause_s, 0.5)
        for name in names:
            manifest.absorb(Manifest.decode(self._folder.read(name) or b"", self._folder.path))
            self._folder.remove_file(name)

    def _name(self, rank: int) -> str:
        return f"rank_{rank:05d}.{self._token}.done"


def write_checkpoint(
    out: Path,
    tensors: Iterable[tuple[str, torch.Tensor]],
    state: Mapping[str, Any],
    files: Mapping[str, bytes],
) -> None:
    """Write whole tensors as a checkpoint, from one process that holds only one file's worth at a time."""
    with written_aside(out) as aside:
        folder, manifest = Folder.at(aside), Manifest({}, {})
        for part, batch in enumerate(in_batches(tensors, PART_BYTES)):
            manifest.absorb(write_part(folder, part, {key: Shard.whole(batch[key]) for key in batch}, {}))
        manifest.absorb(write_part(folder, 0, {}, small_files(state, files)))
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


def refuse_occupied(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} already exists and is not an empty folder; remove it or choose another")


@contextmanager
def written_aside(out: Path, replace: bool = False) -> Iterator[Path]:
    """A folder that becomes `out` if the block succeeds, and vanishes if it doesn't."""
    with storage_errors(f"write {out}"):
        target = out.resolve()
        if replace:
            _clear_leftovers(target)
        else:
            refuse_occupied(out)
        # A mount point can't be renamed over, and the working folder shouldn't be.
        fills_in_place = not replace and (target.is_mount() or target == Path.cwd())
        aside = (
            target if fills_in_place else target.parent
        ) / f".{target.name}.{secrets.token_hex(4)}.writing"
        aside.mkdir(parents=True)
        try:
            yield aside
            Folder.at(aside).sync()
            if fills_in_place:
                for path in sorted(aside.iterdir(), key=lambda path: path.name in (MANIFEST, "config.json")):
                    os.rename(path, target / path.name)
            else:
                _rename_over(aside, target, replace)
            Folder.at(aside.parent).sync()
        finally:
            shutil.rmtree(aside, ignore_errors=True)


def _rename_over(aside: Path, target: Path, replace: bool) -> None:
    old = aside.with_suffix(".old")
    if replace and target.is_dir():
        os.rename(target, old)
    os.rename(aside, target)
    shutil.rmtree(old, ignore_errors=True)


def _clear_leftovers(target: Path) -> None:
    """Remove what a killed process had written aside."""
    for path in target.parent.glob(f".{glob.escape(target.name)}.{'[0-9a-f]' * 8}.writing"):
        shutil.rmtree(path, ignore_errors=True)
