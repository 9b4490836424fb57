"""The rows of a step that a run took, read again from the nearest position that it recorded."""

import os
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from megatrain.building.locations import configured
from megatrain.checkpoint.store import CheckpointStore
from megatrain.config.loading import Settings, build_config
from megatrain.config.schema import Config
from megatrain.config.stages import CUSTOM, STAGES
from megatrain.data.batch import Batch, LoaderPlan
from megatrain.data.catalog import Catalog, Cataloguer
from megatrain.data.revision import as_it_was
from megatrain.data.sources.source import open_sources
from megatrain.distributed.agreement import Ranks
from megatrain.errors import UserError
from megatrain.io.user_code import import_object
from megatrain.learning.documents import DocumentLoss, document_losses, worst_first
from megatrain.learning.step import GlobalBatch
from megatrain.learning.task import Task
from megatrain.monitor.progress import RunLength
from megatrain.monitor.records import POSITIONS, last_record_up_to, read_records
from megatrain.monitor.run_folder import RunFolder
from megatrain.tasks import load_task
from megatrain.tasks.scoring import scored_model
from megatrain.training.intake import batch_digest
from megatrain.training.positions import position_in
from megatrain.training.reporting import SKIPPED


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


def read_step(run: Path, step: int, stage: str | None, changes: Settings) -> PastStep:
    """`changes` say where the data or the model is now. Without any, it enters the run's working folder."""
    folder = RunFolder(str(run.expanduser().absolute()))
    record = _record_before(folder, step)
    launch = last_record_up_to(folder.path / POSITIONS, record["launch"]) or {}
    if "config" not in launch:
        raise UserError(f"{folder.path / POSITIONS} has been edited, and no longer has the run's settings")
    if not stage and launch["stage"] not in STAGES:
        raise UserError("this run trained a task of your own; name it with --stage FILE.py:CLASS")
    stage = stage or launch["stage"]
    task = _task(stage, launch["stage"])
    stage = os.path.abspath(stage) if ".py:" in stage else stage
    config = build_config(launch["config"], changes, {"data": {"queue_size": 1}})
    is_here = not os.path.isabs(config.output_dir) and Path(config.output_dir).resolve() == run.resolve()
    if not (changes or is_here) and os.path.isdir(launch["working_folder"]):
        os.chdir(launch["working_folder"])
    with configured(task.configure_run, config, Ranks()):
        batches = _batches(task, config, Catalog.from_json(launch["catalog"]), record, step)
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


def _record_before(folder: RunFolder, step: int) -> dict[str, Any]:
    status, path = folder.status(), folder.path / POSITIONS
    if not isinstance(status.get("step"), int):
        raise UserError(f"{folder.path} has no status.json; with --step, give a run's output_dir")
    newest = last_record_up_to(path, float("inf")) or {}
    # A run that fails does so in the step after its last.
    last = max(status["step"] + (status.get("status") == "failed"), newest.get("step", 0))
    if not 1 <= step <= last:
        raise UserError(f"--step {step}: the run in {folder.path} has logged steps 1 to {last}")
    if record := last_record_up_to(path, step):
        return record
    first, resume = next(read_records(path), {}).get("step"), folder.config().get("resume")
    if resume in ("auto", "required", "never", None):
        cause = f"an earlier version took that step, or {POSITIONS} was removed"
    else:
        cause = f"it branched from {resume}, so ask the run that saved that"
    known = f"before step {first}" if first else "at any step"
    raise UserError(f"--step {step}: the run in {folder.path} has no record of its data {known}; {cause}")


def _task(stage: str, trained: str) -> Task:
    kind = import_object(stage, "--stage") if trained == CUSTOM.name and ":" in stage else None
    task = kind() if isinstance(kind, type) and issubclass(kind, Task) else load_task(stage)
    if task.describe_stage().name != trained:
        raise UserError(f"--stage {stage}: this run's stage is {trained}")
    return task


def _batches(task: Task, config: Config, catalog: Catalog, record: Settings, step: int) -> list[Batch[Any]]:
    """The step's batches. It has several only where it has a record of its own."""
    now = Cataloguer(config.data, open_sources(config.data, packed=True), catalog.order)
    plan = LoaderPlan(
        config.seed,
        config.train.batch_size_at,
        epochs=RunLength(config.train).whole_epochs,
        first_step=record["step"],
        position=position_in(record),
        catalog=as_it_was(catalog, now),
    )
    with closing(task.open_data_loader(config.data.by_step(record["weight_starts"]), plan)) as loader:
        batches = list(islice(loader, record["batches"]))
        digest = batch_digest(batches[0].indices, map(task.digest_row, batches[0].rows))
        if digest != int(record["batch_hash"], 16):
            raise UserError(
                f"the rows of step {record['step']} are no longer those that the run had. Its data, "
                "data.eval, tokenizer, chat template or task has changed since; restore that"
            )
        for _ in range(step - record["step"]):
            batches = [next(loader)]
    return batches


def weights_for(past: PastStep) -> str:
    """The run's newest checkpoint from before the step, or else its oldest, or else its result."""
    store = CheckpointStore(past.config.checkpoint, str(past.folder.path), Ranks())
    steps = list(store.series.completed_steps())
    if steps:
        return store.path_of(next((each for each in steps if each < past.batch.step), steps[-1]))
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
    data = {"data": {"eval": past.config.data.model_dump(mode="json")["train"]}}
    with scored_model(past.stage, weights, settings | data) as (learner, *_):
        mesh, whole = learner.engine.mesh, past.batch
        share = mesh.data.share_of(len(whole.rows))
        batch = learner.batch_of(whole.rows[share], whole.indices[share], whole.step)
        batch = replace(batch, documents=whole.documents[share])
        parts = mesh.world.gather(document_losses(learner, batch))
    ranked = sorted((DocumentLoss(*each) for part in parts for each in part), key=worst_first)
    return ranked if mesh.world.is_first else None
