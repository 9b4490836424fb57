"""Making a failure's cause, and not its echoes on other ranks, the last word; and advice on memory."""

import logging
import math
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import suppress

import torch

from megatrain.config.ds_config import DEFAULT_DS_CONFIG, load_ds_config, offloads, zero_stage
from megatrain.config.schema import Config
from megatrain.distributed.agreement import PeerFailure, Ranks, describe
from megatrain.distributed.mesh import Mesh
from megatrain.errors import UserError, shown
from megatrain.learning.learner import MicroBatchLimits
from megatrain.monitor.run_folder import KILLED, RunFolder

logger = logging.getLogger(__name__)

LOST_CONTACT = "lost contact with another rank"
_LOST_CONTACT = re.compile("(closed|reset) by peer|Broken pipe|Timed out waiting|remote process exited")
_HOST_IS_FULL = re.compile("can't allocate memory|bad_alloc")
_DEVICE_IS_FULL = re.compile("out of memory|CUBLAS_STATUS_ALLOC_FAILED")


class RunFailed(Exception):
    """A failure that isn't the user's mistake. Its traceback is in `train.log` and has been shown."""


class LostContact(RunFailed):
    """Another rank is gone without a word. It may have been the one that speaks for this host."""


def record_failure(
    error: Exception, folder: RunFolder, ranks: Ranks, step: int, advice: str = "", finding: str = ""
) -> Exception:
    """Write the status, and give the exception to end this rank with. It needs no other rank.

    A rank that fails alone writes before it exits, and the others only notice when it has.
    `finding` is the watchdog's, about the rank that was lost.
    """
    earlier = folder.status()
    is_lost = isinstance(error, torch.distributed.DistError) or _says(error, _LOST_CONTACT)
    if is_lost and earlier.get("status") == "failed" and earlier["reason"] != KILLED:
        return RunFailed(earlier["reason"])
    reason = describe(error)
    if is_lost:
        reason = f"{LOST_CONTACT}, which died or took longer than distributed.timeout: {error}"
        reason, advice = f"{reason} {finding}".strip(), ""
    elif not isinstance(error, UserError | PeerFailure):
        reason = f"rank {ranks.rank}: {reason}" if ranks.size > 1 else reason
        trace = shown("".join(traceback.format_exception(error)))
        sys.stderr.write(trace)
        with suppress(OSError, UserError), folder.log_file().open("a") as log:
            log.write(trace)
    reason = f"{reason}\n{advice}" if advice else reason
    logger.error("%s", reason, extra={"file_only": True})
    with suppress(UserError):
        folder.write_status("failed", step, reason)
    if is_lost:
        return LostContact(reason)
    return error if isinstance(error, UserError) else RunFailed(reason)


def record_hang(reason: str, folder: RunFolder | None, step: int) -> None:
    """Write the watchdog's reason for ending the run, unless the status already has a cause."""
    logger.error("%s", reason, extra={"file_only": True})
    earlier = folder.status() if folder else {}
    if folder and (earlier.get("status") == "running" or earlier.get("reason") == KILLED):
        with suppress(UserError):
            folder.write_status("failed", step, reason)


def _says(error: BaseException, signs: re.Pattern[str]) -> bool:
    return isinstance(error, RuntimeError) and bool(signs.search(str(error)))


