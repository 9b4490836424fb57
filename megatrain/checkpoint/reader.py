"""Reading a checkpoint: any region of any tensor, whoever wrote it."""

import atexit
import copy
import hashlib
import json
import os
import shutil
import tempfile
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import yaml

from megatrain.checkpoint.manifest import (
    GROWN_FROM,
    MANIFEST,
    MODEL_FOLDER,
    STATE,
    DamagedCheckpoint,
    Manifest,
    entry_file,
)
from megatrain.checkpoint.older import is_older_id
from megatrain.checkpoint.series import ASIDE_NAME, STEP_NAME, Series, name_of
from megatrain.checkpoint.tensor_files import DTYPES, plan_reads
from megatrain.distributed.agreement import Ranks
from megatrain.distributed.launcher import is_first_on_host
from megatrain.distributed.shards import Shard
from megatrain.errors import UserError, listed
from megatrain.io.owned import RECORD, sha256_of
from megatrain.io.storage import Folder, storage_errors

PARALLEL_READS = 8
AVERAGE_PREFIX = "average/"


class _Entries(Mapping[str, Any]):
    def __init__(self, keys: dict[str, str], read: Callable[[str], Any]) -> None:
        self._keys, self._read = keys, read

    def __getitem__(self, key: str) -> Any:
        return self._read(self._keys[key])

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


