import math
import os
import random
from functools import partial
from unittest.mock import patch

import pytest

from megatrain.checkpoint.reader import Checkpoint
from megatrain.config.schema import GuardConfig
from megatrain.health.guard import SpikeGuard
from megatrain.learning.learner import Learner
from megatrain.tasks.pretrain import Pretrain
from tests.health.faults import corpus, incidents, outcomes, skipped
from tests.health.incidents import attempt, log_of, records, saved_steps
from tests.ranks import run_on_ranks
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
    guard.record_update(1, 1, 2.0, 1.0)
    guard.record_update(2, 1, 4.0, 1.0)
    limit = 5 * (0.99 * 2 + 0.01 * 4)
    assert guard.skip_reason(100, limit * 1.001) and not guard.skip_reason(100, limit * 0.999)
    assert (
        not guard.skip_reason(99, 1e9) and guard.skip_reason(1, math.nan) and guard.skip_reason(1, math.inf)
    )
    guard.restart(500)
    guard.record_update(501, 1, 1.0, 1.0)
    assert not guard.skip_reason(599, 1e9) and guard.skip_reason(600, 1e9)


def test_spikes_are_guarded_in_pretraining_and_sft_only(assets):
    stages = ("pretrain", "sft", "dpo", "reward")
    configs = [config_for(stage, settings_for(assets, stage, "unused")) for stage in stages]
    assert [config.guard.spikes for config in configs] == [True, True, False, False]
    off = SpikeGuard(configs[2].guard)
    off.record_update(1, 1, 1.0, 1.0)
    assert not off.skip_reason(1000, 1e9) and off.skip_reason(1000, math.nan)
    assert [SpikeGuard(config.guard).sigma for config in configs] == [6, None, None, None]
    for stage, changes, sigma in (
        ("dpo", {"guard.sigma": 4}, 4),
        ("pretrain", {"guard.spikes": False}, None),
    ):
        guard = SpikeGuard(config_for(stage, settings_for(assets, stage, "unused", changes)).guard)
        assert guard.sigma == sigma and guard.is_judging(10) == bool(sigma)


def guard_after(figures):
    guard = SpikeGuard(GuardConfig(sigma=6, start=10))
    for step, (loss, grad_norm) in enumerate(figures, 1):
        assert guard.spike_limits(step, 100).allow(loss, grad_norm), step
        guard.record_update(step, 100, loss, grad_norm)
    return guard


def test_the_limits_follow_the_spread_and_a_steep_fall_doesnt_widen_them():
    noise = random.Random(0)
    falling = guard_after((3 + 8 * 0.8**step, 1 + 30 * 0.8**step) for step in range(40))
    noisy = guard_after((noise.lognormvariate(1.1, 0.1), noise.lognormvariate(0, 0.4)) for _ in range(5000))
    limits = falling.spike_limits(41, 100)
    assert limits.allow(3.3, 2) and not limits.allow(3.6, 1) and not limits.allow(3, 4)
    assert noisy.spike_limits(5001, 100).allow(3.6, 4) and not noisy.spike_limits(5001, 100).allow(3, 100)
    assert falling.spike_limits(41, 4).allow(4, 8), "the last batch of the data may be a small one"


def test_spikes_that_keep_coming_belong_to_the_data_and_under_one_step_in_1000_is_skipped():
    guard, noise, skips = SpikeGuard(GuardConfig(sigma=6, start=10)), random.Random(0), []
    for step in range(1, 40_001):
        grad_norm = 3 * noise.paretovariate(2) if noise.random() < 0.01 else 1.0
        is_allowed = guard.spike_limits(step, 100).allow(3.0, grad_norm)
        (guard.record_update if is_allowed else guard.record_skip)(step, 100, 3.0, grad_norm)
        skips += [] if is_allowed else [step]
    assert 5 < len([step for step in skips if step > 12_000]) < 28
    assert not guard.spike_limits(40_001, 100).allow(3.0, 100)


def test_a_lower_sigma_skips_more_however_often_that_is():
    def skips(sigma):
        guard, noise, count = SpikeGuard(GuardConfig(sigma=sigma)), random.Random(0), 0
        for step in range(1, 2001):
            grad_norm = noise.lognormvariate(0, 0.3)
            is_allowed = guard.spike_limits(step, 100).allow(3.0, grad_norm)
            (guard.record_update if is_allowed else guard.record_skip)(step, 100, 3.0, grad_norm)
            count += not is_allowed
        return count

    assert skips(2) > 200 > skips(3) > skips(6) == 0


def test_four_times_the_gradient_is_a_spike_with_four_rows_and_far_less_is_replayed():
    guard = SpikeGuard(GuardConfig(sigma=6), lambda _: 4)
    for step in range(1, 21):
        guard.record_update(step, 100, 3.0, 1 + step % 3 / 20)
    assert guard.spike_limits(21, 100).allow(3.0, 3.0) and not guard.spike_limits(21, 100).allow(3.0, 4.0)
    assert guard.suspicious_limits().allow(3.0, 1.15) and not guard.suspicious_limits().allow(3.0, 1.3)


def test_a_slow_rise_is_no_spike_but_becomes_a_divergence():
    guard = guard_after([(3.0, 1.0)] * 20 + [(3 * 1.01**step, 1.0) for step in range(70)])
    assert guard.divergence_limits(91).loss < 3 * 1.01**70 and 20 <= guard.sound_step <= 45


