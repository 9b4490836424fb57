"""A sweep's file, as one run for each point of its grid."""

import hashlib
import json
import math
import random
import re
from dataclasses import dataclass
from itertools import combinations, product
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt

from megatrain.config.data import listed
from megatrain.config.durations import TokenCount
from megatrain.config.loading import (
    Settings,
    build_config,
    flatten,
    merge,
    nest,
    read_mapping,
    validated,
    with_bases,
)
from megatrain.config.schema import Config
from megatrain.config.section import Section
from megatrain.config.stages import STAGES
from megatrain.errors import UserError, without_secrets
from megatrain.monitor.run_folder import RunFolder
from megatrain.workflows import ledger
from megatrain.workflows.checking import config_of
from megatrain.workflows.definition import LaunchKeys, Pipeline, PipelineStage, about
from megatrain.workflows.inputs import deciding

MOST_RUNS = 10_000
_DIGITS = 10


class Target(Section):
    parameters: Annotated[TokenCount, Field(gt=0, lt=10**18)]
    tokens: Annotated[TokenCount, Field(gt=0, lt=10**18)]


class RandomMixes(Section):
    random_mixes: Annotated[PositiveInt, Field(le=MOST_RUNS)]
    """How many mixes of the sources in `data.train` to draw."""
    concentration: Annotated[float, Field(ge=0.1, le=1000)] = 1.0
    """The Dirichlet distribution's parameter: 1 makes all mixes equally likely, and more makes even ones."""
    seed: NonNegativeInt = 0


class SweepFile(LaunchKeys):
    output_dir: str = "runs/sweep"
    stage: str
    demo_assets: bool = False
    extends: str | list[str] | None = None
    shared: dict[str, Any] = Field(default_factory=dict)
    grid: Annotated[dict[str, Any], Field(min_length=1)]
    at_once: PositiveInt | None = None
    """The most runs at a time; by default as many as have GPUs or cores of their own."""
    predict: Annotated[list[Target], BeforeValidator(lambda v: [v] if isinstance(v, dict) else v)] = Field(
        default_factory=list
    )


@dataclass(frozen=True)
class Run:
    stage: PipelineStage
    config: Config
    point: dict[str, Any]
    """What the grid sets, by dotted key and without secrets."""

    @property
    def name(self) -> str:
        return self.stage.name

    @property
    def alone(self) -> Pipeline:
        """The run as the ledger knows it."""
        return Pipeline(self.stage.folder.parent, [self.stage], demo_assets=False)


@dataclass(frozen=True)
class Sweep:
    folder: Path
    runs: list[Run]
    file: SweepFile


def read_sweep(path: Path, output_dir: str | None = None) -> Sweep:
    file = validated(SweepFile, read_mapping(path))
    if file.stage not in STAGES:
        raise UserError(f"stage: unknown stage {file.stage!r}; the stages are {', '.join(STAGES)}")
    folder = RunFolder(output_dir or file.output_dir).path
    shared = merge(with_bases({"extends": file.extends}, path), with_bases(file.shared, path))
    axes = {name: _points(name, values, shared) for name, values in file.grid.items()}
    _check_axes(axes, file.shared)
    if (count := math.prod(map(len, axes.values()))) > MOST_RUNS:
        raise UserError(f"grid: it has {count:,} points, and a sweep takes at most {MOST_RUNS:,}")
    earlier = {each.parent.name[-_DIGITS:]: each.parent.name for each in folder.glob(f"*/{ledger.RECORD}")}
    usual, runs = deciding(file.stage, {"data": {"train": "-"}}), dict[str, Run]()
    for choices in product(*axes.values()):
        written = merge(*choices)
        # As JSON, since the starts of a source's weights are both numbers and text.
        point = json.loads(json.dumps(without_secrets(flatten(written)), default=str))
        with about(describe(point), "point"):
            launch = {key: written.pop(key, getattr(file, key)) for key in LaunchKeys.model_fields}
            settings = merge(shared, with_bases(written, path))
            digest = _digest(deciding(file.stage, settings), usual, point)
            if digest in runs:
                raise UserError("the grid has this run twice; remove one")
            name = f"{_slug(point)}_{digest}"
            name = name if (folder / name).exists() else earlier.get(digest, name)
            stage = _stage(file.stage, folder / name, settings, validated(LaunchKeys, launch))
            runs[digest] = Run(stage, config_of(stage, {}), point)
    return Sweep(folder, list(runs.values()), file)


