"""What each comparison trains, on which rows, and who takes part."""

import json
import random
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, LlamaConfig
from transformers.utils import get_json_schema

import megatrain
from examples.calculator import calculator
from megatrain.data.batch import LoaderPlan, TokenRow
from megatrain.data.tokenizer.loading import load_tokenizer
from megatrain.tasks import load_task
from megatrain.workflows.demo import make_assets
from tools.benchmarks.ours import config_of
from tools.benchmarks.trial import DEVICE, INSTRUCT, Trial

BASE = "HuggingFaceTB/SmolLM2-135M"
_STUDENT_LAYERS = 6
_CALLING_STEPS = 24
_MEGA_BATCH = 50  # The Trainer groups by length within this many batches.
_SIZES = {"vocab_size": 49_152, "hidden_size": 256, "num_hidden_layers": 4, "tie_word_embeddings": True}
_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
_SMALL = {
    "qwen3_moe": _SIZES
    | _HEADS
    | {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 192},
    "qwen3_5_text": _SIZES
    | _HEADS
    | {"intermediate_size": 768, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
    | {"linear_key_head_dim": 64, "linear_value_head_dim": 64},
}

Records = list[dict[str, Any]]


@dataclass(frozen=True)
class Side:
    name: str
    runner: str
    settings: dict[str, Any] = field(default_factory=dict)
    changes: dict[str, Any] = field(default_factory=dict)
    """To the trial's own fields."""


@dataclass(frozen=True)
class Workload:
    stage: str
    batch_size: int
    lr: float
    prepare: Callable[[Path, Path, int], tuple[str, Records]]
    """Takes the data folder, a scratch folder and the number of steps; gives the model and the records."""
    sides: tuple[Side, ...]
    """Ratios are to the first."""
    seq_len: int = 1024
    ranks: int = 1
    steps: int = 6
    samples: bool = False
    """Each side writes its own completions, and their tokens are what counts."""
    warmup: int = 2
    """Steps that aren't timed, since they compile."""
    loss_tolerance: float | None = 0.03
    """Between sides, on the mean over steps: relative, or absolute below 1."""


def _from_scratch(data: Path, scratch: Path, steps: int) -> tuple[str, Records]:
    model = save_untrained(AutoConfig.from_pretrained(BASE), AutoTokenizer.from_pretrained(BASE), scratch)
    return model, [{"text": (data / "tinyshakespeare.txt").read_text()}]


def _llama_1b(data: Path, scratch: Path, steps: int) -> tuple[str, Records]:
    """It needs no network and no data: the text is the demo's."""
    make_assets(scratch / "demo")
    config = LlamaConfig(
        vocab_size=128_256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=4096,
        tie_word_embeddings=True,
    )
    model = save_untrained(config, load_tokenizer(str(scratch / "demo" / "model")), scratch)
    return model, [
        {"text": "\n".join(record["text"] for record in _read(scratch / "demo" / "text.jsonl")) * 4}
    ]


def _small(family: str, data: Path, scratch: Path, steps: int) -> tuple[str, Records]:
    config, tokenizer = (
        AutoConfig.for_model(family, **_SMALL[family]),
        AutoTokenizer.from_pretrained(INSTRUCT),
    )
    return save_untrained(config, tokenizer, scratch), [{"text": (data / "tinyshakespeare.txt").read_text()}]


def _small_hybrid_on_conversations(data: Path, scratch: Path, steps: int) -> tuple[str, Records]:
    return _small("qwen3_5_text", data, scratch, steps)[0], _conversations(data, scratch, steps)[1]


def save_untrained(config: Any, tokenizer: Any, scratch: Path) -> str:
    """So that both sides start from the same random weights."""
    torch.manual_seed(0)
    with DEVICE:
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(scratch / "model")
    tokenizer.save_pretrained(scratch / "model")
    return str(scratch / "model")


def _conversations(data: Path, scratch: Path, steps: int) -> tuple[str, Records]:
    records = [
        {"prompt": row["question"], "completion": row["answer"]} for row in _read(data / "gsm8k_train.jsonl")
    ]
    return INSTRUCT, _grouped(records, 8, steps)


def _pairs(data: Path, scratch: Path, steps: int) -> tuple[str, Records]:
    return INSTRUCT, _grouped(_read(data / "gsm8k_pairs.jsonl"), 4, steps)


def _prompts(data: Path, scratch: Path, steps: int) -> tuple[str, Records]:
    rows = _read(data / "gsm8k_train.jsonl")[: 8 * steps]
    return INSTRUCT, [{"prompt": [{"role": "user", "content": row["question"]}]} for row in rows]


def _calculations(data: Path, scratch: Path, steps: int) -> tuple[str, Records]:
    """The base model, after a short SFT in which it always calls the calculator."""
    generator, conversations = random.Random(0), []
    for _ in range(_CALLING_STEPS * 4 + 2 * steps):
        expression = f"{generator.randrange(100)}{generator.choice('+-*')}{generator.randrange(100)}"
        call, result = {"name": "calculator", "arguments": {"expression": expression}}, calculator(expression)
        messages = [
            {"role": "user", "content": f"What is {expression}?"},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "content": str(result)},
            {"role": "assistant", "content": f"The calculator says that {expression} is {result}."},
        ]
        conversations.append({"messages": messages, "tools": [get_json_schema(calculator)]})
    (scratch / "calls.jsonl").write_text(
        "".join(json.dumps(each) + "\n" for each in conversations[2 * steps :])
    )
    settings = {"output_dir": scratch / "sft", "model.path": BASE, "data.train": scratch / "calls.jsonl"}
    tuned = megatrain.train("sft", settings, {"train.batch_size": 4, "optim.lr": 5e-4})
    return str(tuned.final), [{"prompt": each["messages"][:1]} for each in conversations[: 2 * steps]]