class Checkpoint:
    """A complete checkpoint. Opening one checks its files' lengths; `verify` checks their contents."""

    def __init__(self, folder: Folder, checks_lengths: bool = True, run: Path | None = None) -> None:
        """`run` is the run folder that led to it."""
        self.folder, self._run = folder, run
        self.path = folder.path
        with self._read_errors():
            data = folder.read(MANIFEST)
            if data is None:
                raise DamagedCheckpoint(self.path, f"{MANIFEST} is missing")
            self.manifest = Manifest.decode(data, self.path)
            if checks_lengths and is_first_on_host():
                self._check_lengths()
            self.state: dict[str, Any] = json.loads(self._read_file(STATE))
        self.shapes = {key: tensor.shape for key, tensor in self.manifest.tensors.items()}
        self._downloaded: Path | None = None
        self._entries: dict[int, dict[str, Any]] = {}

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "Checkpoint":
        """The checkpoint at a path or URL; for a run folder or its checkpoints folder, the latest."""
        if checkpoint := cls.find(path, may_be_model=False):
            return checkpoint
        problem = "is not a checkpoint or a run folder" if os.path.exists(path) else "holds no checkpoint"
        raise UserError(f"{os.fspath(path)} {problem}; give a run's output_dir or one of its step folders")

    @classmethod
    def find(
        cls, path: str | os.PathLike[str], run: Path | None = None, may_be_model: bool = True
    ) -> "Checkpoint | None":
        """The checkpoint that `open` gives, or None for a hub id, a Hugging Face folder and the like."""
        folder = Folder.at(path)
        with storage_errors(f"read {folder.path}"):
            names = folder.names()
            if {MANIFEST, STATE} <= set(names) or "rank_00000_0.safetensors" in names:
                return cls(folder, run=run)
            if GROWN_FROM in names and not may_be_model:
                return cls(folder / GROWN_FROM)
            root = None if may_be_model and "config.json" in names else _checkpoints_root(folder, names)
            if root is None:
                return None
            series = Series(root)
            step = next(series.completed_steps(), None)
            run_id = ((folder / RECORD).read("id") or b"").decode(errors="replace")
        if step is None:
            raise UserError(f"{root.path} has no complete checkpoint yet")
        newest = cls(series.folder_of(step), run=run if root == folder else Path(folder.path))
        ids = {run_id, newest.state.get("run")}
        if len(ids) > 1 and all(ids) and not any(map(is_older_id, ids)):
            raise UserError(
                f"{newest.path} isn't of the run in {folder.path}; name a checkpoint's own folder"
            )
        return newest

    @classmethod
    def newest_in(cls, root: Folder, run: Path) -> "Checkpoint | None":
        """The newest checkpoint that opens, be it a save that a kill kept from getting its name."""
        with storage_errors(f"read {root.path}"):
            names = list(filter(ASIDE_NAME.fullmatch, root.names()))
            names += map(name_of, Series(root).completed_steps())
        for name in names:
            with suppress(DamagedCheckpoint):
                return cls(root / name, run=run)
        return None

    @property
    def run_folder(self) -> Path:
        """Where its run's copies of other models are, as far as can be told."""
        recorded = Path(self.state.get("folder") or self.state.get("config", {}).get("output_dir", ""))
        series = Path(self.folder.inner).parent
        is_inside = self.folder.is_local and series.name == "checkpoints"
        if is_inside and self.state.get("config", {}).get("checkpoint", {}).get("dir"):
            is_inside = (series.parent / "status.json").exists()  # A checkpoint.dir may have that name too.
        return self._run or (series.parent if is_inside else recorded)

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        """The model's tensors, by their names in the model."""
        return {
            key.removeprefix("model/"): self.shapes[key] for key in self.shapes if key.startswith("model/")
        }

    def with_averaged_weights(self) -> "Checkpoint":
        """The same checkpoint, with the moving average in place of the trained weights."""
        tensors, view = self.manifest.tensors, copy.copy(self)
        keys = [key for key in tensors if key.startswith(AVERAGE_PREFIX)]
        if not keys:
            raise UserError(f"{self.path} has no moving average, as its run didn't set optim.average")
        averaged = {f"model/{key.removeprefix(AVERAGE_PREFIX)}": tensors[key] for key in keys}
        view.manifest = replace(self.manifest, tensors=tensors | averaged)
        view.state = self.state | {"weights": "averaged"}
        return view

    def dtype_of(self, key: str) -> torch.dtype:
        return DTYPES[self.manifest.tensors[key].dtype]

    def read(self, key: str) -> torch.Tensor:
        """One whole tensor, in its stored type."""
        tensor = torch.empty(self.shapes[key], dtype=self.dtype_of(key), device="cpu")
        self.fill({key: Shard.whole(tensor)})
        return tensor

    def load_into(self, shards: Mapping[str, Shard], prefix: str) -> None:
        """Fill the shards whose keys start with `prefix`. They must be exactly the stored ones that do."""
        wanted = {key: shard for key, shard in shards.items() if key.startswith(prefix)}
        stored = {key: shape for key, shape in self.shapes.items() if key.startswith(prefix)}
        shapes = {key: tuple(shard.shape) for key, shard in wanted.items()}
        if differences := describe_differences(stored, "the checkpoint", shapes, "the model"):
            raise UserError(f"the checkpoint {self.path} doesn't fit the model:\n{differences}")
        self.fill(wanted)

    def entries(self, prefix: str) -> Mapping[str, Any]:
        """What ranks saved by themselves under keys that start so. A file is read when it is needed."""
        keys = {key.removeprefix(prefix): key for key in self.manifest.entries if key.startswith(prefix)}
        return _Entries(keys, lambda key: self._entries_of(self.manifest.entries[key])[key])

    def _entries_of(self, rank: int) -> dict[str, Any]:
        if rank not in self._entries:
            with self._read_errors():
                self._entries[rank] = json.loads(self._read_file(entry_file(rank)))
        return self._entries[rank]

    def data_position(self) -> Mapping[str, Any] | None:
        shared = (self.state.get("data") or {}).get("position")
        return None if shared is None else ChainMap(shared, self.entries("position/"))  # type: ignore[arg-type]

    def model_files(self) -> dict[str, bytes]:
        """The model's config and tokenizer files, by their names in a Hugging Face folder."""
        prefix = f"{MODEL_FOLDER}/"
        names = [name for name in self.manifest.files if name.startswith(prefix)]
        with self._read_errors():
            return {name.removeprefix(prefix): self._read_file(name) for name in names}

    def model_folder(self) -> Path:
        """A local folder with the model's config and tokenizer."""
        if self.folder.is_local:
            return Path(self.folder.inner, MODEL_FOLDER)
        if self._downloaded is None:
            local = Folder.at(tempfile.mkdtemp(prefix="megatrain-"))
            atexit.register(shutil.rmtree, local.inner, ignore_errors=True)
            for name, data in self.model_files().items():
                local.write(name, [data])
            self._downloaded = Path(local.inner)
        return self._downloaded

    def verify(self, ranks: Ranks | None = None) -> None:
        """Check every file against its checksum. The ranks divide the files, and all raise if one fails."""
        ranks = ranks or Ranks()
        largest_first = sorted(self.manifest.files, key=lambda name: (-self.manifest.files[name].size, name))
        with ranks.patiently(), self._read_errors(), ThreadPoolExecutor(PARALLEL_READS) as pool:
            ours = list(pool.map(self._fault_of, largest_first[ranks.rank :: ranks.size]))
        if faults := [fault for part in ranks.gather(ours) for fault in part if fault]:
            raise DamagedCheckpoint(self.path, listed(faults))

    def fill(self, shards: Mapping[str, Shard]) -> None:
        tensors = self.manifest.tensors
        held = {key: shard.boxes for key, shard in shards.items() if shard.boxes}
        reads = (read for key, boxes in held.items() for read in plan_reads(tensors[key], boxes))
        with self._read_errors():
            if self.folder.is_local:
                for read in reads:
                    read.run(self.folder)
            else:
                with ThreadPoolExecutor(PARALLEL_READS) as pool:
                    list(pool.map(lambda read: read.run(self.folder), reads))

    def _read_errors(self) -> AbstractContextManager[None]:
        return storage_errors(f"read the checkpoint {self.path}")

    def _check_lengths(self) -> None:
        sizes = self.folder.sizes()
        for name, file in self.manifest.files.items():
            if name not in sizes:
                raise DamagedCheckpoint(self.path, f"{name!r} is missing")
            if sizes[name] != file.size:
                raise DamagedCheckpoint(self.path, f"{name!r} has {sizes[name]} bytes instead of {file.size}")

    def _read_file(self, name: str) -> bytes:
        data = self.folder.read(name) or b""
        if hashlib.sha256(data).hexdigest() != self.manifest.files[name].sha256:
            raise DamagedCheckpoint(self.path, f"{name!r} doesn't match its checksum")
        return data

    def _fault_of(self, name: str) -> str | None:
        size, sha256 = self.manifest.files[name]
        try:
            found = sha256_of(self.folder, name, size)
        except FileNotFoundError:
            return f"{name!r} is missing"
        return None if found == sha256 else f"{name!r} doesn't match its checksum"


