"""Runs a pretraining step of the real engine and splits on fake CUDA tensors, as one rank of many.

It needs no GPU, weights or data. Blocks aren't compiled. Other flags are the stage's, such as --config FILE.
"""

import argparse
import sys
from collections import Counter
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np

from megatrain.config.loading import merge, read_settings
from megatrain.config.resolve import resolve_config
from megatrain.config.schema import Config
from megatrain.data.batch import TokenRow
from megatrain.learning.runtime import Runtime
from megatrain.planning.models import starting_model
from megatrain.tasks.pretrain import Pretrain
from tools.fake_cuda import fake_cluster


class Traced(NamedTuple):
    micro_batches: int
    operators: Counter[str]
    waits: list[str]


def trace_step(config: Config, rank: int, ranks: int) -> Traced:
    """The run's first, from collating its rows to the update. A process can do it once."""
    config = config.model_copy(update={"compile": False})
    task = Pretrain().for_planning(config, starting_model(config, chat=False)[0])
    with fake_cluster(rank, ranks, min(8, ranks)) as (mesh, device):
        mesh = mesh.split(**config.parallel.degrees)
        learner = Runtime.of(config, mesh, has_values=False).learner(task)
        positions = np.arange(config.data.seq_len)
        indices = list(range(mesh.data.rank, config.train.batch_size_at(1), mesh.data.size))
        rows = [TokenRow(np.zeros_like(positions), positions, positions > 0)] * len(indices)
        batch = learner.batch_of(rows, indices, 1)
        device.waits.clear()
        device.operators.clear()
        result = task.train_global_batch(learner, batch, config.optim.lr, lambda loss: None)
    assert not result.skipped
    return Traced(batch.micro_batches, device.operators, device.waits)


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--gpus", type=int, required=True)
    parser.add_argument("--rank", type=int, default=0)
    options, flags = parser.parse_known_args(arguments)
    settings = merge({"data": {"train": "unread"}}, read_settings(flags), {"model": {"tokenizer": None}})
    config = resolve_config("pretrain", settings, ranks=options.gpus)
    if config.engine != "fsdp" or config.parallel.auto or not 0 <= options.rank < options.gpus:
        parser.error("it takes engine: fsdp, degrees in place of parallel: auto, and a --rank below --gpus")
    traced = trace_step(config, options.rank, options.gpus)
    print(f"{traced.micro_batches} micro-batches, {traced.operators.total():,} operators")
    for name, count in sorted(traced.operators.items()):
        if "c10d" in name and "wait" not in name:
            print(f"{count:8,} {name}")
    print(f"Waits for the device: {', '.join(traced.waits)}")


if __name__ == "__main__":
    main(sys.argv[1:])
