"""The splits: their messages beside the least that each method needs, or a model's losses under each."""

import argparse
import json
import os
import socket
import sys
import tempfile
from collections import Counter
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch
from torch.multiprocessing.spawn import spawn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import LlamaConfig

import megatrain
from megatrain.config.schema import ParallelConfig
from megatrain.monitor.records import METRICS, read_records
from megatrain.tasks.pretrain import Pretrain
from tools.benchmarks.text_run import prepare

_BLOCKS, _WIDTH, _HEADS, _KEY_HEADS, _VOCABULARY = 8, 64, 8, 2, 1024
_TOKENS, _MICRO_BATCHES, _BYTES = 128, 4, 4
COUNTED: list[tuple[int, dict[str, int]]] = [
    (2, {"context": 2}),
    (4, {"context": 4}),
    (2, {"tensor": 2}),
    (2, {"pipeline": 2}),
    (2, {"pipeline": 2, "virtual_stages": 2}),
]
# FSDP's own gathers and reductions are those of data parallelism, and a receive is another rank's send.
_LEFT_OUT = ("_allgather_base_", "_reduce_scatter_base_", "recv_", "wait_tensor", "_wrap_tensor_autograd")


class Messages(TorchDispatchMode):
    """A collective's bytes are those of its largest tensor."""

    def __init__(self) -> None:
        super().__init__()
        self.totals = Counter[str]()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if "c10d" in func.namespace and func._opname not in _LEFT_OUT:
            sizes = [leaf.nbytes for leaf in tree_leaves((args, result)) if torch.is_tensor(leaf)]
            self.totals.update(calls=1, bytes=max(sizes))
        return result


class Counted(Pretrain):
    def train_global_batch(self, *args: Any) -> Any:
        with Messages() as messages:
            result = super().train_global_batch(*args)
        if self.runtime.mesh.world.is_first:
            Path(self.config.output_dir, "messages.json").write_text(json.dumps(messages.totals))
        return result


def least(split: ParallelConfig) -> int:
    """The first rank's bytes in a step."""
    hidden = _TOKENS * _WIDTH * _BYTES
    if split.context > 1:  # To attention and back, in both passes. Each rank needs a key-value head.
        heads = 2 * _HEADS + 2 * max(_KEY_HEADS, split.context)
        return 2 * heads * hidden // _HEADS // split.context * _BLOCKS * _MICRO_BATCHES
    if split.tensor > 1:  # Half the tokens into and out of two layers a block, and all at the model's ends.
        passed = (8 * _BLOCKS // 2 + 4) * _MICRO_BATCHES
        softmax, norms = 2 * _TOKENS * _BYTES * _MICRO_BATCHES, (2 * _BLOCKS + 1) * _WIDTH * _BYTES
        return passed * hidden + softmax + norms
    sends = (2 * split.virtual_stages - 1) * _MICRO_BATCHES
    return sends * hidden + _VOCABULARY * _WIDTH * _BYTES  # With the tied embedding's gradient.


def _rank(rank: int, ranks: int, port: int, task: Any, settings: list[dict[str, Any]]) -> None:
    names = {
        "RANK": rank,
        "LOCAL_RANK": rank,
        "WORLD_SIZE": ranks,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
    }
    os.environ.update({name: str(value) for name, value in names.items()})
    with redirect_stdout(sys.stderr):
        megatrain.train(task, *settings)


def train_on(ranks: int, task: Any, *settings: dict[str, Any]) -> None:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    spawn(_rank, (ranks, port, task, list(settings)), ranks)


def _named(split: dict[str, int]) -> str:
    return ", ".join(f"{axis} {degree}" for axis, degree in split.items()) or "none"


def count_messages(text: Path, folder: Path) -> None:
    settings = prepare(text, folder)
    del settings["data"]["eval"]
    heads = {"num_attention_heads": _HEADS, "num_key_value_heads": _KEY_HEADS, "tie_word_embeddings": True}
    sizes = {"hidden_size": _WIDTH, "intermediate_size": 4 * _WIDTH, "num_hidden_layers": _BLOCKS}
    LlamaConfig(vocab_size=_VOCABULARY, **heads | sizes).save_pretrained(folder / "model")
    step = {"batch_size": _MICRO_BATCHES, "micro_batch_size": 1, "max_steps": 2}
    print("| Split | Calls | Bytes | Least |\n|---|---|---|---|")
    for index, (ranks, split) in enumerate(COUNTED):
        run = folder / str(index)
        own = {"output_dir": run, "parallel": split, "train": step, "precision": "fp32", "optim.warmup": 0}
        train_on(ranks, Counted(), settings, own)
        sent, size = (
            json.loads((run / "messages.json").read_text()),
            least(ParallelConfig.model_validate(split)),
        )
        print(f"| {_named(split)} | {sent['calls']} | {sent['bytes']:,} | {size:,} |", flush=True)


def compare_losses(text: Path, folder: Path, model: str, steps: int) -> None:
    settings = {"model.path": model, "data.train": text, "data.seq_len": 128, "precision": "fp32"}
    settings |= {"train.batch_size": 4, "train.micro_batch_size": 2, "train.max_steps": steps}
    settings |= {"optim.lr": 1e-4, "log.every": 1, "log.tensorboard": False, "compile": False}
    print("| Split | First loss | Last loss | Largest difference from unsplit |\n|---|---|---|---|")
    expected: list[float] = []
    for split in ({}, {"context": 2}, {"tensor": 2}, {"pipeline": 2}):
        run = folder / _named(split)
        train_on(2 if split else 1, "pretrain", settings, {"output_dir": run, "parallel": split})
        losses = [record["loss"] for record in read_records(run / METRICS)]
        expected = expected or losses
        gap = max(abs(one - other) for one, other in zip(losses, expected, strict=True))
        print(f"| {_named(split)} | {losses[0]:.5f} | {losses[-1]:.5f} | {gap:.0e} |", flush=True)


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", help="train this model under each split, instead of counting messages")
    parser.add_argument("--steps", type=int, default=8)
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as folder:
        if options.model:
            compare_losses(options.text, Path(folder), options.model, options.steps)
        else:
            count_messages(options.text, Path(folder))
