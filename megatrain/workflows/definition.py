"""A pipeline's file, as stages with whole settings that say which earlier stages they start from."""

import difflib
import re
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt

from megatrain.config.data import DataConfig
from megatrain.config.loading import Settings, merge, nest, read_mapping, validated, with_bases
from megatrain.config.schema import Config
from megatrain.config.section import Section
from megatrain.config.stages import STAGES
from megatrain.data.tokenizer.sampling import SAMPLE_CHARS
from megatrain.errors import UserError
from megatrain.monitor.run_folder import RunFolder

TOKENIZER = "tokenizer"
_REFERENCE = "stage:"
_REFERENCE_PATTERN = re.compile(rf"{_REFERENCE}([\w-]+)")


class PipelineFile(Section):
    output_dir: str = "runs/pipeline"
    """It gets a run folder for each stage."""
    demo_assets: bool = False
    """First make the demos' data and architecture, in `runs/demo-assets`."""
    shared: dict[str, Any] = Field(default_factory=dict)
    """Settings for every stage that trains a model."""
    stages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    """The stages run in this order."""


def _words(value: object) -> object:
    return shlex.split(value) if isinstance(value, str) else value


class LaunchKeys(Section):
    ranks: PositiveInt | None = None
    """Processes to start on this host; by default one for each GPU in a pipeline, and one in a sweep."""
    launcher: Annotated[list[str], BeforeValidator(_words)] = Field(default_factory=list)
    """A command that starts the ranks instead, up to the place for the module's name."""


class Heading(LaunchKeys):
    """The keys of a stage's entry that are the pipeline's. The others are the stage's own settings."""

    stage: str
    """The stage's kind."""
    name: str | None = None
    """The stage's folder, and what `stage:NAME` refers to; its kind by default."""


class TokenizerSettings(Section):
    data: DataConfig
    """The text, in `data.train`."""
    vocab_size: PositiveInt
    """Pieces in all."""
    model_type: Literal["bpe", "unigram"] = "bpe"
    """SentencePiece's algorithm."""
    sample_chars: PositiveInt = SAMPLE_CHARS
    """The most text to learn from."""
    seed: NonNegativeInt = 0
    """Seeds the sample."""


@dataclass(frozen=True)
class PipelineStage:
    name: str
    kind: str
    folder: Path
    settings: Settings
    """They have `stage:NAME` wherever an earlier stage's result belongs."""
    ranks: int | None = None
    launcher: list[str] = field(default_factory=list)

    @property
    def result(self) -> Path:
        return self.folder / "final" if self.kind == TOKENIZER else self.folder

    @property
    def inputs(self) -> set[str]:
        """The names of the stages that it builds on."""
        names: set[str] = set()
        _map_references(self.settings, names.add)
        return names

    def settings_with(self, results: dict[str, Path]) -> Settings:
        return _map_references(self.settings, lambda name: str(results[name]))


@dataclass(frozen=True)
class Pipeline:
    folder: Path
    stages: list[PipelineStage]
    demo_assets: bool

    @property
    def results(self) -> dict[str, Path]:
        return {stage.name: stage.result for stage in self.stages}


def read_pipeline(path: Path, output_dir: str | None = None) -> Pipeline:
    file = validated(PipelineFile, read_mapping(path))
    folder = RunFolder(output_dir or file.output_dir).path
    shared, stages = with_bases(file.shared, path), list[PipelineStage]()
    if "path" in _section(shared, "model"):
        raise UserError(
            "shared: model.path would start every stage from it; give it to the first stage alone"
        )
    for number, entry in enumerate(file.stages, 1):
        with about(str(entry.get("name") or entry.get("stage") or number)):
            stages.append(_read_stage(entry, shared, path, folder, stages))
    return Pipeline(folder, stages, file.demo_assets)


@contextmanager
def about(name: str, noun: str = "stage") -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{noun} {name}: {error}") from None


