"""Runs a step of the real engine and splits on fake CUDA tensors, as one rank of many, and times it on paper.

It needs no GPU, weights or data. Other flags are the run's, such as --config FILE. Every stage's settings are
traced as pretraining on full rows, with blocks that aren't compiled.
"""

import argparse
import json
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np

from megatrain.config.ds_config import DEFAULT_DS_CONFIG, load_ds_config, zero_stage
from megatrain.config.loading import merge, read_settings
from megatrain.config.resolve import resolve_config
from megatrain.config.schema import Config, FsdpConfig
from megatrain.data.batch import TokenRow
from megatrain.engines.precision import PRECISIONS
from megatrain.learning.learner import Learner
from megatrain.learning.runtime import Runtime
from megatrain.parallel.pipeline import PipelineStep
from megatrain.planning.hardware import Hardware, parse_memory
from megatrain.planning.models import starting_model
from megatrain.planning.planner import Planner
from megatrain.tasks.pretrain import Pretrain
from tools.fake_cuda import fake_cluster
from tools.timeline.recording import Recorder, Streams
from tools.timeline.schedule import Summary, Work, lay_out, perfetto_trace, summarize
from tools.timeline.stand_ins import standing_in

_RANKS_PER_HOST = 8


class Traced(NamedTuple):
    micro_batches: int
    operators: Counter[str]
    waits: list[str]
    works: list[Work]
    fusable: list[int]


def trace_step(
    config: Config, rank: int, ranks: int, tokens: int | None = None, whole: bool = True
) -> Traced:
    """A step from collating its rows to the update, with so many tokens in an automatic micro-batch.

    Unless it is `whole`, three micro-batches run, of which the second stands for all but the first and last.
    A process can do it once.
    """
    config = config.model_copy(update={"compile": False})
    task = Pretrain().for_planning(config, starting_model(config, chat=False)[0])
    with fake_cluster(rank, ranks, min(_RANKS_PER_HOST, ranks)) as (mesh, device):
        mesh = mesh.split(**config.parallel.degrees)
        learner = Runtime.of(config, mesh, has_values=False, auto_tokens=tokens).learner(task)
        positions = np.arange(config.data.seq_len)
        indices = list(range(mesh.data.rank, config.train.batch_size, mesh.data.size))
        rows = [TokenRow(np.zeros_like(positions), positions, positions > 0)] * len(indices)
        batch = learner.batch_of(rows, indices, 1)
        total, each = batch.micro_batches, learner.limits.split([len(positions)] * len(rows))[0].stop
        if not whole and total > 3:
            learner.limits = replace(learner.limits, rows=each, fewest=1)
            batch = replace(batch, rows=rows[: 3 * each], indices=indices[: 3 * each], micro_batches=3)
        device.waits.clear()
        device.operators.clear()
        recorder = Recorder(device.streams, mesh)
        repeating = _repeating_the_second(learner, device.streams, 1 + total - batch.micro_batches)
        with standing_in(learner.engine.module), repeating, recorder.recording():
            result = task.train_global_batch(learner, batch, config.optim.lr, lambda loss: None)
    assert not result.skipped
    return Traced(total, device.operators, device.waits, device.streams.works, recorder.fusable)


@contextmanager
def _repeating_the_second(learner: Learner, streams: Streams, repeats: int) -> Iterator[None]:
    def counted(owner: Any, name: str, micro_batch: Any) -> Any:
        function = getattr(owner, name)

        def call(*args: Any, **kwargs: Any) -> Any:
            streams.repeats = repeats if micro_batch(*args) == 1 else 1
            return function(*args, **kwargs)

        return patch.object(owner, name, call)

    numbers = count()
    with ExitStack() as stack:
        stack.enter_context(counted(learner.engine, "accumulate", lambda *_: next(numbers)))
        for name in ("_forward", "_backward"):
            stack.enter_context(counted(PipelineStep, name, lambda _, own, *__: own.micro_batch))
        yield


def _config(stage: str, flags: list[str], ranks: int) -> Config:
    """DeepSpeed can't run on fake tensors, so FSDP stands in for it, with the weights sharded or not."""
    settings = merge({"data": {"train": "unread"}}, read_settings(flags), {"model": {"tokenizer": None}})
    config = resolve_config(stage, settings, ranks=ranks)
    if config.engine == "fsdp":
        return config
    stage_number = zero_stage(load_ds_config(config.ds_config or DEFAULT_DS_CONFIG))
    fsdp = FsdpConfig(
        sharding="full" if stage_number else "replicate", reshard_after_forward=stage_number == 3
    )
    print(f"FSDP stands in for ZeRO-{stage_number}.")
    return config.model_copy(update={"engine": "fsdp", "ds_config": None, "fsdp": fsdp})


def _report(traced: Traced, summary: Summary, fused: Summary) -> None:
    print(f"{traced.micro_batches} micro-batches; {traced.operators.total():,} operators were traced")
    for name, calls in sorted(traced.operators.items()):
        if "c10d" in name and "wait" not in name:
            print(f"{calls:8,} {name}")
    print(f"The host waits for the device in {', '.join(dict.fromkeys(traced.waits))}")
    print(f"Simulated, without a pipeline's bubble: {summary.step_s:.3f} s, {summary.idle_share:.1%} idle")
    for cause, seconds in summary.idle_s.items():
        print(f"{seconds / summary.step_s:8.2%} {cause}")
    print(f"If only matmuls and attention took time: {fused.step_s:.3f} s, {fused.idle_share:.1%} idle")


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--gpus", type=int, required=True)
    parser.add_argument("--gpu_memory", default="80GB", help="it decides the size of a micro-batch")
    parser.add_argument("--rank", type=int, default=0)
    parser.add_argument("--stage", default="pretrain", help="whose settings these are")
    parser.add_argument("--whole", action="store_true", help="run every micro-batch, and not three")
    parser.add_argument("--trace", type=Path, help="write the timeline to this file, for Perfetto")
    parser.add_argument("--json", action="store_true", help="end with the figures as one object")
    options, flags = parser.parse_known_args(arguments)
    config = _config(options.stage, flags, options.gpus)
    if config.parallel.auto or not 0 <= options.rank < options.gpus:
        parser.error("it takes degrees in place of parallel: auto, and a --rank below --gpus")
    hardware = Hardware(options.gpus, parse_memory(options.gpu_memory), min(_RANKS_PER_HOST, options.gpus))
    plan = Planner(Pretrain(), config, hardware, PRECISIONS["amp_bf16"]).configured()
    print(f"Planned: {plan.rows} rows at a time, {plan.memory.peak / 2**30:.1f} GiB, {plan.step_s:.3f} s")
    warnings.filterwarnings("ignore", "Accessing the data pointer")  # One device's engine keeps addresses.
    traced = trace_step(config, options.rank, options.gpus, plan.rows * config.data.seq_len, options.whole)
    spans, bare = lay_out(traced.works), list(traced.works)
    for index in traced.fusable:
        bare[index] = replace(bare[index], seconds=0.0)
    summary, fused = summarize(traced.works, spans), summarize(bare, lay_out(bare))
    _report(traced, summary, fused)
    if options.trace:
        options.trace.write_text(json.dumps(perfetto_trace(traced.works, spans)))
    if options.json:
        shares = {cause: seconds / summary.step_s for cause, seconds in summary.idle_s.items()}
        figures = {"idle_share": summary.idle_share, "idle_by_cause": shares, "step_s": summary.step_s}
        print(json.dumps(figures | {"idle_share_if_fused": fused.idle_share, "planned_s": plan.step_s}))


if __name__ == "__main__":
    main(sys.argv[1:])
