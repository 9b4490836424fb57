"""`train.micro_batch_size: auto` on a GPU."""

import logging

from megatrain.planning.hardware import Hardware, shown_size
from megatrain.training.language_task import LanguageTask
from megatrain.training.runtime import Runtime

logger = logging.getLogger(__name__)

_FEWEST_TOKENS = 256


def fit_micro_batch(task: LanguageTask, runtime: Runtime, memory: int) -> int:
    """The most tokens in a micro-batch on a device of that size. What is free just now plays no part."""
    from megatrain.planning.planner import Planner  # Here, as a run on the CPU has no use for it.

    config, precision, mesh = runtime.config, runtime.precision, runtime.mesh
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
