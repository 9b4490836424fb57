import json
import socket
import subprocess

import pytest

from megatrain.checkpoint import lease
from megatrain.errors import UserError
from megatrain.io.storage import Folder
from tests.checkpoint.saving import save_steps, start_save, steps_in, store_at


def leave_owner(location, host, pid):
    Folder.at(location).publish(
        lease.OWNER, json.dumps({"token": "other", "host": host, "pid": pid}).encode()
    )


def test_a_second_live_run_is_refused_and_the_first_goes_on(location, monkeypatch):
    monkeypatch.setattr(lease, "HEARTBEAT_S", 0.1)
    monkeypatch.setattr(lease, "SILENT_BEATS", 300)
    with store_at(location) as first:
        first.claim()
        with store_at(location) as second, pytest.raises(UserError, match=r"another run .* is saving to"):
            second.newest_usable()
        start_save(first, 1)
        first.wait()
    save_steps(location, [2])
    assert steps_in(location) == [1, 2]


def test_a_run_that_fell_silent_on_another_host_is_outwaited(location, monkeypatch):
    monkeypatch.setattr(lease, "HEARTBEAT_S", 0.05)
    leave_owner(location, "another-host", 1)
    save_steps(location, [1])
    assert steps_in(location) == [1]


def test_a_run_that_died_on_this_host_is_not_waited_for(tmp_path, caplog):
    caplog.set_level("INFO")
    (process := subprocess.Popen(["true"])).wait()
    leave_owner(tmp_path, socket.gethostname(), process.pid)
    save_steps(tmp_path, [1])
    assert steps_in(tmp_path) == [1]
    assert "Waiting" not in caplog.text


def test_a_displaced_run_saves_nothing_more(location):
    with store_at(location) as store:
        store.claim()
        leave_owner(location, "another-host", 1)
        with pytest.raises(UserError, match=r"another-host.*has taken over"):
            start_save(store, 1)
    assert Folder.at(location).names() == [lease.OWNER]
