"""Schedules against those of `transformers`."""

import pytest
import torch
import transformers

from megatrain.config.durations import EPOCH
from megatrain.config.schema import OptimConfig, TrainConfig
from megatrain.monitor.progress import Clock, RunLength
from megatrain.optim.schedule import Schedule

BATCH = Clock(steps=1, tokens=100, consumed=EPOCH // 10)


def rates(length, **settings):
    schedule, found = Schedule(OptimConfig(lr=1.0, **settings), RunLength(TrainConfig(**length))), []
    for _ in range(20):
        found.append(schedule.rate(BATCH))
        schedule.advance(BATCH)
    return found


@pytest.mark.parametrize(
    ("ours", "name", "options"),
    [
        ({"schedule": "cosine"}, "cosine", {}),
        ({"schedule": "cosine", "min_lr": 0.1}, "cosine_with_min_lr", {"min_lr": 0.1}),
        ({"schedule": "linear"}, "linear", {}),
        ({"schedule": "constant"}, "constant_with_warmup", {}),
        ({"schedule": "inverse_sqrt"}, "inverse_sqrt", {}),
        (
            {"schedule": "wsd", "decay": 5, "min_lr": 0.2},
            "warmup_stable_decay",
            {"num_decay_steps": 5, "decay_type": "linear", "min_lr_ratio": 0.2},
        ),
    ],
)
def test_after_warmup_the_rates_are_those_of_transformers(ours, name, options):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    theirs = transformers.get_scheduler(name, optimizer, 4, 20, scheduler_specific_kwargs=options)
    expected = [0.25, 0.5, 0.75, 1.0] + [theirs.lr_lambdas[0](step) for step in range(4, 20)]
    assert rates({"max_steps": 20}, warmup=4, **ours) == pytest.approx(expected)


@pytest.mark.parametrize("length", [{"max_tokens": 2000}, {"epochs": 2}, {"max_steps": 20, "epochs": 9}])
@pytest.mark.parametrize(
    ("warmup", "decay"), [(4, "25%"), ("20%", "500 tokens"), ("400 tokens", "0.5 epochs")]
)
def test_every_unit_gives_the_same_schedule(length, warmup, decay):
    for schedule in ("cosine", "wsd"):
        expected = rates({"max_steps": 20}, schedule=schedule, warmup=4, decay=5)
        assert rates(length, schedule=schedule, warmup=warmup, decay=decay) == pytest.approx(expected)
