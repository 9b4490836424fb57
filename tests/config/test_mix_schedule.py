import pytest

from megatrain.config.loading import nest
from megatrain.config.resolve import resolve_config
from megatrain.errors import UserError
from tests.runs import column, settings_for, train

STEPS = {"train.max_steps": 100}


def by_step(weight, stage, settings):
    sources = [{"path": "a", "weight": 1}, {"path": "b", "weight": weight}]
    shared = {"data.train": sources, "data.seq_len": 100, "train.batch_size": 10}
    return resolve_config(stage, nest(shared | settings)).data.train[1].weight


@pytest.mark.parametrize(
    ("weight", "stage", "settings", "expected"),
    [
        ({0: 1, "7": 2}, "sft", {}, {0: 1, 7: 2}),
        ({"0%": 1, 7: 2, "1k steps": 3, "80%": 4}, "sft", STEPS, {1: 1, 7: 2, 1000: 3, 81: 4}),
        ({"90%": 2, "80%": 1}, "sft", {"train.max_steps": 2}, {3: 2}),
        ({"10B tokens": 1, "1.5k tokens": 2}, "pretrain", {}, {10**7 + 1: 1, 3: 2}),
        ({"400 tokens": 1, "3k tokens": 2}, "pretrain", {"train.batch_ramp": {5: 2}}, {3: 1, 8: 2}),
        ({"50%": 1}, "pretrain", STEPS | {"train.max_tokens": "20k"}, {11: 1}),
    ],
)
def test_a_weight_holds_from_the_first_step_after_its_duration(weight, stage, settings, expected):
    assert by_step(weight, stage, settings) == expected


@pytest.mark.parametrize(
    ("start", "stage", "settings"),
    [
        ("1M tokens", "sft", STEPS),
        ("50%", "sft", {"train.max_tokens": "1M"}),
        ("50%", "pretrain", {}),
        ("50%", "pretrain", STEPS | {"train.epochs": 1}),
        ("1 epoch", "pretrain", STEPS),
        ("1 h", "pretrain", STEPS),
        ("soon", "pretrain", STEPS),
    ],
)
def test_a_start_that_has_no_known_step_is_refused(start, stage, settings):
    with pytest.raises(UserError, match=f"can't start at '{start}'"):
        by_step({start: 1}, stage, settings)


def test_the_recent_share_shows_a_change_of_mix_at_once_and_across_a_resume(assets, tmp_path):
    sources = [
        {"name": "early", "path": str(assets / "text.jsonl"), "weight": {0: 1, "50%": 0}},
        {"name": "late", "path": str(assets / "text_eval.jsonl"), "weight": {"320 tokens": 1}},
    ]
    run = settings_for(assets, "pretrain", tmp_path, {"data.train": sources})
    train(1, "pretrain", run | {"train.stop_after": 2}, run)
    assert column(tmp_path, "recent_share/early") == [1, 1, 0, 0]
    assert column(tmp_path, "share/early") == pytest.approx([1, 1, 2 / 3, 1 / 2], abs=0.02)
