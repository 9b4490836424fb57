from tests.health.incidents import log_of
from tests.ranks import run_on_ranks
from tools import soak


def test_a_run_killed_at_random_moments_ends_with_the_unbroken_runs_weights(tmp_path):
    """The script compares the two runs, and exits with an error if they differ."""
    run_on_ranks(1, soak.main, ["--kills", "4", "--folder", str(tmp_path / "soak")])
    assert "Resuming from" in log_of(tmp_path / "soak/killed")


def test_a_run_killed_and_resumed_on_random_layouts_has_the_unbroken_runs_batches(tmp_path):
    run_on_ranks(1, soak.main, ["--vary", "--kills", "3", "--folder", str(tmp_path / "soak")], timeout_s=900)
    assert "Resuming from" in log_of(tmp_path / "soak/killed")
