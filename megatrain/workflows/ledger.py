"""What each stage's folder was made from, and so what is left to do."""

import json
import secrets
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from megatrain.checkpoint.reader import Checkpoint
from megatrain.config.loading import differences, flatten
from megatrain.errors import UserError, in_lines, without_secrets
from megatrain.io.owned import move, unused_path
from megatrain.monitor.progress import Clock, RunLength
from megatrain.monitor.run_folder import RunFolder
from megatrain.workflows.checking import config_of
from megatrain.workflows.definition import TOKENIZER, Pipeline, PipelineStage
from megatrain.workflows.inputs import contents_of, deciding

RECORD = "stage.json"


@dataclass(frozen=True)
class Decision:
    action: Literal["skip", "run", "redo"]
    """`run` starts, resumes or extends the stage; `redo` starts it afresh."""
    reason: str = ""
    """Why what is in the folder no longer holds, if it doesn't."""


def decide(stage: PipelineStage, pipeline: Pipeline) -> Decision:
    """It goes by what is on disk now, so it holds once the stages before have finished."""
    old, folder = record_of(stage), RunFolder(str(stage.folder))
    if not old:
        return Decision("redo", "no pipeline made its run") if is_finished(stage) else Decision("run")
    if not (folder.status() or folder.final.exists()):
        return Decision("run")
    if (old["kind"], old["inputs"]) != (stage.kind, _inputs(stage, pipeline)):
        return Decision("redo", "what it started from has changed")
    new = describe(stage, pipeline)
    before, after = (deciding(stage.kind, each["settings"]) for each in (old, new))
    changes = differences(before, after, exact=True)
    changes |= differences(old.get("contents", new["contents"]), new["contents"])
    if changes:
        reason = f"its inputs have changed:{in_lines(changes.values())}"
        return Decision("run" if has_steps_left(stage, pipeline) else "redo", reason)
    # An older record lacks the contents. A launch compares the data with the checkpoint's instead.
    is_unchecked = "contents" not in old and "data.train" in new["contents"] and _progress(stage, pipeline)
    return Decision("run" if is_unchecked or not is_finished(stage) else "skip")


def has_steps_left(stage: PipelineStage, pipeline: Pipeline) -> bool:
    if progress := _progress(stage, pipeline):
        return RunLength(config_of(stage, pipeline.results).train).share(progress) < 1
    return not (stage.folder / "final").exists()


def _progress(stage: PipelineStage, pipeline: Pipeline) -> Clock | None:
    """How far the stage's last checkpoint has come."""
    with suppress(UserError):
        if stage.kind != TOKENIZER:
            place = config_of(stage, pipeline.results).checkpoint.dir or stage.folder
            saved = Checkpoint.open(place).state["progress"]
            return Clock(saved["step"], saved["tokens"], saved["consumed"])
    return None


def is_finished(stage: PipelineStage) -> bool:
    folder = RunFolder(str(stage.folder))
    return folder.status().get("status") == "finished" and folder.final.exists()


def describe(stage: PipelineStage, pipeline: Pipeline) -> dict[str, Any]:
    """The record of a result made now. Of an input that has been deleted, it keeps the last description."""
    old = record_of(stage)
    record = {
        "id": old.get("id") or secrets.token_hex(8),
        "kind": stage.kind,
        "inputs": _inputs(stage, pipeline),
        "settings": without_secrets(
            {key: each for key, each in stage.settings.items() if key != "output_dir"}
        ),
        "contents": old.get("contents", {}) | contents_of(stage, pipeline.results),
    }
    return dict(json.loads(json.dumps(record, default=str)))


def enter(stage: PipelineStage, record: dict[str, Any]) -> None:
    RunFolder(str(stage.folder)).replace(RECORD, json.dumps(record, indent=2) + "\n")


def set_aside(stage: PipelineStage) -> Path:
    """The whole folder in one move, so that no interruption leaves it half new."""
    folder = RunFolder(str(stage.folder))
    elsewhere = flatten(folder.config()).get("checkpoint.dir")
    if elsewhere and flatten(stage.settings).get("checkpoint.dir") == _recorded_checkpoint_dir(stage):
        raise UserError(f"it must start afresh, but checkpoint.dir holds its earlier run; change {elsewhere}")
    aside = unused_path(stage.folder.parent / "earlier.runs", f"{stage.name}_{{}}")
    folder.lock()
    try:
        move(stage.folder, aside)
    except OSError as error:
        raise UserError(f"can't move {stage.folder} to {aside}: {error.strerror}") from None
    finally:
        folder.unlock()
    return aside


def _recorded_checkpoint_dir(stage: PipelineStage) -> Any:
    return flatten(record_of(stage).get("settings", stage.settings)).get("checkpoint.dir")


def _inputs(stage: PipelineStage, pipeline: Pipeline) -> dict[str, list[Any]]:
    """A result is known by its run and its step, as a run can be redone or extended."""
    return {
        each.name: [record_of(each).get("id"), RunFolder(str(each.folder)).status().get("step")]
        for each in pipeline.stages
        if each.name in stage.inputs
    }


def record_of(stage: PipelineStage) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError):
        record = json.loads((stage.folder / RECORD).read_bytes())
        if {"id", "kind", "inputs", "settings"} <= set(record):
            return dict(record)
    return {}