def _student(prepare: Callable[[Path, Path, int], tuple[str, Records]]) -> Callable[..., tuple[str, Records]]:
    """The teacher's first layers."""

    def with_student(data: Path, scratch: Path, steps: int) -> tuple[str, Records]:
        student = AutoModelForCausalLM.from_pretrained(INSTRUCT, num_hidden_layers=_STUDENT_LAYERS)
        student.save_pretrained(scratch / "model")
        AutoTokenizer.from_pretrained(INSTRUCT).save_pretrained(scratch / "model")
        return str(scratch / "model"), prepare(data, scratch, steps)[1]

    return with_student


def _grouped(records: Records, batch_size: int, steps: int) -> Records:
    """Batches of like length, which spares the peer most of its padding, spread from short to long."""
    tokenizer = AutoTokenizer.from_pretrained(INSTRUCT)

    def length(record: dict[str, str]) -> int:
        prompt, *answers = (len(tokenizer.encode(text)) for text in record.values())
        return prompt + max(answers)

    ordered = sorted(records[: _MEGA_BATCH * batch_size], key=length)
    picks = np.random.default_rng(0).permutation((np.arange(steps) + 0.5) * _MEGA_BATCH // steps).astype(int)
    return [record for pick in picks for record in ordered[pick * batch_size :][:batch_size]]


def _read(path: Path) -> Records:
    return [json.loads(line) for line in path.read_text().split("\n") if line]


def training_batches(trial: Trial) -> list[list[TokenRow]]:
    """The sequences that our side will train on, step by step. RL samples its own."""
    if trial.samples:
        return []
    config = config_of(replace(trial, settings={}))
    task = load_task(trial.stage)
    task.configure_run(config)
    with closing(
        task.open_data_loader(config.data, LoaderPlan(config.seed, config.train.batch_size_at))
    ) as loader:
        return [
            [part for row in batch.rows for part in task.token_rows(row)]
            for batch in islice(loader, trial.steps)
        ]


_TOOLS = {"has_tools": True}
_COMPILED = {"compile": True}
_ZERO2 = {"engine": "deepspeed", "ds_config": "zero2.json"}
_ZERO3 = {"engine": "deepspeed", "ds_config": "zero3.json"}
_FSDP = Side("megatrain, FSDP", "ours:train", _COMPILED)
_EAGER = Side("megatrain, FSDP, not compiled", "ours:train")
_DEEPSPEED = Side("megatrain, ZeRO-2", "ours:train", _COMPILED | _ZERO2)
_TRAINER = Side("Trainer, compiled", "peers:pretrain", {"torch_compile": True})
_PLAIN_TRAINER = Side("Trainer, defaults", "peers:pretrain")
_PRETRAIN = Workload(
    "pretrain",
    batch_size=2,
    lr=3e-4,
    prepare=_from_scratch,
    sides=(
        _TRAINER,
        _PLAIN_TRAINER,
        _FSDP,
        _DEEPSPEED,
        Side("megatrain, ZeRO-3", "ours:train", _COMPILED | _ZERO3),
        Side("megatrain, plain kernels", "ours:train", _COMPILED | {"kernels": "plain"}),
        _EAGER,
    ),
    warmup=3,
)

WORKLOADS = {
    "pretrain": _PRETRAIN,
    "sft": Workload("sft", 8, 2e-5, _conversations, (Side("TRL", "peers:sft"), _FSDP)),
    "dpo": Workload("dpo", 4, 5e-7, _pairs, (Side("TRL", "peers:dpo"), _FSDP)),
    # The sides draw different samples, so their mean rewards are compared.
    "grpo": Workload(
        "rl", 2, 1e-6, _prompts, (Side("TRL", "peers:rl"), _FSDP), steps=4, samples=True, loss_tolerance=0.05
    ),
    "tools": Workload(
        "rl",
        2,
        1e-6,
        _calculations,
        (Side("TRL", "peers:rl", changes=_TOOLS), replace(_FSDP, changes=_TOOLS)),
        steps=3,
        warmup=1,
        samples=True,
        loss_tolerance=0.1,
    ),
    "distill": Workload(
        "distill",
        8,
        5e-5,
        _student(_conversations),
        (Side("TRL, GKD", "peers:gkd"), _EAGER),
        steps=4,
        warmup=1,
    ),
    # The sides draw different samples, and a step's divergence varies with them.
    "on_policy": Workload(
        "distill",
        8,
        5e-5,
        _student(_prompts),
        (Side("TRL", "peers:distill"), _EAGER),
        steps=3,
        warmup=1,
        samples=True,
        loss_tolerance=0.15,
    ),
    # The Trainer adds no balancing loss unless it is asked to, so neither side does.
    "moe": replace(
        _PRETRAIN,
        prepare=partial(_small, "qwen3_moe"),
        sides=(_TRAINER, _PLAIN_TRAINER, replace(_FSDP, settings=_COMPILED | {"moe.balance": "none"})),
    ),
    "hybrid": replace(
        _PRETRAIN, prepare=partial(_small, "qwen3_5_text"), sides=(_TRAINER, _PLAIN_TRAINER, _FSDP)
    ),
    "hybrid_sft": Workload("sft", 8, 2e-5, _small_hybrid_on_conversations, (Side("TRL", "peers:sft"), _FSDP)),
    "ranks": replace(
        _PRETRAIN, ranks=2, sides=(replace(_TRAINER, name="Trainer, DDP, compiled"), _FSDP, _DEEPSPEED)
    ),
    "length": replace(
        _PRETRAIN,
        batch_size=1,
        steps=2,
        warmup=1,
        loss_tolerance=None,
        sides=tuple(Side(f"{n:,} tokens", "ours:train", changes={"seq_len": n}) for n in (1024, 4096, 10240)),
    ),
    "llama1b": replace(
        _PRETRAIN,
        prepare=_llama_1b,
        seq_len=4096,
        steps=12,
        warmup=4,
        sides=(_TRAINER, _PLAIN_TRAINER, _FSDP, *[_DEEPSPEED] * bool(find_spec("deepspeed"))),
    ),
}
