"""A pipeline from its checks to its summary."""

import json
import logging
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import yaml

from megatrain.checkpoint.older import adopt_older_run
from megatrain.config.loading import Settings
from megatrain.config.stages import DEMO_ASSETS
from megatrain.data.tokenizer.corpus import read_texts
from megatrain.data.tokenizer.training import train_tokenizer
from megatrain.errors import UserError, without_secrets
from megatrain.io.owned import written_aside
from megatrain.monitor.console import messages_on_terminal
from megatrain.monitor.run_folder import RunFolder
from megatrain.workflows import ledger
from megatrain.workflows.checking import check_pipeline, config_of, rank_count
from megatrain.workflows.definition import TOKENIZER, Pipeline, PipelineStage, TokenizerSettings, about
from megatrain.workflows.demo import make_assets
from megatrain.workflows.launching import Launcher
from megatrain.workflows.summary import summarize

logger = logging.getLogger(__name__)

SETTINGS = "settings.yaml"


def run_pipeline(
    pipeline: Pipeline, launcher: Launcher, redo: Collection[str] = (), only_check: bool = False
) -> None:
    """It returns when every stage has finished, or one has been stopped."""
    if unknown := set(redo) - pipeline.results.keys():
        raise UserError(
            f"--redo: there is no stage {min(unknown)!r}; there are {', '.join(pipeline.results)}"
        )
    with ExitStack() as cleanup:
        cleanup.enter_context(messages_on_terminal(speaks=True))
        if pipeline.demo_assets:
            make_assets(Path(DEMO_ASSETS))
        pending = _pending(pipeline, redo)
        check_pipeline(pipeline, pending)
        if only_check:
            return
        folder = RunFolder(str(pipeline.folder))
        folder.lock()
        cleanup.callback(folder.unlock)
        try:
            ending = _run_stages(pipeline, launcher, redo, pending)
        finally:
            logger.info("\n%s", summarize(pipeline, pending))
        logger.info("%s", ending)


def _pending(pipeline: Pipeline, redo: Collection[str]) -> set[str]:
    pending: set[str] = set()
    for stage in pipeline.stages:
        with about(stage.name):
            is_due = pending & stage.inputs or stage.name in redo
            if is_due or ledger.decide(stage, pipeline).action != "skip":
                pending.add(stage.name)
    return pending


def _run_stages(pipeline: Pipeline, launcher: Launcher, redo: Collection[str], pending: set[str]) -> str:
    """It takes each stage that it brings up to date out of `pending`, and gives the last line to print."""
    # All at the start, so that the request outlives an interruption and needn't be repeated.
    for stage in pipeline.stages:
        if stage.name in redo and stage.folder.exists():
            _set_aside(stage, "--redo names it")
    for number, stage in enumerate(pipeline.stages, 1):
        if launcher.signal:
            return f"Stopped by {launcher.signal} before {stage.name}. Run the pipeline again to go on."
        logger.info("\n== %s (%d of %d)", stage.name, number, len(pipeline.stages))
        with about(stage.name):
            decision = ledger.decide(stage, pipeline)
        if decision.action == "redo":
            _set_aside(stage, decision.reason)
        with about(stage.name):
            if decision.action == "skip":
                logger.info("It has finished already.")
            elif not _run_stage(stage, pipeline, launcher):
                again = "again without --redo" if redo else "again"
                return f"Stopped in {stage.name}. Run the pipeline {again} to resume."
        pending.discard(stage.name)
    return f"Finished. The result is in {pipeline.stages[-1].folder / 'final'}"


def _set_aside(stage: PipelineStage, reason: str) -> None:
    with about(stage.name):
        aside = ledger.set_aside(stage)
    logger.info("The earlier run of %s is now in %s. It starts afresh, as %s", stage.name, aside, reason)


def prepare_folder(stage: PipelineStage, pipeline: Pipeline) -> dict[str, Any]:
    """It writes the settings that `command_of` names, and gives the ledger's record of them."""
    folder = RunFolder(str(stage.folder))
    folder.lock()  # Ranks of a pipeline that was killed may still be saving.
    try:
        adopt_older_run(folder)
        record = ledger.describe(stage, pipeline)  # Now, since a file may be edited while the stage trains.
        if not ledger.is_finished(stage):  # A finished one keeps its record, as the launch may be refused.
            ledger.enter(stage, record)
        settings = stage.settings_with(pipeline.results)
        folder.replace(SETTINGS, yaml.safe_dump(without_secrets(settings), sort_keys=False))
    finally:
        folder.unlock()
    return record


def command_of(stage: PipelineStage, pipeline: Pipeline) -> list[str]:
    secrets = _secret_flags(stage.settings_with(pipeline.results))
    return ["megatrain", stage.kind, f"--config={stage.folder / SETTINGS}", *secrets]


def _run_stage(stage: PipelineStage, pipeline: Pipeline, launcher: Launcher) -> bool:
    record = prepare_folder(stage, pipeline)
    if stage.kind == TOKENIZER:
        settings = TokenizerSettings(**stage.settings_with(pipeline.results))
        _train_tokenizer(settings, RunFolder(str(stage.folder)))
        return True
    ranks = rank_count(stage, config_of(stage, pipeline.results).device)
    status = launcher.run(command_of(stage, pipeline), ranks, stage.launcher)
    has_finished = not status and ledger.is_finished(stage) and not ledger.has_steps_left(stage, pipeline)
    if has_finished or not ledger.is_finished(stage):  # The launch has taken the folder over.
        ledger.enter(stage, record)
    if status and not launcher.signal:
        raise UserError(
            f"it ended with status {status}; fix the cause above and run the pipeline again to resume"
        )
    return has_finished


def _secret_flags(settings: Settings) -> Iterator[str]:
    """The settings that the file holds masked."""
    for section, values in settings.items():
        for key, value in values.items() if isinstance(values, dict) else ():
            if without_secrets({key: value}) != {key: value}:
                yield f"--{section}.{key}={value if isinstance(value, str) else json.dumps(value)}"


def _train_tokenizer(settings: TokenizerSettings, folder: RunFolder) -> None:
    with written_aside(folder.final, replace=True) as aside:
        train_tokenizer(read_texts(settings.data), aside, **settings.model_dump(exclude={"data"}))
    folder.write_status("finished", 0)
    logger.info("Wrote a tokenizer of %d pieces to %s", settings.vocab_size, folder.final)
