"""Run folders from before runs recorded their files are extended, pruned and moved with nothing lost."""

import os
import shutil

import megatrain
from megatrain.cli.main import main
from tests.health.incidents import saved_steps
from tests.ranks import run_on_ranks
from tests.released.archive import unpack_runs
from tests.released.runs import RELEASES
from tests.runs import FSDP, column, status

FINISHED, STOPPED = RELEASES["ec1fad6"]


def extend_the_parent_and_move_its_child(folder):
    os.chdir(folder)
    longer = {"output_dir": "runs/start", "train.max_steps": 3, "checkpoint.keep": 1}
    megatrain.train("pretrain", FINISHED["start"].settings | longer)
    os.rename("runs/sft_lora", "moved")
    main(["export", "moved", "exported"])
    megatrain.train("sft", STOPPED["sft_lora"].settings | FSDP | {"output_dir": "moved", "ds_config": None})


def test_an_older_run_is_extended_and_pruned_around_a_users_files(tmp_path):
    run = unpack_runs(tmp_path, "ec1fad6") / "runs/start"
    earlier = shutil.copytree(run, tmp_path / "earlier")
    mine = [run / "final/notes.txt", run / "checkpoints/step_000002/notes.txt"]
    for path in mine:
        path.write_text("mine")
    run_on_ranks(1, extend_the_parent_and_move_its_child, tmp_path)
    assert [path.read_text() for path in mine] == ["mine"] * 2 and column(run, "step") == [1, 2, 3]
    assert saved_steps(run) == [2, 3] and os.listdir(mine[1].parent) == ["notes.txt"]
    # Nothing says whether the user has edited the earlier result, so it is kept.
    assert os.listdir(run / "kept_1") == ["final"]
    for path in (earlier / "final").iterdir():
        assert (run / "kept_1/final" / path.name).read_bytes() == path.read_bytes()
    assert status(tmp_path / "moved")["status"] == "finished" and not (tmp_path / "moved/kept_1").exists()