def test_junk_documents_are_skipped_and_named_on_any_layout_and_after_a_resume(assets, tmp_path):
    junk = dict.fromkeys((150, 151, 200, 260), "%" * 40)
    changes = corpus(assets, tmp_path / "text.jsonl", 700, junk) | {"train.max_steps": 26, "optim.lr": 1e-2}
    changes |= {"train.batch_size": 8}
    alone, split, listed = (settings_for(assets, "pretrain", tmp_path / name, changes) for name in "abc")
    assert attempt(1, alone) == [None]
    steps = list(found := skipped(tmp_path / "a"))
    named = {each["origin"] for record in found.values() for each in record["documents"]}
    assert named == {f"{tmp_path}/text.jsonl:{line}" for line in junk}
    for record in found.values():
        assert f"grew most in {record['layer']}." in log_of(tmp_path / "a") and ".weight" in record["layer"]
    assert all(origin in log_of(tmp_path / "a") for origin in named)

    stopped = split | {"train.stop_after": steps[0] - 1}
    assert not any(attempt(1, stopped, listed | {"train.skip_batches": [[step, step] for step in steps]}))
    assert_identical(tensors(tmp_path / "a", ""), tensors(tmp_path / "c", ""))
    assert attempt(2, split | ZERO[3] | {"guard.replay": True}) == [None]
    assert list(skipped(tmp_path / "b")) == steps and not incidents(tmp_path / "b", "device")
    assert "again on other ranks, so the data is at fault" in log_of(tmp_path / "b")


class OneSteepRow(Pretrain):
    """In step 12, the fourth row has its usual loss and 30 times its gradient."""

    def train_global_batch(self, learner, batch, lr, skip_reason):
        if batch.step == 12 and len(batch.rows) == 5:
            self.steep = batch.rows[3]
        return super().train_global_batch(learner, batch, lr, skip_reason)

    def loss(self, model, batch, step):
        loss = super().loss(model, batch, step)["loss"]
        is_steep = step.number == 12 and batch.rows[0] is self.steep
        return loss.detach() + (30 if is_steep else 1) * (loss - loss.detach())


def test_a_row_with_a_large_gradient_is_found_though_its_loss_is_ordinary(assets, tmp_path):
    run = settings_for(assets, "pretrain", tmp_path, {"train.max_steps": 12, "train.micro_batch_size": 1})
    assert run_on_ranks(1, outcomes, (OneSteepRow(), run)) == [[None]]
    record = skipped(tmp_path)[12]
    assert {each["origin"] for each in record["documents"]} == set(record["rows"][3].split(", "))


class Wobbling(Pretrain):
    """In steps 12 and 14 the gradient grows on its way into the embeddings, in the second far more."""

    def loss(self, model, batch, step):
        if not step.training or step.number not in (12, 14):
            return super().loss(model, batch, step)

        def amplify(module, inputs, output):
            return output.detach() + {12: 10, 14: 300}[step.number] * (output - output.detach())

        with self.embeddings.register_forward_hook(amplify):
            return super().loss(model, batch, step)

    def train_global_batch(self, learner, batch, lr, skip_reason):
        self.embeddings = learner.engine.module.get_input_embeddings()
        return super().train_global_batch(learner, batch, lr, skip_reason)


def test_a_young_models_jump_in_the_gradient_is_no_spike_if_nothing_points_to_the_data(assets, tmp_path):
    run = settings_for(assets, "pretrain", tmp_path, {"train.max_steps": 14})
    assert run_on_ranks(1, outcomes, (Wobbling(), run)) == [[None]]
    assert list(skipped(tmp_path)) == [14] and "Step 12 spikes" in log_of(tmp_path)


def test_a_scheduled_change_is_no_spike_and_an_unscheduled_one_no_divergence(assets, tmp_path):
    digits = {line: f"{7**line % 10**40}" for line in range(1, 200)}
    other = corpus(assets, tmp_path / "digits.jsonl", 1, digits)["data.train"]
    mix = [{"path": str(assets / "text.jsonl"), "weight": {1: 1, 17: 0}}, {"path": other, "weight": {17: 1}}]
    common = {"train.max_steps": 22, "optim.lr": 1e-2, "guard.max_skips": 3}
    changes = {
        "mix": {"data.train": mix},
        "ramp": {"train.batch_ramp": {14: 32}, "train.batch_size": 1},
        "sudden": corpus(assets, tmp_path / "both.jsonl", 130, {130 + n: each for n, each in digits.items()}),
    }
    runs = (
        settings_for(assets, "pretrain", tmp_path / name, common | each) for name, each in changes.items()
    )
    assert not any(attempt(1, *runs))
    assert not skipped(tmp_path / "mix") and not skipped(tmp_path / "ramp")
    assert len(skipped(tmp_path / "sudden")) == 3 and "changed level" in log_of(tmp_path / "sudden")
    assert not incidents(tmp_path / "sudden", "rollback")


class Jolted(Pretrain):
    """After the update of step 12, every batch has a gradient ten times as large."""

    factor = 1.0

    def on_step_end(self, event):
        self.factor = 10.0 if event.step >= 12 else 1.0

    def loss(self, model, batch, step):
        loss = super().loss(model, batch, step)["loss"]
        return loss.detach() + self.factor * (loss - loss.detach())


def test_a_spike_that_the_weights_cause_is_trained_through_since_skipping_cant_help(assets, tmp_path):
    run = settings_for(assets, "pretrain", tmp_path, {"train.max_steps": 18})
    assert run_on_ranks(1, outcomes, (Jolted(), run)) == [[None]]
    norms = column(tmp_path, "grad_norm")
    assert norms[12] > 5 * norms[11] and not skipped(tmp_path)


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
