"""`megatrain plan`'s peak memory beside that of real steps on gloo ranks."""

import argparse
import gc
import math
import multiprocessing
import os
import random
import socket
import string
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from megatrain.config.loading import nest
from megatrain.config.resolve import resolve_config
from megatrain.config.schema import Config
from megatrain.data.batch import TokenRow
from megatrain.data.chat.rows import PairRow, PromptRow
from megatrain.data.tokenizer.training import train_tokenizer
from megatrain.distributed.mesh import Mesh, join_mesh
from megatrain.engines.precision import PRECISIONS
from megatrain.learning.runtime import Runtime
from megatrain.planning.hardware import Hardware
from megatrain.planning.live_memory import LiveMemory
from megatrain.planning.planner import Estimate, Planner
from megatrain.tasks import load_task

_VOCABULARY = 300
_MIB = 2**20


class Case(NamedTuple):
    stage: str
    model: str
    ranks: int
    settings: dict[str, Any]


def _zero(stage: int) -> dict[str, Any]:
    return {"engine": "deepspeed", "ds_config": f"zero{stage}.json"}


_FP32, _ONE_PASS = {"precision": "fp32"}, {"train.micro_batch_size": 2}
_RECOMPUTE, _LORA = {"model.activation_checkpointing": "full"}, {"lora.rank": 16}
_RL = {"rl.group_size": 4, "rl.max_new_tokens": 8, "train.micro_batch_size": 4}
_CONTEXT, _TENSOR, _EXPERT = ({f"parallel.{axis}": 2} for axis in ("context", "tensor", "expert"))
_PIPELINE = {"parallel.pipeline": 2, "train.batch_size": 4}
CASES = [
    Case("pretrain", "llama", 2, {}),
    Case("pretrain", "llama", 2, _zero(3)),
    Case("pretrain", "gpt2", 2, _zero(1) | _FP32),
    Case("sft", "qwen3", 2, _LORA),
    Case("dpo", "llama", 2, _zero(2)),
    Case("reward", "qwen3", 2, {"fsdp.sharding": "replicate"} | _RECOMPUTE),
    Case("rl", "llama", 2, _RL | {"rl.kl": 0.1}),
    Case("distill", "llama", 2, {"distill.divergence": "jsd"}),
    Case("pretrain", "mixtral", 2, _ONE_PASS),
    Case("pretrain", "llama", 1, _ONE_PASS),
    Case("pretrain", "qwen3", 2, _zero(0)),
    Case("pretrain", "qwen3", 2, _zero(1)),
    Case("pretrain", "llama", 2, _zero(2) | _FP32 | _RECOMPUTE),
    Case("pretrain", "qwen3", 2, _RECOMPUTE | {"optim.name": "muon"}),
    Case(
        "pretrain",
        "llama",
        2,
        _zero(3) | {"precision": "pure_bf16", "model.activation_checkpointing": "selective"},
    ),
    Case("sft", "llama", 2, _zero(3) | _LORA | _RECOMPUTE),
    Case("dpo", "qwen3", 2, _RECOMPUTE),
    Case("rl", "llama", 2, _RL | _zero(3) | {"rl.algorithm": "ppo", "rl.epochs": 1}),
    Case("pretrain", "llama", 4, {"fsdp.sharding": "hybrid", "fsdp.shard_size": 2} | _RECOMPUTE),
    Case("pretrain", "deepseek_v3", 2, _ONE_PASS),
    Case("sft", "gpt_oss", 1, _ONE_PASS),
    Case("pretrain", "qwen3_5_text", 1, _ONE_PASS),
    Case("sft", "bamba", 2, _zero(3) | _RECOMPUTE | _ONE_PASS),
    Case("pretrain", "llama", 2, _CONTEXT),
    Case("pretrain", "qwen3", 2, _TENSOR),
    Case("pretrain", "qwen3", 2, _PIPELINE),
    Case("pretrain", "llama", 2, _PIPELINE | {"parallel.virtual_stages": 2} | _RECOMPUTE),
    Case("dpo", "llama", 2, _TENSOR | _zero(3) | _RECOMPUTE),
    Case("sft", "llama", 4, _CONTEXT | _PIPELINE),
    Case("pretrain", "deepseek_v3", 2, _ONE_PASS | _EXPERT),
    Case("pretrain", "mixtral", 4, _EXPERT | _RECOMPUTE),
    Case("sft", "gpt_oss", 2, _EXPERT | _zero(3)),
    Case("pretrain", "mixtral", 2, _EXPERT | _TENSOR | {"optim.name": "muon"}),
    Case("pretrain", "qwen3", 1, _FP32),
    Case("sft", "qwen3", 1, _LORA | _RECOMPUTE),
    Case("pretrain", "llama", 2, {"mtp.layers": 1}),
    Case("pretrain", "qwen3", 2, _PIPELINE | {"mtp.layers": 1}),
]
LONG_DOCUMENT = [
    Case("pretrain", "llama", degree, {"parallel.context": degree, "train.batch_size": 1} | _FP32)
    for degree in (1, 4)
]


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("benchmark.py plan", description=__doc__)
    parser.add_argument("--width", type=int, default=384, help="the models' hidden size, a multiple of 128")
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--seq_len", type=int, default=256)
    parser.add_argument("--cases", type=int, nargs="+", choices=range(len(CASES)), metavar="INDEX")
    parser.add_argument(
        "--document",
        type=int,
        metavar="TOKENS",
        help="instead, one document's activations at context 1 and 4",
    )
    options = parser.parse_args(arguments)
    if options.document:
        _compare_contexts(options.width, options.layers, options.document)
        return
    print("| Stage | Model | Layout | Ranks | Settings | Planned MiB | Measured MiB | Error |")
    print("|---" * 8 + "|")
    with tempfile.TemporaryDirectory() as folder:
        write_models(Path(folder), options.width, options.layers)
        for index in options.cases or range(len(CASES)):
            case = CASES[index]
            config = config_of(case, Path(folder), options.seq_len)
            print(
                _line(case, *planned(case, config), max(each.peak for each in _on_ranks(case, config))),
                flush=True,
            )


