"""Reading PyTorch's distributed checkpoints, and the layouts in which accelerate saves FSDP runs."""

import math
import re
from collections import Counter
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any

import torch

from megatrain.checkpoint.importing.foreign import (
    MOMENTS,
    ForeignCheckpoint,
    Readers,
    load_pickle,
    load_tensor,
    load_torch_file,
)
from megatrain.errors import UserError

# The weights and the optimizer state in each layout: plain, accelerate's sharded and accelerate's full.
_LAYOUTS = (
    (".metadata", None),
    ("pytorch_model_fsdp_0/.metadata", "optimizer_0/.metadata"),
    ("pytorch_model_fsdp.bin", "optimizer.bin"),
)
_OPTIMIZER_STATE = re.compile(r"(?:.*?\.)??state\.(.+)\.(exp_avg|exp_avg_sq|step)")


def read_fsdp(source: Path, is_weight: Callable[[str], bool]) -> ForeignCheckpoint | None:
    for model_file, optimizer_file in _LAYOUTS:
        if (source / model_file).is_file():
            tensors = _read(source / model_file)
            if optimizer_file and (source / optimizer_file).is_file():
                optimizer = _read(source / optimizer_file)
                tensors |= {key: optimizer[key] for key in optimizer if _OPTIMIZER_STATE.fullmatch(key)}
            return _sort_out(tensors, is_weight)
    return None


def _sort_out(tensors: Readers, is_weight: Callable[[str], bool]) -> ForeignCheckpoint:
    state: dict[str, Readers] = {key: {} for key in (*MOMENTS, "step")}
    others: Readers = {}
    for key, read in tensors.items():
        if match := _OPTIMIZER_STATE.fullmatch(key):
            state[match[2]][match[1]] = read
        else:
            others[key] = read
    prefix = _weights_prefix(others, is_weight)
    weights = {key.removeprefix(prefix): read for key, read in others.items() if key.startswith(prefix)}
    found = ForeignCheckpoint("PyTorch FSDP", weights, is_mixed=not prefix)
    if all(state.values()):
        found.moments = {key: state[key] for key in MOMENTS}
        found.optimizer_step = max(int(read()) for read in state["step"].values())
    return found


def _weights_prefix(keys: Collection[str], is_weight: Callable[[str], bool]) -> str:
    """Trainers nest the weights as they please: under `model.`, `app.model.` or nothing."""
    votes: Counter[str] = Counter()
    for key in keys:
        starts = [0, *(dot.end() for dot in re.finditer(r"\.", key))]
        votes.update(key[:start] for start in starts if is_weight(key[start:]))
    best = [prefix for prefix, count in votes.items() if count == max(votes.values())]
    named_model = [prefix for prefix in best if prefix.split(".")[-2:] == ["model", ""]]
    if len(best) > 1 and len(named_model) != 1:
        raise UserError(
            f"the checkpoint holds several models, under {sorted(best)}; save the one to import alone"
        )
    return next(iter(named_model or best), "")


def _read(path: Path) -> Readers:
    if path.name != ".metadata":
        return _flatten(load_torch_file(path), "")
    metadata = load_pickle(path)
    chunks: dict[str, list[tuple[Any, Any]]] = {}
    for index, place in metadata.storage_data.items():
        chunks.setdefault(index.fqn, []).append((getattr(index, "offset", None), place))
    shapes = {
        key: entry.size for key, entry in metadata.state_dict_metadata.items() if hasattr(entry, "size")
    }
    return {
        key: partial(_assemble, path.parent, key, shape, chunks.get(key, [])) for key, shape in shapes.items()
    }


def _flatten(value: Any, prefix: str) -> Readers:
    if isinstance(value, torch.Tensor):
        return {prefix.removesuffix("."): value.detach}
    items = value.items() if isinstance(value, dict) else ()
    return {key: read for name, inner in items for key, read in _flatten(inner, f"{prefix}{name}.").items()}


def _assemble(folder: Path, key: str, shape: torch.Size, chunks: list[tuple[Any, Any]]) -> torch.Tensor:
    whole, filled = None, 0
    for offsets, place in chunks:
        if getattr(place, "transform_descriptors", None):
            raise UserError(f"{folder} was saved with compression or another extension; save it without")
        shard = load_tensor(folder / Path(place.relative_path).name, place.offset, place.length)
        whole = shard.new_empty(shape) if whole is None else whole
        whole[tuple(slice(at, at + size) for at, size in zip(offsets or (), shard.shape, strict=True))] = (
            shard
        )
        filled += shard.numel()
    if whole is None or filled < math.prod(shape):
        raise UserError(f"{folder} holds only part of {key!r}; copy every host's files into it")
    return whole