def _read_stage(
    entry: Settings, shared: Settings, path: Path, root: Path, earlier: list[PipelineStage]
) -> PipelineStage:
    heading = validated(Heading, {key: entry[key] for key in entry if key in Heading.model_fields})
    kind, name = heading.stage, heading.name or heading.stage
    _check_heading(heading, name, earlier)
    own = {key: entry[key] for key in entry if key not in Heading.model_fields}
    for key in own.keys() - Config.model_fields.keys():
        if nearest := difflib.get_close_matches(str(key), Heading.model_fields, n=1, cutoff=0.8):
            raise UserError(f"unknown key {key}; did you mean {nearest[0]}?")
    if kind == TOKENIZER:
        settings = nest(own)
        if not validated(TokenizerSettings, settings).data.train:
            raise UserError("data.train is not set; give the text to learn the pieces from")
        return PipelineStage(name, kind, root / name, settings)
    # Folders that a stage's own file names are for running it alone.
    if "output_dir" in own | shared:
        raise UserError(
            "output_dir is the pipeline's, with a folder for each stage; set the stage's name instead"
        )
    settings = merge(shared, with_bases(own, path), {"output_dir": str(root / name)})
    if settings.get("resume") in ("never", False):
        raise UserError(
            f"resume: never would start it afresh at every launch; pass --redo {name} once instead"
        )
    settings = _chained(kind, settings, nest(own), earlier)
    stage = PipelineStage(name, kind, root / name, settings, heading.ranks, heading.launcher)
    if unknown := stage.inputs - {each.name for each in earlier}:
        raise UserError(f"{_REFERENCE}{min(unknown)} names no earlier stage")
    return stage


def _check_heading(heading: Heading, name: str, earlier: list[PipelineStage]) -> None:
    if heading.stage not in (TOKENIZER, *STAGES):
        raise UserError(f"unknown kind {heading.stage!r}; the kinds are {TOKENIZER}, {', '.join(STAGES)}")
    if not re.fullmatch(r"\w[\w-]*", name):
        raise UserError("its name is a folder's, so use only letters, digits, - and _")
    if any(stage.name.lower() == name.lower() for stage in earlier):
        raise UserError("an earlier stage has this name; give each its own `name`")
    if heading.stage == TOKENIZER and (heading.ranks or heading.launcher):
        raise UserError("a tokenizer is trained in one process; remove ranks and launcher")


def _chained(kind: str, settings: Settings, own: Settings, earlier: list[PipelineStage]) -> Settings:
    """The settings, with the earlier stages' results wherever the stage's own entry names nothing else."""
    rewards = [stage for stage in earlier if stage.kind == "reward"]
    if kind == "rl" and rewards and not _section(settings, "rl").get("reward"):
        settings = merge(settings, {"rl": {"reward": {"model": _REFERENCE + rewards[-1].name}}})
    before = next((stage for stage in reversed(earlier) if stage.kind != "reward"), None)
    if before and before.kind != TOKENIZER:
        if kind == "distill" and not _section(settings, "distill").get("teacher"):
            settings = merge(settings, {"distill": {"teacher": _REFERENCE + before.name}})
        if not _section(own, "model").get("path"):
            # What a file that the entry extends says about its own starting model doesn't hold for this one.
            return merge(settings, {"model": {"path": _REFERENCE + before.name, "revision": None}})
    if not _section(settings, "model").get("path"):
        raise UserError(
            "model.path is not set, and no earlier stage makes a model; give one, or its architecture"
        )
    if before and before.kind == TOKENIZER and not _section(own, "model").get("tokenizer"):
        # Trained weights mean nothing under another tokenizer.
        fresh = {"from_scratch": True, "overrides": {"vocab_size": before.settings["vocab_size"]}}
        return merge({"model": fresh}, settings, {"model": {"tokenizer": _REFERENCE + before.name}})
    return settings


def _section(settings: Settings, key: str) -> Settings:
    if not isinstance(section := settings.get(key, {}), dict):
        raise UserError(f"{key} holds `key: value` settings (got {section!r})")
    return section


def _map_references(value: Any, replacement: Callable[[str], Any]) -> Any:
    """The value with each `stage:NAME` in it replaced by what the function gives for that name."""
    if isinstance(value, dict):
        return {key: _map_references(inner, replacement) for key, inner in value.items()}
    if isinstance(value, list):
        return [_map_references(inner, replacement) for inner in value]
    match = _REFERENCE_PATTERN.fullmatch(value) if isinstance(value, str) else None
    return replacement(match[1]) if match else value
