"""How many steps of healthy runs the guard would hold back, from their `metrics.jsonl` with `log.every: 1`.

That is the most that it would skip: a run then asks whether the batch is the cause, and updates if it isn't.
"""

import argparse
import math
from collections import Counter
from pathlib import Path

from megatrain.config.resolve import resolve_config
from megatrain.config.schema import GuardConfig
from megatrain.health.guard import SpikeGuard
from megatrain.monitor.records import METRICS, read_records


def replay(path: Path, config: GuardConfig, verbose: bool) -> Counter[str]:
    lines = [line for line in read_records(path) if "loss" in line]
    if [line["step"] for line in lines] != list(range(1, len(lines) + 1)):
        return Counter()
    guard, counts, tokens = SpikeGuard(config), Counter(runs=1, steps=len(lines)), 0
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
        counts["replayed under guard.replay"] += not guard.suspicious_limits(weight).allow(loss, norm)
        if verbose and any(over.values()):
            level = guard.level
            print(f"{path.parent} {step}: {loss:.3f} ({level.loss:.3f}), {norm:.3g} ({level.grad_norm:.3g})")
        if math.isfinite(loss + norm):  # The logged run made this update, and went on from there.
            guard.record_update(step, weight, loss, norm)
    return counts


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="benchmark.py guard", description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, help="folders with pretraining runs, at any depth")
    parser.add_argument("--sigma", type=float, nargs="+", default=[6.0])
    parser.add_argument(
        "--verbose", action="store_true", help="list the steps, with the recent level of each"
    )
    options = parser.parse_args(arguments)
    paths = sorted(path for folder in options.folders for path in folder.rglob(METRICS))
    for sigma in options.sigma:
        config = resolve_config("pretrain", {"data": {"train": "-"}, "guard": {"sigma": sigma}}).guard
        counts = sum((replay(path, config, options.verbose) for path in paths), Counter())
        runs, steps = counts.pop("runs", 0), counts.pop("steps", 0)
        print(f"sigma {sigma:g}: {runs} runs, {steps:,} steps")
        for name, count in sorted(({"held back": 0} | counts).items()):
            print(f"  {name:<34}{count:>7,}{count / max(1, steps):>9.3%}")
