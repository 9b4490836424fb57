"""Benchmarks. `python tools/benchmark.py NAME --help` describes one; with no name, all four stages run."""

import importlib
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

STAGES = ("pretrain", "sft", "dpo", "grpo")
COMPARISONS = (
    *STAGES,
    "tools",
    "distill",
    "on_policy",
    "moe",
    "hybrid",
    "hybrid_sft",
    "ranks",
    "length",
    "llama1b",
)
OTHERS = (
    "splits",
    "activations",
    "guard",
    "budget",
    "stream",
    "scale",
    "resume",
    "save",
    "snapshots",
    "plan",
    "recipe",
    "law",
    "transfer",
    "growth",
    "balancing",
    "mtp",
    "eval",
    "images",
    "records",
    "sources",
    "overlap",
    "students",
    "sampler",
    "layers",
    "idle",
    "links",
)


def main(arguments: list[str]) -> None:
    if arguments[:1] and arguments[0] in OTHERS:
        importlib.import_module(f"tools.benchmarks.{arguments[0]}").main(arguments[1:])
    elif arguments[:1] in (["-h"], ["--help"]):
        print(f"{__doc__}\nNames: {', '.join([*COMPARISONS, *OTHERS])}")
    else:
        is_named = bool(arguments) and not arguments[0].startswith("-")
        importlib.import_module("tools.benchmarks.compare").main(
            arguments if is_named else [*STAGES, *arguments]
        )


if __name__ == "__main__":
    main(sys.argv[1:])
