"""A looped transformer that sorts digits. Its loops, and how many are backpropagated, grow with the step.

python examples/looped.py --optim.name muon
"""

import json
import os
import sys
from pathlib import Path
from random import Random
from typing import Any

import torch
from torch import Tensor, nn

import megatrain

LENGTH, DIGITS, WIDTH = 5, 6, 32


class LoopedTransformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.digits, self.places = nn.Embedding(DIGITS, WIDTH), nn.Parameter(torch.randn(LENGTH, WIDTH))
        self.core = nn.TransformerEncoderLayer(WIDTH, 2, 4 * WIDTH, dropout=0, batch_first=True)
        self.head = nn.Linear(WIDTH, DIGITS)

    def forward(self, digits: Tensor, loops: int, window: int) -> Tensor:
        inputs = self.digits(digits) + self.places
        state = torch.zeros_like(inputs)
        with torch.no_grad():
            for _ in range(loops - window):
                state = self.core(state + inputs)
        for _ in range(window):
            state = self.core(state + inputs)
        return self.head(state).float()


class Sorting(megatrain.Task):
    def __init__(self, steps_per_stage: int = 40) -> None:
        self.steps_per_stage = steps_per_stage

    def model(self) -> nn.Module:
        return LoopedTransformer()

    def blocks(self, model: LoopedTransformer) -> list[nn.Module]:
        return [model.core]

    def encode(self, record: dict[str, Any]) -> tuple[Tensor, Tensor]:
        return torch.tensor(record["digits"]), torch.tensor(sorted(record["digits"]))

    def loss(
        self, model: LoopedTransformer, batch: tuple[Tensor, Tensor], step: megatrain.Step
    ) -> dict[str, Tensor]:
        digits, answer = batch
        loops, window = [(1, 1), (2, 1), (4, 2)][min((step.number - 1) // self.steps_per_stage, 2)]
        logits = model(digits, loops, window)
        return {
            "loss": nn.functional.cross_entropy(logits.mT, answer, reduction="none").mean(1),
            "solved": (logits.argmax(-1) == answer).all(1),
            "loops": torch.full_like(digits[:, 0], loops),
        }


def prepare(folder: Path) -> dict[str, Any]:
    """Write the data, which every rank may do at once, and give the settings."""
    folder.mkdir(parents=True, exist_ok=True)
    random = Random(0)
    lines = (json.dumps({"digits": random.choices(range(DIGITS), k=LENGTH)}) + "\n" for _ in range(3000))
    (draft := folder / f"{os.getpid()}.part").write_text("".join(lines))
    draft.replace(folder / "digits.jsonl")
    return {
        "output_dir": "runs/looped",
        "data": {"train": folder / "digits.jsonl", "held_out": 0.04},
        "train": {"batch_size": 32, "max_steps": 200},
        "optim": {"lr": 1e-2, "warmup": 10},
        "eval": {"every": 40},
        "log": {"every": 20},
    }


if __name__ == "__main__":
    megatrain.train(Sorting(), prepare(Path("runs/looped-data")), sys.argv[1:])
