"""Running a user's task on real ranks, and the same task in a plain PyTorch loop."""

from collections import Counter
from contextlib import closing
from dataclasses import dataclass
from itertools import islice

import pytest
import torch

import megatrain
from megatrain.config.loading import merge, read_layer
from megatrain.config.resolve import resolve_config
from megatrain.data.batch import Encoded, LoaderPlan
from megatrain.data.loaders import open_record_loader
from megatrain.distributed.seeds import seed_generators
from tests.ranks import run_on_ranks
from tests.runs import metrics, relative_error, tensors

# Adam's default eps would amplify a gradient that is only rounding noise, such as a key bias's.
EXACT = {
    "device": "cpu",
    "precision": "fp32",
    "optim": {"name": "adamw", "lr": 1e-3, "eps": 1e-5, "warmup": 0, "schedule": "constant"},
    "log": {"every": 1, "tensorboard": False},
}


def train_here(task, runs):
    """On each rank. Gives each run's outcome or the user's mistake, and the task as they left it."""
    results = []
    for layers in runs:
        try:
            results.append(megatrain.train(task, *layers))
        except megatrain.UserError as error:
            results.append(str(error))
    return results, task


def train_task(ranks, task, *runs):
    """Each run is a list of config layers. Gives each rank's task."""
    by_rank = run_on_ranks(ranks, train_here, task, runs)
    assert [result for result in by_rank[0][0] if isinstance(result, str)] == []
    return [task for _, task in by_rank]


@dataclass
class Plain:
    start: dict
    weights: dict
    logged: list


def train_plainly(task, *layers):
    """One row at a time, with no engine. The stream and the random draws are the only code shared."""
    config = resolve_config(task.describe_stage(), merge(*map(read_layer, layers)))
    seed_generators(config.seed, "model")
    model, optim = task.model(), config.optim
    start = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [{"params": [each], "weight_decay": optim.weight_decay * (each.ndim > 1)} for each in trained]
    optimizer, logged = torch.optim.AdamW(groups, lr=optim.lr, betas=optim.betas, eps=optim.eps), []
    plan = LoaderPlan(config.seed, config.train.batch_size_at)
    data = config.data.model_copy(
        update={"eval": None}
    )  # A plain task keeps records that equal one of those.
    with closing(open_record_loader(data, Encoded, plan)) as loader:
        batches = list(islice(loader, config.train.max_steps))
    for number, batch in enumerate(batches, 1):
        rows, sums = dict(_loadable_rows(task, batch)), Counter()
        weight = sum(map(task.weight, rows.values()))
        for parameter in trained:
            parameter.grad = torch.zeros_like(parameter)
        for index, row in rows.items():
            keys = [(config.seed, number, index)]
            step = megatrain.Step(number=number, training=True, device=torch.device("cpu"), _row_keys=keys)
            losses = task.loss(model, task.collate([row]), step)
            (losses["loss"].sum() / weight).backward()
            sums.update({name: value.sum().item() / weight for name, value in losses.items()})
        logged.append({**sums, "grad_norm": float(torch.nn.utils.clip_grad_norm_(trained, optim.clip))})
        optimizer.step()
    return Plain(start, {name: parameter.detach() for name, parameter in model.named_parameters()}, logged)


def _loadable_rows(task, batch):
    for index, record in zip(batch.indices, batch.rows, strict=True):
        try:
            yield index, task.encode(record)
        except OSError:
            continue


def assert_matches(folder, plain, tolerance=2e-4):
    parameters = {name: tensor for name, tensor in tensors(folder).items() if name in plain.weights}
    assert relative_error(parameters, plain.weights, plain.start) < tolerance, folder
    for line, expected in zip(metrics(folder), plain.logged, strict=True):
        assert {name: line[name] for name in expected} == pytest.approx(expected, rel=tolerance), folder