def memory_advice(
    error: BaseException, config: Config, mesh: Mesh, limits: MicroBatchLimits, heads: int = 0
) -> str:
    """Changes that the run hasn't made yet, and that bear on what it was doing. Empty for other errors.

    `heads` is the most context and tensor ranks that the model takes together.
    """
    is_on_host = isinstance(error, MemoryError) or _says(error, _HOST_IS_FULL)
    if not (is_on_host or isinstance(error, torch.OutOfMemoryError) or _says(error, _DEVICE_IS_FULL)):
        return ""
    ranks, on_gpu = mesh.shard.size, mesh.device.type == "cuda" and not is_on_host
    modules = {frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)}

    def was_in(name: str) -> bool:
        return any(module.startswith(f"megatrain.{name}") for module in modules)

    state = list(_smaller_state(config, ranks, on_gpu))
    if was_in("training.saving"):
        doing, changes = "while saving", ["--checkpoint.background false"] * config.checkpoint.background
    elif was_in("inference"):
        doing, changes = "while sampling", [*_smaller_rollout(config, mesh), *state]
    elif was_in("training.loop"):
        doing = "in a step"
        changes = [*_smaller_micro_batches(config, limits), *_wider_splits(config, mesh, heads), *state]
    else:
        doing, changes = "while building the models", state
    lines = [f"Out of memory {doing}. Any of these needs less, and the run resumes with it:"]
    if not on_gpu:
        changes.append("more hosts")
    elif _shards_over_all_ranks(config) and mesh.data.size < config.train.batch_size:
        changes.append("more ranks, which share out weights and optimizer state, but not a row's activations")
    lines += [f"  {change}" for change in changes]
    if on_gpu:
        lines.append(
            f"`megatrain plan STAGE` with this run's flags and --gpus {mesh.world.size} compares layouts."
        )
    return "\n".join(lines)


def _smaller_micro_batches(config: Config, limits: MicroBatchLimits) -> Iterator[str]:
    if config.parallel.virtual_stages > 1:
        yield "--parallel.virtual_stages 1"
    if 1 < limits.rows < math.inf:
        yield f"--train.micro_batch_size {int(limits.rows) // 2}"
    elif limits.rows > 1 and limits.tokens > 1:
        yield f"--train.micro_batch_tokens {int(limits.tokens) // 2}  # a longer row still runs, alone"
    if not config.model.activation_checkpointing.startswith("full"):
        yield "--model.activation_checkpointing full"
    elif (
        config.model.activation_checkpointing == "full"
        and config.parallel.context * config.parallel.tensor > 1
    ):
        yield "--model.activation_checkpointing full_with_collectives"
    if not config.model.fast_path:
        yield "--model.fast_path true"


def _wider_splits(config: Config, mesh: Mesh, heads: int) -> Iterator[str]:
    """Each halves a rank's activations, and takes half of the data ranks."""
    parallel = config.parallel
    if mesh.data.size % 2 == 0 and 2 * mesh.sequence.size <= heads:
        flags = {axis: degree for axis, degree in parallel.degrees.items() if degree > 1}
        # They name the other degrees too, as they may stand in for `parallel: auto`.
        for axis in ("context", "tensor"):
            yield " ".join(
                f"--parallel.{key} {each}"
                for key, each in (flags | {axis: 2 * parallel.degrees[axis]}).items()
            )


def _shards_over_all_ranks(config: Config) -> bool:
    if config.engine == "fsdp":
        return config.fsdp.sharding == "full"
    return zero_stage(load_ds_config(config.ds_config or DEFAULT_DS_CONFIG)) > 0


def _smaller_rollout(config: Config, mesh: Mesh) -> Iterator[str]:
    rl, ranks = config.rl, mesh.data.size
    sequences = min(rl.max_sequences, math.ceil(config.train.batch_size / ranks) * rl.group_size)
    if sequences >= 2 * rl.group_size:
        yield f"--rl.max_sequences {sequences // 2}"
    if rl.sampler == "gathered" and ranks > 1 and mesh.replica.size == 1:
        yield "--rl.sampler sharded  # under FSDP or ZeRO-3"


def _smaller_state(config: Config, ranks: int, on_gpu: bool) -> Iterator[str]:
    if config.engine == "deepspeed":
        ds_config = load_ds_config(config.ds_config or DEFAULT_DS_CONFIG)
        if ranks > 1 and zero_stage(ds_config) < 3:
            yield "--ds_config zero3.json"
        if on_gpu and not offloads(ds_config, "param"):
            yield "--ds_config zero3_offload.json"
    else:
        fsdp = config.fsdp
        if ranks > 1 and fsdp.sharding != "full":
            yield "--fsdp.sharding full" + " --fsdp.shard_size null" * bool(fsdp.shard_size)
        if ranks > 1 and not fsdp.reshard_after_forward and config.parallel.pipeline == 1:
            yield "--fsdp.reshard_after_forward true"
        if on_gpu and not fsdp.cpu_offload:
            yield "--fsdp.cpu_offload true"
    if on_gpu and config.precision == "fp32":
        yield "--precision amp_bf16"
