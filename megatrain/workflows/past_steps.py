"""The rows of a step that a run took, read again from the nearest position that it recorded."""

import glob
import logging
import os
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from megatrain.building.locations import configured
from megatrain.checkpoint.older import chat_rules_in
from megatrain.checkpoint.reader import Checkpoint
from megatrain.checkpoint.store import CheckpointStore
from megatrain.config.checkpoint import CheckpointConfig
from megatrain.config.data import listed
from megatrain.config.loading import Settings, build_config, merge
from megatrain.config.schema import Config
from megatrain.config.stages import CUSTOM, STAGES
from megatrain.data.batch import Batch, LoaderPlan, Position
from megatrain.data.catalog import Catalog, Cataloguer
from megatrain.data.older import catalog_of_order_1
from megatrain.data.revision import as_it_was
from megatrain.data.sources.source import open_sources
from megatrain.distributed.agreement import Ranks
from megatrain.errors import UserError
from megatrain.io.user_code import import_object
from megatrain.learning.documents import DocumentLoss, document_losses, worst_first
from megatrain.learning.step import GlobalBatch
from megatrain.learning.task import Task
from megatrain.monitor.progress import RunLength
from megatrain.monitor.records import METRICS, POSITIONS, last_record_up_to, read_records
from megatrain.monitor.run_folder import RunFolder
from megatrain.tasks import load_task
from megatrain.tasks.scoring import scored_model
from megatrain.training.intake import batch_digest
from megatrain.training.positions import position_in
from megatrain.training.reporting import SKIPPED

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PastStep:
    folder: RunFolder
    stage: str
    """The stage's name, or `FILE.py:CLASS`."""
    task: Task
    config: Config
    batch: GlobalBatch
    skipped: str | None
    """Why the step made no update."""


@dataclass(frozen=True)
class _Start:
    """A place from which to read on, and what decided the rows there."""

    step: int
    position: Position | None
    weight_starts: dict[str, int]
    stage: str
    settings: Settings
    catalog: Callable[[Config], Catalog]
    checked: Settings
    """The `step` and `batch_hash` of a batch from here on, which show that the rows are still the run's."""
    batches: int = 1
    """Those of this step. Any step with several has a record of its own."""
    working_folder: str | None = None


def read_step(run: Path, step: int, stage: str | None, changes: Settings) -> PastStep:
    """`changes` say where the data or the model is now. It enters the folder that has the run's files."""
    folder = RunFolder(os.path.abspath(run.expanduser()))
    _require_step(folder, step)
    start = _recorded_start(folder, step) or _start_in_checkpoint(folder, step)
    if not stage and start.stage not in STAGES:
        raise UserError("this run trained a task of your own; name it with --stage FILE.py:CLASS")
    stage = stage or start.stage
    task = _task(stage, start.stage)
    stage = os.path.abspath(stage) if ".py:" in stage else stage
    # The folder may have moved, and its checkpoints and copies stand in for a model that is gone.
    here = {"output_dir": str(folder.path), "resume": "auto", "data": {"queue_size": 1}}
    config = build_config(start.settings, changes, here)
    os.chdir(_working_folder(folder.path, start, config, prefers_present=bool(changes)))
    with configured(task.configure_run, config, Ranks()):
        batches = _batches(task, config, start, step)
    size = config.train.batch_size_at(step)
    batch = GlobalBatch(
        step,
        rows=[row for each in batches for row in each.rows],
        indices=[at * size + index for at, each in enumerate(batches) for index in each.indices],
        weight=0,
        micro_batches=0,
        origins=[origin for each in batches for origin in each.origins],
        documents=[spans for each in batches for spans in each.documents],
    )
    skipped = last_record_up_to(folder.path / SKIPPED, step) or {}
    reason = skipped.get("reason") if skipped.get("step") == step else None
    return PastStep(folder, stage, task, config, batch, reason)


def _require_step(folder: RunFolder, step: int) -> None:
    status = folder.status()
    if not isinstance(status.get("step"), int):
        raise UserError(f"{folder.path} has no status.json; with --step, give a run's output_dir")
    newest = last_record_up_to(folder.path / POSITIONS, float("inf")) or {}
    # A run that fails does so in the step after its last.
    last = max(status["step"] + (status.get("status") == "failed"), newest.get("step", 0))
    if not 1 <= step <= last:
        raise UserError(f"--step {step}: the run in {folder.path} has logged steps 1 to {last}")


def _recorded_start(folder: RunFolder, step: int) -> _Start | None:
    record = last_record_up_to(folder.path / POSITIONS, step) or {}
    launch = last_record_up_to(folder.path / POSITIONS, record.get("launch", 0)) or {}
    if "config" not in launch or launch["step"] != record["launch"]:
        return None
    return _Start(
        *(record["step"], position_in(record), record["weight_starts"], launch["stage"], launch["config"]),
        catalog=lambda config: as_it_was(
            Catalog.from_json(launch["catalog"]), _files(config, launch["catalog"])
        ),
        checked=record,
        batches=record["batches"],
        working_folder=launch["working_folder"],
    )


