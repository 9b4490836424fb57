"""Runs a workload on each side in turn, in separate processes, and prints medians and ratios."""

import argparse
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig

from megatrain.data.batch import TokenRow
from megatrain.engines.precision import has_bf16
from megatrain.models.hf.architecture import build_model
from megatrain.models.hf.flops import training_flops
from tools.benchmarks.trial import DEVICE, Trial
from tools.benchmarks.workloads import WORKLOADS, Side, Workload, training_batches

_REPOSITORY = Path(__file__).resolve().parents[2]


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--timed_steps", type=int, help="after the workload's warm-up")
    parser.add_argument(
        "--sides", default="", help="only the sides whose names match this regular expression"
    )
    parser.add_argument(
        "--data", type=Path, default=_REPOSITORY.parent / "shared" / "data", help="see docs/benchmarks.md"
    )
    parser.add_argument(
        "--cpu_time", action="store_true", help="count each side's CPU time, on a busy machine"
    )
    parser.add_argument("--fp32", action="store_true", help="leave the bf16 hardware unused")
    parser.add_argument("--json", type=Path, help="write the JSON here instead of printing it")
    options = parser.parse_args(arguments)
    bf16 = has_bf16(DEVICE) and not options.fp32
    machine: dict[str, Any] = {"device": _device_name(DEVICE), "bf16": bf16, "peak_flops": 0.0}
    results = {}
    for name in options.workloads:
        workload = WORKLOADS[name]
        if options.timed_steps:
            workload = replace(workload, steps=workload.warmup + options.timed_steps)
        sides = [side for side in workload.sides if re.search(options.sides, side.name)]
        with tempfile.TemporaryDirectory() as scratch:
            results[name] = _compare(replace(workload, sides=tuple(sides)), options, Path(scratch), machine)
        peak = f"matrix peak {machine['peak_flops'] / 1e9:,.0f} GFLOPS"
        print(f"\n{machine['device']}, {'mixed bf16' if machine['bf16'] else 'fp32'}, {peak}")
        _print_table(name, workload, results[name])
    report = json.dumps({"machine": machine, "results": results})
    options.json.write_text(report) if options.json else print(report)
    if disagreeing := [name for name in results if not _losses_agree(WORKLOADS[name], results[name])]:
        raise SystemExit(
            f"the sides' losses disagree in {', '.join(disagreeing)}, so those figures don't count"
        )


def _compare(
    workload: Workload, options: Any, scratch: Path, machine: dict[str, Any]
) -> list[dict[str, Any]]:
    try:
        model, records = workload.prepare(options.data, scratch, workload.steps)
    except FileNotFoundError as error:
        raise SystemExit(f"{error.filename} is missing; docs/benchmarks.md says what --data holds") from None
    (scratch / "records.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    shared = {
        key: getattr(workload, key)
        for key in ("stage", "batch_size", "seq_len", "steps", "lr", "ranks", "samples")
    }
    template = Trial(
        runner="", model=model, folder=str(scratch), bf16=machine["bf16"], cpu_time=options.cpu_time, **shared
    )
    trials = [
        replace(template, runner=side.runner, settings=side.settings, **side.changes)
        for side in workload.sides
    ]
    batches = [training_batches(trial) for trial in trials]
    rows = [
        {"input_ids": row.input_ids.tolist(), "labels": np.where(row.loss_mask, row.input_ids, -100).tolist()}
        for batch in batches[0]
        for row in batch
    ]
    (scratch / "rows.json").write_text(json.dumps(rows))
    runs: list[list[dict[str, Any]]] = [[] for _ in trials]
    for _ in range(options.repeats):
        for trial, side, own_runs in zip(trials, workload.sides, runs, strict=True):
            # A shared machine's speed drifts, and one slow moment would flatter the utilisation.
            machine["peak_flops"] = max(machine["peak_flops"], _matrix_peak(machine["bf16"]))
            own_runs.append(_run(trial, side))
    return [
        _summary(workload, side, model, own_batches, own_runs, machine["peak_flops"])
        for side, own_batches, own_runs in zip(workload.sides, batches, runs, strict=True)
    ]


