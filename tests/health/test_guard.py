import math
import os
from functools import partial
from unittest.mock import patch

import pytest

from megatrain.checkpoint.reader import Checkpoint
from megatrain.config.schema import GuardConfig
from megatrain.health.guard import SpikeGuard
from megatrain.learning.learner import Learner
from tests.health.incidents import attempt, records, saved_steps
from tests.runs import FSDP, ZERO, assert_identical, column, config_for, settings_for, tensors

ON = {"guard.start": 2, "train.max_steps": 5}
_TRAIN = Learner.train


def multiply_loss(factors):
    """From now on in this process, the last rank's loss in each of these steps."""
    is_last = int(os.environ["RANK"]) + 1 == int(os.environ["WORLD_SIZE"])

    def train(learner, share, *arguments):
        factor, plain = factors.get(share.step, 1) if is_last else 1, learner.task.loss

        def loss(*given):
            result = plain(*given)
            return result | {"loss": result["loss"] * factor}

        with patch.object(learner.task, "loss", loss):
            return _TRAIN(learner, share, *arguments)

    Learner.train = train


def test_a_spike_is_a_loss_over_five_times_the_moving_average_from_step_100():
    guard = SpikeGuard(GuardConfig(spikes=True))
    guard.record(2.0, applied=True)
    guard.record(4.0, applied=True)
    guard.record(900.0, applied=False)
    limit = 5 * (0.99 * 2 + 0.01 * 4)
    assert guard.skip_reason(100, limit * 1.001) and not guard.skip_reason(100, limit * 0.999)
    assert (
        not guard.skip_reason(99, 1e9) and guard.skip_reason(1, math.nan) and guard.skip_reason(1, math.inf)
    )
    guard.restart(500)
    guard.record(1.0, applied=True)
    assert not guard.skip_reason(599, 1e9) and guard.skip_reason(600, 1e9)


def test_spikes_are_guarded_in_pretraining_and_sft_only(assets):
    stages = ("pretrain", "sft", "dpo", "reward")
    configs = [config_for(stage, settings_for(assets, stage, "unused")) for stage in stages]
    assert [config.guard.spikes for config in configs] == [True, True, False, False]
    off = SpikeGuard(configs[2].guard)
    off.record(1.0, applied=True)
    assert not off.skip_reason(1000, 1e9) and off.skip_reason(1000, math.nan)


@pytest.mark.parametrize("layout", [FSDP, ZERO[2]])
def test_a_spike_or_nan_on_one_rank_leaves_what_skipping_those_batches_leaves(assets, tmp_path, layout):
    """The spike is the first step after a resume, so the average must come from the checkpoint."""
    changes = layout | ON | {"optim.schedule": "linear", "log.every": 100}
    spiked, listed = (settings_for(assets, "pretrain", tmp_path / name, changes) for name in ("a", "b"))
    spoil = partial(multiply_loss, {3: 100.0, 4: math.nan})
    runs = (listed | {"train.skip_batches": [[3, 4]]}, spoil, spiked | {"train.stop_after": 2}, spiked)
    assert not any(attempt(2, *runs))
    assert_identical(tensors(tmp_path / "a", ""), tensors(tmp_path / "b", ""))
    assert column(tmp_path / "a", "skipped") == [False, True, True, False]
    assert column(tmp_path / "a", "lr") == pytest.approx([1e-3, 6e-4, 4e-4, 2e-4])
    spike, nan = records(tmp_path / "a", "skipped.jsonl")
    assert "moving average" in spike["reason"] and "not finite" in nan["reason"]
    assert len(spike["rows"]) == 5 and all("text.jsonl" in row for row in spike["rows"])
    assert [each["rows"] for each in records(tmp_path / "b", "skipped.jsonl")] == [spike["rows"], nan["rows"]]


def test_a_lasting_change_of_level_stops_the_run_once_and_is_then_accepted(assets, tmp_path):
    run = settings_for(assets, "pretrain", tmp_path, ON | {"guard.max_skips": 2, "train.max_steps": 8})
    errors = attempt(1, partial(multiply_loss, dict.fromkeys(range(3, 9), 100.0)), run, run)
    assert "2 steps in a row, up to 4" in errors[0] and "changed level" in errors[0] and errors[1] is None
    assert column(tmp_path, "skipped") == [False] * 2 + [True] * 2 + [False] * 4
    assert saved_steps(tmp_path) == [4, 8]


def test_lasting_nans_stop_the_run_and_skip_batches_passes_over_them(assets, tmp_path):
    run = settings_for(assets, "pretrain", tmp_path, {"guard.max_skips": 2, "train.max_steps": 6})
    spoil = partial(multiply_loss, dict.fromkeys((2, 3, 4), math.nan))
    errors = attempt(1, spoil, run, run | {"train.skip_batches": [[2, 4]]})
    assert "train.skip_batches" in errors[0] and errors[1] is None
    assert [each["step"] for each in records(tmp_path, "skipped.jsonl")] == [2, 3, 4]
    assert Checkpoint.open(tmp_path).state["progress"]["updates"] == 3
