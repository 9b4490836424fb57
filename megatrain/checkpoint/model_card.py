"""A model card from a checkpoint and the runs before it. Only what is known to be public goes into it."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import try_to_load_from_cache

from megatrain.checkpoint.reader import Checkpoint
from megatrain.config.data import DataConfig, SourceConfig, listed
from megatrain.config.loading import flatten
from megatrain.config.schema import Config
from megatrain.data.sources.hub import dataset_name
from megatrain.errors import UserError
from megatrain.monitor.records import METRICS, is_number, read_records

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_SECTIONS = ("train", "optim", "lora", "dpo", "rl", "distill", "model.quantize", "images.tower")
_ALWAYS = ("train.batch_size", "data.seq_len", "optim.name", "optim.lr", "optim.schedule", "seed")
# The settings that take one of our own words. Any other text is the user's, and may be a path or a secret.
_WORDS = (
    *("optim.name", "optim.schedule", "optim.warmup", "optim.decay", "optim.average"),
    *("dpo.loss", "rl.algorithm", "rl.average", "distill.divergence", "model.quantize", "images.tower"),
)
_SCORES = ("eval_", "benchmark/")
_MOST_STAGES = 32


@dataclass(frozen=True)
class _Stage:
    state: dict[str, Any]
    scores: dict[str, float]

    @property
    def config(self) -> dict[str, Any]:
        return self.state.get("config") or {}

    @property
    def start(self) -> str:
        return self.config.get("model", {}).get("path") or ""

    @property
    def sources(self) -> list[SourceConfig]:
        return listed(DataConfig(train=self.config.get("data", {}).get("train")).train)


def model_card(checkpoint: Checkpoint, name: str, is_adapter: bool) -> str:
    stages = list(_stages(checkpoint))[::-1]
    first = stages[0]
    from_scratch = first.config.get("model", {}).get("from_scratch")
    base = first.start if is_hub_model(first.start) and not from_scratch else None
    datasets = [each for stage in stages for source in stage.sources if (each := _hub_dataset(source))]
    header = {
        "library_name": "peft" if is_adapter else "transformers" if checkpoint.model_files() else None,
        "base_model": base,
        "datasets": list(dict.fromkeys(datasets)),
        "tags": ["megatrain"],
    }
    lines = ["---", yaml.safe_dump({key: value for key, value in header.items() if value}) + "---", ""]
    lines += [f"# {name}", "", f"Trained with megatrain{f', from `{base}`' if base else ''}."]
    for number, stage in enumerate(stages, 1):
        heading = f"## Stage {number}: {_plain(stage.state.get('stage', 'imported'))}"
        lines += ["", heading, "", *_table(stage)]
    return "\n".join(lines) + "\n"


def is_hub_model(path: str) -> bool:
    """`runs/sft` reads like a hub id too, so only one that this machine has downloaded counts."""
    is_id = _HUB_ID.fullmatch(path) and not Path(path).exists()
    with suppress(ValueError):
        return bool(is_id) and isinstance(try_to_load_from_cache(path, "config.json"), str)
    return False


def _stages(checkpoint: Checkpoint) -> Iterator[_Stage]:
    """The stages from the last back to the first whose run is still where it was."""
    seen: set[str] = set()
    found: Checkpoint | None = checkpoint
    while found and found.path not in seen and len(seen) < _MOST_STAGES:
        seen.add(found.path)
        yield (stage := _Stage(found.state, _scores(found)))
        start, found = Path(stage.start).expanduser(), None
        if stage.start and start.is_dir():
            with suppress(UserError):
                found = Checkpoint.find(start.parent if start.name == "final" else start)


def _scores(checkpoint: Checkpoint) -> dict[str, float]:
    """The scores of the checkpoint's own step."""
    step, loss = checkpoint.state.get("progress", {}).get("step"), checkpoint.state.get("eval_loss")
    scores: dict[str, Any] = {"eval_loss": loss} if is_number(loss) else {}
    for record in read_records(Path(checkpoint.path).parent.parent / METRICS):
        if record["step"] == step:
            scores |= {
                key: each for key, each in record.items() if key.startswith(_SCORES) and is_number(each)
            }
    if checkpoint.state.get("weights") == "averaged":
        scores = {key: each for key, each in scores.items() if key.endswith("_averaged")}
    # A set's name may be a file's.
    return {key: each for key, each in scores.items() if "/" not in key or key.startswith("benchmark/")}


def _table(stage: _Stage) -> Iterator[str]:
    progress, layout = stage.state.get("progress", {}), stage.state.get("layout") or {}
    rows = {
        "Data": ", ".join(dict.fromkeys(map(_source_text, stage.sources))),
        "Steps": f"{progress.get('step', 0):,}",
        "Tokens": progress.get("tokens") and f"{progress['tokens']:,}",
        "Precision": layout.get("precision"),
        **{f"`{key}`": value for key, value in _settings(stage.config)},
        **{f"**{_plain(key)}**": f"{value:.5g}" for key, value in stage.scores.items()},
    }
    yield "| | |\n|---|---|"
    yield from (f"| {name} | {value} |" for name, value in rows.items() if value)


def _settings(config: dict[str, Any]) -> Iterator[tuple[str, str]]:
    defaults = flatten(Config().model_dump(mode="json"))
    for key, value in flatten(config).items():
        is_wanted = key in _ALWAYS or (key.startswith(_SECTIONS) and defaults.get(key, value) != value)
        if is_wanted and key in _WORDS:
            yield key, _plain(value)
        elif key == "distill.teacher" and is_hub_model(value or ""):
            yield key, f"`{value}`"
        elif is_wanted and all(map(is_number, value if isinstance(value, list) else [value])):
            yield key, json.dumps(value)


def _hub_dataset(source: SourceConfig) -> str | None:
    name = dataset_name(source.path)
    return name if name and _HUB_ID.fullmatch(name) and not Path(name).exists() else None


def _source_text(source: SourceConfig) -> str:
    if dataset := _hub_dataset(source):
        return f"`{dataset}`"
    return _plain(source.name) if source.name else "unpublished data"


def _plain(text: object) -> str:
    """The text with nothing left that Markdown or HTML would act on."""
    return re.sub(r"[^\w ./%,-]", "_", str(text))
