import gc
import os
import weakref

import pytest

from megatrain.checkpoint.reader import Checkpoint
from megatrain.health.rollback import first_to_move
from tests.health.faults import Damaged, incidents, outcomes, skipped
from tests.health.incidents import log_of, saved_steps
from tests.ranks import run_on_ranks
from tests.runs import FSDP, ZERO, assert_identical, column, settings_for, status, tensors

RUN = {"train.max_steps": 18, "optim.lr": 1e-2, "optim.average": 4}
MATRIX = "model.layers.1.mlp.down_proj.weight"


def assert_same_result(folder, expected):
    assert_identical(tensors(folder, ""), tensors(expected, ""))
    for key in ("loss", "batch_hash", "skipped"):
        assert column(folder, key) == column(expected, key)
    own, other = (Checkpoint.open(each).state["data"]["counts"] for each in (folder, expected))
    assert own == other and own["records/skipped_step"]


def restarted(*runs):
    os.environ["TORCHELASTIC_RESTART_COUNT"] = "1"
    return outcomes(*runs)


def test_a_resume_at_far_too_high_a_rate_is_stopped_and_leaves_the_run_as_it_was(assets, tmp_path):
    run, clean = (settings_for(assets, "pretrain", tmp_path / name, RUN) for name in ("run", "clean"))
    wild = ("pretrain", run | {"optim.lr": 0.5, "train.max_steps": 40})
    branch = wild[1] | {"output_dir": str(tmp_path / "branch"), "resume": run["output_dir"]}
    runs = [("pretrain", run | {"train.stop_after": 11}), ("pretrain", branch), wild, wild]
    (errors,) = run_on_ranks(1, outcomes, *runs)
    for error in errors[1:]:
        assert "the run diverged at step" in error and "didn't help" in error and "from step 11" in error
        assert "The first layer that moved is model.embed_tokens.weight" in error
    assert errors[2] == errors[3] == status(tmp_path / "run")["reason"]
    assert [each["back_to"] for each in incidents(tmp_path / "run", "rollback")] == [11, 11]

    launches = log_of(tmp_path / "run").count("Resuming from")
    assert run_on_ranks(1, restarted, wild, ("pretrain", run), ("pretrain", clean)) == [
        [errors[2], None, None]
    ]
    assert log_of(tmp_path / "run").count("Resuming from") == launches + 1, (
        "a launcher's restart ends at once"
    )
    assert_identical(tensors(tmp_path / "run", ""), tensors(tmp_path / "clean", ""))


class Frugal(Damaged):
    """It checks that the model which a rollback gave up is gone before the next is built."""

    earlier = ()

    def build_learners(self, runtime):
        gc.collect()
        assert not [each for each in self.earlier if each() is not None]
        learners = super().build_learners(runtime)
        engine = learners[""].engine
        held = [*engine.module.parameters(), *(shard.holder for shard in engine.shards.values())]
        self.earlier = [weakref.ref(each) for each in held]
        return learners


@pytest.mark.parametrize("layout", [FSDP | {"checkpoint.snapshot_every": 4}, ZERO[3]])
def test_a_run_goes_back_to_before_a_bad_update_though_the_newest_checkpoint_has_it(assets, tmp_path, layout):
    changes = RUN | layout | {"checkpoint.every": 6, "checkpoint.keep": 1, "train.max_steps": 15}
    run, listed = (settings_for(assets, "pretrain", tmp_path / name, changes) for name in ("run", "listed"))
    runs = (
        (Frugal({12}), run | {"resume": "never"}),
        ("pretrain", listed | {"train.skip_batches": [[12, 13]]}),
    )
    assert run_on_ranks(2, outcomes, *runs) == [[None, None]] * 2
    assert_same_result(tmp_path / "run", tmp_path / "listed")
    (rollback,) = incidents(tmp_path / "run", "rollback")
    assert (rollback["back_to"], rollback["passes_over"], rollback["layer"]) == (6, [12, 13], MATRIX)
    assert list(skipped(tmp_path / "run")) == [12, 13] and saved_steps(tmp_path / "run") == [15]


def test_a_run_with_no_sound_checkpoint_starts_over_and_restarts_change_nothing(assets, tmp_path):
    def run(name, changes=None):
        return settings_for(assets, "pretrain", tmp_path / name, RUN | (changes or {}))

    stops = [(Damaged({12}), run("run", {"train.stop_after": step})) for step in (12, 13)]
    listed = ("pretrain", run("listed", {"train.skip_batches": [[12, 13]]}))
    at_once = (Damaged({12}), run("stopped", {"guard.rollbacks": 0}))
    (errors,) = run_on_ranks(1, outcomes, *stops, (Damaged({12}), run("run")), listed, at_once)
    assert errors[:4] == [None] * 4 and "diverged at step 13" in errors[4]
    assert_same_result(tmp_path / "run", tmp_path / "listed")
    assert "goes back to step 0, and passes over steps 12 to 13" in log_of(tmp_path / "run")


class HardBatch(Damaged):
    """Step 12's loss is up by a third: no spike under a wide sigma, but not calm either."""

    def loss(self, model, batch, step):
        return super().loss(model, batch, step)["loss"] * (1.3 if step.number == 12 else 1)


def test_damage_in_the_last_update_is_undone_and_an_extension_keeps_the_run_that_it_extends(assets, tmp_path):
    changes = {"train.max_steps": 11, "guard.sigma": 20, "checkpoint.every": 10}
    run = settings_for(assets, "pretrain", tmp_path / "run", changes)
    listed = run | {"output_dir": str(tmp_path / "listed"), "train.skip_batches": [[11, 11]]}
    assert run_on_ranks(1, outcomes, (Damaged({11}), run), ("pretrain", listed)) == [[None, None]]
    assert_same_result(tmp_path / "run", tmp_path / "listed")
    assert incidents(tmp_path / "run", "rollback")[0]["layer"] == MATRIX

    longer = (HardBatch(range(12, 99)), listed | {"train.max_steps": 30})
    ((error,),) = run_on_ranks(1, outcomes, longer)
    assert (
        "it goes on from step 11" in error
        and Checkpoint.open(tmp_path / "listed").state["progress"]["step"] == 11
    )


def test_the_second_try_passes_over_more_and_a_third_divergence_names_the_layer(assets, tmp_path):
    run = settings_for(assets, "pretrain", tmp_path / "run", {"train.max_steps": 40, "checkpoint.every": 4})
    branch = run | {"output_dir": str(tmp_path / "branch"), "resume": str(tmp_path / "damaged")}
    damaged = run | {"output_dir": branch["resume"], "train.stop_after": 10}
    runs = (Damaged(range(26, 99)), run), (Damaged({10}), damaged), ("pretrain", branch)
    (errors,) = run_on_ranks(1, outcomes, *runs)
    first, second = (each["passes_over"] for each in incidents(tmp_path / "run", "rollback"))
    assert first == [26, 27] and second[0] < 26 and second[1] == 29
    assert "diverged at step 31" in errors[0] and f"The first layer that moved is {MATRIX}" in errors[0]
    assert "no checkpoint from before step 10" in errors[2]


def test_the_first_layer_to_move_is_the_earliest_and_not_the_one_that_moved_most():
    before = {name: {"output_rms": 1.0} for name in ("embed", "0", "0.q", "0.down", "1", "head")}
    after = {"embed": 1.3, "0": 20, "0.q": 1.1, "0.down": 30, "1": 900, "head": float("nan")}
    assert first_to_move(before, {name: {"output_rms": size} for name, size in after.items()})[0] == "0.down"
    assert first_to_move(before, before) is None