def describe(point: dict[str, Any]) -> str:
    return ", ".join(f"{key}={as_text(value)}" for key, value in point.items()) or "the shared settings"


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _points(name: str, values: Any, shared: Settings) -> list[Settings]:
    """An axis is a key with its values, or a name of the user's with points that are settings."""
    if isinstance(values, dict) and "random_mixes" in values:
        with about(name, "axis"):
            return _random_mixes(validated(RandomMixes, values), shared)
    if not (isinstance(values, list) and values):
        raise UserError(
            f"grid: {name} needs a list of one or more values, as in `optim.lr: [0.001, 0.002]`, "
            f"or `{{random_mixes: N}}` (got {values!r})"
        )
    if "." not in name and all(isinstance(each, dict) for each in values):
        points = [nest(each) for each in values]
        if name not in Config.model_fields or any(name in point for point in points):
            return points
        return [{name: point} for point in points]
    return [nest({name: each}) for each in values]


def _random_mixes(axis: RandomMixes, shared: Settings) -> list[Settings]:
    """A larger number of mixes starts with the same ones."""
    sources = listed(build_config({"data": shared.get("data", {})}).data.train)
    if len(sources) < 2:
        raise UserError("random_mixes needs two or more sources in the shared data.train")
    generator, entries = (
        random.Random(axis.seed),
        [each.model_dump(exclude_defaults=True) for each in sources],
    )
    mixes: dict[tuple[float, ...], None] = {}
    for _ in range(axis.random_mixes):
        drawn = [generator.gammavariate(axis.concentration, 1) for _ in sources]
        # No weight is 0, which would take the source out of the held-out set too.
        mixes[tuple(max(1e-4, round(each / sum(drawn), 4)) for each in drawn)] = None
    return [
        {"data": {"train": [entry | {"weight": weight} for entry, weight in zip(entries, mix, strict=True)]}}
        for mix in mixes
    ]


def _check_axes(axes: dict[str, list[Settings]], shared: Settings) -> None:
    keys = {name: {key for point in points for key in flatten(point)} for name, points in axes.items()}
    if any("output_dir" in each for each in (shared, *keys.values())):
        raise UserError(
            "output_dir is the sweep's, with a folder for each run; set it at the top of the file"
        )
    for first, second in combinations(keys, 2):
        if both := (keys[first] & keys[second]) - {"extends"}:
            raise UserError(f"grid: the axes {first} and {second} both set {min(both)}; leave it to one")
    if sum("extends" in each for each in keys.values()) > 1:
        raise UserError("grid: only one axis can have `extends`")


def _digest(bearing: dict[str, Any], usual: dict[str, Any], point: dict[str, Any]) -> str:
    """A run is known by its settings, wherever the file has them. New keys' defaults don't count."""
    own = {key: value for key, value in bearing.items() if key not in usual or value != usual[key]}
    own |= {key: value for key, value in point.items() if key not in bearing}
    return hashlib.sha256(json.dumps(own, sort_keys=True, default=str).encode()).hexdigest()[:_DIGITS]


def _slug(point: dict[str, Any]) -> str:
    words = [
        f"{key.rpartition('.')[2]}={as_text(value).rstrip('/').rpartition('/')[2]}"
        for key, value in point.items()
        if not isinstance(value, list)
    ]
    return re.sub(r"[^\w.=-]+", "_", "_".join(words), flags=re.ASCII)[:80].strip("_.-") or "run"


def _stage(kind: str, folder: Path, settings: Settings, launch: LaunchKeys) -> PipelineStage:
    config, own = build_config(settings), {"output_dir": str(folder)}
    if not config.model.path:
        raise UserError("model.path is not set; give a model, or its architecture")
    if config.resume in ("never", "required"):
        raise UserError(f"resume: {config.resume} can't hold for every launch of a sweep; remove it")
    if config.checkpoint.dir:
        own["checkpoint.dir"] = f"{config.checkpoint.dir.rstrip('/')}/{folder.name}"
    ranks, parallel = launch.ranks or (None if launch.launcher else 1), config.parallel
    needed = math.lcm(parallel.ranks_per_row, parallel.expert * parallel.pipeline)
    if ranks and not launch.launcher and ranks % needed:
        raise UserError(f"parallel: these degrees take a multiple of {needed} ranks; set `ranks: {needed}`")
    stage = PipelineStage(folder.name, kind, folder, merge(settings, nest(own)), ranks, launch.launcher)
    if stage.inputs:
        raise UserError(f"stage:{min(stage.inputs)} is for pipelines; give that stage's folder")
    return stage
