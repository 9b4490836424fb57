"""The mean of several checkpoints' weights."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from megatrain.checkpoint.reader import Checkpoint, describe_differences
from megatrain.checkpoint.weights import ModelWeights
from megatrain.checkpoint.writer import write_checkpoint
from megatrain.errors import UserError


def average_checkpoints(
    checkpoints: Sequence[Checkpoint], out: Path, trust_remote_code: bool = False, allow_pickle: bool = False
) -> None:
    """Write a checkpoint of the mean weights. All that has no mean comes from the one of the highest step."""
    ordered = sorted(checkpoints, key=_step_of)
    newest = ordered[-1]
    for other in ordered[:-1]:
        _check_alike(other, newest)
    # Adapters are merged first: the mean of their factors doesn't give the mean of their products.
    models = [ModelWeights.of(checkpoint, trust_remote_code, allow_pickle) for checkpoint in ordered]
    state = _place_in_the_run(newest) | {"averaged": [each.path for each in ordered]}
    entries = {key: value for key, value in newest.entries("").items() if not key.startswith("random/")}
    write_checkpoint(out, _means(models), state, models[-1].files, entries)


def _place_in_the_run(checkpoint: Checkpoint) -> dict[str, Any]:
    """The counters, the schedule and the place in the data, from which a run goes on."""
    saved = checkpoint.state
    kept = {key: saved[key] for key in ("progress", "schedule", "guard", "data", "moe") if key in saved}
    # A chat template may print the run's date, and the rows must stay the same.
    date = (saved.get("config") or saved).get("chat", {}).get("date")
    return {"progress": {"step": 0}, "chat": {"date": date}} | kept


def _step_of(checkpoint: Checkpoint) -> int:
    return checkpoint.state.get("progress", {}).get("step", 0)


def _check_alike(one: Checkpoint, other: Checkpoint) -> None:
    if differences := describe_differences(one.weight_shapes(), one.path, other.weight_shapes(), other.path):
        raise UserError(f"only checkpoints of one architecture can be averaged:\n{differences}")
    bases = [(checkpoint.state.get("base") or {}).get("fingerprint") for checkpoint in (one, other)]
    if bases[0] != bases[1]:
        raise UserError(f"the adapters in {one.path} and {other.path} were trained on different base models")


def _means(models: list[ModelWeights]) -> Iterator[tuple[str, torch.Tensor]]:
    *earlier, newest = (iter(model.read(model.shapes)) for model in models)
    for name, tensor in newest:
        total = tensor.to(torch.float64, copy=True)
        for stream in earlier:
            other_name, other = next(stream)
            if other_name != name:
                raise UserError(f"the checkpoints' base models are stored differently, from {name} on")
            total += other
        yield f"model/{name}", total.div_(len(models)).float() if tensor.is_floating_point() else tensor
