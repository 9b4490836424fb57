"""Telling a run that was killed from one that is running, since a killed process can't say so itself."""

import os
import socket
import subprocess
import sys
import threading
import time
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

HEARTBEAT_S = 10.0
SILENCE_S = 120.0
_RECORD_DEATH = """import sys
from megatrain.monitor.run_folder import RunFolder
RunFolder(sys.argv[1]).record_death(int(sys.argv[2]))
"""

_unshared: weakref.WeakSet[Any] = weakref.WeakSet()


def close_in_forks(end: Any) -> None:
    """The other end learns of this process's death when this one closes, so no fork may keep it open."""
    _unshared.add(end)


def _close_unshared() -> None:
    for end in list(_unshared):
        end.close()


os.register_at_fork(after_in_child=_close_unshared)


def own_process() -> dict[str, Any]:
    return {"host": socket.gethostname(), "pid": os.getpid()}


def has_died(status: dict[str, Any], file: Path) -> bool:
    """On its own host the process tells at once, and anywhere the age of its status file does."""
    with suppress(OSError):
        if time.time() - file.stat().st_mtime > SILENCE_S:
            return True
    if status.get("host") != socket.gethostname() or not isinstance(pid := status.get("pid"), int):
        return False
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except (psutil.Error, ValueError) as error:
        return isinstance(error, psutil.NoSuchProcess)


class Heartbeat:
    """It keeps the status file's time fresh. A shell waits for this process's death, and then records it."""

    def __init__(self, file: Path) -> None:
        self._stopped = threading.Event()
        threading.Thread(target=self._beat, args=(file,), name="heartbeat", daemon=True).start()
        record = [sys.executable, "-c", _RECORD_DEATH, str(file.parent), str(os.getpid())]
        self._witness = subprocess.Popen(
            ["/bin/sh", "-c", 'read line || exec "$@"', "sh", *record],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd=Path(__file__).parents[2],
            start_new_session=True,  # A launcher kills a rank's whole process group.
        )
        close_in_forks(self._witness.stdin)

    def stop(self) -> None:
        self._stopped.set()
        self._witness.communicate(b"\n")

    def _beat(self, file: Path) -> None:
        while not self._stopped.wait(HEARTBEAT_S):
            with suppress(OSError):
                os.utime(file)
