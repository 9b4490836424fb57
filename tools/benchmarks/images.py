"""SFT on images beside TRL's: SmolVLM-256M's architecture and processor, with the tower frozen on both sides.

Each side runs in a process of its own, in turn, on the same rows. The first two steps aren't counted.
"""

import argparse
import json
import multiprocessing
import random
import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

import megatrain
from megatrain.engines.precision import has_bf16
from megatrain.tasks.sft import Sft
from tools.benchmarks.trial import peak_bytes

_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_WORDS = ["the", "a", "red", "small", "house", "stands", "beside", "river", "under", "green", "tree", "and"]
_RATE = 1e-5


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("benchmark.py images", description=__doc__)
    parser.add_argument("--batch_size", type=int, default=4)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--fp32", action="store_true", help="leave the bf16 hardware unused")
    options = parser.parse_args(arguments)
    options.bf16 = has_bf16(torch.device("cpu")) and not options.fp32
    print("| Trainer | Seconds a step | Peak GiB |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        _write_inputs(Path(name), options)
        for title, side in [("megatrain", _ours), ("TRL", _trl)] * options.repeats:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                seconds, peak = pool.submit(_measured, side, Path(name), options).result()
            print(f"| {title} | {seconds:.2f} | {peak / 2**30:.2f} |", flush=True)


def _write_inputs(folder: Path, options: argparse.Namespace) -> None:
    """One tile a picture, and replies of 10 to 200 words."""
    config = transformers.AutoConfig.from_pretrained(_MODEL)
    transformers.AutoModelForImageTextToText.from_config(config).float().save_pretrained(folder / "model")
    transformers.AutoProcessor.from_pretrained(_MODEL, do_image_splitting=False).save_pretrained(
        folder / "model"
    )
    generator, pixels = random.Random(0), np.random.default_rng(0)
    with (folder / "rows.jsonl").open("w") as file:
        for index in range(options.batch_size * options.steps):
            Image.fromarray(pixels.integers(256, size=(384, 512, 3), dtype=np.uint8)).save(
                folder / f"{index}.jpg"
            )
            reply = " ".join(generator.choices(_WORDS, k=generator.randint(10, 200)))
            record = {
                "prompt": [{"role": "user", "content": "Describe the picture."}],
                "completion": [{"role": "assistant", "content": reply}],
                "images": [str(folder / f"{index}.jpg")],
            }
            print(json.dumps(record), file=file)


def _measured(side: Any, folder: Path, options: argparse.Namespace) -> tuple[float, int]:
    steps: list[tuple[float, int]] = []
    shutil.rmtree(folder / "ours", ignore_errors=True)
    side(folder, options, lambda: steps.append((time.perf_counter(), peak_bytes())))
    return float(np.diff([ended for ended, _ in steps[1:]]).mean()), steps[-1][1]


def _ours(folder: Path, options: argparse.Namespace, note: Any) -> None:
    class Timed(Sft):
        def on_step_end(self, event: Any) -> None:
            note()

    settings = {
        "output_dir": str(folder / "ours"),
        "model.path": str(folder / "model"),
        # The queue is then as far ahead when the count begins as when it ends.
        "data": {"train": str(folder / "rows.jsonl"), "shuffle": False, "queue_size": 1},
        "train": {"batch_size": options.batch_size, "max_steps": options.steps},
        "optim.lr": _RATE,
        "precision": "amp_bf16" if options.bf16 else "fp32",
        "compile": True,
        "device": "cpu",
    }
    megatrain.train(Timed(), settings)


def _trl(folder: Path, options: argparse.Namespace, note: Any) -> None:
    import datasets
    from trl import SFTConfig, SFTTrainer

    class Timed(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            note()

    model = transformers.AutoModelForImageTextToText.from_pretrained(folder / "model")
    for part in (model.model.vision_model, model.model.connector):
        part.requires_grad_(False)
    records = datasets.Dataset.from_list([json.loads(line) for line in (folder / "rows.jsonl").open()])
    config = SFTConfig(
        output_dir=str(folder / "trl"),
        use_cpu=True,
        bf16=options.bf16,
        per_device_train_batch_size=options.batch_size,
        train_sampling_strategy="sequential",
        max_steps=options.steps,
        learning_rate=_RATE,
        gradient_checkpointing=False,
        max_length=None,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    SFTTrainer(
        model,
        config,
        train_dataset=records.cast_column("images", datasets.List(datasets.Image())),
        processing_class=transformers.AutoProcessor.from_pretrained(folder / "model"),
        callbacks=[Timed()],
    ).train()
