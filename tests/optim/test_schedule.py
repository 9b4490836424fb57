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


@pytest.mark.parametrize("schedule", ["cosine", "linear", "wsd", "inverse_sqrt"])
def test_skipped_steps_change_no_later_rate(schedule):
    skipping = Schedule(
        OptimConfig(lr=1.0, schedule=schedule, warmup=4), RunLength(TrainConfig(max_steps=20))
    )
    for step, expected in enumerate(rates({"max_steps": 20}, schedule=schedule, warmup=4)):
        assert skipping.rate(BATCH) == expected
        skipping.advance(BATCH, is_skipped=step in (0, 3, 4, 9, 10, 18))


@pytest.mark.parametrize(("is_same", "last"), [(True, 0.55), (False, 0.05)])
def test_a_stored_clock_that_left_out_skips_catches_up_once_the_schedule_changes(is_same, last):
    def restored(state):
        schedule = Schedule(OptimConfig(lr=1.0, schedule="linear"), RunLength(TrainConfig(max_steps=20)))
        schedule.load(state, Clock(steps=19), is_same)
        return schedule

    first = restored({"applied": {"steps": 9}, "warmup": {}})
    assert [first.rate(BATCH), restored(first.state()).rate(BATCH)] == pytest.approx([last, last])
