"""A run goes on only from its own start, and keeps what it depends on."""

import os
import shutil
from functools import partial

import pytest
from safetensors.torch import load_file, save_file

from megatrain.checkpoint.reader import Checkpoint
from megatrain.cli.main import main
from megatrain.errors import UserError
from tests.health.incidents import _attempt_here, log_of
from tests.ranks import run_on_ranks
from tests.runs import assert_identical, column, settings_for, tensors

QUICK = {"train.max_steps": 2, "train.batch_size": 2, "model.fast_path": False}


@pytest.fixture
def run(assets, tmp_path):
    def run(stage, name, changes=None):
        changes = {
            key: os.fspath(v) if isinstance(v, os.PathLike) else v for key, v in (changes or {}).items()
        }
        return stage, settings_for(assets, stage, tmp_path / name, QUICK | changes)

    return run


def in_turn(*steps):
    """Each run's `UserError` or None. A step is a stage with its settings, or a function."""
    return run_on_ranks(1, _in_turn, steps)[0]


def _in_turn(steps):
    pairs = [(None, step) if callable(step) else step for step in steps]
    return [error for stage, each in pairs for error in _attempt_here(stage, [each])]


def change_one_value(folder):
    weights = load_file(folder / "model.safetensors")
    weights["model.embed_tokens.weight"][7, 1] += 1
    save_file(weights, folder / "new", {"format": "pt"})
    (folder / "new").replace(folder / "model.safetensors")


def test_other_starting_weights_are_refused_and_the_same_ones_may_move(assets, tmp_path, run):
    first, moved, other = (shutil.copytree(assets / "llama", tmp_path / name) for name in "abc")
    change_one_value(other)
    longer = {"train.max_steps": 3}
    errors = in_turn(
        run("sft", "run", {"model.path": first}),
        run("sft", "run", longer | {"model.path": other}),
        run("sft", "run", longer | {"model.path": tmp_path / "run/final"}),
        run("sft", "run", longer | {"model.path": first, "model.from_scratch": True}),
        run("sft", "branch", longer | {"model.path": other, "resume": tmp_path / "run"}),
        partial(change_one_value, first),
        run("sft", "run", longer | {"model.path": first}),
        run("sft", "branch", longer | {"model.path": tmp_path / "run", "resume": tmp_path / "run"}),
        run("sft", "run", longer | {"model.path": moved}),
        partial(shutil.rmtree, moved),
        run("sft", "run", {"train.max_steps": 4, "model.path": moved}),
    )
    assert [error is None for error in errors] == [True, *[False] * 5, True, True, True]
    assert f"{other} has other weights. Set model.path to {first}" in errors[1]
    assert "weights have changed since" in errors[5] and all("--resume never" in e for e in errors[1:6])
    assert column(tmp_path / "run", "step") == [1, 2, 3, 4]


def test_another_runs_checkpoints_are_refused_but_a_lost_run_folder_is_not_another_run(tmp_path, run):
    shared = {"checkpoint.dir": tmp_path / "storage", "checkpoint.keep": 1}
    errors = in_turn(
        run("sft", "a", shared),
        run("sft", "b", shared | {"train.max_steps": 9}),
        run("sft", "c"),
        run("sft", "c", shared | {"train.max_steps": 9, "resume": "required"}),
        run("sft", "d", {"checkpoint.dir": tmp_path / "c/checkpoints", "train.max_steps": 9}),
        partial(shutil.rmtree, tmp_path / "a"),
        run("sft", "a", shared | {"train.max_steps": 3}),
        run("sft", "b", shared | {"train.max_steps": 4, "resume": "required"}),
    )
    assert [error and "another run's checkpoint" in error for error in errors] == [
        *(None, True, None, True, True, None, None)
    ]
    assert (column(tmp_path / "a", "step"), column(tmp_path / "b", "step")) == ([3], [4])


def test_a_copy_of_a_run_folder_never_prunes_the_checkpoints_of_the_original(tmp_path, run):
    longer = {"train.max_steps": 3, "checkpoint.keep": 1}
    shared = {"checkpoint.dir": tmp_path / "storage"}
    for name in ("linked", "disk"):
        (tmp_path / name).mkdir()
    (tmp_path / "linked/checkpoints").symlink_to(tmp_path / "disk")
    names = ("a", "linked", "inner")
    errors = in_turn(
        *(
            run("sft", "a", shared),
            run("sft", "linked"),
            run("sft", "inner", {"checkpoint.dir": tmp_path / "inner/saves"}),
        ),
        *(partial(shutil.copytree, tmp_path / name, tmp_path / f"{name}2", symlinks=True) for name in names),
        run("sft", "a2", longer | shared),
        run("sft", "linked2", longer),
        run("sft", "inner", longer | {"checkpoint.dir": tmp_path / "inner/saves"}),
        run("sft", "a2", longer | shared | {"resume": "required"}),
    )
    assert [error and "another run's" in error for error in errors[3:]] == [True, True, None, None]
    steps = [
        Checkpoint.open(tmp_path / name).state["progress"]["step"] for name in ("linked", "inner2", "a2")
    ]
    assert steps == [2, 2, 3]


