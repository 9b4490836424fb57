"""Training in plain PyTorch and `transformers`: one process, one document at a time, no engine."""

from contextlib import closing
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from torch.nn import functional as F

from megatrain.data.batch import LoaderPlan
from tests.runs import task_for


@dataclass
class Trained:
    start: dict
    weights: dict
    first_moments: dict
    losses: list
    grad_norms: list


def global_batches(stage, config, count, epochs=None):
    plan = LoaderPlan(config.seed, config.train.batch_size_at, epochs=epochs)
    with closing(task_for(stage, config).open_data_loader(config.data, plan)) as loader:
        return [batch.rows for batch in islice(loader, count)]


def documents(row):
    cuts = np.flatnonzero(row.position_ids == 0)[1:]
    for ids, mask in zip(np.split(row.input_ids, cuts), np.split(row.loss_mask, cuts), strict=True):
        yield torch.tensor(ids), torch.tensor(mask)


def next_token_loss(model, rows, z_weight=0.0):
    total = 0
    for row in rows:
        for ids, mask in documents(row):
            logits = model(ids[None], use_cache=False).logits[0, :-1][mask[1:]]
            total += F.cross_entropy(logits, ids[1:][mask[1:]], reduction="sum")
            total += z_weight * logits.logsumexp(-1).square().sum()
    return total / sum(row.loss_mask.sum() for row in rows)


def train_plainly(model, batches, loss_of, optim):
    """AdamW at a constant rate, with no decay on vectors."""
    named = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    start = {name: parameter.detach().clone() for name, parameter in named.items()}
    groups = [
        {"params": [p for p in named.values() if p.ndim > 1], "weight_decay": optim.weight_decay},
        {"params": [p for p in named.values() if p.ndim <= 1], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=optim.lr, betas=optim.betas, eps=optim.eps)
    losses, norms = [], []
    for rows in batches:
        for parameter in named.values():
            parameter.grad = torch.zeros_like(parameter)
        loss = loss_of(model, rows)
        loss.backward()
        norms.append(float(torch.nn.utils.clip_grad_norm_(named.values(), optim.clip or float("inf"))))
        losses.append(loss.item())
        optimizer.step()
    weights = {name: parameter.detach() for name, parameter in named.items()}
    moments = {name: optimizer.state[parameter]["exp_avg"] for name, parameter in named.items()}
    return Trained(start, weights, moments, losses, norms)


def divergence(student_logits, teacher_logits, kind, temperature=1.0):
    """Summed over rows."""
    student, teacher = ((each / temperature).softmax(-1) for each in (student_logits, teacher_logits))

    def kl(p, q):
        return (p * (p.log() - q.log())).sum()

    if kind == "jsd":
        return (kl(student, (student + teacher) / 2) + kl(teacher, (student + teacher) / 2)) / 2
    return kl(teacher, student) if kind == "forward_kl" else kl(student, teacher)
