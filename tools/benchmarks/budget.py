"""What costs time in a GPU's step, counted without a GPU, for each stage and split.

Waits, collectives and copies are those of the real engine on fake CUDA tensors. Graph breaks and
recompilations are counted on the CPU, over steps whose documents have other lengths.
RL's sampler is left out.
"""

import argparse
import multiprocessing
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch._dynamo.utils
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import LlamaConfig

from megatrain.building.build import build
from megatrain.config.loading import nest
from megatrain.config.resolve import resolve_config
from megatrain.config.schema import Config, ParallelConfig
from megatrain.data.batch import TokenRow
from megatrain.data.chat.encoder import PairRow
from megatrain.distributed.agreement import Ranks
from megatrain.distributed.mesh import Mesh
from megatrain.learning.language_task import FrozenModel
from megatrain.learning.runtime import Runtime
from megatrain.planning.models import starting_model
from megatrain.tasks import load_task
from megatrain.tasks.rl.episodes import Episode
from tools.fake_cuda import fake_cluster

STAGES = ("pretrain", "sft", "dpo", "reward", "rl")
LAYOUTS: dict[str, tuple[int, dict[str, int]]] = {
    "one rank": (1, {}),
    "data 2": (2, {}),
    "context 2": (2, {"context": 2}),
    "tensor 2": (2, {"tensor": 2}),
    "pipeline 2": (2, {"pipeline": 2}),
}
BLOCKS, MICRO_BATCHES = 4, 2
_WARM_UP, _LATER_STEPS = 2, 3
_COPIES = (
    *("copy_", "_to_copy", "clone", "cat", "_foreach_copy_"),
    *("all_gather_copy_in", "split_with_sizes_copy", "chunk_cat"),
)


class Budget(NamedTuple):
    waits: int
    collectives: int
    copied_bytes: int
    weight_bytes: int
    """Of the whole model in fp32, to compare the copies with."""


class _Traffic(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.copied_bytes = self.collectives = 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **kwargs or {})
        if operator._opname in _COPIES:
            written = result if result is not None else (kwargs or {}).get("out", args[0])
            self.copied_bytes += sum(each.nbytes for each in tree_leaves(written) if each.is_cuda)
        elif "c10d" in operator.namespace and not operator._opname.startswith(("wait", "_wrap")):
            self.collectives += any(torch.is_tensor(each) and each.is_cuda for each in tree_leaves(args))
        return result


def _row(stage: str, index: int, step: int) -> Any:
    prompt, first, second = (np.zeros(size + 3 * step + index, np.int64) for size in (9, 20, 31))
    if stage in ("dpo", "reward"):
        return PairRow(prompt, first, second, first == 0, second == 0)
    if stage == "rl":
        return Episode(prompt, index, first, np.zeros(len(first)), 1, 1.0, advantages=np.ones(len(first)))
    lengths = [len(first), 128 - len(first)] if stage == "pretrain" else [len(prompt) + len(second)]
    positions = np.concatenate([np.arange(length) for length in lengths])
    return TokenRow(positions * 0, positions, positions >= (1 if stage == "pretrain" else len(prompt)))


def _stepper(stage: str, config: Config, mesh: Mesh) -> tuple[Callable[[int], Any], int]:
    """What runs a step, and the model's size."""
    task: Any = load_task(stage)
    task = task.for_planning(config, starting_model(config, chat=False)[0])
    runtime = Runtime.of(config, mesh.split(**config.parallel.degrees), has_values=False)
    size = sum(parameter.numel() for parameter in task.model().parameters())
    learner = task.learner = runtime.learner(task)
    task.forward = learner.model
    for shard in learner.engine.shards.values():
        shard.holder.zero_()
    if task.uses_reference:
        built = build(task.build_model_spec(runtime), runtime)
        task.reference = FrozenModel(built.spec.forward, built.engine)

    def step(number: int) -> Any:
        rows = [_row(stage, index, number) for index in range(MICRO_BATCHES)]
        if stage == "rl":
            return task.learn(rows, 0.0, lambda loss: None)
        return learner.train(learner.batch_of(rows, list(range(len(rows))), number), 0.0, lambda loss: None)

    return step, size


def _on_fake_cuda(stage: str, config: Config, ranks: int) -> Budget:
    with fake_cluster(0, ranks, ranks) as (mesh, device):
        step, size = _stepper(stage, config, mesh)
        step(1)
        device.waits.clear()
        with _Traffic() as traffic:
            step(2)
    return Budget(len(device.waits), traffic.collectives, traffic.copied_bytes, 4 * size)


def _compiled(stage: str, config: Config, ranks: int) -> tuple[int, int]:
    """Graph breaks, and graphs compiled after warm-up. With fake peers, the values mean nothing."""
    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    mesh = Mesh.data_parallel(Ranks(0, ranks, dist.group.WORLD, dist.group.WORLD), torch.device("cpu"), ranks)
    counters, graphs = torch._dynamo.utils.counters, []
    with torch.compiler.set_stance(force_backend="eager"):
        step, _ = _stepper(stage, config.model_copy(update={"compile": True}), mesh)
        for number in range(1, _WARM_UP + _LATER_STEPS + 1):
            step(number)
            graphs.append(counters["stats"]["unique_graphs"])
    assert graphs[0], "nothing was compiled"
    return sum(counters["graph_break"].values()), graphs[-1] - graphs[_WARM_UP - 1]


def _in_own_process(count: Callable[..., Any], stage: str, layout: str, precision: str) -> Any:
    """A fake cluster can't be undone."""
    ranks, split = LAYOUTS[layout]
    sizes = {
        "hidden_size": 256,
        "intermediate_size": 1024,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    }
    with tempfile.TemporaryDirectory() as folder:
        LlamaConfig(vocab_size=1024, num_hidden_layers=BLOCKS, **sizes).save_pretrained(folder)
        settings = {"model.path": folder, "data.train": "unread", "precision": precision, "compile": False}
        settings |= {"train.micro_batch_size": 1, "data.seq_len": 128}
        config = resolve_config(stage, nest(settings)).model_copy(
            update={"parallel": ParallelConfig.model_validate(split)}
        )
        with multiprocessing.get_context("fork").Pool(1) as pool:
            return pool.apply(count, (stage, config, ranks))


def budget_of(stage: str, layout: str, precision: str = "amp_bf16") -> Budget:
    return _in_own_process(_on_fake_cuda, stage, layout, precision)


def compilations_of(stage: str, layout: str) -> tuple[int, int]:
    return _in_own_process(_compiled, stage, layout, "fp32")


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES)
    parser.add_argument("--precision", default="amp_bf16")
    options = parser.parse_args(arguments)
    print("| Stage | Layout | Waits | Collectives | Copied / fp32 weights | Graph breaks | Recompilations |")
    print("|---" * 7 + "|")
    for stage in options.stages:
        for layout in LAYOUTS:
            budget, (breaks, recompiled) = (
                budget_of(stage, layout, options.precision),
                compilations_of(stage, layout),
            )
            copied = f"{budget.copied_bytes / budget.weight_bytes:.1f}"
            cells = stage, layout, budget.waits, budget.collectives, copied, breaks, recompiled
            print(f"| {' | '.join(map(str, cells))} |", flush=True)
