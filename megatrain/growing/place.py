"""A run's place in the data and the schedule, kept beside the model that was grown from it.

It is a checkpoint without tensors. A run that resumes from it starts as any other from `model.path`.
"""

import os
import shlex
from pathlib import Path
from typing import Any

import yaml

from megatrain.building.source import ModelSource
from megatrain.checkpoint.manifest import GROWN_FROM
from megatrain.checkpoint.reader import Checkpoint
from megatrain.checkpoint.writer import write_checkpoint
from megatrain.config.schema import TrainConfig
from megatrain.io.storage import Folder
from megatrain.models.hf.weight_files import find_weight_files, fingerprint_weights
from megatrain.monitor.progress import Clock, RunLength

_SETTINGS = "config.yaml"


def place_of(source: ModelSource) -> Checkpoint | None:
    """The source's checkpoint, or the place that an earlier growth left in its folder."""
    earlier = Path(source.place, GROWN_FROM)
    checkpoint = source.checkpoint or (Checkpoint.find(earlier) if earlier.is_dir() else None)
    return checkpoint if checkpoint and "schedule" in checkpoint.state else None


def write_place(checkpoint: Checkpoint, folder: Path, out: Path) -> str:
    """It writes into `folder`, which holds the grown model and will be `out`, and says how to go on."""
    saved = checkpoint.state
    settings = saved.get("config") or saved.get("settings")
    kept = ("progress", "schedule", "guard", "data", "stage")
    state: dict[str, Any] = {key: saved[key] for key in kept if key in saved}
    state["chat"] = (settings or saved).get("chat")
    state["grown"] = fingerprint_weights(find_weight_files(str(folder), None))
    state["settings"] = settings and _onward(settings, saved.get("moe", {}).get("rule"), out)
    entries = {key: value for key, value in checkpoint.entries("").items() if not key.startswith("random/")}
    write_checkpoint(folder / GROWN_FROM, [], state, {}, entries)
    step, path = saved["progress"]["step"], shlex.quote(str(out))
    if not settings:
        return f"To go on from step {step}, run with a new output_dir and --model.path {path} --resume {path}"
    text = yaml.safe_dump(state["settings"], sort_keys=False, allow_unicode=True)
    Folder.at(folder / GROWN_FROM).write(_SETTINGS, [text.encode()])
    command = shlex.join(["megatrain", saved["stage"], "--config", str(out / GROWN_FROM / _SETTINGS)])
    return f"To go on from step {step} with the run's next batch{_if_ended(settings, saved)}:\n  {command}"


def _onward(settings: dict[str, Any], balancing: str | None, out: Path) -> dict[str, Any]:
    """The run's settings, without those that made its model or that name its own folders."""
    folder = os.path.abspath(out)
    made = ("overrides", "from_scratch", "tokenizer", "revision", "resize_embeddings")
    model = {key: value for key, value in settings["model"].items() if key not in made}
    changes = {
        "output_dir": f"{folder}-run",
        "resume": folder,
        "model": model | {"path": folder},
        "train": settings["train"] | {"stop_after": None},
        "checkpoint": settings["checkpoint"] | {"dir": None},
    }
    if balancing:  # A start from trained weights might choose another rule.
        changes["moe"] = settings["moe"] | {"balance": balancing}
    return settings | changes


def _if_ended(settings: dict[str, Any], saved: dict[str, Any]) -> str:
    progress = saved["progress"]
    length = RunLength(TrainConfig.model_construct(**settings["train"]))
    if length.share(Clock(progress["step"], progress["tokens"], progress["consumed"])) < 1:
        return ""
    keys = {"steps": "max_steps", "tokens": "max_tokens", "epochs": "epochs"}
    return f", add a larger {' and '.join(f'--train.{keys[unit]}' for unit in length.limits)} to"
