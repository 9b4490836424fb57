"""The time to the first resumed step, after a little and after much of one JSONL file has been consumed.

A real run reaches each position: it reads, tokenizes and packs every record, with `train.skip_batches`
sparing it the updates. To keep that short, most of each 4 kB record is a field that isn't trained on.
Each timed resume is a new process, forked after the imports, which would otherwise hide any difference.
"""

import argparse
import gc
import importlib
import json
import multiprocessing
import os
import random
import shutil
import statistics
import tempfile
import time
from multiprocessing.process import BaseProcess
from pathlib import Path

from megatrain.cli.main import main as megatrain
from megatrain.config.durations import EPOCH

_MB = 10**6
_RECORD_BYTES = 4000
_SETTINGS = """--model.from_scratch true --model.overrides.num_hidden_layers 2 --compile false --log.every 1
--model.overrides.hidden_size 72 --model.overrides.intermediate_size 128 --data.seq_len 128 --data.lanes 8
--device cpu --precision fp32 --log.tensorboard false --checkpoint.every null"""


def main(arguments: list[str]) -> None:
    options = _parse(arguments)
    for module in ("megatrain.running.run", "megatrain.tasks.pretrain", "megatrain.engines.fsdp"):
        importlib.import_module(module)
    importlib.import_module("transformers.models.llama.modeling_llama")
    gc.freeze()
    with tempfile.TemporaryDirectory() as name:
        corpus = _write_corpus(Path(name, "corpus.jsonl"), round(max(options.megabytes) * 1.1 * _MB))
        flags = [*_SETTINGS.split(), "--model.path", options.model, "--data.train", str(corpus)]
        runs = [_consume(Path(name, f"{size}MB"), flags, corpus, size) for size in options.megabytes]
        rounds = [[_time_resume(run, flags) for run in runs] for _ in range(options.repeats)]
        medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
        print(
            "| Consumed | Tokens | First resumed step: median | Range | Against the first |\n"
            + "|---" * 5
            + "|"
        )
        for run, median, times in zip(runs, medians, zip(*rounds, strict=True), strict=True):
            progress = _progress(run)
            megabytes = progress["consumed"] / EPOCH * corpus.stat().st_size / _MB
            print(
                f"| {megabytes:,.1f} MB | {progress['tokens']:,} | {median:.2f} s | "
                f"{min(times):.2f} to {max(times):.2f} s | {median / medians[0]:.2f}x |"
            )


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="benchmark.py resume", description=__doc__)
    parser.add_argument(
        "--megabytes", type=int, nargs="+", default=[1, 1000], help="the positions to compare"
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a Llama, which is shrunk")
    parser.add_argument("--repeats", type=int, default=5)
    return parser.parse_args(arguments)


def _write_corpus(path: Path, size: int) -> Path:
    generator, words = random.Random(0), str(__doc__).split()
    with path.open("w") as file:
        for _ in range(size // _RECORD_BYTES):
            text = json.dumps(" ".join(generator.choices(words, k=generator.randint(4, 24))))
            file.write(f'{{"text": {text}, "unused": "'.ljust(_RECORD_BYTES - 3, "x") + '"}\n')
    return path


def _consume(run: Path, flags: list[str], corpus: Path, megabytes: int) -> Path:
    length = ["--train.epochs", str(megabytes * _MB / corpus.stat().st_size)]
    skipping = ["--train.skip_batches", "[[1, 1000000]]", "--train.batch_size", str(max(8, megabytes // 4))]
    _join(_start(run, [*flags, *length, *skipping]), run)
    return run


def _time_resume(source: Path, flags: list[str]) -> float:
    run, step = source.with_name("resumed"), _progress(source)["step"] + 1
    shutil.copytree(source, run)
    began = time.monotonic()
    process = _start(run, [*flags, "--train.batch_size", "8", "--train.stop_after", str(step)])
    while process.is_alive() and json.loads((run / "status.json").read_text())["step"] < step:
        time.sleep(0.005)
    seconds = time.monotonic() - began
    _join(process, run)
    assert _progress(run)["updates"] == 1 and _progress(run)["consumed"] > _progress(source)["consumed"]
    shutil.rmtree(run)
    return seconds


def _progress(run: Path) -> dict[str, int]:
    latest = (run / "checkpoints" / "latest").read_text().strip()
    return json.loads((run / "checkpoints" / latest / "state.json").read_text())["progress"]


def _start(run: Path, flags: list[str]) -> BaseProcess:
    def train() -> None:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        megatrain(["pretrain", *flags, "--output_dir", str(run)])

    process = multiprocessing.get_context("fork").Process(target=train)
    process.start()
    return process


def _join(process: BaseProcess, run: Path) -> None:
    process.join()
    if process.exitcode:
        raise SystemExit(f"the run {run.name} failed")
