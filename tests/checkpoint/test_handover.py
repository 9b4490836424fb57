"""The process that finishes a stop signal's save, on object storage."""

import pytest

from megatrain.checkpoint.reader import Checkpoint
from megatrain.checkpoint.shared_memory import ROOT, prefix_of
from megatrain.io.storage import Folder
from tests.health.incidents import wait_for
from tests.running.test_snapshots import stop_and_kill
from tests.runs import settings_for, status


@pytest.mark.sweep
def test_a_killed_runs_save_reaches_object_storage(assets, tmp_path, s3_url, s3_settings):
    settings = settings_for(
        assets, "pretrain", tmp_path, {"train.max_steps": 10**6, "checkpoint.dir": s3_url}
    )
    step = stop_and_kill(settings, tmp_path, "step 2 ", hands_over=True, s3=s3_settings)
    wait_for(lambda: not list(ROOT.glob(f"{prefix_of(s3_url)}*")), patience_s=200)
    assert sorted(Folder.at(s3_url).names()) == ["latest", f"step_{step:06d}"]
    assert (status(tmp_path)["status"], status(tmp_path)["step"]) == ("stopped", step)
    Checkpoint.open(s3_url).verify()