def _start_in_checkpoint(folder: RunFolder, step: int) -> _Start:
    """Earlier versions recorded no positions, so it starts at a checkpoint or where the data does."""
    settings, checkpoint = folder.config(), _checkpoint_near(folder, step)
    state = checkpoint.state if checkpoint else {}
    is_later = state.get("progress", {}).get("step", step) >= step
    unknown = f"--step {step}: the run in {folder.path} has no record of that step's data"
    if is_later and (resume := settings.get("resume")) not in ("auto", "required", "never", None):
        raise UserError(f"{unknown}; it branched from {resume}, so ask the run that saved that")
    logged = (each for each in read_records(folder.path / METRICS) if "batch_hash" in each)
    checked = next((each for each in logged if each["step"] >= step), None)
    if not (checkpoint and checked and "config" in state):
        raise UserError(f"{unknown} in {POSITIONS}, nor a checkpoint and a logged batch_hash to find it by")
    first, stored = (
        1 if is_later else state["progress"]["step"] + 1,
        checkpoint.entries("data/").get("catalog"),
    )
    logger.warning("%s has no position for this step, so the data is read from step %d on.", POSITIONS, first)

    def catalog(config: Config) -> Catalog:
        now = _files(config, stored or {"order": 1})
        if stored:
            return as_it_was(Catalog.from_json(stored), now)
        found = catalog_of_order_1(state["data"]["fingerprint"], now)
        return now.refreshed(found) if found else now.catalog()

    position = None if is_later else dict(checkpoint.data_position() or {}) or None
    then = merge(state["config"], {"chat": chat_rules_in(state["config"].get("chat", {}))})
    return _Start(
        first, position, state["data"].get("weight_starts", {}), state["stage"], then, catalog, checked
    )


def _checkpoint_near(folder: RunFolder, step: int) -> Checkpoint | None:
    """The run's newest checkpoint from before the step, or else its oldest."""
    where = CheckpointConfig(dir=folder.config().get("checkpoint", {}).get("dir"))
    store = CheckpointStore(where, str(folder.path), Ranks())
    steps = list(store.series.completed_steps())
    return store.open(next((each for each in steps if each < step), steps[-1])) if steps else None


def _files(config: Config, catalog: Settings) -> Cataloguer:
    return Cataloguer(config.data, open_sources(config.data, packed=True), catalog["order"])


def _working_folder(run: Path, start: _Start, config: Config, prefers_present: bool) -> str:
    """Where most of the run's relative paths lead somewhere. It may have moved with them, or without."""
    below = Path(start.settings["output_dir"]).parts
    around = str(Path(*run.parts[: -len(below)])) if run.parts[1:][-len(below) :] == below else None
    folders = [each for each in (around, start.working_folder) if each and os.path.isdir(each)]
    folders.insert(0 if prefers_present else len(folders), os.curdir)
    paths = [config.model.path, *(source.path for source in listed(config.data.train))]
    return max(folders, key=lambda at: sum(any(glob.iglob(path, root_dir=at)) for path in paths if path))


def _task(stage: str, trained: str) -> Task:
    kind = import_object(stage, "--stage") if trained == CUSTOM.name and ":" in stage else None
    task = kind() if isinstance(kind, type) and issubclass(kind, Task) else load_task(stage)
    if task.describe_stage().name != trained:
        raise UserError(f"--stage {stage}: this run's stage is {trained}")
    return task


def _batches(task: Task, config: Config, start: _Start, step: int) -> list[Batch[Any]]:
    catalog = start.catalog(config)
    plan = LoaderPlan(
        config.seed,
        config.train.batch_size_at,
        epochs=RunLength(config.train).whole_epochs,
        first_step=start.step,
        position=start.position,
        catalog=catalog,
        order=catalog.order,
    )
    found: list[Batch[Any]] = []
    with closing(task.open_data_loader(config.data.by_step(start.weight_starts), plan)) as loader:
        for at in range(start.step, max(step, start.checked["step"]) + 1):
            batches = list(islice(loader, start.batches if at == start.step else 1))
            found, first = batches if at == step else found, batches[0]
            if at != start.checked["step"]:
                continue
            if batch_digest(first.indices, map(task.digest_row, first.rows)) != int(
                start.checked["batch_hash"], 16
            ):
                raise UserError(
                    f"the rows of step {at} are no longer those that the run had. Its data, "
                    "data.eval, tokenizer, chat template or task has changed since; restore that"
                )
    return found


def weights_for(past: PastStep) -> str:
    """A checkpoint near the step, or else the run's result."""
    if checkpoint := _checkpoint_near(past.folder, past.batch.step):
        return checkpoint.path
    if not past.folder.final.is_dir():
        raise UserError(f"--loss: {past.folder.path} has no checkpoint; name a model with --weights")
    return str(past.folder.final)


def score_step(past: PastStep, weights: str, settings: Settings) -> list[DocumentLoss] | None:
    """Collective. The step's documents, the highest loss first, on the first rank."""
    if not past.task.has_loss_by_row() or past.task.describe_stage() is CUSTOM:
        raise UserError(
            "--loss is for language tasks whose rows have a loss by themselves, unlike prompts to sample from"
        )
    # Scoring wants data, though it reads none here.
    sources = listed(past.config.data.train)
    data = {
        "data": {"eval": [each.model_dump(mode="json", exclude={"weight", "repeat"}) for each in sources]}
    }
    with scored_model(past.stage, weights, settings | data) as (learner, *_):
        mesh, whole = learner.engine.mesh, past.batch
        share = mesh.data.share_of(len(whole.rows))
        batch = learner.batch_of(whole.rows[share], whole.indices[share], whole.step)
        batch = replace(batch, documents=whole.documents[share])
        parts = mesh.world.gather(document_losses(learner, batch))
    ranked = sorted((DocumentLoss(*each) for part in parts for each in part), key=worst_first)
    return ranked if mesh.world.is_first else None
