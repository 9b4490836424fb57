"""SFT on images beside TRL's: SmolVLM-256M's architecture and processor, with the tower frozen on both sides.

Each side runs in a process of its own, on the same rows in fp32. The first step isn't counted.
"""

import argparse
import json
import multiprocessing
import random
import resource
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from PIL import Image

import megatrain
from megatrain.tasks.sft import Sft

_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_WORDS = ["the", "a", "red", "small", "house", "stands", "beside", "river", "under", "green", "tree", "and"]
_RATE = 1e-5

Steps = list[tuple[float, float]]
"""When each ended, in seconds of CPU time and on the clock."""


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("benchmark.py images", description=__doc__)
    parser.add_argument("--depth", type=float, default=1.0, help="the share of both stacks' layers to keep")
    parser.add_argument("--batch_size", type=int, default=8)
    parser.add_argument("--steps", type=int, default=4)
    options = parser.parse_args(arguments)
    print("| Trainer | CPU seconds a step | Seconds a step | Peak MiB |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        _write_inputs(Path(name), options)
        for title, side in (("megatrain", _ours), ("TRL", _trl)):
            with multiprocessing.get_context("fork").Pool(1) as pool:
                steps, peak = pool.apply(_measured, (side, Path(name), options))
            cpu, wall = np.diff(steps, axis=0).mean(0)
            print(f"| {title} | {cpu:.2f} | {wall:.2f} | {peak:.0f} |", flush=True)


def _write_inputs(folder: Path, options: argparse.Namespace) -> None:
    """One tile a picture, and replies of 10 to 200 words."""
    config = transformers.AutoConfig.from_pretrained(_MODEL)
    for part in (config.text_config, config.vision_config):
        part.num_hidden_layers = max(1, round(part.num_hidden_layers * options.depth))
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


def _measured(side: Any, folder: Path, options: argparse.Namespace) -> tuple[Steps, float]:
    steps: Steps = []
    side(folder, options, lambda: steps.append((time.process_time(), time.perf_counter())))
    return steps, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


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
        "precision": "fp32",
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
        bf16=False,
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
