"""How the loaders' time and memory grow with the number of weighted sources. Each case has a new process."""

import argparse
import json
import multiprocessing
import random
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import Any

from megatrain.config.data import DataConfig
from megatrain.data.batch import Encoded, LoaderPlan
from megatrain.data.catalog import Cataloguer
from megatrain.data.fingerprint import fingerprint
from megatrain.data.loaders import open_packed_loader, open_record_loader
from megatrain.data.revision import Past, revise
from megatrain.data.sources.source import open_sources
from megatrain.data.stream.layout import ORDER_VERSION
from megatrain.data.tokenizer.loading import load_tokenizer
from megatrain.data.tokenizer.training import train_tokenizer

_WORDS = ["the", "a", "cat", "dog", "bird", "sees", "finds", "under", "over", "red", "small", "river"]
_COLUMNS = ("survey s", "first batch s", "step ms", "revision s", "memory MB")


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sources", type=int, nargs="+", default=[200, 2000])
    parser.add_argument("--records", type=int, default=100, help="in each source")
    parser.add_argument("--batch_size", type=int, default=16)
    parser.add_argument("--steps", type=int, default=30)
    options = parser.parse_args(arguments)
    generator = random.Random(0)
    texts = [" ".join(generator.choices(_WORDS, k=60)) for _ in range(options.records)]
    with tempfile.TemporaryDirectory() as folder:
        train_tokenizer(texts, Path(folder, "tokenizer"), 300)
        for number in range(max(options.sources)):
            lines = (json.dumps({"text": f"{number} {text}"}) + "\n" for text in texts)
            Path(folder, str(number)).mkdir()
            Path(folder, str(number), "data.jsonl").write_text("".join(lines))
        print(f"{'loader':<10}{'sources':>8}" + "".join(f"{name:>15}" for name in _COLUMNS))
        for is_packed in (True, False):
            for count in options.sources:
                with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
                    figures = pool.submit(_measure, folder, count, is_packed, options).result()
                name = "packed" if is_packed else "records"
                print(f"{name:<10}{count:>8}" + "".join(f"{each:>15.2f}" for each in figures), flush=True)


def _measure(folder: str, count: int, is_packed: bool, options: argparse.Namespace) -> list[float]:
    """Times are the process's CPU time, over all its threads."""
    tokenizer, memory = load_tokenizer(f"{folder}/tokenizer"), _peak_megabytes()
    sources: Any = [{"path": f"{folder}/{number}", "weight": 1 + number % 7} for number in range(count)]
    times = [time.process_time()]

    def survey(data: DataConfig) -> Cataloguer:
        opened = open_sources(data, packed=True)
        fingerprint(data, opened)
        return Cataloguer(data, opened, ORDER_VERSION)

    data = DataConfig(train=sources, seq_len=256, queue_size=1)
    catalog = survey(data).catalog()
    times.append(time.process_time())
    plan = LoaderPlan(0, lambda _: options.batch_size, catalog=catalog)
    loader: Any = (
        open_packed_loader(data, tokenizer, plan) if is_packed else open_record_loader(data, Encoded, plan)
    )
    for steps in (1, options.steps):
        for _ in range(steps):
            batch = next(loader)
        times.append(time.process_time())
    loader.close()
    without_first = DataConfig(train=sources[1:], seq_len=256)
    revise(catalog, Past(batch.position, options.steps + 1, batch.consumed, 0), survey(without_first))
    times.append(time.process_time())
    spans = [end - start for start, end in pairwise(times)]
    return [spans[0], spans[1], 1e3 * spans[2] / options.steps, spans[3], _peak_megabytes() - memory]


def _peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
