"""Kills a run with SIGKILL again and again, and checks that it ends as the unbroken run does.

With --losses, runs on three hosts lose one instead. Those are network namespaces, which need root and `ip`.
"""

import argparse
import gc
import importlib
import os
import random
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from transformers.conversion_mapping import get_checkpoint_conversion_mapping

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from megatrain.config.loading import build_config
from tools import lost_hosts
from tools.soaking import Run, differences, make_inputs

_MOMENTS = ("start-up", "step", "save", "step", "save")
_KILLS_WORTH_A_REHEARSAL = 10


def main(arguments: list[str] | None = None) -> None:
    options = _parse(arguments)
    # Ranks are forked from this process, so that fifty starts don't pay for the imports fifty times.
    for module in ("megatrain.running.run", "megatrain.tasks.pretrain", "megatrain.engines.fsdp"):
        importlib.import_module(module)
    importlib.import_module("transformers.models.llama.modeling_llama")
    if options.ds_config or options.vary or options.losses > 1:
        importlib.import_module("deepspeed")
    folder = Path(options.folder or tempfile.mkdtemp(prefix="megatrain-soak-"))
    flags = make_inputs(folder, 0 if options.vary else 0.1) + (
        ["--ds_config", options.ds_config] if options.ds_config else []
    )
    if options.losses:
        _lose_hosts(folder, flags, options)
        return
    if options.kills >= _KILLS_WORTH_A_REHEARSAL:
        _warm_up(Run(folder / "rehearsal", flags, 2), options.vary)
    gc.freeze()
    killed = Run(folder / "killed", flags, options.ranks)
    unbroken = Run(folder / "unbroken", flags, 1 if options.vary else options.ranks)
    generator, began, in_saves = random.Random(options.seed), time.monotonic(), 0
    for number in range(1, options.kills + 1):
        moment = generator.choice(_MOMENTS)
        if options.vary:
            killed.ranks, killed.layout = _random_layout(options.ranks, generator)
        victims = generator.choice([range(killed.ranks), [generator.randrange(killed.ranks)]])
        killed.kill_at(moment, list(victims), generator)
        in_saves += bool(killed.unfinished_saves())
        where = " ".join([f"ranks {list(victims)} of {killed.ranks}", *killed.layout])
        print(f"kill {number}: {where} in a {moment}, after step {killed.step()}", flush=True)
        if options.minutes and time.monotonic() - began > 60 * options.minutes:
            break
    seconds, steps = time.monotonic() - began, killed.step() + 5
    killed.finish(steps)
    unbroken.finish(steps)
    if differing := (_other_batches if options.vary else differences)(killed, unbroken):
        raise SystemExit(f"FAILED: the runs in {folder} differ in {', '.join(differing[:8])}")
    same = "every batch_hash equals the unbroken run's, and every loss is within 1e-3"
    if not options.vary:
        same = "the weights, moments, losses and batches equal the unbroken run's bit for bit"
    print(
        f"{number} kills in {seconds:.0f} s, of which {in_saves} left a save unfinished. "
        f"After {steps} steps {same}. The runs are in {folder}"
    )


def _lose_hosts(folder: Path, flags: list[str], options: argparse.Namespace) -> None:
    if options.losses > 1 and not options.cold:
        with tempfile.TemporaryDirectory() as name:
            _warm_up(Run(Path(name, "rehearsal"), flags, 2), both_engines=True)
    gc.freeze()
    losses = [lost_hosts.Loss.numbered(options.seed + number) for number in range(options.losses)]
    lost_hosts.soak(folder, flags, losses, options.jobs, options.cold)


def _warm_up(run: Run, both_engines: bool) -> None:
    """Does once what every rank would do at its start. A short run tells which modules it imports."""
    layouts = [["--parallel.tensor", "2"], ["--ds_config", "zero3.json"]] if both_engines else [[]]
    for steps, run.layout in enumerate(layouts, 1):
        run.finish(steps)
        for module in run.imports.read_text().split():
            with suppress(ImportError):  # Some are made at run time.
                importlib.import_module(module)
    get_checkpoint_conversion_mapping("llama")
    build_config()


def _parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--minutes", type=float, help="after so long, stop killing and compare")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0, help="seeds the moments and the victims")
    parser.add_argument("--ds_config", help="run on DeepSpeed instead of FSDP")
    parser.add_argument(
        "--vary", action="store_true", help="a random engine, split and count, up to --ranks, at each start"
    )
    parser.add_argument("--losses", type=int, default=0, help="so many lost hosts, over engines and splits")
    parser.add_argument("--jobs", type=int, default=1, help="losses at a time")
    parser.add_argument("--cold", action="store_true", help="time the losses with new processes, not forks")
    parser.add_argument("--folder", help="a new folder for the runs, or one in which --losses goes on")
    options = parser.parse_args(arguments)
    if min(options.kills, options.ranks, options.jobs, options.losses + 1) < 1:
        parser.error("--kills, --losses, --ranks and --jobs must be at least 1")
    if options.losses and (options.vary or options.ds_config):
        parser.error("--losses picks the engines and splits itself; drop --vary and --ds_config")
    if options.vary and options.ds_config:
        parser.error("--vary picks the engine itself; drop --ds_config")
    if options.folder and not options.losses and os.path.exists(options.folder):
        parser.error(f"{options.folder} exists; give a new folder")
    return options


def _random_layout(most_ranks: int, generator: random.Random) -> tuple[int, list[str]]:
    ranks, stage = generator.randint(1, most_ranks), generator.choice([None, None, None, 0, 1, 2, 3])
    flags, left = [] if stage is None else ["--ds_config", f"zero{stage}.json"], ranks
    for split in generator.sample(["context", "tensor", "pipeline"], 3):
        if left % 2 == 0 and generator.random() < 0.4 and (stage is None or split != "pipeline"):
            flags, left = [*flags, f"--parallel.{split}", "2"], left // 2
    return ranks, flags


def _other_batches(*runs: Run) -> list[str]:
    ours, theirs = ([record for record in run.records() if "loss" in record] for run in runs)
    pairs = list(zip(ours, theirs, strict=False))
    batches = [one["step"] for one, other in pairs if one["batch_hash"] != other["batch_hash"]]
    losses = [one["step"] for one, other in pairs if not abs(one["loss"] - other["loss"]) < 1e-3]
    return (
        ["the number of steps"] * (len(ours) != len(theirs))
        + [f"the batch of step {step}" for step in batches]
        + [f"the loss of step {step}" for step in losses]
    )


if __name__ == "__main__":
    main()