def test_no_other_history_replaces_a_runs_result(tmp_path, run):
    longer, step = {"train.max_steps": 4}, "checkpoints/step_000003"
    errors = in_turn(
        *(run("sft", "a"), run("sft", "b", {"train.max_steps": 3})),
        partial(shutil.copytree, tmp_path / "b" / step, tmp_path / "a" / step),
        run("sft", "a", longer),
        partial(shutil.move, tmp_path / "a/checkpoints", tmp_path / "backup"),
        run("sft", "a", longer | {"resume": tmp_path / "b"}),
        partial((tmp_path / "a/status.json").write_text, '{"status": "running", "step": 2}'),
        run("sft", "a", longer),
        run("sft", "a", longer | {"resume": tmp_path / "backup/step_000002"}),
    )
    assert "another run's" in errors[2] and "new output_dir" in errors[3] and "--resume never" in errors[4]
    assert errors[5] is None and column(tmp_path / "a", "step") == [1, 2, 3, 4]
    shutil.copytree(tmp_path / "b" / step, tmp_path / "a/checkpoints/step_000009")
    with pytest.raises(UserError, match="isn't of the run"):
        Checkpoint.open(tmp_path / "a")


def test_a_copy_is_neither_taken_from_a_users_folder_nor_made_again_from_other_weights(assets, tmp_path, run):
    lora = {"model.path": tmp_path / "parent/final", "lora.rank": 2}
    taught, longer = {"distill.teacher": tmp_path / "parent"}, {"train.max_steps": 3}
    change_one_value(mine := shutil.copytree(assets / "llama", tmp_path / "branch/base"))
    before = {path.name: path.read_bytes() for path in mine.iterdir()}
    errors = in_turn(
        *(run("sft", "parent"), run("sft", "lora", lora), run("distill", "student", taught)),
        run("sft", "branch", lora | longer | {"resume": tmp_path / "lora"}),
        partial(shutil.rmtree, tmp_path / "student/teacher"),
        run("distill", "student", taught | longer),
        run("sft", "parent", longer),
        partial(shutil.rmtree, tmp_path / "student/teacher"),
        run("distill", "student", taught | {"train.max_steps": 4}),
    )
    assert errors[:-1] == [None] * 6 and "weights have changed since" in errors[-1]
    assert {path.name: path.read_bytes() for path in mine.iterdir()} == before
    assert Checkpoint.open(tmp_path / "branch").state["base"]["source"] == str(tmp_path / "branch/base_1")


def test_children_go_on_as_if_unbroken_whatever_becomes_of_their_parents(assets, tmp_path, run):
    parent, judge = tmp_path / "parent", tmp_path / "judge"
    rl = {"rl.reward": [{"model": str(judge)}], "rl.max_new_tokens": 4, "rl.group_size": 2}
    children = {
        "lora": ("sft", {"model.path": parent / "final", "lora.rank": 2}),
        "full": ("sft", {"model.path": parent / "final"}),
        "dpo": ("dpo", {"model.path": parent}),
        "distill": ("distill", {"distill.teacher": parent / "final"}),
        "rl": ("rl", rl | {"train.batch_size": 4}),
    }

    def all_children(place, more):
        return [run(stage, f"{place}/{name}", own | more) for name, (stage, own) in children.items()]

    errors = in_turn(
        *(run("sft", "parent"), run("reward", "judge")),
        *all_children("unbroken", {}),
        *all_children("stopped", {"train.stop_after": 1}),
        run("sft", "parent", {"model.path": assets / "qwen3", "resume": "never"}),
        run("reward", "judge", {"train.max_steps": 3, "checkpoint.keep": 1, "optim.lr": 0.1}),
        partial(os.rename, tmp_path / "stopped", tmp_path / "moved"),
        partial(main, ["export", str(tmp_path / "moved/lora"), str(tmp_path / "exported")]),
        *all_children("moved", {}),
    )
    assert errors == [None] * len(errors)
    for name in children:
        moved, unbroken = tmp_path / "moved" / name, tmp_path / "unbroken" / name
        assert "Resuming from" in log_of(moved)
        assert_identical(*(load_file(each / "final/model.safetensors") for each in (moved, unbroken)))
    assert column(tmp_path / "moved/rl", "reward") == column(tmp_path / "unbroken/rl", "reward")
    assert not (tmp_path / "moved/full/base").exists()


@pytest.mark.parametrize("start", ["final", "."])
def test_a_run_starts_afresh_from_its_folders_own_result_and_then_resumes(tmp_path, run, start):
    again = {"model.path": tmp_path / "run" / start}
    errors = in_turn(
        run("sft", "run"),
        run("sft", "run", again | {"resume": "never", "train.stop_after": 0}),
        run("sft", "run", again),
    )
    assert errors == [None] * 3
    assert_identical(tensors(tmp_path / "run/checkpoints/step_000000"), tensors(tmp_path / "run/earlier_1"))


def test_a_run_leaves_the_folder_alone_that_has_the_name_of_its_copy(tmp_path, run):
    base = tmp_path / "runs/base"
    in_turn(run("sft", "runs/base"))
    before = {path: path.read_bytes() for path in base.rglob("*") if path.is_file()}
    lora = {"model.path": base, "lora.rank": 2}
    errors = in_turn(run("sft", "runs", lora), run("sft", "runs", lora | {"resume": "never"}))
    assert errors == [None, None]
    assert {path: path.read_bytes() for path in base.rglob("*") if path.is_file()} == before
    assert Checkpoint.open(tmp_path / "runs").state["base"]["source"] == str(tmp_path / "runs/base_1")
