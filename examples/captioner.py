"""An image-and-text model. Only some rows have an image, its patch filters are frozen, and a file is missing.

deepspeed examples/captioner.py --ds_config zero3.json
"""

import json
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

import megatrain

WIDTH = 32
COLOURS = {"red": (1, 0, 0), "green": (0, 1, 0), "blue": (0, 0, 1), "yellow": (1, 1, 0)}
WORDS = [*COLOURS, "top", "bottom", "left", "right", "describe", "repeat", "."]


class Captioner(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, 8, kernel_size=4, stride=4).requires_grad_(False)
        self.projector, self.image_gain = nn.Linear(8 * 4, WIDTH), nn.Parameter(torch.tensor(4.0))
        self.words, self.places = nn.Embedding(len(WORDS), WIDTH), nn.Embedding(8, WIDTH)
        # `blocks` run for every batch, and are gathered one by one. The rest is gathered for the whole pass.
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, dropout=0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Linear(WIDTH, len(WORDS))

    def forward(self, ids: Tensor, images: list[list[Tensor]]) -> Tensor:
        hidden = self.words(ids) + self.places.weight[: ids.shape[1]]
        if rows := [row for row, some in enumerate(images) if some]:
            features = self.patches(torch.stack([images[row][0] for row in rows])).flatten(1)
            hidden[rows] += self.image_gain * self.projector(features)[:, None]
        later = torch.ones(ids.shape[1], ids.shape[1], dtype=torch.bool, device=ids.device).triu(1)
        for block in self.blocks:
            hidden = block(hidden, src_mask=later, is_causal=True)
        return self.head(hidden).float()


class Captioning(megatrain.Task):
    def model(self) -> nn.Module:
        return Captioner()

    def encode(self, record: dict[str, Any]) -> dict[str, Any]:
        prompt, answer = ([WORDS.index(word) for word in record[key].split()] for key in ("prompt", "answer"))
        ids = torch.tensor(prompt + answer)
        return {
            "text": {"ids": ids, "is_target": torch.arange(len(ids)) >= len(prompt)},
            "images": [
                torch.tensor(np.array(Image.open(path))).permute(2, 0, 1) / 255 for path in record["images"]
            ],
            "kind": record["prompt"].split()[0],
        }

    def weight(self, row: dict[str, Any]) -> int:
        return int(row["text"]["is_target"].sum())

    def loss(self, model: Captioner, batch: dict[str, Any], step: megatrain.Step) -> dict[str, Tensor]:
        ids, is_target = batch["text"]["ids"], batch["text"]["is_target"][:, 1:]
        logits = model(ids[:, :-1], batch["images"])
        by_row = (nn.functional.cross_entropy(logits.mT, ids[:, 1:], reduction="none") * is_target).sum(1)
        return {
            "loss": by_row,
            "on_images": by_row[[kind == "describe" for kind in batch["kind"]]],
            "accuracy": (logits.argmax(-1) == ids[:, 1:]) & is_target,
        }

    def on_epoch_end(self, event: megatrain.Event) -> None:
        gain = event.weights()["image_gain"]
        if event.tensorboard:
            event.tensorboard.add_scalar("image_gain", gain.item(), event.step)


def make_record(random: np.random.Generator, path: Path) -> dict[str, Any]:
    colour, (y, x) = str(random.choice(list(COLOURS))), random.integers(0, 2, 2)
    if random.random() < 0.5:
        return {"prompt": f"repeat {colour} .", "answer": f"{colour} .", "images": []}
    image = random.integers(0, 56, (8, 8, 3))
    image[4 * y : 4 * y + 4, 4 * x : 4 * x + 4] += 200 * np.array(COLOURS[colour])
    Image.fromarray(image.astype(np.uint8)).save(draft := path.with_name(f"{os.getpid()}.part"), "PNG")
    draft.replace(path)
    answer = f"{colour} {('top', 'bottom')[y]} {('left', 'right')[x]} ."
    return {"prompt": "describe", "answer": answer, "images": [str(path)]}


def prepare(folder: Path) -> dict[str, Any]:
    """Write the data, which every rank may do at once, and give the settings."""
    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    records = [make_record(random, folder / f"{index}.png") for index in range(400)]
    records.append({"prompt": "describe", "answer": "red top left .", "images": [str(folder / "lost.png")]})
    for name, some in (("eval", records[:64]), ("train", records[64:])):
        (draft := folder / f"{os.getpid()}.part").write_text("".join(json.dumps(r) + "\n" for r in some))
        draft.replace(folder / f"{name}.jsonl")
    return {
        "output_dir": "runs/captioner",
        "data": {"train": folder / "train.jsonl", "eval": folder / "eval.jsonl", "max_bad_rows": 1},
        "train": {"batch_size": 16, "max_steps": 100},
        "optim": {"lr": 1e-2, "warmup": 5},
        "eval": {"every": 50},
    }


if __name__ == "__main__":
    megatrain.train(Captioning(), prepare(Path("runs/captioner-data")), sys.argv[1:])
