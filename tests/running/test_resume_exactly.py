"""A resumed run is the unbroken run: bit for bit on one layout, and to rounding across layouts."""

import datetime
import json
import shutil
from functools import partial
from unittest.mock import patch

import pytest

from megatrain.checkpoint.reader import Checkpoint
from tests.health.incidents import assert_same_run, attempt
from tests.runs import FSDP, ZERO, assert_identical, column, relative_error, settings_for, tensors, train

COSINE = {"optim.schedule": "cosine", "optim.warmup": 2}
WALK = [(2, ZERO[3]), (3, FSDP), (1, ZERO[1]), (2, ZERO["2_offload"]), (1, FSDP)]


def broken_at(settings, *stops):
    return [settings | {"train.stop_after": stop} for stop in (*stops, None)]


@pytest.mark.parametrize(
    ("stage", "layout", "precision"),
    [
        ("pretrain", FSDP, "fp32"),
        ("sft", FSDP, "amp_fp16"),
        ("pretrain", ZERO[3], "amp_bf16"),
        ("sft", ZERO[2], "fp32"),
        ("pretrain", ZERO[1], "amp_fp16"),
    ],
)
def test_two_resumes_with_dropout_across_an_epochs_end_change_no_bit(
    assets, tmp_path, stage, layout, precision
):
    data = assets / ("text_eval.jsonl" if stage == "pretrain" else "chats.jsonl")
    changes = layout | COSINE | {"precision": precision, "model.overrides.attention_dropout": 0.2}
    changes |= {
        "data.train": str(data),
        "train.max_steps": 6,
        "train.batch_size": 3 if stage == "pretrain" else 7,
    }
    whole, parts = (settings_for(assets, stage, tmp_path / name, changes) for name in ("whole", "parts"))
    train(2, stage, whole, *broken_at(parts, 1, 4))
    assert column(tmp_path / "whole", "epoch")[0] == 0 < column(tmp_path / "whole", "epoch")[-1]
    assert_same_run(tmp_path / "parts", tmp_path / "whole")
    final = [(tmp_path / name / "final/model.safetensors").read_bytes() for name in ("whole", "parts")]
    assert final[0] == final[1]


def test_a_stop_before_the_first_step_or_exactly_at_an_epochs_end_changes_nothing(assets, tmp_path):
    changes = ZERO[0] | COSINE | {"train.max_steps": None, "train.epochs": 2, "train.batch_size": 12}
    changes |= {
        "data.train_on_eval": True,
        "data.eval": str(assets / "chats.jsonl"),
        "eval.every": 2,
        "eval.max_batches": 1,
    }
    changes |= {"model.overrides.attention_dropout": 0.2}
    whole, parts = (settings_for(assets, "sft", tmp_path / name, changes) for name in ("whole", "parts"))
    dry = whole | {"output_dir": str(tmp_path / "dry"), "model.overrides.attention_dropout": 0}
    train(1, "sft", whole, *broken_at(parts, 0, 2, 2), dry | {"train.stop_after": 1})
    assert_same_run(tmp_path / "parts", tmp_path / "whole")
    assert Checkpoint.open(tmp_path / "parts").state["progress"]["samples"] == 2 * 23
    assert column(tmp_path / "dry", "loss")[0] != column(tmp_path / "whole", "loss")[0], "dropout is on"


@pytest.mark.parametrize(
    ("precision", "loss_error", "way_error"), [("fp32", 1e-4, 1e-4), ("amp_bf16", 2e-2, 0.1)]
)
def test_a_walk_through_engines_and_rank_counts_follows_the_unbroken_run(
    assets, tmp_path, precision, loss_error, way_error
):
    changes = COSINE | {"precision": precision, "train.max_steps": 10}
    whole, walk = (settings_for(assets, "pretrain", tmp_path / name, changes) for name in ("whole", "walk"))
    start = whole | {"output_dir": str(tmp_path / "start"), "train.stop_after": 0}
    train(1, "pretrain", whole, start)
    for leg, (ranks, layout) in enumerate(WALK, 1):
        train(ranks, "pretrain", walk | layout | {"train.stop_after": 2 * leg})
        assert Checkpoint.open(tmp_path / "walk").state["layout"]["ranks"] == ranks
    whole, walk = tmp_path / "whole", tmp_path / "walk"
    for key in ("batch_hash", "lr", "tokens"):
        assert column(walk, key) == column(whole, key)
    assert column(walk, "loss") == pytest.approx(column(whole, "loss"), abs=loss_error)
    assert relative_error(tensors(walk), tensors(whole), tensors(tmp_path / "start")) < way_error


