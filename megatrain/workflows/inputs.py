"""What decides a stage's result: its settings, and the contents of the files that they name."""

import glob
import hashlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from megatrain.checkpoint.manifest import MANIFEST
from megatrain.checkpoint.reader import Checkpoint
from megatrain.config.data import DataConfig, listed
from megatrain.config.loading import Settings, flatten
from megatrain.config.resolve import resolve_config
from megatrain.data.fingerprint import fingerprint
from megatrain.data.loaders import eval_sets
from megatrain.errors import without_secrets
from megatrain.monitor.run_folder import RunFolder
from megatrain.workflows.checking import config_of
from megatrain.workflows.definition import TOKENIZER, PipelineStage, TokenizerSettings

# Settings that start so say where and how a stage runs, and what it records. Any other decides its model.
_NO_BEARING = (
    *("output_dir", "log.", "checkpoint.", "eval.", "new_data", "train.stop_after", "train.time_limit"),
    *("device", "engine", "ds_config", "fsdp.", "parallel", "distributed.", "compile", "kernels"),
    *("train.micro_batch_", "model.activation_checkpointing", "model.fast_path"),
    *("model.trust_remote_code", "model.allow_pickle", "data.max_bad_rows"),
    *("data.workers", "data.processes", "data.queue_size"),
    *("rl.sampler", "rl.max_sequences", "rl.server", "rl.log_completions"),
)
_MODEL_FILES = (".json", ".safetensors", ".bin", ".model", ".jinja", ".txt", ".py")
_BLOCK_BYTES, _MOST_BLOCKS = 1 << 20, 64


def deciding(settings: Settings) -> dict[str, Any]:
    """The settings that bear on the model, by dotted key."""
    flat = without_secrets(flatten(settings))
    if flat.get("resume") in ("auto", "required", True):
        del flat["resume"]
    return {key: value for key, value in flat.items() if not key.startswith(_NO_BEARING)}


def contents_of(stage: PipelineStage, results: dict[str, Path]) -> dict[str, Any]:
    """A description of each input, by the setting that names it. One that has been deleted is left out."""
    if stage.kind == TOKENIZER:
        return _data({"data.train": TokenizerSettings(**stage.settings_with(results)).data})
    config = config_of(stage, results)
    sets = {f"data.eval.{name}".rstrip("."): data for name, data in eval_sets(config.data).items()}
    models = {
        "model.path": config.model.path,
        "model.tokenizer": config.model.tokenizer,
        "chat.template": config.chat.template,
        "distill.teacher": config.distill.teacher,
        "rl.ppo.value_model": config.rl.ppo.value_model,
        "resume": None if config.resume in ("auto", "required") else config.resume,
        **{f"rl.reward {number}": each.model for number, each in enumerate(config.rl.reward, 1)},
    }
    code = [*(each.function for each in config.rl.reward), *config.rl.tools, config.rl.environment]
    paths = models | {str(reference): _file_of(reference) for reference in code if reference}
    found = {key: digests for key, path in paths.items() if path and (digests := dict(_digests(path)))}
    # A ds_config can set the rate, the batch size and more.
    plain = resolve_config(stage.kind, stage.settings_with(results) | {"engine": "fsdp", "ds_config": None})
    given, usual = (deciding(each.model_dump(mode="json")) for each in (config, plain))
    implied = {key: value for key, value in given.items() if value != usual.get(key)}
    return found | _data(sets | {"data.train": config.data}) | {"ds_config": implied}


def _data(sets: dict[str, DataConfig]) -> dict[str, Any]:
    def exists(path: str) -> bool:
        local = os.path.expanduser(path)
        return "://" in path or os.path.exists(local) or any(glob.iglob(local, recursive=True))

    there = {key: data for key, data in sets.items() if any(exists(each.path) for each in listed(data.train))}
    return {key: fingerprint(data) for key, data in there.items()}


def _file_of(reference: str) -> str | None:
    """The file behind `FILE.py:NAME` or `MODULE:NAME`. A built-in reward has none."""
    source = reference.rpartition(":")[0]
    if not source or source.endswith(".py") or "/" in source:
        return source
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # As importing it does.
    with suppress(ImportError, ValueError):
        return spec.origin if (spec := importlib.util.find_spec(source)) else None
    return None


def _digests(location: str) -> Iterator[tuple[str, str]]:
    """By file name. A hub id, a URL and the text of a template have none."""
    path = Path(os.path.expanduser(location))
    if os.path.isfile(path):
        yield path.name, _digest(path)
    elif os.path.isdir(path):
        run = RunFolder(str(path))
        if run.status().get("status") == "finished" and run.final.is_dir():
            files = list(run.final.iterdir())
        elif checkpoint := Checkpoint.find(path):
            files = [Path(checkpoint.path, MANIFEST)]
        else:
            files = list(path.iterdir())
        yield from (
            (each.name, _digest(each)) for each in files if each.suffix in _MODEL_FILES and each.is_file()
        )


def _digest(path: Path) -> str:
    """A large file, which holds weights, is read in evenly spaced blocks."""
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for start in range(0, size, max(_BLOCK_BYTES, size // _MOST_BLOCKS)):
            file.seek(start)
            digest.update(file.read(_BLOCK_BYTES))
    return digest.hexdigest()[:16]
