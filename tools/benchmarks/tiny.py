"""Tiny models on Python's standard library, of which no run reads any text twice. Finished runs are kept."""

import argparse
import json
import math
import statistics
import sysconfig
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import megatrain
from megatrain.data.tokenizer.training import train_tokenizer

VOCABULARY, HEAD_SIZE, SEQ_LEN, BATCH_SIZE = 1024, 16, 128, 16
SEEDS = (0, 1, 2)
RECIPE = {"name": "muon", "base_width": 256, "betas": [0.7, 0.95], "schedule": "linear", "warmup": "2%"}
_LINES_PER_RECORD = 40
_HELD_OUT_ROWS = 256

Loss = Callable[[float, int], float]
"""The held-out loss of a run, by its rate and its seed."""


def parse(parser: argparse.ArgumentParser, arguments: list[str]) -> argparse.Namespace:
    parser.add_argument("folder", type=Path, help="for the text, the tokenizer and the runs")
    options = parser.parse_args(arguments)
    options.folder.mkdir(parents=True, exist_ok=True)
    if not (options.folder / "tokenizer").exists():
        write_corpus(options.folder)
    return options


def write_corpus(folder: Path) -> None:
    """Every fiftieth file is held out. Records are short, so that a batch mixes many files."""
    library, texts = Path(sysconfig.get_path("stdlib")), dict[str, list[str]](train=[], eval=[])
    left_out = {"site-packages", "dist-packages", "test", "encodings"}
    files = sorted(
        path for path in library.rglob("*.py") if left_out.isdisjoint(path.relative_to(library).parts)
    )
    for index, path in enumerate(files):
        lines = path.read_text(errors="replace").splitlines(keepends=True)
        starts = range(0, len(lines), _LINES_PER_RECORD)
        records = ("".join(lines[start : start + _LINES_PER_RECORD]) for start in starts)
        texts["train" if index % 50 else "eval"] += filter(str.strip, records)
    for name, own in texts.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in own))
    train_tokenizer(texts["train"][::10], folder / "tokenizer", VOCABULARY)


@cache
def documents(folder: Path, name: str) -> list[list[int]]:
    texts = [json.loads(line)["text"] for line in (folder / f"{name}.jsonl").read_text().splitlines()]
    return AutoTokenizer.from_pretrained(folder / "tokenizer")(texts).input_ids


def architecture(folder: Path, family: str, width: int, depth: int, **own: Any) -> Path:
    path, heads = folder / f"{family}-{width}x{depth}", width // HEAD_SIZE
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": depth}
    sizes |= {"head_dim": HEAD_SIZE, "num_attention_heads": heads, "num_key_value_heads": heads}
    if not path.exists():
        AutoConfig.for_model(family, vocab_size=VOCABULARY, **sizes, **own).save_pretrained(path)
    return path


def settings(folder: Path) -> dict[str, Any]:
    return {
        "model": {"tokenizer": str(folder / "tokenizer")},
        "data": {"train": str(folder / "train.jsonl"), "seq_len": SEQ_LEN},
        "train": {"batch_size": BATCH_SIZE},
        "log": {"every": 1, "tensorboard": False},
        "compile": False,
    }


def pretrain(run: Path, model: Path, optim: dict[str, Any], steps: int, seed: int) -> Path:
    """The folder of the trained model. No step is skipped, so that a rate that is too high shows."""
    own = {"output_dir": run, "model.path": model, "optim": optim, "seed": seed, "guard.spikes": False}
    outcome = megatrain.train("pretrain", settings(model.parent), own | {"train.max_steps": steps})
    if not outcome.final or outcome.metrics["epoch"] >= 1:
        raise SystemExit(f"{run} was stopped, or read its text twice")
    return outcome.final


def held_out_loss(folder: Path, name: str, train: Callable[[Path], Path]) -> float:
    """Plain `transformers` scores the model that `train` makes, whichever trainer that uses."""
    kept = folder / "runs" / f"{name}.json"
    if not kept.exists():
        model = AutoModelForCausalLM.from_pretrained(train(folder / "runs" / name))
        rows = [row for ids in documents(folder, "eval") for row in torch.tensor(ids).split(SEQ_LEN)]
        batches = torch.stack([row for row in rows if len(row) == SEQ_LEN][:_HELD_OUT_ROWS]).split(16)
        with torch.no_grad():
            loss = statistics.fmean(model(batch, labels=batch).loss.item() for batch in batches)
        kept.write_text(json.dumps(loss if math.isfinite(loss) else math.inf))
    return json.loads(kept.read_text())


def bracket(loss: Loss, rate: float) -> dict[float, float]:
    """The first seed's loss at rates a factor of 2 apart, until the best has one on each side."""
    losses = {rate: loss(rate, SEEDS[0])}
    while True:
        best = min(losses, key=losses.__getitem__)
        if not (untried := [each for each in (best * 2, best / 2) if each not in losses]):
            return losses
        losses[untried[0]] = loss(untried[0], SEEDS[0])


def mean(loss: Loss, rate: float) -> float:
    return statistics.fmean(loss(rate, seed) for seed in SEEDS)


def print_row(cells: Iterable[object]) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
