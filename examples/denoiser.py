"""A class-conditional diffusion model of 8x8 shapes, from Parquet, with samples in TensorBoard.

torchrun --nproc-per-node 2 examples/denoiser.py
"""

import math
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import Tensor, nn

import megatrain

SIDE, WIDTH = 8, 192
SHAPES = ("row", "column", "square", "cross")
NO_LABEL = len(SHAPES)


def draw_shape(shape: str, y: int, x: int) -> np.ndarray:
    down, across = np.abs(np.indices((SIDE, SIDE)) - np.array([y, x])[:, None, None])
    inked = {
        "row": down == 0,
        "column": across == 0,
        "square": np.maximum(down, across) == 2,
        "cross": (down == across) & (down <= 2),
    }
    return np.where(inked[shape], 1, -1).astype(np.float32)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, hidden: Tensor, condition: Tensor) -> Tensor:
        return hidden + self.down(nn.functional.gelu(self.up(self.norm(hidden) + condition)))


class Denoiser(nn.Module):
    """Predicts the clean image."""

    def __init__(self) -> None:
        super().__init__()
        self.pixels, self.time = nn.Linear(SIDE**2, WIDTH), nn.Linear(1, WIDTH)
        self.label = nn.Embedding(len(SHAPES) + 1, WIDTH)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head = nn.Linear(WIDTH, SIDE**2)

    def forward(self, noisy: Tensor, time: Tensor, label: Tensor) -> Tensor:
        hidden, condition = self.pixels(noisy.flatten(1)), self.time(time[:, None]) + self.label(label)
        for block in self.blocks:
            hidden = block(hidden, condition)
        return self.head(hidden).view_as(noisy).float()


def mix(clean: Tensor, noise: Tensor, time: Tensor) -> Tensor:
    """The cosine schedule: the image at time 0, and pure noise at 1."""
    angle = time[:, None, None] * math.pi / 2
    return angle.cos() * clean + angle.sin() * noise


def generate(model: nn.Module, labels: Tensor, steps: int = 20, guidance: float = 1.5) -> Tensor:
    """DDIM, with classifier-free guidance."""
    images = torch.randn(len(labels), SIDE, SIDE, device=labels.device)
    for left in range(steps, 0, -1):
        time, angle = images.new_full(labels.shape, left / steps), left / steps * math.pi / 2
        unguided = model(images, time, torch.full_like(labels, NO_LABEL))
        clean = unguided.lerp(model(images, time, labels), guidance).clamp(-1, 1)
        images = mix(clean, (images - math.cos(angle) * clean) / math.sin(angle), time - 1 / steps)
    return images


class Diffusion(megatrain.Task):
    def model(self) -> nn.Module:
        return Denoiser()

    def encode(self, record: dict[str, Any]) -> dict[str, Any]:
        return {"image": np.reshape(record["pixels"], (SIDE, SIDE)), "label": SHAPES.index(record["shape"])}

    def loss(self, model: Denoiser, batch: dict[str, Tensor], step: megatrain.Step) -> dict[str, Tensor]:
        clean, label, time = batch["image"], batch["label"], step.uniform("time")
        if step.training:
            label = label.masked_fill(step.uniform("drop the label") < 0.1, NO_LABEL)
        error = model(mix(clean, step.normal("noise", (SIDE, SIDE)), time), time, label) - clean
        pixels = error.square().mean((1, 2))
        edges = error.diff(dim=1).square().mean((1, 2)) + error.diff(dim=2).square().mean((1, 2))
        return {"loss": pixels + 0.1 * edges, "pixels": pixels, "edges": edges}

    def sample(self, model: Denoiser, event: megatrain.Event) -> None:
        images = generate(model, torch.arange(len(SHAPES), device=event.device).repeat_interleave(8))
        if event.tensorboard:
            framed = nn.functional.pad((images + 1) / 2, (1, 1, 1, 1), value=0.3)
            event.tensorboard.add_images("samples", framed[:, None].clamp(0, 1), event.step)


def prepare(folder: Path) -> dict[str, Any]:
    """Write the data, which every rank may do at once, and give the settings."""
    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    for name, count in (("train", 2048), ("eval", 128)):
        shapes = random.choice(SHAPES, count).tolist()
        pixels = [draw_shape(shape, *random.integers(2, SIDE - 2, 2)).ravel() for shape in shapes]
        pq.write_table(pa.table({"shape": shapes, "pixels": pixels}), draft := folder / f"{os.getpid()}.part")
        draft.replace(folder / f"{name}.parquet")
    return {
        "output_dir": "runs/denoiser",
        "data": {"train": folder / "train.parquet", "eval": folder / "eval.parquet"},
        "train": {"batch_size": 64, "max_steps": 300},
        "optim": {"name": "muon", "lr": 5e-3, "warmup": 10},
        "eval": {"every": 100},
        "log": {"every": 50, "sample_every": 100},
    }


if __name__ == "__main__":
    megatrain.train(Diffusion(), prepare(Path("runs/denoiser-data")), sys.argv[1:])