def describe_differences(
    ours: Mapping[str, tuple[int, ...]], our_name: str, theirs: Mapping[str, tuple[int, ...]], their_name: str
) -> str:
    """The tensors that only one side has or that differ in shape, a line for each kind; empty if none."""
    reshaped = [key for key in ours if key in theirs and ours[key] != theirs[key]]
    kinds = {
        f"only in {our_name}": sorted(ours.keys() - theirs.keys()),
        f"only in {their_name}": sorted(theirs.keys() - ours.keys()),
        f"shapes in {our_name} and {their_name}": [
            f"{key} {list(ours[key])} and {list(theirs[key])}" for key in reshaped
        ],
    }
    return "\n".join(f"  {kind}: {listed(items)}" for kind, items in kinds.items() if items)


def _checkpoints_root(folder: Folder, names: list[str]) -> Folder | None:
    if any(STEP_NAME.fullmatch(name) for name in names):
        return folder
    if "config.yaml" in names:
        config = yaml.load(folder.read("config.yaml") or b"", yaml.CSafeLoader)
        section = config.get("checkpoint") if isinstance(config, dict) else None
        if isinstance(section, dict) and section.get("dir"):
            stated = Folder.at(section["dir"])
            parent, name = os.path.split(stated.inner)
            # One inside the run folder has been moved or copied with it.
            was_inside = parent == Folder.at(config.get("output_dir", "")).inner or not stated.names()
            return folder / name if stated.is_local and name in names and was_inside else stated
    return folder / "checkpoints" if "checkpoints" in names or "status.json" in names else None
