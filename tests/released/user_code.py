"""A user's own code, as written against the release. The stored runs keep a copy of it."""

import torch
from torch import nn

import megatrain


def shout(record):
    return None if len(record["text"]) % 5 == 0 else record | {"text": record["text"].upper()}


def score(prompts, completions, letter, log_metric, **columns):
    log_metric("characters", sum(map(len, completions)) / len(completions))
    return [text.count(wanted) - 0.1 * len(text) for text, wanted in zip(completions, letter, strict=True)]


class Network(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.frozen, self.gain = nn.Linear(3, 8).requires_grad_(False), nn.Parameter(torch.tensor(1.5))
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(2))
        self.dropout, self.head = nn.Dropout(dropout), nn.Linear(8, 1)
        self.register_buffer("shift", torch.linspace(-1, 1, 8))

    def forward(self, points):
        hidden = self.frozen(points) + self.shift
        for block in self.blocks:
            hidden = hidden + self.dropout(block(hidden))
        return self.gain * self.head(hidden)[:, 0].float()


class Regression(megatrain.Task):
    def __init__(self, dropout=0.0):
        self.dropout = dropout

    def model(self):
        return Network(self.dropout)

    def encode(self, record):
        return {"x": torch.tensor(record["x"]), "y": record["y"], "count": record["count"]}

    def weight(self, row):
        return row["count"]

    def loss(self, model, batch, step):
        noise = step.normal("noise", (3,)) * step.uniform("scale")[:, None]
        error = model(batch["x"] + 0.1 * noise) - batch["y"]
        return {"loss": error.square() * batch["count"], "distance": error.abs()}
