"""`parallel: auto`, and `train.micro_batch_size: auto` on a GPU."""

import logging
import math
import os
from functools import partial
from typing import Any

import torch

from megatrain.building.build import language_spec
from megatrain.building.setup import Setup
from megatrain.config.schema import Config, ParallelConfig
from megatrain.distributed.mesh import Mesh, join_mesh
from megatrain.engines.precision import Precision, has_bf16, resolve_precision
from megatrain.errors import UserError
from megatrain.learning.language_task import LanguageTask
from megatrain.learning.learner import AUTO_TOKENS, is_automatic
from megatrain.parallel.splitting import split_model
from megatrain.planning.hardware import Hardware, shown_size

logger = logging.getLogger(__name__)

_FEWEST_TOKENS = 256


def with_planned_splits(task: LanguageTask, config: Config) -> Config:
    """Collective. The first rank picks degrees for the smallest device, until the model passes the check."""
    mesh = join_mesh(config.device, config.distributed.timeout.amount)
    if mesh.world.size == 1:
        return config.model_copy(update={"parallel": ParallelConfig()})
    precision = resolve_precision(
        config.precision, mesh.device, all(mesh.world.gather(has_bf16(mesh.device)))
    )
    memory = min(mesh.world.gather(_device_memory(mesh)))
    per_host = math.gcd(*mesh.world.gather(mesh.local_size))
    hardware = Hardware(mesh.world.size, memory, per_host, mesh.device.type)
    refused: list[tuple[str, ...]] = []
    while True:
        picked = mesh.world.on_rank_zero(partial(_pick_splits, task, config, hardware, precision, refused))
        split = config.model_copy(update={"parallel": ParallelConfig(**picked)})
        if not split.parallel.axes or _passes_check(task, split, mesh, precision):
            return split
        refused.append(split.parallel.axes)


def _device_memory(mesh: Mesh) -> int:
    if mesh.device.type == "cuda":
        return torch.cuda.get_device_properties(mesh.device).total_memory
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // mesh.local_size


def _pick_splits(
    task: LanguageTask,
    config: Config,
    hardware: Hardware,
    precision: Precision,
    refused: list[tuple[str, ...]],
) -> dict[str, Any]:
    from megatrain.planning.planner import Planner  # Here, as most runs on the CPU have no use for it.

    estimate = Planner(task, config, hardware, precision).pick_splits(refused)
    if not estimate.is_usable:
        logger.warning(
            "parallel: auto finds no split that %s. `megatrain plan STAGE` with this run's flags and "
            "--gpus %d shows what else to change.",
            *("gives every rank a row" if estimate.fits else "fits", hardware.ranks),
        )
    return estimate.config.parallel.model_dump()


def _passes_check(task: LanguageTask, config: Config, mesh: Mesh, precision: Precision) -> bool:
    """Collective. Fake tensors can't show that a split leaves the model's output as it is."""
    from megatrain.planning.models import starting_model

    with mesh.world.together():
        start = starting_model(config, task.chat)[0]
        spec = language_spec(task.for_planning(config, start).model(), start, mesh.device)
    try:
        split_model(spec, mesh.split(**config.parallel.degrees), config, precision.working)
    except UserError as error:
        logger.debug("parallel: auto picks again: %s", error)
        return False
    return True


def planned_micro_batch(task: LanguageTask, setup: Setup) -> int | None:
    """Collective. The tokens in an automatic micro-batch, which the first rank fits to the smallest GPU."""
    mesh = setup.mesh
    if mesh.device.type != "cuda" or not is_automatic(setup.config.train):
        return None
    memory = min(mesh.world.gather(_device_memory(mesh)))

    def decide() -> int | None:
        try:
            return fit_micro_batch(task, setup, memory)
        except Exception as error:  # An estimate that fails mustn't stop a run that wouldn't.
            logger.warning(
                "Micro-batches hold up to %d tokens; planning failed: %s", AUTO_TOKENS["cuda"], error
            )
            return None

    return mesh.world.on_rank_zero(decide)


def fit_micro_batch(task: LanguageTask, setup: Setup, memory: int) -> int:
    """The most tokens in a micro-batch on a device of that size. What is free just now plays no part."""
    from megatrain.planning.planner import Planner

    config, precision, mesh = setup.config, setup.precision, setup.mesh
    hardware = Hardware(mesh.world.size, memory, mesh.local_size)
    planner = Planner(task, config, hardware, precision)
    estimate = planner.largest(config)
    if not estimate.fits:
        logger.warning(
            "A row of data.seq_len tokens needs about %s of this GPU's %s, which may not fit. "
            "`megatrain plan STAGE` with this run's flags and --gpus %d shows what would.",
            *(shown_size(estimate.memory.peak), shown_size(memory), hardware.ranks),
        )
    # Most rows are shorter than the limit, and mustn't be packed up to it if that doesn't fit.
    while (
        not estimate.fits
        and not planner.models.step.rows_are_full
        and config.data.seq_len >= 2 * _FEWEST_TOKENS
    ):
        config = config.model_copy(
            update={"data": config.data.model_copy(update={"seq_len": config.data.seq_len // 2})}
        )
        planner = Planner(task, config, hardware, precision)
        estimate = planner.largest(config)
    tokens = estimate.rows * planner.rows.tokens
    logger.info(
        f"Micro-batches hold up to {tokens:,} tokens, for a peak of about {shown_size(estimate.memory.peak)}"
    )
    return tokens
