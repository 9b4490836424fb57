"""The mean of several checkpoints' weights."""

import json
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer

from megatrain.checkpoint.carried import SOURCE_PREFIX, table_file
from megatrain.checkpoint.reader import Checkpoint, describe_differences
from megatrain.checkpoint.weights import ModelWeights
from megatrain.checkpoint.writer import write_checkpoint
from megatrain.config.loading import differences, flatten
from megatrain.errors import UserError, in_lines
from megatrain.models.hf.architecture import is_incidental_key

# A resume compares these keys of a model's config, but they don't change what its weights mean.
_MAY_DIFFER = ("max_position_embeddings", "initializer_range")


def average_checkpoints(
    checkpoints: Sequence[Checkpoint], out: Path, trust_remote_code: bool = False, allow_pickle: bool = False
) -> None:
    """Write a checkpoint of the mean weights. All that has no mean comes from the one of the highest step."""
    ordered = sorted(checkpoints, key=_step_of)
    newest = ordered[-1]
    # Adapters are merged first: the mean of their factors doesn't give the mean of their products.
    models = [ModelWeights.of(checkpoint, trust_remote_code, allow_pickle) for checkpoint in ordered]
    for checkpoint, model in zip(ordered[:-1], models, strict=False):
        if unlike := _differences(model, checkpoint.path, models[-1], newest.path):
            raise UserError(f"{checkpoint.path} and {newest.path} are too unlike to be averaged:{unlike}")
        if _base_of(checkpoint) != _base_of(newest):
            raise UserError(f"{checkpoint.path} and {newest.path} aren't adapters of the same base model")
    state = _place_in_the_run(newest) | {"averaged": [each.path for each in ordered]}
    entries = {key: value for key, value in newest.entries("").items() if not key.startswith("random/")}
    write_checkpoint(out, _means(models), state, models[-1].files | table_file(models[-1].table), entries)


def _place_in_the_run(checkpoint: Checkpoint) -> dict[str, Any]:
    """The counters, the schedule and the place in the data, from which a run goes on."""
    saved = checkpoint.state
    kept = {key: saved[key] for key in ("progress", "schedule", "guard", "data", "moe") if key in saved}
    # A chat template may print the run's date, and the rows must stay the same.
    date = (saved.get("config") or saved).get("chat", {}).get("date")
    return {"progress": {"step": 0}, "chat": {"date": date}} | kept


def _step_of(checkpoint: Checkpoint) -> int:
    return checkpoint.state.get("progress", {}).get("step", 0)


def _base_of(checkpoint: Checkpoint) -> str | None:
    return (checkpoint.state.get("base") or {}).get("fingerprint")


def _differences(one: ModelWeights, one_path: str, other: ModelWeights, other_path: str) -> str:
    if shapes := describe_differences(one.shapes, one_path, other.shapes, other_path):
        return f"\n{shapes}"
    if changed := differences(_config_of(one), _config_of(other)):
        return in_lines(changed.values())
    tokens = [_vocabulary_of(each) for each in (one, other)]
    return " their tokenizers differ" if all(tokens) and tokens[0] != tokens[1] else ""


def _config_of(weights: ModelWeights) -> dict[str, Any]:
    text = weights.model.config.to_json_string(use_diff=False) if weights.model else None
    config = flatten(json.loads(text or weights.files.get("config.json", "{}")))
    return {key: config[key] for key in config if not (is_incidental_key(key) or key.endswith(_MAY_DIFFER))}


def _vocabulary_of(weights: ModelWeights) -> dict[str, int]:
    text = weights.files.get("tokenizer.json")
    return Tokenizer.from_buffer(text).get_vocab() if text else {}


def _means(models: list[ModelWeights]) -> Iterator[tuple[str, torch.Tensor]]:
    newest = models[-1]
    for name in newest.shapes:
        yield f"model/{name}", _mean([partial(model.read, name) for model in models])
    for key in (route.keys[0] for route in newest.routes if not route.names):
        yield SOURCE_PREFIX + key, _mean([each.originals[key] for each in models if key in each.originals])


def _mean(reads: list[Callable[[], torch.Tensor]]) -> torch.Tensor:
    """The mean is in fp32, but a tensor that is the same in all checkpoints keeps its type."""
    newest = reads[-1]()
    if not newest.is_floating_point():
        return newest
    total = newest.to(torch.float64, copy=True)
    for read in reads[:-1]:
        total += read()
    mean = total.div_(len(reads))
    return newest if torch.equal(mean, newest.double()) else mean.float()
