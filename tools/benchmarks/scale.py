"""What one rank of a large cluster does and holds, with batches of 4,096 rows of 4,096 tokens.

Each figure comes from a fresh process that plays one rank. Times are CPU seconds.
"""

import argparse
import gc
import json
import math
import multiprocessing
import os
import random
import re
import secrets
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import psutil
import torch

from megatrain.checkpoint import tensor_files
from megatrain.checkpoint.manifest import (
    MANIFEST,
    Manifest,
    ManifestBuilder,
    Part,
    StoredFile,
    entry_file,
    tensor_file,
)
from megatrain.checkpoint.writer import Receipts, seal
from megatrain.config.data import DataConfig
from megatrain.data.batch import Encoded, LoaderPlan
from megatrain.data.formats import decoding
from megatrain.data.loaders import eval_sets, open_packed_loader, open_record_loader
from megatrain.data.records.documents import DocumentEncoder
from megatrain.distributed.shards import Shard
from megatrain.io.integer_table import pack_table
from megatrain.io.storage import File, Folder

_BATCH = _SEQ_LEN = 4096
_STEPS = 12
_MB = 10**6


class _Inputs:
    """Made once, from excerpts of one text."""

    def __init__(self, folder: Path, text: Path, tokenizer: str) -> None:
        self.folder, self._text_path, self._tokenizer = folder, text, tokenizer

    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(self._tokenizer, model_max_length=10**9)

    def texts(self, sizes: list[int]) -> list[str]:
        text, generator = self._text_path.read_text(), random.Random(len(sizes))
        text *= 2 + max(sizes) // len(text)
        return [text[(start := generator.randrange(len(text) - size)) : start + size] for size in sizes]

    def lines(self, sizes: list[int]) -> bytes:
        return "".join(json.dumps({"text": text}) + "\n" for text in self.texts(sizes)).encode()

    def web(self, megabytes: float) -> bytes:
        generator = random.Random(0)
        return self.lines([generator.randint(200, 6000) for _ in range(int(megabytes * _MB) // 3200)])

    def made(self, name: str, make: Callable[[Path], object]) -> str:
        if not (self.folder / name).exists():
            make(self.folder / name)
        return str(self.folder / name)

    def shards(self) -> str:
        """64 of about 30 MB of text."""

        def make(folder: Path) -> None:
            import zstandard

            folder.mkdir()
            generator = random.Random(0)
            # Excerpts of one text repeat each other, and would compress better than a corpus does.
            text = re.sub(rb"(?<=[a-z]) ", lambda _: b"%x " % generator.randrange(16), self.web(2.4))
            frame = zstandard.compress(text)
            for number in range(64):
                (folder / f"{number}.jsonl.zst").write_bytes(frame * generator.randint(10, 12))

        return self.made("shards", make)


@contextmanager
def _peak_memory() -> Iterator[Callable[[], float]]:
    """Gives the most MB that the process has grown by."""
    process, done = psutil.Process(), threading.Event()
    seen = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.01):
            seen.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    yield lambda: (max(*seen, process.memory_info().rss) - seen[0]) / _MB
    done.set()


@contextmanager
def _counted(owner: Any, name: str, size: Callable[..., int]) -> Iterator[list[int]]:
    """The sizes of a function's calls, from its result and arguments."""
    real, sizes = getattr(owner, name), []

    def counting(*arguments: Any) -> Any:
        sizes.append(size(result := real(*arguments), *arguments))
        return result

    with patch.object(owner, name, counting):
        yield sizes


def _plan(ranks: int, rank: int, epochs: int | None = None) -> LoaderPlan:
    return LoaderPlan(0, lambda _: _BATCH, rank, ranks, epochs)


def _take(loader: Any, steps: int) -> list[Any]:
    with closing(loader):
        return [next(loader) for _ in range(steps)]


def scanned_text(inputs: _Inputs, ranks: int) -> str:
    """Text scanned in 12 steps, of 64 zst shards; mean and most of 6 ranks"""
    data, tokenizer, found = DataConfig(train=inputs.shards(), seq_len=_SEQ_LEN), inputs.tokenizer(), []
    for rank in random.Random(0).sample(range(ranks), 6 if ranks > 64 else 1):
        with _counted(decoding._ChunkReader, "readinto", lambda count, *_: count) as sizes:
            _take(open_packed_loader(data, tokenizer, _plan(ranks, rank)), _STEPS)
        found.append(sum(sizes) / _MB)
    return f"{sum(found) / len(found):.0f}, {max(found):.0f} MB"


def record_work(inputs: _Inputs, ranks: int) -> str:
    """SFT's data work for a step, without encoding the rank's own rows"""

    def make(path: Path) -> None:
        turns = (
            [{"role": role, "content": text} for role in ("user", "assistant")]
            for text in inputs.texts([900] * 5000)
        )
        path.write_text("".join(json.dumps({"messages": each}) + "\n" for each in turns) * 40)

    data = DataConfig(train=inputs.made("chats.jsonl", make), seq_len=_SEQ_LEN, queue_size=1)
    gc.freeze()  # As the command line does after its imports.
    began = time.process_time()
    _take(open_record_loader(data, Encoded, _plan(ranks, 1, epochs=1)), steps := 49)
    return f"{(time.process_time() - began) / steps * 1e3:.0f} ms"


def mix_of_30(inputs: _Inputs, ranks: int) -> str:
    """A mix of 30 sources of 64 zst shards: memory, and the rank's part of the position"""
    sources = [{"path": inputs.shards(), "name": f"source {n}", "weight": 1 + n % 3} for n in range(30)]
    data, tokenizer = DataConfig.model_validate({"train": sources, "seq_len": _SEQ_LEN}), inputs.tokenizer()
    with _peak_memory() as peak:
        batch = _take(open_packed_loader(data, tokenizer, _plan(ranks, 1)), _STEPS)[-1]
        return f"{peak():.0f} MB, {len(json.dumps(batch.position)) / 1e3:.0f} kB"


def parquet_books(inputs: _Inputs, ranks: int) -> str:
    """Memory for books of 0.5 MB in 8 Parquet files"""
    return _memory(inputs, str(inputs.folder / "books"), ranks)


def huge_record(inputs: _Inputs, ranks: int) -> str:
    """Memory for one record of 20 MB, at batch 8"""
    return _memory(inputs, str(inputs.folder / "huge.jsonl"), ranks, batch=8)


def _memory(inputs: _Inputs, path: str, ranks: int, batch: int = _BATCH) -> str:
    import pyarrow.parquet  # noqa: F401 (Its libraries are no part of the loader.)

    tokenizer, plan = inputs.tokenizer(), LoaderPlan(0, lambda _: batch, ranks // 2, ranks)
    with _peak_memory() as peak:
        _take(open_packed_loader(DataConfig(train=path, seq_len=_SEQ_LEN), tokenizer, plan), 4)
        return f"{peak():.0f} MB"


def evaluation(inputs: _Inputs, ranks: int) -> str:
    """Text tokenized of an evaluation set of 100 MB"""
    path = inputs.made("eval.jsonl", lambda path: path.write_bytes(inputs.web(5) * 20))
    data = eval_sets(DataConfig(eval=path, seq_len=_SEQ_LEN))[""]
    with _counted(DocumentEncoder, "_encode_texts", lambda _, __, texts: sum(map(len, texts))) as sizes:
        with closing(open_packed_loader(data, inputs.tokenizer(), _plan(ranks, 1, epochs=1))) as loader:
            next(batch for batch in loader if batch.last)
        return f"{sum(sizes) / _MB:.1f} MB"


def bad_rows(inputs: _Inputs, ranks: int) -> str:
    """Bytes read in an epoch of a 200 MB file with five bad rows, over its size"""
    path = inputs.made("bad.jsonl", lambda path: path.write_bytes((inputs.web(4) * 10 + b"{oops\n") * 5))
    with _counted(File, "read", lambda content, *_: len(content)) as sizes:
        data = DataConfig(train=path, max_bad_rows=5)
        with closing(open_record_loader(data, Encoded, _plan(ranks, 0, epochs=1))) as loader:
            next(batch for batch in loader if batch.last)
        return f"{sum(sizes) / os.path.getsize(path):.2f}"


def _steps_over_even(inputs: _Inputs, name: str, sizes: list[int]) -> str:
    """A token for every four characters, as only the lengths matter."""
    path = inputs.made(name, lambda path: path.write_bytes(inputs.lines(sizes)))
    data, plan = DataConfig(train=path, seq_len=1024), LoaderPlan(0, lambda _: 256, epochs=1)
    steps = tokens = 0
    with (
        patch.object(
            DocumentEncoder, "_encode_texts", lambda _, texts: [[999] * (len(t) // 4) for t in texts]
        ),
        closing(open_packed_loader(data, inputs.tokenizer(), plan)) as loader,
    ):
        for steps, batch in enumerate(loader, 1):  # noqa: B007
            tokens += sum(len(row.input_ids) for row in batch.rows)
            if batch.last:
                break
    return f"{steps}; even would be {-(-tokens // (256 * 1024))}"


def equal_books(inputs: _Inputs, ranks: int) -> str:
    """Steps for 4,096 equal books, at batch 256"""
    return _steps_over_even(inputs, "equal.jsonl", [99_800] * 4096)


def two_books(inputs: _Inputs, ranks: int) -> str:
    """Steps for short documents and two books, at batch 256"""
    generator = random.Random(0)
    sizes = [generator.randint(200, 3800) for _ in range(19_700)] + [1_600_000] * 2
    return _steps_over_even(inputs, "two.jsonl", generator.sample(sizes, len(sizes)))


def _shapes_of_8b() -> dict[str, tuple[int, ...]]:
    """Llama 8B's weights and moments."""
    attention = {"q": (4096, 4096), "k": (1024, 4096), "v": (1024, 4096), "o": (4096, 4096)}
    block = attention | {
        "gate": (14336, 4096),
        "up": (14336, 4096),
        "down": (4096, 14336),
        "a": (4096,),
        "b": (4096,),
    }
    shapes = {f"model.layers.{n}.{name}.weight": shape for n in range(32) for name, shape in block.items()}
    shapes |= {"embed.weight": (128256, 4096), "head.weight": (128256, 4096), "norm.weight": (4096,)}
    kinds = ("model", "optimizer/exp_avg", "optimizer/exp_avg_sq")
    return {f"{kind}/{name}": shape for kind in kinds for name, shape in shapes.items()}


def _shard(shape: tuple[int, ...], ranks: int, rank: int, flat: bool) -> Shard:
    """As ZeRO-3 or FSDP divides a tensor, without values."""
    whole = math.prod(shape)
    step = 1 if flat else whole // shape[0]
    start, end = (min(whole, each * -(-whole // step // ranks) * step) for each in (rank, rank + 1))
    return Shard.from_flat_range(shape, start, torch.empty(end - start, device="meta"))


def _leave_receipts(folder: Path, ranks: int, flat: bool) -> None:
    """The receipts that the ranks leave of a save. Tensors of one shape have the same boxes."""
    folder.mkdir()
    shapes = _shapes_of_8b()
    kinds = sorted(set(shapes.values()))
    kind_of = np.array([kinds.index(shape) for shape in shapes.values()])
    listing = Part.of(0, {}, [(key, shape, "F32") for key, shape in shapes.items()], [])
    for rank in range(ranks):
        boxes, tables = [_shard(shape, ranks, rank, flat).boxes for shape in kinds], []
        for index in range(max(map(len, boxes))):
            own = [each[index] if index < len(each) else None for each in boxes]
            sides = np.array(
                [[*box.offsets, 0][:2] + [*box.values.shape, 1][:2] if box else [0] * 4 for box in own]
            )
            held = np.flatnonzero(sides[kind_of, 2])
            sizes = 4 * sides[kind_of[held], 2:].prod(axis=1)
            starts = 10**5 + 8 * len(held) * len(str(rank)) + np.cumsum(sizes) - sizes
            tables.append(
                np.column_stack([held, 0 * held + rank, 0 * held + index, starts, sides[kind_of[held]]])
            )
        names = [entry_file(rank), *(tensor_file(rank, index) for index in range(len(tables)))]
        part = listing._replace(
            number=rank,
            files={name: StoredFile(10**7, secrets.token_hex(32)) for name in names},
            entries=[f"random/{rank}", f"position/lane {rank}", "position/row"],
            boxes=pack_table(np.concatenate(tables)),
        )
        (folder / f"rank_{rank:05d}.token.done").write_text(json.dumps(part))


def _seal(folder: Path, ranks: int) -> str:
    """Training is held for as long as the saving thread keeps Python's lock."""
    builder, gaps = ManifestBuilder(), [0.0]
    builder.add(Part(*json.loads((folder / "rank_00000.token.done").read_bytes())))

    def collect_and_seal() -> float:
        Receipts(Folder.at(folder), "token").collect(builder, ranks)
        seal(Folder.at(folder), builder)
        return time.thread_time()

    with _peak_memory() as peak, ThreadPoolExecutor(1) as pool:
        saving = pool.submit(collect_and_seal)
        while not saving.done():
            before = time.process_time()
            time.sleep(0.01)
            gaps.append(time.process_time() - before)
        return f"save {saving.result():.1f} s, {peak():.0f} MB, longest hold {max(gaps):.2f} s"


def _open(folder: Path, ranks: int, flat: bool) -> str:
    shards = {key: _shard(shape, ranks, ranks // 5, flat) for key, shape in _shapes_of_8b().items()}
    with _peak_memory() as peak:
        began = time.thread_time()
        manifest = Manifest.decode((folder / MANIFEST).read_bytes(), str(folder))
        for key, shard in shards.items():
            list(tensor_files.plan_reads(manifest.tensors[key], shard.boxes))
        return f"resume {time.thread_time() - began:.1f} s, {peak():.0f} MB"


def bookkeeping(inputs: _Inputs, ranks: int, flat: bool = False) -> str:
    """Checkpoint bookkeeping for 8B under FSDP: on the first rank at a save, and on each at a resume"""
    kept = inputs.made(f"receipts {ranks} {flat}", lambda folder: _leave_receipts(folder, ranks, flat))
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(shutil.copytree(kept, Path(temporary, "step")))
        return f"{_in_fresh_process(_seal, folder, ranks)}; {_in_fresh_process(_open, folder, ranks, flat)}"


def zero_bookkeeping(inputs: _Inputs, ranks: int) -> str:
    """The same under ZeRO-3"""
    return bookkeeping(inputs, ranks, flat=True)


def _make_large_inputs(inputs: _Inputs) -> None:
    """Ahead of the processes whose memory is measured."""
    import pyarrow.parquet

    def books(folder: Path) -> None:
        folder.mkdir()
        table = pyarrow.table({"text": inputs.texts([500_000] * 256)})
        pyarrow.parquet.write_table(table, folder / "0.parquet", row_group_size=64)
        for number in range(1, 8):
            os.link(folder / "0.parquet", folder / f"{number}.parquet")

    inputs.made("books", books)
    inputs.made("huge.jsonl", lambda path: path.write_bytes(inputs.lines([20 * _MB])))
    inputs.shards()


_BY_RANKS: list[Any] = [
    bookkeeping,
    zero_bookkeeping,
    scanned_text,
    record_work,
    mix_of_30,
    parquet_books,
    evaluation,
]
_ONCE = [huge_record, bad_rows, equal_books, two_books]


def _in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main(arguments: list[str]) -> None:
    lines = {line.__name__: line for line in _BY_RANKS + _ONCE}
    parser = argparse.ArgumentParser(prog="benchmark.py scale", description=__doc__)
    default_text = Path(__file__).resolve().parents[3] / "shared" / "data" / "tinyshakespeare.txt"
    parser.add_argument("--text", type=Path, default=default_text, help="text to make the documents from")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--ranks", type=int, nargs="+", default=[64, 504, 512, 4096])
    parser.add_argument("--lines", nargs="+", choices=list(lines), default=list(lines))
    parser.add_argument("--folder", type=Path, help="keeps the inputs, about 2 GB, for the next time")
    options = parser.parse_args(arguments)
    if not options.text.is_file():
        parser.error(f"{options.text} doesn't exist; give any plain text file as --text")
    with tempfile.TemporaryDirectory() as temporary:
        inputs = _Inputs(options.folder or Path(temporary), options.text, options.tokenizer)
        inputs.folder.mkdir(exist_ok=True)
        _in_fresh_process(_make_large_inputs, inputs)
        for line in map(lines.__getitem__, options.lines):
            print(line.__doc__, flush=True)
            for ranks in (
                options.ranks if line in _BY_RANKS else options.ranks[-1:] if line is bad_rows else [1]
            ):
                print(f"  {ranks:>5} ranks  {_in_fresh_process(line, inputs, ranks)}", flush=True)
