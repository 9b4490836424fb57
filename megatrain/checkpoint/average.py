"""The weighted mean of several checkpoints or Hugging Face models."""

import json
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tokenizers import Tokenizer

from megatrain.checkpoint.carried import SOURCE_PREFIX, table_file
from megatrain.checkpoint.reader import Checkpoint, describe_differences
from megatrain.checkpoint.weights import ModelWeights
from megatrain.checkpoint.writer import write_checkpoint
from megatrain.config.loading import differences, flatten
from megatrain.errors import UserError, in_lines
from megatrain.models.hf.architecture import is_incidental_key
from megatrain.models.hf.mtp import prediction_layers

# A resume compares these keys of a model's config, but they don't change what its weights mean.
_MAY_DIFFER = (
    *("max_position_embeddings", "initializer_range"),
    *("num_mtp_layers", "num_nextn_predict_layers", "mtp_num_hidden_layers", "mtp_layer_types"),
)


class ModelFolder(NamedTuple):
    """A Hugging Face folder among the inputs."""

    path: str
    weights: ModelWeights


def average_checkpoints(
    inputs: Sequence[Checkpoint | ModelFolder],
    out: Path,
    trust_remote_code: bool = False,
    allow_pickle: bool = False,
    weights: Sequence[float] | None = None,
) -> None:
    """Write a checkpoint of the weighted mean. What has no mean comes from the input of the highest step."""
    pairs = sorted(
        zip(inputs, weights or [1.0] * len(inputs), strict=True), key=lambda pair: _step_of(pair[0])
    )
    ordered, shares = [each for each, _ in pairs], [share for _, share in pairs]
    newest = ordered[-1]
    # Adapters are merged first: the mean of their factors doesn't give the mean of their products.
    models = [
        each.weights
        if isinstance(each, ModelFolder)
        else ModelWeights.of(each, trust_remote_code, allow_pickle)
        for each in ordered
    ]
    count = max(len(prediction_layers(each.model)) for each in models)
    models = [each.with_prediction_layers(count) for each in models]
    for each, model in zip(ordered[:-1], models, strict=False):
        if unlike := _differences(model, each.path, models[-1], newest.path):
            raise UserError(f"{each.path} and {newest.path} are too unlike to be averaged:{unlike}")
    saved, entries = (newest.state, newest.entries("")) if isinstance(newest, Checkpoint) else ({}, {})
    state = _place_in_the_run(saved) | {"averaged": [each.path for each in ordered], "shares": shares}
    entries = {key: value for key, value in entries.items() if not key.startswith("random/")}
    files = models[-1].files | table_file(models[-1].table)
    write_checkpoint(out, _means(models, shares), state, files, entries)


def _place_in_the_run(saved: dict[str, Any]) -> dict[str, Any]:
    """The counters, the schedule and the place in the data, from which a run goes on."""
    kept = {key: saved[key] for key in ("progress", "schedule", "guard", "data", "moe") if key in saved}
    # A chat template may print the run's date, and the rows must stay the same.
    date = (saved.get("config") or saved).get("chat", {}).get("date")
    return {"progress": {"step": 0}, "chat": {"date": date}} | kept


def _step_of(each: Checkpoint | ModelFolder) -> int:
    return each.state.get("progress", {}).get("step", 0) if isinstance(each, Checkpoint) else -1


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


def _means(models: list[ModelWeights], shares: list[float]) -> Iterator[tuple[str, torch.Tensor]]:
    newest, pairs = models[-1], list(zip(models, shares, strict=True))
    for name in newest.shapes:
        yield f"model/{name}", _mean([(partial(model.read, name), share) for model, share in pairs])
    for key in (route.keys[0] for route in newest.routes if not route.names):
        terms = [(model.originals[key], share) for model, share in pairs if key in model.originals]
        yield SOURCE_PREFIX + key, _mean(terms)


def _mean(terms: list[tuple[Callable[[], torch.Tensor], float]]) -> torch.Tensor:
    """The mean is in fp32, but a tensor that is the same in all inputs keeps its type."""
    newest = terms[-1][0]()
    if not newest.is_floating_point():
        return newest
    total, is_same = newest.double() * terms[-1][1], True
    for read, share in terms[:-1]:
        total.add_(other := read(), alpha=share)
        is_same = is_same and torch.equal(other.double(), newest.double())
    return newest if is_same else total.div_(sum(share for _, share in terms)).float()
