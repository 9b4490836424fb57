"""How long training waits for each save of a real run, in the background and blocking.

The batch is tiny, as it has no bearing on a checkpoint's size. The time between saves is shown too, since
on a CPU the writing thread takes its cycles from training.
"""

import argparse
import contextlib
import io
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

_SETTINGS = """--data.seq_len 32 --train.batch_size 1 --train.max_steps 100000 --compile false
--checkpoint.keep 1 --log.tensorboard false"""


def main(arguments: list[str]) -> None:
    options = _parse(arguments)
    print("| Save | Checkpoint | Stall: median | Each | From one save to the next |\n" + "|---" * 5 + "|")
    medians = []
    for name, background in (("blocking", False), ("background", True)):
        saves, size = _run(options, background)
        stalls = [end - start for start, end in saves]
        period = (saves[-1][0] - saves[0][0]) / (len(saves) - 1)
        medians.append(statistics.median(stalls))
        each = ", ".join(f"{stall:.2f}" for stall in stalls)
        print(f"| {name} | {size / 1e9:.2f} GB | {medians[-1]:.2f} s | {each} | {period:.1f} s |", flush=True)
    print(f"\nA background save stalls training for {medians[1] / medians[0]:.0%} of a blocking save's time.")


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="benchmark.py save", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--saves", type=int, default=4, help="at least 2")
    parser.add_argument(
        "--every", type=int, default=12, help="steps between saves; enough for a write to end"
    )
    parser.add_argument("--folder", help="a folder on the disk to measure; the temporary one by default")
    options = parser.parse_args(arguments)
    if options.saves < 2:
        parser.error("--saves must be at least 2")
    return options


def _run(options: argparse.Namespace, background: bool) -> tuple[list[tuple[float, float]], int]:
    """When the loop began and ended each save, and a checkpoint's size."""
    from megatrain.cli.main import main as megatrain
    from megatrain.training.saving import Saver

    saves: list[tuple[float, float]] = []
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        corpus, run = Path(name, "corpus.jsonl"), Path(name, "run")
        corpus.write_text(json.dumps({"text": str(__doc__) * 50}) + "\n")
        flags = [*_SETTINGS.split(), "--model.path", options.model, "--data.train", str(corpus)]
        flags += [
            "--checkpoint.every",
            str(options.every),
            "--checkpoint.background",
            str(background).lower(),
        ]
        flags += ["--train.stop_after", str(options.every * options.saves), "--output_dir", str(run)]
        timed = _timed(Saver.save_if_due, saves)
        with patch.object(Saver, "save_if_due", timed), contextlib.redirect_stdout(io.StringIO()):
            megatrain(["pretrain", *flags])
        return saves, sum(path.stat().st_size for path in run.glob("checkpoints/step_*/*.safetensors"))


def _timed(save_if_due: Callable[..., None], saves: list[tuple[float, float]]) -> Callable[..., None]:
    def timed(saver: Any, *arguments: Any) -> None:
        earlier, began = saver.saved_step, time.monotonic()
        save_if_due(saver, *arguments)
        if saver.saved_step != earlier:
            saves.append((began, time.monotonic()))

    return timed