def _run(trial: Trial, side: Side) -> dict[str, Any]:
    shutil.rmtree(trial.output_dir, ignore_errors=True)
    path = Path(trial.folder, "trial.json")
    path.write_text(json.dumps(asdict(trial)))
    launcher = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr",
        "127.0.0.1",
        f"--nproc-per-node={trial.ranks}",
    ]
    command = [
        sys.executable,
        *(launcher if trial.ranks > 1 else []),
        "-m",
        "tools.benchmarks.trial",
        str(path),
    ]
    environment = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"}
    began = time.monotonic()
    # A file and not a pipe, which the compiler's worker processes would hold open.
    with tempfile.TemporaryFile("w+") as log:
        if subprocess.run(command, cwd=_REPOSITORY, env=environment, stdout=log, stderr=log).returncode:
            log.seek(0)
            raise SystemExit(f"{side.name} failed:\n{log.read()[-4000:]}")
    by_rank = [
        json.loads(Path(trial.folder, f"result{rank}.json").read_text()) for rank in range(trial.ranks)
    ]
    later_steps = " ".join(f"{gap:.3f}" for gap in np.diff([step["ended"] for step in by_rank[0]["steps"]]))
    print(f"  {side.name}: {time.monotonic() - began:.0f} s; from step 2: {later_steps}", file=sys.stderr)
    return by_rank[0] | {"peak_bytes": max(result["peak_bytes"] for result in by_rank)}


def _summary(
    workload: Workload,
    side: Side,
    model: str,
    batches: list[list[TokenRow]],
    runs: list[dict[str, Any]],
    peak: float,
) -> dict[str, Any]:
    timed = [row for batch in batches[workload.warmup :] for row in batch]
    seconds = [run["steps"][-1]["ended"] - run["steps"][workload.warmup - 1]["ended"] for run in runs]
    utilisation = None
    if workload.samples:
        amounts = [sum(step["generated_tokens"] for step in run["steps"][workload.warmup :]) for run in runs]
    elif workload.stage == "dpo":
        amounts = [len(timed) / 2] * len(runs)
    else:
        lengths, targets = (
            [len(row.input_ids) for row in timed],
            sum(int(row.loss_mask.sum()) for row in timed),
        )
        amounts = [sum(lengths)] * len(runs)
        flops = training_flops(build_model(AutoConfig.from_pretrained(model)), lengths, targets)
        devices = workload.ranks if DEVICE.type == "cuda" else 1
        if workload.stage != "distill":  # The count would leave the teacher out.
            utilisation = flops / statistics.median(seconds) / peak / devices
    speeds = [amount / time_s for amount, time_s in zip(amounts, seconds, strict=True)]
    return {
        "side": side.name,
        "speed": statistics.median(speeds),
        "speeds": speeds,
        "peak_bytes": statistics.median(run["peak_bytes"] for run in runs),
        "utilisation": utilisation,
        "losses": [step["loss"] for step in runs[0]["steps"]],
    }


def _losses_agree(workload: Workload, sides: list[dict[str, Any]]) -> bool:
    means = [statistics.mean(side["losses"]) for side in sides]
    return workload.loss_tolerance is None or np.ptp(means) <= workload.loss_tolerance * max(1, *means)


def _print_table(name: str, workload: Workload, sides: list[dict[str, Any]]) -> None:
    unit = "completion tokens/s" if workload.samples else "pairs/s" if workload.stage == "dpo" else "tokens/s"
    figures = "Rewards" if workload.stage == "rl" else "Losses"
    print(
        f"\n| {name} | {unit} (range) | Ratio | Peak GiB | Ratio | Utilisation | {figures} |\n{'|---' * 7}|"
    )
    for side in sides:
        speed = f"{_shown(side['speed'])} ({_shown(min(side['speeds']))} to {_shown(max(side['speeds']))})"
        cells = [
            *(side["side"], speed, f"{side['speed'] / sides[0]['speed']:.2f}"),
            *(f"{side['peak_bytes'] / 2**30:.2f}", f"{side['peak_bytes'] / sides[0]['peak_bytes']:.2f}"),
            f"{side['utilisation']:.0%}" if side["utilisation"] else "",
            " ".join(f"{loss:.3f}" for loss in side["losses"]),
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


def _shown(speed: float) -> str:
    return f"{speed:,.0f}" if speed >= 100 else f"{speed:.3g}"


def _matrix_peak(bf16: bool) -> float:
    size = 8192 if DEVICE.type == "cuda" else 2048
    matrix = torch.randn(size, size, device=DEVICE, dtype=torch.bfloat16 if bf16 else torch.float32)
    times = []
    for _ in range(20):
        began = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        times.append(time.perf_counter() - began)
    return 2 * size**3 / min(times)


def _device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    names = [
        line.partition(":")[2].strip()
        for line in Path("/proc/cpuinfo").read_text().splitlines()
        if "model name" in line
    ]
    return f"{torch.get_num_threads()} cores of {next(iter(names), 'a CPU')}"
