"""How many fewer tokens the recipe needs than plain Muon and the Trainer's AdamW, and how much less time."""

import argparse
import math
import random
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainingArguments, set_seed

from tools.benchmarks import tiny

Side = Callable[[Path, Path, float, int, int], Path]
"""It trains into a folder an architecture, at a rate, for some steps, from a seed; and gives the result."""


def recipe(run: Path, model: Path, rate: float, steps: int, seed: int) -> Path:
    return tiny.pretrain(run, model, tiny.RECIPE | {"lr": rate}, steps, seed)


def muon(run: Path, model: Path, rate: float, steps: int, seed: int) -> Path:
    return tiny.pretrain(run, model, {"name": "muon", "lr": rate, "warmup": "5%"}, steps, seed)


def trainer(run: Path, model: Path, rate: float, steps: int, seed: int) -> Path:
    """The Trainer's own linear decay, with the betas and the weight decay that pretraining usually has."""
    documents = tiny.documents(model.parent, "train")
    # It reads whole documents, as our runs do, and shuffles their rows itself.
    ids = [each for document in random.Random(seed).sample(documents, len(documents)) for each in document]
    rows = torch.tensor(ids[: steps * tiny.BATCH_SIZE * tiny.SEQ_LEN]).split(tiny.SEQ_LEN)
    arguments = TrainingArguments(
        str(run),
        per_device_train_batch_size=tiny.BATCH_SIZE,
        max_steps=steps,
        learning_rate=rate,
        warmup_steps=steps // 20,
        adam_beta2=0.95,
        weight_decay=0.1,
        save_strategy="no",
        disable_tqdm=True,
    )
    set_seed(seed)
    module = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model, use_cache=False))
    Trainer(module, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in rows]).train()
    module.save_pretrained(run)
    return run


# The rate from which each side's search starts at width 64, and its length over the recipe's.
_RATES: dict[Side, float] = {recipe: 0.016, muon: 0.016, trainer: 0.004}
_LENGTHS: dict[Side, float] = {muon: 1.7, trainer: 3}
_LONGER = 4 / 3


def tuned(side: Side, model: Path, width: int, steps: int) -> float:
    """The mean loss of the seeds, at the rate that is best for this length."""

    def loss(rate: float, seed: int) -> float:
        name = f"{side.__name__}-{model.name}-{steps}-{rate:g}-{seed}"
        return tiny.held_out_loss(model.parent, name, lambda run: side(run, model, rate, steps, seed))

    first = tiny.bracket(loss, _RATES[side] * (1 if side is recipe else 64 / width))
    best = min(first, key=first.__getitem__)
    losses = ", ".join(f"{loss(best, seed):.3f}" for seed in tiny.SEEDS)
    tiny.print_row([width, side.__name__, f"{steps} steps", f"rate {best:g}", losses])
    return tiny.mean(loss, best)


def steps_to_reach(target: float, model: Path, width: int, steps: int) -> float:
    """The recipe's length for that loss, interpolated between two tuned runs on either side of it."""
    loss = tuned(recipe, model, width, steps)
    while True:
        other = round(steps * _LONGER if loss > target else steps / _LONGER)
        other_loss = tuned(recipe, model, width, other)
        if (other_loss > target) != (loss > target):
            return steps * math.pow(other / steps, (loss - target) / (loss - other_loss))
        steps, loss = other, other_loss


def step_seconds(side: Side, model: Path) -> float:
    """The difference of two lengths leaves the start out, and a run before them the warm-up."""
    seconds = []
    for steps in (2, 5, 65):
        with tempfile.TemporaryDirectory() as run:
            began = time.perf_counter()
            side(Path(run), model, 0.001, steps, 0)
            seconds.append(time.perf_counter() - began)
    return (seconds[2] - seconds[1]) / 60


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--widths", nargs="+", type=int, default=[64, 128])
    parser.add_argument("--steps", type=int, default=200, help="the recipe's expected length")
    parser.add_argument("--untimed", action="store_true", help="leave out the times, on a busy machine")
    options = tiny.parse(parser, arguments)
    for width in options.widths:
        model = tiny.architecture(options.folder, "llama", width, 2)
        ours = math.nan if options.untimed else step_seconds(recipe, model)
        for side, length in _LENGTHS.items():
            steps = round(options.steps * length)
            fewer = steps / steps_to_reach(tuned(side, model, width, steps), model, width, options.steps)
            theirs = math.nan if options.untimed else step_seconds(side, model)
            times = f"{fewer * theirs / ours:.2f} times sooner, at {ours:.3f} s a step against {theirs:.3f}"
            tiny.print_row([width, f"against {side.__name__}", f"{fewer:.2f} times fewer tokens", times])
