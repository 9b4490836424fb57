from megatrain.checkpoint.reader import Checkpoint
from tests.checkpoint.saving import assert_holds, names_in, save_steps, start_save, steps_in, store_at


def test_pruning_orders_by_number_and_never_takes_the_newest(tmp_path):
    save_steps(tmp_path, [9_800, 9_900, 10_000], keep=2)
    assert steps_in(tmp_path) == [9_900, 10_000]
    save_steps(tmp_path, [999_999, 1_000_000], keep=1)
    assert steps_in(tmp_path) == [1_000_000]


def test_null_keeps_all(tmp_path):
    save_steps(tmp_path, range(5), keep=None)
    assert steps_in(tmp_path) == [0, 1, 2, 3, 4]


def test_permanent_checkpoints_and_the_best_outlive_restarts(location):
    losses = {1: float("nan"), 2: 3.0, 3: 1.0, 4: None, 5: 2.0, 6: None, 7: 0.5, 8: 4.0}
    kept = {}
    for step, loss in losses.items():
        with store_at(location, keep=1, keep_best=True) as store:
            start_save(store, step, eval_loss=loss, permanent=step == 4)
        kept[step] = steps_in(location)
    assert (kept[2], kept[6], kept[8]) == ([2], [3, 4, 6], [4, 7, 8])


def test_a_damaged_checkpoint_doesnt_count_as_kept(tmp_path):
    save_steps(tmp_path, [1, 2])
    (tmp_path / "step_000002/model/config.json").unlink()
    with store_at(tmp_path, keep=2) as store:
        store.newest_usable()
        start_save(store, 3)
        store.wait()
        assert steps_in(tmp_path) == [1, 2, 3]
        start_save(store, 4)
    assert steps_in(tmp_path) == [3, 4]


def test_after_a_return_to_an_earlier_step_the_abandoned_ones_are_not_resumed(location):
    save_steps(location, [10, 20, 30])
    save_steps(location, [15], keep=1)
    assert steps_in(location) == [15, 20, 30]
    with store_at(location) as store:
        assert_holds(store.newest_usable(), 15)
    assert_holds(Checkpoint.open(f"{location}/step_000030"), 30)
    save_steps(location, [20], keep=1)
    assert_holds(Checkpoint.open(location), 20)
    save_steps(location, [35], keep=1)
    assert steps_in(location) == [35]


def test_pruning_leaves_what_the_user_put_there_or_linked(tmp_path):
    save_steps(tmp_path / "elsewhere", [1])
    (run := tmp_path / "run").mkdir()
    (run / "step_000001").symlink_to(tmp_path / "elsewhere/step_000001")
    (run / "step_000001.mine").mkdir()
    save_steps(run, [2], keep=1)
    assert names_in(run) == ["latest", "step_000001", "step_000001.mine", "step_000002"]
    assert_holds(Checkpoint.open(tmp_path / "elsewhere"), 1)
