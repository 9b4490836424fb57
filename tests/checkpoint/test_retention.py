import pytest

from megatrain.checkpoint.reader import Checkpoint
from megatrain.io import owned
from megatrain.io.storage import Folder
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


@pytest.mark.parametrize("scheme", ["", "memory://"], ids=["on disk", "on object storage"])
def test_a_users_files_in_and_among_checkpoints_are_kept(tmp_path, monkeypatch, scheme):
    monkeypatch.setattr(owned, "_SMALL_BYTES", 0)
    root = Folder.at(f"{scheme}{tmp_path}/run")
    save_steps(root.path, [1, 2], keep=None)
    edited = root.read("step_000002/rank_00000_0.safetensors")[::-1]
    mine = {"step_000001/model/notes.txt": b"1", "step_000002/rank_00000_0.safetensors": edited}
    in_the_way = {"step_000003/state.json": b"3", "latest": b"global_step100", ".owner": b"me"}
    for name, content in (mine | in_the_way | {"step_000003/notes.txt": b"2"}).items():
        root.write(name, [content])
    save_steps(root.path, [3], keep=1)
    assert_holds(Checkpoint.open(root.path), 3)
    save_steps(root.path, [4], keep=1)
    left = {name: root.read(name) for name in root.sizes() if not name.startswith(("step_000004", "latest"))}
    assert left == mine | {
        "step_000003/notes.txt": b"2",
        "step_000003/kept_1/state.json": b"3",
        "kept_1/.owner": b"me",
        "kept_2/latest": b"global_step100",
    }


def test_a_run_folder_opens_though_it_has_a_config_json(tmp_path):
    save_steps(tmp_path / "checkpoints", [1])
    (tmp_path / "config.json").write_text("{}")
    assert_holds(Checkpoint.open(tmp_path), 1)


def test_a_manifest_that_isnt_as_it_was_written_is_kept(tmp_path):
    save_steps(tmp_path, [1])
    mine = [tmp_path / "step_000001/manifest.json", tmp_path / "step_000002/manifest.json"]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    save_steps(tmp_path, [2], keep=1)
    assert_holds(Checkpoint.open(tmp_path), 2)
    assert mine[0].read_text() == (tmp_path / "step_000002/kept_1/manifest.json").read_text() == "mine"


def test_a_checkpoint_that_another_run_or_command_wrote_is_neither_pruned_nor_replaced(tmp_path):
    with store_at(tmp_path, keep=None) as store:
        start_save(store, 0, config={"output_dir": "of an earlier version"})
        start_save(store, 1, run="other")
        start_save(store, 2, averaged=[])
        start_save(store, 3, run="other")
    with store_at(tmp_path, keep=1) as store:
        start_save(store, 3, seed=7, run="own")
    for step in (0, 1, 2):
        assert_holds(Checkpoint.open(tmp_path / f"step_00000{step}"), step)
    assert_holds(Checkpoint.open(tmp_path / "kept_1/step_000003"), 3)
    assert_holds(Checkpoint.open(tmp_path), 7)
