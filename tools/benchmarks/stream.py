"""The tokenization queue beside the bare tokenizer and `datasets`, and its start-up as the input grows."""

import argparse
import itertools
import json
import multiprocessing
import os
import random
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import psutil

from megatrain.config.data import DataConfig
from megatrain.data.batch import LoaderPlan
from megatrain.data.loaders import open_packed_loader

_SEQ_LEN = 1024
_BATCH_SIZE = 64
_MAP_BATCH = 1000
_MB = 10**6


def main(arguments: list[str]) -> None:
    options = _parse(arguments)
    tokenizer = _load(options.tokenizer)
    with tempfile.TemporaryDirectory() as folder:
        corpus = _Corpus(options.text, Path(folder))
        if "speed" in options.parts:
            _compare_speed(corpus.file(options.megabytes), tokenizer, options.repeats)
        if "start" in options.parts:
            _compare_start(corpus, options)


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="benchmark.py stream", description=__doc__)
    default_text = Path(__file__).resolve().parents[3] / "shared" / "data" / "tinyshakespeare.txt"
    parser.add_argument("--text", type=Path, default=default_text, help="text to make the documents from")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--megabytes", type=int, default=10, help="the input for the speed comparison")
    parser.add_argument("--repeats", type=int, default=5, help="runs of each measurement")
    parser.add_argument("--parts", nargs="+", choices=["speed", "start"], default=["speed", "start"])
    options = parser.parse_args(arguments)
    if not options.text.is_file():
        parser.error(f"{options.text} doesn't exist; give any plain text file as --text")
    return options


def _load(name: str) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name, model_max_length=10**9)


class _Corpus:
    """JSON lines of excerpts from 200 to 6,000 characters long."""

    def __init__(self, text: Path, folder: Path) -> None:
        self._text, self._folder = text.read_text(encoding="utf-8"), folder

    def file(self, megabytes: int) -> str:
        path = self._folder / f"{megabytes}.jsonl"
        self._write(path, self._lines(), megabytes * _MB)
        return str(path)

    def files(self, count: int, megabytes: int) -> str:
        folder, lines = self._folder / f"{count} files", self._lines()
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        for number in range(count):
            self._write(folder / f"{number}.jsonl", lines, megabytes * _MB // count)
        return str(folder)

    def _lines(self) -> Iterator[bytes]:
        generator = random.Random(0)
        starts = (generator.randrange(len(self._text)) for _ in range(20_000))
        excerpts = (self._text[start : start + generator.randint(200, 6000)] for start in starts)
        return itertools.cycle(json.dumps({"text": excerpt}).encode() + b"\n" for excerpt in excerpts)

    @staticmethod
    def _write(path: Path, lines: Iterator[bytes], size: int) -> None:
        with path.open("wb") as file:
            while size > 0:
                size -= file.write(next(lines))


def _compare_speed(path: str, tokenizer: Any, repeats: int) -> None:
    with open(path, encoding="utf-8") as file:
        texts = [json.loads(line)["text"] for line in file]
    groups = [texts[start : start + _MAP_BATCH] for start in range(0, len(texts), _MAP_BATCH)]
    backend = tokenizer.backend_tokenizer
    contenders: dict[str, Callable[[], int]] = {
        "megatrain, file to packed batches": lambda: _tokens_from_feed(path, tokenizer),
        "bare tokenizer, texts in memory": lambda: sum(
            len(ids) for group in groups for ids in tokenizer(group)["input_ids"]
        ),
        "its Rust backend without offsets": lambda: sum(
            len(each.ids) for group in groups for each in backend.encode_batch_fast(group)
        ),
        "datasets streaming, batched map": lambda: _tokens_from_datasets(path, tokenizer),
    }
    runs: dict[str, list[tuple[float, float]]] = {name: [] for name in contenders}
    for _, (name, count_tokens) in itertools.product(range(repeats), contenders.items()):
        wall, cpu = time.perf_counter(), time.process_time()
        tokens = count_tokens() / 1e6
        runs[name].append((tokens / (time.perf_counter() - wall), tokens / (time.process_time() - cpu)))
    _print_speeds(runs)


def _print_speeds(runs: dict[str, list[tuple[float, float]]]) -> None:
    """A median far below the best run means that something else was using the machine."""
    figures = {}
    for name, found in runs.items():
        by_wall, by_cpu = zip(*found, strict=True)
        figures[name] = (max(by_wall), statistics.median(by_wall), statistics.median(by_cpu))
    ours = next(iter(figures.values()))
    print(f"{'M tokens/s (ours over it)':<36}{'best':>14}{'median':>14}{'per CPU second':>16}")
    for name, theirs in figures.items():
        best, median, per_cpu = (f"{t:.2f} ({o / t:.2f}x)" for o, t in zip(ours, theirs, strict=True))
        print(f"{name:<36}{best:>14}{median:>14}{per_cpu:>16}", flush=True)


def _tokens_from_feed(path: str, tokenizer: Any) -> int:
    data = DataConfig(train=path, seq_len=_SEQ_LEN, workers=_cores())
    loader, tokens = open_packed_loader(data, tokenizer, LoaderPlan(0, lambda _: _BATCH_SIZE, epochs=1)), 0
    for batch in loader:
        tokens += sum(len(row.input_ids) for row in batch.rows)
        if batch.last:
            break
    loader.close()
    return tokens


def _cores() -> int:
    """The others' tokenizer takes a thread for each."""
    return len(os.sched_getaffinity(0))


def _tokens_from_datasets(path: str, tokenizer: Any) -> int:
    """Only tokenized: neither shuffled nor packed."""
    import datasets

    stream = datasets.IterableDataset.from_json(path)
    tokenized = stream.map(lambda rows: tokenizer(rows["text"]), batched=True, remove_columns=["text"])
    return sum(len(row["input_ids"]) for row in tokenized)


def _compare_start(corpus: _Corpus, options: argparse.Namespace) -> None:
    large = corpus.file(1000)
    cases = {
        "100 MB": (corpus.file(100), _BATCH_SIZE),
        "1 GB": (large, _BATCH_SIZE),
        "1 GB, batch_size 1,024": (large, 1024),
        "10,000 files (300 MB), batch_size 1,024": (corpus.files(10_000, 300), 1024),
    }
    print(f"\n{'':<42}{'first batch':>12}{'peak memory':>13}{'of it the loader':>16}")
    for name, (path, batch_size) in cases.items():
        # A process for each, so that one's freed memory doesn't serve the next.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            job = pool.submit(_measure_start, path, batch_size, options.tokenizer, options.repeats)
            seconds, before, peak = job.result()
        print(
            f"{name:<42}{seconds:>10.2f} s{peak / _MB:>10.0f} MB{(peak - before) / _MB:>13.0f} MB", flush=True
        )


def _measure_start(path: str, batch_size: int, name: str, repeats: int) -> tuple[float, int, int]:
    """The median time to the first batch, and resident memory before and at its peak over 6M tokens."""
    tokenizer, process = _load(name), psutil.Process()
    before = peak = process.memory_info().rss
    times = []
    for repeat in range(repeats):
        started = time.perf_counter()
        loader = open_packed_loader(
            DataConfig(train=path, seq_len=_SEQ_LEN), tokenizer, LoaderPlan(0, lambda _: batch_size)
        )
        next(loader)
        times.append(time.perf_counter() - started)
        for _ in range(0 if repeat else 6144 // batch_size):
            next(loader)
            peak = max(peak, process.memory_info().rss)
        loader.close()
    return statistics.median(times), before, peak
