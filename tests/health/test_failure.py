"""When one rank fails every rank ends, and the cause is the last thing said and is in `status.json`."""

import resource
import signal
import time
from functools import partial

import pytest

from tests.health.incidents import (
    Incident,
    assert_same_run,
    attempt,
    command_here,
    log_of,
    records,
    run_command,
    saved_steps,
    signal_self,
    wait_for,
)
from tests.ranks import started_ranks
from tests.runs import FSDP, ZERO, column, settings_for, status


def last_line(output):
    return output.strip().splitlines()[-1]


def explode():
    raise ZeroDivisionError("out of luck")


def with_bad_line(assets, folder):
    lines = (assets / "chats.jsonl").read_text().splitlines(keepends=True)
    (folder / "bad.jsonl").write_text("".join([*lines[:16], "{oops\n", *lines[16:]]))
    return {"data.train": str(folder / "bad.jsonl"), "data.shuffle": False}


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_bad_row_ends_every_rank_with_status_2_and_no_traceback(assets, tmp_path, ranks):
    (tmp_path / "bad.jsonl").write_text('{"text": "the cat"}\n' * 30 + "{oops\n")
    changes = {"data.train": str(tmp_path / "bad.jsonl"), "train.max_steps": 99}
    codes, outputs = run_command(ranks, settings_for(assets, "pretrain", tmp_path, changes))
    assert codes == [2] * ranks and "Traceback" not in "".join(outputs)
    assert "".join(outputs).count("error:") == 1 and "bad.jsonl:31" in last_line(outputs[0])
    assert status(tmp_path)["status"] == "failed" and "bad.jsonl:31" in status(tmp_path)["reason"]


def test_the_steps_before_a_bad_row_are_kept_and_it_stops_the_run_until_it_is_allowed(assets, tmp_path):
    changes = with_bad_line(assets, tmp_path) | {"checkpoint.every": 2}
    run = settings_for(assets, "sft", tmp_path / "run", changes)
    allowed = run | {"data.max_bad_rows": 1}
    errors = attempt(2, run, run, allowed, allowed | {"output_dir": str(tmp_path / "whole")}, stage="sft")
    assert "bad.jsonl:17" in errors[0] and errors[1:] == [errors[0], None, None]
    assert saved_steps(tmp_path / "run") == [2, 3, 4]
    assert len(records(tmp_path / "run", "bad_rows.jsonl")) == 1
    assert_same_run(tmp_path / "run", tmp_path / "whole")


def test_a_run_without_a_checkpoint_starts_again_on_the_repaired_file(assets, tmp_path):
    run = settings_for(assets, "sft", tmp_path / "run", with_bad_line(assets, tmp_path))
    repair = partial((tmp_path / "bad.jsonl").write_text, (assets / "chats.jsonl").read_text())
    errors = attempt(1, run, repair, run, stage="sft")
    assert errors[0] and errors[1] is None and len(column(tmp_path / "run", "loss")) == 4


def test_an_exception_on_one_rank_is_the_last_word_and_its_rows_are_recorded(assets, tmp_path):
    settings = settings_for(assets, "pretrain", tmp_path, ZERO[3])
    codes, outputs = run_command(2, settings, Incident(3, explode, rank=1))
    cause = "rank 1: ZeroDivisionError: out of luck"
    assert codes == [1, 1] and last_line(outputs[0]) == f"error: {cause}"
    assert status(tmp_path) == {"status": "failed", "step": 2, "reason": cause}
    assert "in explode" in outputs[1] and "in explode" in log_of(tmp_path)
    crash = records(tmp_path, "skipped.jsonl")[0]
    assert (crash["step"], crash["rank"], len(crash["rows"])) == (3, 1, 2) and "text.jsonl" in crash["rows"][
        0
    ]


@pytest.mark.parametrize("victim", [0, 1])
def test_the_death_of_a_rank_ends_the_other_which_says_so(assets, tmp_path, victim):
    death = Incident(2, partial(signal_self, signal.SIGKILL), victim)
    codes, outputs = run_command(2, settings_for(assets, "pretrain", tmp_path), death)
    assert codes[1 - victim] == 1 and "lost contact with another rank" in last_line(outputs[1 - victim])
    assert status(tmp_path)["status"] == "failed" and "lost contact" in status(tmp_path)["reason"]


@pytest.mark.parametrize("layout", [FSDP | {"fsdp.sharding": "replicate"}, ZERO[2]])
def test_the_timeout_ends_a_wait_inside_an_engines_own_collective(assets, tmp_path, layout):
    settings = settings_for(assets, "pretrain", tmp_path, layout | {"distributed.timeout": "6 s"})
    with started_ranks(2, command_here, settings, Incident(2, partial(time.sleep, 500), 1)) as (ranks, _):
        assert wait_for(lambda: ranks[0].exitcode) == 1
    assert status(tmp_path)["step"] == 1 and "distributed.timeout" in status(tmp_path)["reason"]


def test_a_rank_that_never_comes_is_reported(assets, tmp_path):
    settings = settings_for(assets, "pretrain", tmp_path, {"distributed.timeout": "1 s"})
    codes, (output,) = run_command(1, settings, environment={"WORLD_SIZE": "2"})
    assert codes == [2] and "didn't meet at 127.0.0.1" in last_line(output)


def limit_files_to(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


def test_a_disk_that_fills_during_a_save_leaves_the_last_checkpoint_to_resume_from(assets, tmp_path):
    run = settings_for(assets, "pretrain", tmp_path / "run", {"checkpoint.every": 1, "checkpoint.keep": 1})
    full = (run, Incident(2, partial(limit_files_to, 50_000), rank=1))
    freed, whole = (
        partial(limit_files_to, resource.RLIM_INFINITY),
        run | {"output_dir": str(tmp_path / "whole")},
    )
    errors = attempt(2, run | {"train.stop_after": 1}, full, freed, run, whole)
    assert str(tmp_path / "run/checkpoints/step_000002") in errors[1] and errors[2:] == [None, None]
    assert (
        log_of(tmp_path / "run").count("Resuming from " + str(tmp_path / "run/checkpoints/step_000001")) == 2
    )
    assert sorted(path.name for path in (tmp_path / "run/checkpoints").iterdir()) == ["latest", "step_000004"]
    assert_same_run(tmp_path / "run", tmp_path / "whole")


def fill_the_run_folder(folder):
    (folder / "metrics.jsonl").unlink()
    (folder / "metrics.jsonl").symlink_to("/dev/full")


def test_a_full_run_folder_gives_one_message_that_names_the_file(assets, tmp_path):
    (tmp_path / "train.log").symlink_to("/dev/full")
    full = Incident(2, partial(fill_the_run_folder, tmp_path))
    codes, (output,) = run_command(1, settings_for(assets, "pretrain", tmp_path), full)
    assert codes == [2] and "Traceback" not in output
    assert f"{tmp_path}/metrics.jsonl: No space left" in last_line(output)
