"""Finding the mistakes in every stage before the first one starts.

A model that doesn't exist yet is stood in for by a folder with the config and tokenizer that it will have.
"""

import copy
import logging
import shutil
import tempfile
import time
from collections.abc import Collection
from contextlib import closing
from itertools import count, islice
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from megatrain.building.start import StartingModel
from megatrain.config.data import DataConfig
from megatrain.config.resolve import resolve_config
from megatrain.config.schema import Config
from megatrain.data.batch import LoaderPlan
from megatrain.data.loaders import eval_sets
from megatrain.data.tokenizer.corpus import read_texts
from megatrain.data.tokenizer.loading import tokenizer_files
from megatrain.data.tokenizer.training import train_tokenizer
from megatrain.distributed.agreement import Ranks
from megatrain.errors import UserError
from megatrain.models.hf.architecture import is_classifier
from megatrain.monitor.run_folder import RunFolder
from megatrain.running.run import check_data
from megatrain.tasks import load_task
from megatrain.training.benchmarks import load_suite
from megatrain.training.best import Best
from megatrain.training.intake import BadRowBook
from megatrain.workflows.definition import TOKENIZER, Pipeline, PipelineStage, TokenizerSettings, about

logger = logging.getLogger(__name__)

READING_S = 10.0
"""Each set of data is read for so long, as there is no time to read a whole corpus beforehand."""
_TEXTS_TO_TRY = 1000


def rank_count(stage: PipelineStage, device: str) -> int:
    gpus = 0 if device == "cpu" else torch.cuda.device_count()
    ranks = stage.ranks or gpus or 1
    if not stage.launcher and (gpus or device == "cuda") and ranks > gpus:
        raise UserError(f"ranks: {ranks} need a GPU each, and PyTorch sees {gpus}; lower it, or set launcher")
    return ranks


def config_of(stage: PipelineStage, results: dict[str, Path]) -> Config:
    settings = stage.settings_with(results)
    return resolve_config(stage.kind, settings, ranks=rank_count(stage, settings.get("device", "auto")))


def check_pipeline(pipeline: Pipeline, pending: Collection[str]) -> None:
    """Settings first, for all stages, since those are quick to check."""
    results, configs = pipeline.results, {}
    for stage in pipeline.stages:
        with about(stage.name):
            if stage.kind != TOKENIZER and stage.name in pending:
                configs[stage.name] = config_of(stage, results)
            check_launch(stage, configs)
    with tempfile.TemporaryDirectory() as scratch:
        is_bytewise = False
        for stage in pipeline.stages:
            if stage.name in pending:
                stand_in = Path(scratch, stage.name)
                with about(stage.name):
                    if stage.kind == TOKENIZER:
                        _check_tokenizer(stage, stand_in)
                        is_bytewise = True
                    else:
                        check_training(stage, config_of(stage, results), stand_in, is_bytewise)
                results[stage.name] = stand_in


def check_launch(stage: PipelineStage, configs: dict[str, Config]) -> None:
    if stage.launcher and not shutil.which(stage.launcher[0]):
        raise UserError(f"launcher: there is no command {stage.launcher[0]!r}")
    places = [config.checkpoint.dir for config in configs.values() if config.checkpoint.dir]
    if len(set(places)) < len(places):
        raise UserError("checkpoint.dir is an earlier stage's too; give each stage its own")


def _check_tokenizer(stage: PipelineStage, stand_in: Path) -> None:
    if not any(list(islice(read_texts(TokenizerSettings(**stage.settings).data), _TEXTS_TO_TRY))):
        raise UserError("data.train has no text to train the tokenizer on")
    # Bytes and little else: it has the real one's special tokens and template, but makes longer rows.
    train_tokenizer(["a b"], stand_in, vocab_size=264)
    logger.info("Checked %s", stage.name)


def check_training(
    stage: PipelineStage,
    config: Config,
    stand_in: Path,
    is_bytewise: bool = False,
    seconds: float = READING_S,
) -> None:
    check_data(config)
    task = load_task(stage.kind)
    task.configure_run(config)
    if is_classifier(task.start.architecture) and not task.scalar_head:
        raise UserError("model.path names a reward model, which writes no text; name the stage before it")
    has_begun = config.resume != "auto" or RunFolder(config.output_dir).has_run()
    # A stand-in's ids aren't those that the real tokenizer will give.
    if not (has_begun or Path(config.model.tokenizer or "").parent == stand_in.parent):
        task.check_start(resumed=None)
        task.model()  # It refuses a name in `lora.targets` that adapts nothing.
    Best(config, Ranks(), load_suite(task, config).higher_is_better if config.eval.benchmarks else {})
    bad_rows = BadRowBook(config.data.max_bad_rows, None)
    sets = {"data.train": (config.data, config.train.max_steps)}
    for name, data in eval_sets(config.data).items():
        sets[f"data.eval.{name}".rstrip(".")] = (data, config.eval.max_batches)
    rows = 0
    for key, (data, batches) in sets.items():
        read, weight, has_ended = _read(task, data, config, batches, bad_rows, seconds)
        if has_ended and not weight and not is_bytewise:
            raise UserError(f"{key}: no row has a target; check the data and data.seq_len")
        rows += read
    _write_stand_in(task.start, stand_in, is_reward_model=task.scalar_head)
    logger.info("Checked %s, with %s rows of its data", stage.name, f"{rows:,}")


def _write_stand_in(model: StartingModel, stand_in: Path, is_reward_model: bool) -> None:
    architecture = copy.deepcopy(model.architecture)
    if is_reward_model:
        architecture.architectures, architecture.num_labels = ["StandInForSequenceClassification"], 1
    architecture.save_pretrained(stand_in)
    save_file({}, stand_in / "model.safetensors")  # The checks ask for weights, and read none.
    files = tokenizer_files(model.tokenizer, architecture.model_type) | model.processor_files
    for name, content in files.items():
        (stand_in / name).parent.mkdir(exist_ok=True)
        (stand_in / name).write_bytes(content)


def _read(
    task: Any, data: DataConfig, config: Config, batches: int | None, bad_rows: BadRowBook, seconds: float
) -> tuple[int, int, bool]:
    """The rows read, their weight, and whether they are all that the stage will meet."""
    deadline, rows, weight = time.monotonic() + seconds, 0, 0
    with closing(
        task.open_data_loader(data, LoaderPlan(config.seed, config.train.batch_size_at, epochs=1))
    ) as loader:
        for step in islice(count(1), batches):
            batch = next(loader)
            bad_rows.enter(step, [(row.origin, row.cause) for row in batch.bad_rows])
            rows += len(batch.rows)
            weight += sum(task.measure_row(row).weight for row in batch.rows)
            if batch.last or time.monotonic() > deadline:
                return rows, weight, batch.last
    return rows, weight, True
