"""The steps of healthy runs that the guard would hold back, over all runs in a folder that logged every step.

That is the most that it would skip: a run then asks whether the batch is the cause, and updates if it isn't.
"""

import argparse
import math
from collections import Counter
from pathlib import Path

import megatrain
from megatrain.config.resolve import resolve_config
from megatrain.config.schema import GuardConfig, TrainConfig
from megatrain.health.guard import SpikeGuard
from megatrain.monitor.records import METRICS, read_records
from megatrain.monitor.run_folder import RunFolder
from tools.benchmarks import tiny

TINY_BATCHES = (
    (1, {"name": "adamw", "lr": 3e-3}),
    (2, tiny.RECIPE | {"lr": 0.064}),
    (4, {"name": "adamw", "lr": 1e-2}),
)


def replay(path: Path, config: GuardConfig, verbose: bool) -> Counter[str]:
    lines = [line for line in read_records(path) if "loss" in line]
    if [line["step"] for line in lines] != list(range(1, len(lines) + 1)):
        return Counter()
    train = TrainConfig(**RunFolder(str(path.parent)).config().get("train", {}))
    guard, counts, tokens = SpikeGuard(config, train.batch_size_at), Counter(runs=1, steps=len(lines)), 0
    for line in lines:
        step, weight, tokens = line["step"], line["tokens"] - tokens, line["tokens"]
        loss, norm = (math.nan if line[key] is None else line[key] for key in ("loss", "grad_norm"))
        limits = guard.spike_limits(step, weight)
        over = {
            "over the loss's limit": not loss <= limits.loss,
            "over the gradient norm's limit": not norm <= limits.grad_norm,
            "far enough up for a divergence": loss > guard.divergence_limits(step).loss,
        }
        counts.update(name for name, is_over in over.items() if is_over)
        counts["held back"] += any(over.values())
        counts["replayed under guard.replay"] += not guard.suspicious_limits().allow(loss, norm)
        if verbose and any(over.values()):
            level = guard.level
            print(f"{path.parent} {step}: {loss:.3f} ({level.loss:.3f}), {norm:.3g} ({level.grad_norm:.3g})")
        if line["skipped"]:
            guard.record_skip(step, weight, loss, norm)
        else:  # The logged run made this update, and went on from there.
            guard.record_update(step, weight, loss, norm)
    return counts


def train_with_tiny_batches(folder: Path, steps: int) -> None:
    """Their gradient norms have the heaviest tails."""
    model = tiny.architecture(folder, "llama", 32, 2)
    for rows, optim in TINY_BATCHES:
        run = folder / "runs" / f"guard-{optim['name']}-{rows}-{steps}"
        own = {"output_dir": run, "model.path": model, "optim": optim, "guard.spikes": False}
        megatrain.train(
            "pretrain", tiny.settings(folder), own | {"train": {"batch_size": rows, "max_steps": steps}}
        )


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="benchmark.py guard", description=__doc__)
    parser.add_argument("--steps", type=int, default=1000, help="the length of the runs with tiny batches")
    parser.add_argument("--sigma", type=float, nargs="+", default=[6.0])
    parser.add_argument(
        "--verbose", action="store_true", help="list the steps, with the recent level of each"
    )
    options = tiny.parse(parser, arguments)
    if options.steps:
        train_with_tiny_batches(options.folder, options.steps)
    paths = sorted(options.folder.rglob(METRICS))
    for sigma in options.sigma:
        config = resolve_config("pretrain", {"data": {"train": "-"}, "guard": {"sigma": sigma}}).guard
        counts = sum((replay(path, config, options.verbose) for path in paths), Counter())
        runs, steps = counts.pop("runs", 0), counts.pop("steps", 0)
        print(f"sigma {sigma:g}: {runs} runs, {steps:,} steps")
        for name, count in sorted(({"held back": 0} | counts).items()):
            print(f"  {name:<34}{count:>7,}{count / max(1, steps):>9.3%}")