def _compare_contexts(width: int, layers: int, length: int) -> None:
    print("| Context | Planned peak MiB | Measured peak MiB | Activations MiB | Of context 1's |")
    print("|---" * 5 + "|")
    with tempfile.TemporaryDirectory() as folder:
        write_models(Path(folder), width, layers)
        unsplit = 0
        for case in LONG_DOCUMENT:
            config = config_of(case, Path(folder), length)
            peak, activations = map(max, zip(*_on_ranks(case, config), strict=True))
            unsplit = unsplit or activations
            sizes = (planned(case, config)[1].memory.peak, peak, activations)
            cells = [
                str(case.ranks),
                *(f"{size / _MIB:.0f}" for size in sizes),
                f"{activations / unsplit:.3f}",
            ]
            print(f"| {' | '.join(cells)} |", flush=True)


def write_models(folder: Path, width: int, layers: int) -> None:
    """Architectures without weights, a teacher with them, and their tokenizer."""
    generator = random.Random(0)
    words = ["".join(generator.choices(string.ascii_lowercase, k=5)) for _ in range(500)]
    train_tokenizer([" ".join(words)], folder / "tokenizer", _VOCABULARY)
    tokens = {"vocab_size": 16 * width, "bos_token_id": None, "eos_token_id": None}
    sizes = tokens | {"hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": width // 64}
    gated = sizes | {"num_key_value_heads": width // 128, "head_dim": 64, "intermediate_size": 3 * width}
    architectures: dict[str, Any] = {
        "llama": gated | {"tie_word_embeddings": True},
        "qwen3": gated,
        "gpt2": sizes,
        "mixtral": gated | {"num_local_experts": 4, "intermediate_size": width},
        "gpt_oss": gated | {"num_local_experts": 8, "intermediate_size": width // 2},
        "deepseek_v3": sizes
        | {"num_key_value_heads": width // 64, "intermediate_size": 3 * width, "first_k_dense_replace": 1}
        | {"n_routed_experts": 16, "n_group": 2, "topk_group": 1, "moe_intermediate_size": width // 4}
        | {"q_lora_rank": width // 2, "kv_lora_rank": width // 4, "num_nextn_predict_layers": 0},
        "qwen3_5_text": gated
        | dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], width // 128),
        "bamba": gated | {"mamba_n_heads": width // 32, "mamba_d_state": 64, "attn_layer_indices": [1]},
    }
    for name, values in architectures.items():
        AutoConfig.for_model(name, **values).save_pretrained(folder / name)
    teacher = AutoConfig.for_model("qwen3", **gated | {"intermediate_size": 6 * width})
    AutoModelForCausalLM.from_config(teacher).save_pretrained(folder / "teacher")
    (folder / "reward.py").write_text(
        "def score(completion_ids, **_):\n    return [i[0] for i in completion_ids]\n"
    )


def config_of(case: Case, folder: Path, seq_len: int) -> Config:
    """Two micro-batches on each rank, unless the case says otherwise."""
    settings = {
        "model.path": str(folder / case.model),
        "model.tokenizer": str(folder / "tokenizer"),
        "data.train": "unread",
        "data.seq_len": seq_len,
        "device": "cpu",
        "precision": "amp_bf16",
        "compile": False,
        "train.micro_batch_size": 1,
    }
    if case.stage == "rl":
        settings["rl.reward"] = f"{folder / 'reward.py'}:score"
    if case.stage == "distill":
        settings |= {"distill.teacher": str(folder / "teacher"), "distill.rows": "conversations"}
    together = math.prod(case.settings.get(f"parallel.{axis}", 1) for axis in ("context", "tensor"))
    settings["train.batch_size"] = 2 * case.ranks // together
    return resolve_config(case.stage, nest(settings | case.settings), ranks=case.ranks)


def planned(case: Case, config: Config) -> tuple[Planner, Estimate]:
    hardware = Hardware(case.ranks, 2**40, case.ranks, "cpu")
    planner = Planner(load_task(case.stage), config, hardware, PRECISIONS[config.precision])
    return planner, planner.configured()


class Measured(NamedTuple):
    peak: int
    activations: int
    """All that the step adds at its peak to what the rank holds between steps, gathered weights included."""


def measure(stage: str, config: Config) -> Measured:
    """On each rank: the most bytes in live tensors during the second step, the first with optimizer state."""
    mesh = join_mesh("cpu").split(**config.parallel.degrees)
    task, runtime = load_task(stage), Runtime.of(config, mesh)
    task.configure_run(config)
    task = task.for_planning(config, task.start) if task.trains_mtp else task
    with _counting() as memory:
        learners = task.build_learners(runtime)
        for step in (1, 2):
            gc.collect(1)
            memory.peak = between_steps = memory.now
            rows, indices = _longest_rows(stage, config, mesh, step)
            batch = replace(learners[""].batch_of(rows, indices, step), origins=[""] * len(rows))
            result = task.train_global_batch(learners[""], batch, 1e-5, lambda loss: None)
            assert not result.skipped
    return Measured(memory.peak, memory.peak - between_steps)


@contextmanager
def _counting() -> Iterator[LiveMemory]:
    """FSDP frees gathered weights by resizing their storage, which is no operator."""
    memory, resize = LiveMemory(), torch.UntypedStorage.resize_

    def counted_resize(storage: torch.UntypedStorage, size: int) -> Any:
        memory.note(storage, size)
        return resize(storage, size)

    with patch.object(torch.UntypedStorage, "resize_", counted_resize), memory:
        yield memory


def _longest_rows(stage: str, config: Config, mesh: Mesh, step: int) -> tuple[list[Any], list[int]]:
    generator, length = np.random.default_rng([step, mesh.data.rank]), config.data.seq_len

    def row() -> Any:
        ids, other = generator.integers(_VOCABULARY, size=(2, length))
        if stage == "rl":
            return PromptRow(ids, "", {})
        if stage in ("dpo", "reward"):
            scored = np.ones(length - 1, np.bool_)
            return PairRow(ids[:1], ids[1:], other[1:], scored, scored)
        return TokenRow(ids, np.arange(length), np.arange(length) > 0)

    indices = list(range(mesh.data.rank, config.train.batch_size, mesh.data.size))
    return [row() for _ in indices], indices


def _on_ranks(case: Case, config: Config) -> Sequence[Measured]:
    os.environ["DS_ACCELERATOR"] = "cpu"
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["deepspeed", "peft", "megatrain.planning.planner", "megatrain.running.run"]
    )
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with ProcessPoolExecutor(case.ranks, context) as pool:
        futures = [pool.submit(_rank_main, rank, port, case, config) for rank in range(case.ranks)]
        return [future.result() for future in futures]


def _rank_main(rank: int, port: int, case: Case, config: Config) -> Measured:
    os.environ.update(
        MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1"
    )
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(case.ranks))
    os.dup2(2, 1)  # Standard output is for the table.
    torch.set_num_threads(1)
    return measure(case.stage, config)


def _line(case: Case, planner: Planner, estimate: Estimate, measured: int) -> str:
    config, peak = estimate.config, estimate.memory.peak
    checkpointing = config.model.activation_checkpointing
    settings = {
        config.precision: True,
        "LoRA": config.lora.rank,
        "Muon": config.optim.name == "muon",
        config.rl.algorithm.upper(): case.stage == "rl",
        f"{checkpointing} checkpointing": checkpointing != "none",
        "one pass": planner.rows.micro_batches(estimate.rows) == 1,
    }
    cells = [
        case.stage,
        f"{case.model}, {planner.models.policy.size / 1e6:.0f}M",
        estimate.layout.removeprefix("DeepSpeed "),
        str(case.ranks),
        ", ".join(name for name, applies in settings.items() if applies),
        *(f"{size / _MIB:.0f}" for size in (peak, measured)),
        f"{peak / measured - 1:+.1%}",
    ]
    return f"| {' | '.join(cells)} |"