def test_three_ranks_get_the_weights_moments_step_count_and_loss_scale_of_two(assets, tmp_path):
    """A branch that stops at once writes back what it loaded."""
    half = {"precision": "amp_fp16", "train.max_steps": 9, "train.z_loss": 30.0, "train.stop_after": 8}
    pairs = {"a": (FSDP, ZERO[3]), "b": (ZERO[2], FSDP)}
    settings = partial(settings_for, assets, "pretrain")
    train(2, "pretrain", *(settings(tmp_path / name, half | old) for name, (old, _) in pairs.items()))
    branches = [
        settings(tmp_path / f"{name}3", half | new | {"resume": str(tmp_path / name)})
        for name, (_, new) in pairs.items()
    ]
    train(3, "pretrain", *branches)
    for name in pairs:
        old, new = (Checkpoint.open(tmp_path / each).state for each in (name, f"{name}3"))
        assert new["layout"]["ranks"] == 3
        assert 0 < old["progress"]["updates"] < 8, "some steps overflow, so the scale has moved"
        assert new["optimizer"]["scalars"]["step"] == old["progress"]["updates"]
        for key in ("scaler", "optimizer", "progress", "schedule", "guard", "data"):
            assert new[key] == old[key], key
        assert_identical(tensors(tmp_path / f"{name}3", ""), tensors(tmp_path / name, ""))


@pytest.mark.parametrize("stage", ["pretrain", "sft"])
def test_a_batch_size_changed_on_resume_or_by_a_ramp_repeats_and_drops_no_row(assets, tmp_path, stage):
    """With every step listed as skipped, `skipped.jsonl` names every row."""
    listed = {"train.skip_batches": [[1, 9]], "data.lanes": 2 if stage == "pretrain" else None}
    settings = partial(settings_for, assets, stage)
    plain = settings(tmp_path / "plain", listed | {"train.batch_size": 20, "train.max_steps": 1})
    ramp = settings(tmp_path / "ramp", listed | {"train.batch_size": 7, "train.batch_ramp": {"2": 3}})
    change = settings(tmp_path / "change", listed | {"train.batch_size": 3, "train.stop_after": 2})
    train(1, stage, plain, change, ramp | {"train.stop_after": 1})
    train(2, stage, change | {"train.batch_size": 7, "train.stop_after": None}, ramp)

    def rows(name):
        return [
            json.loads(line)["rows"] for line in (tmp_path / name / "skipped.jsonl").read_text().splitlines()
        ]

    assert [len(each) for each in rows("ramp")] == [3, 3, 7, 7]
    assert rows("change") == rows("ramp")
    assert [row for each in rows("ramp") for row in each] == rows("plain")[0]
    assert column(tmp_path / "change", "batch_hash") == column(tmp_path / "ramp", "batch_hash")


def travel_to(day):
    class Date(datetime.date):
        @classmethod
        def today(cls):
            return datetime.date(2031, 1, day)

    for module in ("megatrain.running.resuming", "megatrain.data.chat.template"):
        patch(f"{module}.datetime", date=Date).start()
        patch(f"{module}.datetime.date.fromisoformat", datetime.date.fromisoformat).start()


def test_a_template_that_prints_the_date_gives_the_same_rows_on_a_later_day(assets, tmp_path):
    template = tmp_path / "dated.jinja"
    template.write_text(
        "{{ strftime_now('%d') }}"
        "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    whole, parts, branch, late = (
        settings_for(assets, "sft", tmp_path / name, {"chat.template": str(template)})
        for name in ("whole", "parts", "branch", "late")
    )
    errors = attempt(
        1,
        *(partial(travel_to, 1), whole, parts | {"train.stop_after": 2}),
        partial(shutil.copytree, tmp_path / "parts/checkpoints/step_000002", tmp_path / "copy"),
        *(partial(travel_to, 2), parts, branch | {"resume": str(tmp_path / "copy")}, late),
        stage="sft",
    )
    assert errors == [None] * 5
    hashes = column(tmp_path / "whole", "batch_hash")
    assert column(tmp_path / "parts", "batch_hash") == hashes != column(tmp_path / "late", "batch_hash")
    assert column(tmp_path / "branch", "batch_hash") == hashes[2:]
