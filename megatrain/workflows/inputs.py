"""What decides a stage's result: its settings, and the contents of the files that they name."""

import glob
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megatrain.checkpoint.manifest import MANIFEST
from megatrain.checkpoint.reader import Checkpoint
from megatrain.config.data import DataConfig, listed
from megatrain.config.loading import Settings, flatten, validated
from megatrain.config.resolve import resolve_config
from megatrain.config.section import Section
from megatrain.data.fingerprint import fingerprint
from megatrain.data.loaders import eval_sets
from megatrain.errors import without_secrets
from megatrain.io.user_code import import_source
from megatrain.monitor.run_folder import RunFolder
from megatrain.workflows.checking import config_of
from megatrain.workflows.definition import TOKENIZER, PipelineStage, TokenizerSettings

# Settings that start so say where and how a stage runs, and what it records. Any other decides its model.
_NO_BEARING = (
    *("output_dir", "log.", "checkpoint.", "eval.", "new_data", "train.stop_after", "train.time_limit"),
    *("device", "engine", "ds_config", "fsdp.", "parallel", "distributed.", "compile", "kernels"),
    *("train.micro_batch_", "model.activation_checkpointing", "model.fast_path"),
    *("model.trust_remote_code", "model.allow_pickle", "data.max_bad_rows", "data.max_left_out"),
    *("data.workers", "data.processes", "data.queue_size"),
    *("rl.sampler", "rl.max_sequences", "rl.server", "rl.log_completions"),
)
_MODEL_FILES = (".json", ".safetensors", ".bin", ".model", ".jinja", ".txt", ".py")
_BLOCK_BYTES, _MOST_BLOCKS = 1 << 20, 64


def deciding(kind: str, settings: Settings) -> dict[str, Any]:
    """The settings that bear on the model, with their defaults and without a ds_config's, by dotted key."""
    if kind == TOKENIZER:
        return _bearing(validated(TokenizerSettings, settings))
    return _bearing(resolve_config(kind, settings | {"engine": "fsdp", "ds_config": None}))


def _bearing(config: Section) -> dict[str, Any]:
    flat = without_secrets(flatten(config.model_dump(mode="json")))
    if flat.get("resume") == "required":
        flat["resume"] = "auto"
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
    modules = {name: import_source(name, "rl") for name in code if name and ":" in name}  # Not built-in ones.
    paths = models | {name: getattr(module, "__file__", None) for name, module in modules.items()}
    found = {key: digests for key, path in paths.items() if path and (digests := dict(_digests(path)))}
    # A ds_config can set the rate, the batch size and more.
    usual = deciding(stage.kind, stage.settings_with(results))
    implied = {key: value for key, value in _bearing(config).items() if value != usual.get(key)}
    return found | _data(sets | {"data.train": config.data}) | {"ds_config": implied}


def _data(sets: dict[str, DataConfig]) -> dict[str, Any]:
    def exists(path: str) -> bool:
        local = os.path.expanduser(path)
        return "://" in path or os.path.exists(local) or any(glob.iglob(local, recursive=True))

    there = {key: data for key, data in sets.items() if any(exists(each.path) for each in listed(data.train))}
    return {key: fingerprint(data) for key, data in there.items()}


def _digests(location: str) -> Iterator[tuple[str, str]]:
    """Each file's name and digest. A hub id, a URL and the text of a template have none."""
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
