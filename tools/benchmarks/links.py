"""A step under each split on two CPU ranks whose link is slowed, beside the timeline's prediction of it.

The ranks are in a network namespace, which needs root, `ip` and `tc`. Both directions share the link's rate,
since gloo uses them together only when neither rank is late.
"""

import argparse
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import psutil
import torch
from torch.multiprocessing.spawn import start_processes
from transformers import AutoConfig

from megatrain.config.loading import nest
from megatrain.config.resolve import resolve_config
from megatrain.data.batch import TokenRow
from megatrain.distributed.mesh import Mesh, join_mesh
from megatrain.learning.runtime import Runtime
from megatrain.planning.links import Link, Transfer
from megatrain.planning.models import starting_model
from megatrain.tasks.pretrain import Pretrain
from tools.namespaces import Host, network
from tools.timeline.recording import Recorder, Streams
from tools.timeline.schedule import DEVICE, lay_out, summarize

_VOCABULARY = 512
_SHARED = {
    "vocab_size": _VOCABULARY,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
}
# Each has the model and the rows that it is for: a wide one, a long one, or experts.
CASES: dict[str, tuple[str, dict[str, int], int, int]] = {
    "tensor": ("llama", {"hidden_size": 512, "intermediate_size": 1792}, 4, 512),
    "context": ("llama", {"hidden_size": 256, "intermediate_size": 896, "num_hidden_layers": 2}, 1, 8192),
    "expert": ("mixtral", {"hidden_size": 256, "intermediate_size": 896, "num_local_experts": 8}, 16, 256),
}


class _OnOneLink(Recorder):
    """Its collectives' seconds are the bytes that both ranks send."""

    def transfer(self, kind: str, sizes: Sequence[float], members: Sequence[int]) -> Transfer:
        # Gloo's reduce-scatter is an all-reduce.
        return Transfer(Link("link", 1, 0), 2 * sum(sizes) * (2 if kind == "reduce-scatter" else 1), 0)


def _stepper(split: str, options: argparse.Namespace, folder: str) -> tuple[Callable[[], Any], Mesh]:
    family, sizes, count, length = CASES[split]
    AutoConfig.for_model(family, max_position_embeddings=length, **_SHARED | sizes).save_pretrained(folder)
    settings = {"model.path": folder, "data.train": "unread", "data.seq_len": length, "precision": "fp32"}
    settings |= {f"parallel.{split}": 2, "train.batch_size": count, "train.micro_batch_size": count}
    settings |= {"compile": options.compile, "model.activation_checkpointing": options.checkpointing}
    config = resolve_config("pretrain", nest(settings), ranks=2)
    task = Pretrain().for_planning(config, starting_model(config, chat=False)[0])
    mesh = join_mesh("cpu").split(**config.parallel.degrees)
    learner, positions = Runtime.of(config, mesh).learner(task), np.arange(length)
    indices = list(range(mesh.data.rank, count, mesh.data.size))
    ids = [np.random.default_rng(index).integers(_VOCABULARY, size=length) for index in indices]
    batch = learner.batch_of([TokenRow(each, positions, positions > 0) for each in ids], indices, 1)
    return lambda: task.train_global_batch(learner, batch, 0.0, lambda loss: None), mesh


def _rank(rank: int, host: Host, split: str, options: argparse.Namespace) -> None:
    host.enter()
    os.environ.update(MASTER_ADDR=host.address, MASTER_PORT="29500", RANK=str(rank), WORLD_SIZE="2")
    with tempfile.TemporaryDirectory() as folder:
        step, mesh = _stepper(split, options, folder)

    def median_s() -> float:
        times = []
        for _ in range(options.steps + 1):
            began = time.perf_counter()
            step()
            times.append(time.perf_counter() - began)
        return mesh.world.broadcast(statistics.median(times[1:]))

    fast_s, before = median_s(), psutil.net_io_counters(pernic=True)["lo"].bytes_sent
    recorder = _OnOneLink(Streams(), mesh)
    if options.compile:
        step()
    else:
        with recorder.recording():
            step()
    sent = mesh.world.broadcast(psutil.net_io_counters(pernic=True)["lo"].bytes_sent - before)
    bytes_per_s = options.mbit[split] * 1e6 / 8 if split in options.mbit else sent / fast_s
    limit = f"qdisc add dev lo root tbf rate {round(8 * bytes_per_s)}bit burst 128kb limit 64mb"
    if mesh.world.is_first:
        subprocess.run(["tc", *limit.split()], check=True)
    slow_s, works, predicted = median_s(), recorder.streams.works, ""
    if works:  # What the kernels' own times leave out, such as Python, is spread over them.
        stretch = fast_s / sum(work.seconds for work in works if work.resource == DEVICE)
        scales = {DEVICE: stretch, "link": 1 / bytes_per_s, "link inbound": 1 / bytes_per_s}
        works = [replace(work, seconds=work.seconds * scales[work.resource]) for work in works]
        predicted = f"{summarize(works, lay_out(works)).step_s:.2f} s"
    if mesh.world.is_first:
        link = f"{sent / 1e6:.0f} MB | {bytes_per_s * 8 / 1e6:.0f} Mbit/s"
        print(f"| {split} | {fast_s:.2f} s | {link} | {slow_s:.2f} s | {predicted} |", flush=True)


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--splits", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--mbit", nargs="+", type=float, default=[], help="by default, as slow as computing")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--checkpointing", default="none")
    parser.add_argument("--compile", action="store_true")
    options = parser.parse_args(arguments)
    options.mbit = dict(zip(options.splits, options.mbit, strict=False))
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    print(
        "| Split | Step on a fast link | Sent | Slow link | Step | Predicted |\n" + "|---" * 6 + "|",
        flush=True,
    )
    for split in options.splits:
        with network(1) as (host,):
            start_processes(_rank, (host, split, options), 2, start_method="fork")
