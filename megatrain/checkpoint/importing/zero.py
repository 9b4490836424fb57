"""Reading the files of DeepSpeed's `save_checkpoint` under ZeRO 1, 2 and 3, without DeepSpeed."""

import math
import re
from functools import partial
from pathlib import Path
from typing import Any

import torch

from megatrain.checkpoint.importing.foreign import MOMENTS, ForeignCheckpoint, Readers, load_torch_file
from megatrain.errors import UserError

# Flat tensors, by rank and then by parameter group.
Partitions = list[list[torch.Tensor]]


def find_zero_folder(source: Path) -> Path | None:
    """The folder of the ranks' files: `source`, the one that its `latest` names, or its only one."""
    if any(source.glob("*_model_states.pt")):
        return source
    folders = sorted({path.parent for path in source.glob("*/*_model_states.pt")})
    latest = source / "latest"
    if folders and latest.is_file() and (named := source / latest.read_text().strip()) in folders:
        return named
    if len(folders) > 1:
        raise UserError(f"{source} holds several DeepSpeed checkpoints; name one, such as {folders[-1]}")
    return folders[0] if folders else None


def read_zero(folder: Path) -> ForeignCheckpoint:
    models, ranks = _load_ranks(folder)
    is_stage_3 = "fp32_flat_groups" in ranks[0]
    groups = models[0]["param_shapes"]
    if is_stage_3:
        masters = [rank["fp32_flat_groups"] for rank in ranks]
        cut = partial(_cut_each_parameter, groups)
    else:
        masters = [rank["single_partition_of_fp32_groups"] for rank in ranks]
        cut = partial(_cut_each_group, groups, ranks[0].get("param_alignment_paddings"))
    weights = {**_untrained(models, is_stage_3), **cut(masters)}
    found = ForeignCheckpoint("DeepSpeed ZeRO", weights, step=models[0].get("global_steps"))
    states = [_group_states(rank, len(groups)) for rank in ranks]
    if all(moment in state for rank in states for state in rank for moment in MOMENTS):
        found.moments = {key: cut([[state[key] for state in rank] for rank in states]) for key in MOMENTS}
        found.optimizer_step = _optimizer_step(ranks[0], states[0][0], found.step or 0)
    return found


def _load_ranks(folder: Path) -> tuple[list[Any], list[Any]]:
    names = [path.name for path in folder.iterdir()]
    if any(re.search(r"mp_rank_(?!00_)|^layer_|expert_|^expp_", name) for name in names):
        raise UserError(
            f"{folder} was saved with tensor, pipeline or expert parallelism; only ZeRO is imported"
        )
    ranks = [load_torch_file(path)["optimizer_state_dict"] for path in _by_rank(folder, "*_optim_states.pt")]
    if not ranks:
        raise UserError(f"{folder} has no *_optim_states.pt, the files in which ZeRO keeps the fp32 weights")
    counts = ranks[0]["partition_count"]
    expected = max(counts) if isinstance(counts, list) else counts
    if len(ranks) != expected:
        raise UserError(
            f"{folder} was saved by {expected} ranks but has the *_optim_states.pt of {len(ranks)}; "
            "copy every host's files into it"
        )
    return [load_torch_file(path) for path in _by_rank(folder, "*_model_states.pt")], ranks


def _by_rank(folder: Path, pattern: str) -> list[Path]:
    return sorted(folder.glob(pattern), key=lambda path: [int(n) for n in re.findall(r"\d+", path.name)])


def _optimizer_of(rank: dict[str, Any]) -> Any:
    return rank.get("base_optimizer_state") or rank.get("optimizer_state_dict") or {}


def _group_states(rank: dict[str, Any], group_count: int) -> list[dict[str, Any]]:
    optimizer = _optimizer_of(rank)
    # An elastic checkpoint lists the groups' states; the others hold the optimizer's `state_dict()`.
    states = dict(enumerate(optimizer)) if isinstance(optimizer, list) else optimizer.get("state", {})
    return [states.get(index, {}) for index in range(group_count)]


def _optimizer_step(rank: dict[str, Any], state: dict[str, Any], otherwise: int) -> int:
    optimizer = _optimizer_of(rank)
    group = optimizer["param_groups"][0] if isinstance(optimizer, dict) else {}
    return int(state.get("step", group.get("step", rank.get("base_optimizer_state_step", otherwise))))


def _cut_each_group(groups: list[dict[str, Any]], paddings: Any, partitions: Partitions) -> Readers:
    """Stages 1 and 2 join a group's parameters, and give each rank one stretch of the whole."""
    readers: Readers = {}
    for index, shapes in enumerate(groups):
        stretches, start = [rank[index] for rank in partitions], 0
        for position, (name, shape) in enumerate(shapes.items()):
            shards, at = [], start
            for stretch in stretches:
                shards.append(stretch[max(at, 0) : max(at + math.prod(shape), 0)])
                at -= len(stretch)
            readers[name] = partial(_join, name, [shard for shard in shards if len(shard)], shape)
            start += math.prod(shape) + (paddings[index][position] if paddings else 0)
    return readers


def _cut_each_parameter(groups: list[dict[str, Any]], partitions: Partitions) -> Readers:
    """Stage 3 gives each rank an equal shard of every parameter, and joins a group's shards."""
    readers: Readers = {}
    for index, shapes in enumerate(groups):
        start = 0
        for name, shape in shapes.items():
            length = -(-math.prod(shape) // len(partitions))
            shards = [rank[index][start : start + length] for rank in partitions]
            readers[name] = partial(_join, name, shards, shape)
            start += length
        if any(len(rank[index]) != start for rank in partitions):
            raise UserError(
                "the ZeRO-3 files don't hold equal shards of each parameter; are they of one save?"
            )
    return readers


def _untrained(models: list[Any], is_stage_3: bool) -> Readers:
    """Buffers and frozen parameters, which the optimizer doesn't hold."""
    first, module = models[0], models[0]["module"]
    if not is_stage_3:
        # The module has 16-bit copies of the trained weights too, some under a second, tied name.
        trained = {module[name].data_ptr() for shapes in first["param_shapes"] for name in shapes}
        tensors = {name: value for name, value in module.items() if isinstance(value, torch.Tensor)}
        return {name: tensor.detach for name, tensor in tensors.items() if tensor.data_ptr() not in trained}
    readers: Readers = {name: module[name].detach for name in first["buffer_names"] if name in module}
    for name, shape in (first.get("frozen_param_shapes") or {}).items():
        readers[name] = partial(
            _join, name, [model["frozen_param_fragments"][name] for model in models], shape
        )
    return readers


def _join(name: str, shards: list[torch.Tensor], shape: tuple[int, ...]) -> torch.Tensor:
    flat = torch.cat([shard.detach().flatten() for shard in shards] or [torch.empty(0)])
    if len(flat) < math.prod(shape):
        raise UserError(f"the ZeRO files hold only part of {name!r}; copy every host's files into one folder")
    return flat[: math.prod(shape)].view(shape)
