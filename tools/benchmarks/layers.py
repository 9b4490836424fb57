"""What `log.layers_every` and the record of the data's position cost a run."""

import argparse
import base64
import json
import random
import statistics
import tempfile
import time
import zlib
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from typing import Any

import numpy as np

import megatrain
from megatrain.data.stream.cursor import CursorState
from megatrain.data.stream.windows import Address
from megatrain.learning.task import Event
from megatrain.monitor.records import last_record_up_to
from megatrain.tasks.pretrain import Pretrain
from megatrain.training.positions import steps_between_positions
from megatrain.workflows.demo import make_assets

_ENGINES = {"One device": {}, "ZeRO-3": {"engine": "deepspeed", "ds_config": "zero3.json"}}
_MODEL = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4, "vocab_size": 4096}
_MODEL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
_WARM_UP, _EVERY = 2, 100


class _Timed(Pretrain):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, event: Event) -> None:
        self.ends.append(time.perf_counter())


def _step_times(folder: Path, engine: dict[str, Any], pairs: int) -> tuple[float, float]:
    """The median seconds of a plain step and of a measured one, which take turns in one run."""
    tokens = np.random.default_rng(0).integers(256, size=100_000, dtype=np.uint16)
    np.save(folder / "tokens.npy", tokens)
    settings = {
        "output_dir": tempfile.mkdtemp(dir=folder),
        "model": {"path": str(folder / "model"), "from_scratch": True, "overrides": _MODEL},
        "data": {"train": str(folder / "tokens.npy"), "seq_len": 256},
        # The last step also saves, so it is left out.
        "train": {"batch_size": 4, "max_steps": _WARM_UP + 2 * pairs + 1},
        "log": {"layers_every": 2, "every": 1000},
        "compile": False,
    }
    with redirect_stdout(StringIO()):
        megatrain.train(task := _Timed(), settings | engine)
    seconds = np.diff(task.ends)[_WARM_UP - 1 : -1]
    return statistics.median(seconds[0::2]), statistics.median(seconds[1::2])


def _large_position(rows: int) -> list[str]:
    """Each rank's part for one source, with a row on each rank. 32 ranks at a time read the same files."""
    draw, parts = random.Random(0).randrange, []
    for row in range(rows):
        if row % 32 == 0:
            cursors = tuple((place, draw(10**9), draw(10**6)) for place in range(3))
            address = Address(0, draw(100), draw(1000), cursors, draw(1 << 29))
        state = CursorState(address, draw(10), draw(1000), draw(10**9), draw(1 << 52))
        parts.append(json.dumps({f"lane {row}": [state.as_json()]}, separators=(",", ":")))
    return parts


def _positions(folder: Path, rows: int = 4096, steps: int = 10**6) -> str:
    parts, began = _large_position(rows), time.perf_counter()
    packed = base64.b64encode(zlib.compress("\n".join(parts).encode()))
    packing_s, every = time.perf_counter() - began, steps_between_positions(rows)
    path = folder / "positions.jsonl"
    path.write_text(
        "".join(json.dumps({"step": n, "position": "x" * 999}) + "\n" for n in range(1, steps, every))
    )
    began = time.perf_counter()
    last_record_up_to(path, steps // 2)
    return (
        f"A position of {rows:,} rows takes {len(packed) / 1e3:.0f} kB and {1e3 * packing_s:.0f} ms "
        f"every {every} steps: {len(packed) * steps / every / 1e9:.2f} GB in {steps:,} steps. "
        f"Finding one among them takes {1e3 * (time.perf_counter() - began):.1f} ms."
    )


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("benchmark.py layers", description=__doc__)
    parser.add_argument("--pairs", type=int, default=7, help="how many steps of each kind to time")
    pairs = parser.parse_args(arguments).pairs
    with tempfile.TemporaryDirectory() as name:
        make_assets(folder := Path(name, "assets"))
        print(f"| Engine | A plain step | A measured step | Cost every {_EVERY} steps |\n|---|---|---|---|")
        for title, engine in _ENGINES.items():
            plain, measured = _step_times(folder, engine, pairs)
            print(f"| {title} | {plain:.3f} s | {measured:.3f} s | {(measured / plain - 1) / _EVERY:.2%} |")
        print(_positions(folder))
