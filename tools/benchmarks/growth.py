"""The loss of growing a model in mid-run, against training the large one from scratch with the same FLOPs.

The text is Python's standard library, and no run reads any of it twice. The same command resumes.
"""

import argparse
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

from transformers import LlamaConfig

import megatrain
from megatrain.building.source import ModelSource
from megatrain.config.schema import ModelConfig
from megatrain.data.tokenizer.loading import load_tokenizer
from megatrain.growing.grow import Sizes, grow
from tools.benchmarks.tiny import write_corpus

WIDTH, DEPTH, HEADS = 64, 2, 2
WAYS = {
    "layers": Sizes(layers=2 * DEPTH),
    "experts": Sizes(experts=4, top_k=2),
    "width": Sizes(intermediate_size=9 * WIDTH),
}


def train(options: argparse.Namespace, run: Path, seed: int, steps: int, *changes: Any) -> dict[str, Any]:
    settings = {
        "output_dir": run,
        "seed": seed,
        "data": {
            "train": options.folder / "train.jsonl",
            "eval": options.folder / "eval.jsonl",
            "seq_len": 64,
        },
        "train": {"batch_size": 16, "max_steps": steps},
        "optim": {"name": "muon", "lr": options.rate, "base_width": 256, "betas": [0.7, 0.95]}
        | {"schedule": "linear", "warmup": "2%"},
        "eval": {"every": None, "max_batches": 16},
        "log": {"every": options.steps // 2, "tensorboard": False},
        "compile": False,
    }
    return megatrain.train("pretrain", settings, *changes).metrics


def compare(options: argparse.Namespace, seed: int) -> dict[str, tuple[float, float, int]]:
    """For each way, the grown model's loss, that from scratch, and the steps that the latter took."""
    folder, steps, half = (
        options.folder / f"{options.steps}-{options.rate:g}-{seed}",
        options.steps,
        options.steps // 2,
    )
    small = {"path": options.folder / "small", "tokenizer": options.folder / "tokenizer"}
    before = train(options, folder / "small", seed, steps, {"model": small, "train.stop_after": half})
    found = {}
    for way in options.ways:
        if not (model := folder / way).exists():
            grow(ModelSource(str(folder / "small"), ModelConfig()), model, WAYS[way])
        grown = train(options, folder / f"{way}-grown", seed, steps, {"model.path": model, "resume": model})
        equal = round(grown["flops"] / ((grown["flops"] - before["flops"]) / (steps - half)))
        anew = {"model.path": model, "model.from_scratch": True}
        scratch = train(options, folder / f"{way}-scratch", seed, equal, anew)
        if abs(scratch["flops"] / grown["flops"] - 1) > 0.01:
            raise SystemExit(f"the two runs of {way} differ in their FLOPs")
        found[way] = grown["eval_loss"], scratch["eval_loss"], equal
    return found


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the text, the tokenizer and the runs")
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=150, help="of a grown run, which grows halfway")
    parser.add_argument("--rate", type=float, default=0.016)
    options = parser.parse_args(arguments)
    options.folder.mkdir(parents=True, exist_ok=True)
    if not (options.folder / "tokenizer").exists():
        write_corpus(options.folder)
    sizes = {"hidden_size": WIDTH, "intermediate_size": 3 * WIDTH, "num_hidden_layers": DEPTH}
    sizes |= {
        "num_attention_heads": HEADS,
        "vocab_size": len(load_tokenizer(str(options.folder / "tokenizer"))),
    }
    LlamaConfig.from_dict(sizes).save_pretrained(options.folder / "small")
    results = defaultdict(list)
    for seed in range(options.seeds):
        for way, figures in compare(options, seed).items():
            results[way].append(figures)
    print(f"| Way | Steps from scratch | Grown | From scratch | Difference, by seed |\n{'|---' * 5}|")
    for way, rows in results.items():
        grown, scratch, steps = map(statistics.fmean, zip(*rows, strict=True))
        differences = ", ".join(f"{each[0] - each[1]:+.3f}" for each in rows)
        print(f"| {way} | {steps:.0f} | {grown:.3f} | {scratch:.3f} | {differences} |")
