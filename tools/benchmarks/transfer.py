"""Whether the best learning rate carries from a base model to wider and deeper ones under µP.

The text is Python's standard library, and no run reads any of it twice. The same command resumes.
"""

import argparse
import json
import math
import statistics
import sysconfig
from itertools import product
from pathlib import Path
from typing import Any

from transformers import AutoConfig

import megatrain
from megatrain.data.tokenizer.training import train_tokenizer

WIDTH, DEPTH, HEAD, VOCABULARY = 64, 2, 32, 2048
_LLAMA_SIZES = [(2, 1), (4, 1), (8, 1), (1, 4)]
_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2}
# The model type, its own settings, the optimizer, and the multiples of the base width and depth.
CASES: dict[str, tuple[str, dict[str, Any], str, list[tuple[int, int]]]] = {
    "llama-adamw": ("llama", {}, "adamw", _LLAMA_SIZES),
    "llama-muon": ("llama", {}, "muon", _LLAMA_SIZES),
    "gemma3": ("gemma3_text", {"tie_word_embeddings": True, "query_pre_attn_scalar": HEAD}, "muon", [(4, 1)]),
    "mixture": ("mixtral", _EXPERTS, "muon", [(4, 1)]),
}
_LINES_PER_RECORD = 40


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


def held_out_loss(
    folder: Path, case: str, size: tuple[int, int], rate: float, seed: int, steps: int
) -> float:
    """It is infinite for a run that diverged."""
    family, own, optimizer, _ = CASES[case]
    width, depth = WIDTH * size[0], DEPTH * size[1]
    model = folder / f"{case}-{width}x{depth}"
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": depth}
    sizes |= {"head_dim": HEAD, "num_attention_heads": width // HEAD, "num_key_value_heads": width // HEAD}
    AutoConfig.for_model(family, vocab_size=VOCABULARY, **sizes, **own).save_pretrained(model)
    settings = {
        "output_dir": folder / "runs" / f"{model.name}-{rate:g}-{steps}-{seed}",
        "seed": seed,
        "model": {"path": model, "tokenizer": folder / "tokenizer"},
        "data": {"train": folder / "train.jsonl", "eval": folder / "eval.jsonl", "seq_len": 128},
        "train": {"batch_size": 16, "max_steps": steps, "epochs": 1},
        "optim": {"name": optimizer, "lr": rate, "base_width": WIDTH, "base_depth": DEPTH}
        | {"schedule": "linear", "warmup": "5%"},
        "guard": {"spikes": False, "max_skips": steps + 1},
        "eval": {"every": None, "max_batches": 16},
        "log": {"every": 100, "tensorboard": False},
        "compile": False,
    }
    outcome = megatrain.train("pretrain", settings)
    if outcome.step < steps:
        raise SystemExit(f"a run ended at step {outcome.step}: it was stopped, or the text ran out")
    loss = outcome.metrics["eval_loss"]
    return loss if isinstance(loss, float) and math.isfinite(loss) else math.inf


def measure(options: argparse.Namespace) -> list[str]:
    """A table's rows. The carried rate is the base model's best, and losses are means over the seeds."""
    rates, rows = sorted(options.rates), []
    for case in options.cases:
        carried = None
        for size in [(1, 1), *CASES[case][3]]:
            losses: dict[float, list[float]] = {rate: [] for rate in rates}
            for rate, seed in product(rates, range(options.seeds)):
                losses[rate].append(held_out_loss(options.folder, case, size, rate, seed, options.steps))
            means = {rate: statistics.fmean(each) for rate, each in losses.items()}
            best = min(rates, key=means.__getitem__)
            carried = carried or best
            cells = [case, WIDTH * size[0], DEPTH * size[1], *(f"{means[rate]:.4f}" for rate in rates)]
            cells.append(f"{best:g}" + " (at the grid's edge)" * (best in (rates[0], rates[-1])))
            cells.append(f"{means[carried] / means[best] - 1:.2%}")
            cells.append(f"{(max(losses[best]) - min(losses[best])) / means[best]:.2%}")
            rows.append(f"| {' | '.join(map(str, cells))} |")
    titles = ["Case", "Width", "Depth", *map(str, rates), "Best rate", "Cost of carrying", "Range of seeds"]
    return [f"| {' | '.join(titles)} |", "|---" * len(titles) + "|", *rows]


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the text, the tokenizer and the runs")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rates", nargs="+", type=float, default=[0.002 * 2**power for power in range(6)])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=300)
    options = parser.parse_args(arguments)
    options.folder.mkdir(parents=True, exist_ok=True)
    if not (options.folder / "tokenizer").exists():
        write_corpus(options.folder)
    print("\n".join(measure(options)))
