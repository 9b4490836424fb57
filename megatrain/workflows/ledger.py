"""What each stage's folder was made from, and so what is left to do."""

import json
import secrets
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any, Literal

from megatrain.config.loading import differences, flatten
from megatrain.errors import UserError
from megatrain.monitor.run_folder import RunFolder
from megatrain.workflows.definition import Pipeline, PipelineStage

RECORD = "stage.json"
_LENGTHS = {"train.max_steps", "train.epochs", "train.max_tokens"}


@dataclass(frozen=True)
class Decision:
    action: Literal["skip", "run", "redo"]
    """`run` starts or resumes; `redo` starts afresh, as what the stage started from has changed."""
    ignored: list[str] = field(default_factory=list)
    """Changes to a finished stage's settings, which have no effect on its result."""


def decide(stage: PipelineStage, pipeline: Pipeline) -> Decision:
    """From what is on disk now, so it holds once the stages before have finished."""
    record, folder = _record(stage), RunFolder(str(stage.folder))
    if not folder.status():
        return Decision("run")
    if record and (record["kind"], record["inputs"]) != (stage.kind, _inputs(stage, pipeline)):
        return Decision("redo")
    if not is_finished(stage):
        return Decision("run")
    changed = differences(record["settings"], _settings(stage)) if record else {}
    if _LENGTHS & changed.keys():
        return Decision("run")
    return Decision("skip", ignored=list(changed.values()))


def is_finished(stage: PipelineStage) -> bool:
    folder = RunFolder(str(stage.folder))
    return folder.status().get("status") == "finished" and folder.final.exists()


def enter(stage: PipelineStage, pipeline: Pipeline) -> None:
    """Before a launch, which may fail, so a finished stage keeps its recorded settings until `confirm`."""
    if not is_finished(stage):
        confirm(stage, pipeline)


def confirm(stage: PipelineStage, pipeline: Pipeline) -> None:
    record = {
        "id": _record(stage).get("id") or secrets.token_hex(8),
        "kind": stage.kind,
        "inputs": _inputs(stage, pipeline),
        "settings": _settings(stage),
    }
    RunFolder(str(stage.folder)).replace(RECORD, json.dumps(record, indent=2) + "\n")


def set_aside(stage: PipelineStage) -> Path:
    """The whole folder in one move, so that no interruption leaves it half new."""
    folder = RunFolder(str(stage.folder))
    elsewhere = flatten(folder.config()).get("checkpoint.dir")
    if elsewhere and flatten(stage.settings).get("checkpoint.dir") == _recorded_checkpoint_dir(stage):
        raise UserError(f"it must start afresh, but checkpoint.dir holds its earlier run; change {elsewhere}")
    places = (stage.folder.parent / "earlier.runs" / f"{stage.name}_{number}" for number in count(1))
    aside = next(place for place in places if not place.exists())
    folder.lock()
    try:
        aside.parent.mkdir(exist_ok=True)
        stage.folder.rename(aside)
    except OSError as error:
        raise UserError(f"can't move {stage.folder} to {aside}: {error.strerror}") from None
    finally:
        folder.unlock()
    return aside


def _recorded_checkpoint_dir(stage: PipelineStage) -> Any:
    return flatten(_record(stage).get("settings", stage.settings)).get("checkpoint.dir")


def _inputs(stage: PipelineStage, pipeline: Pipeline) -> dict[str, list[Any]]:
    """A result is known by its run and its step, as a run can be redone or extended."""
    return {
        each.name: [_record(each).get("id"), RunFolder(str(each.folder)).status().get("step")]
        for each in pipeline.stages
        if each.name in stage.inputs
    }


def _settings(stage: PipelineStage) -> dict[str, Any]:
    settings = {key: value for key, value in stage.settings.items() if key != "output_dir"}
    return dict(json.loads(json.dumps(settings, default=str)))


def _record(stage: PipelineStage) -> dict[str, Any]:
    with suppress(OSError, ValueError, KeyError, TypeError):
        record = json.loads((stage.folder / RECORD).read_bytes())
        return {key: record[key] for key in ("id", "kind", "inputs", "settings")}
    return {}
