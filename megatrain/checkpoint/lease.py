"""One live run for each checkpoints folder. Object storage has no locks, so the owner keeps a heartbeat."""

import contextlib
import json
import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Collection
from typing import Any

from megatrain.errors import UserError
from megatrain.io.owned import set_aside
from megatrain.io.storage import Folder

logger = logging.getLogger(__name__)

OWNER = ".owner"
HEARTBEAT_S = 5.0
SILENT_BEATS = 4


class Lease:
    """A newcomer is refused while the owner's heart beats. An owner that was displaced can't save."""

    def __init__(self, root: Folder) -> None:
        self.root = root
        self.token = secrets.token_hex(8)
        self.last_token: str | None = None
        """That of the launch which held the lease before, if it never gave it up."""
        self.is_handed_over = False
        """Whether another process goes on under it if this one ends."""
        self._released = threading.Event()
        self._heart = threading.Thread(target=self._beat, name="checkpoint-lease", daemon=True)

    def take(self, owner_is_gone: bool, ended_launches: Collection[str] = ()) -> None:
        self.last_token = read_owner(self.root).get("token")
        if OWNER in self.root.names() and self.last_token is None:
            set_aside(self.root, [OWNER])
        if not (owner_is_gone or self.last_token in ended_launches):
            self._outwait_owner()
        self._write()
        self._heart.start()

    def check(self) -> None:
        owner = read_owner(self.root)
        if owner and owner.get("token") != self.token:
            raise UserError(
                f"another run ({_describe(owner)}) has taken over {self.root.path}; "
                "give each run its own checkpoint.dir"
            )

    def release(self) -> None:
        if not self._heart.is_alive():
            return
        self._released.set()
        self._heart.join()
        # Left behind, the file only costs the next run a short wait.
        with contextlib.suppress(Exception):
            self.check()
            if not self.is_handed_over:
                self.root.remove_file(OWNER)

    def _outwait_owner(self) -> None:
        owner = read_owner(self.root)
        if not owner or _has_died_here(owner):
            return
        patience_s = SILENT_BEATS * HEARTBEAT_S
        logger.info(
            "Waiting up to %.0f s to see whether another run still uses %s", patience_s, self.root.path
        )
        deadline = time.monotonic() + patience_s
        while time.monotonic() < deadline:
            time.sleep(HEARTBEAT_S / 10)
            now = read_owner(self.root)
            if not now:
                return
            if now != owner:
                raise UserError(
                    f"another run ({_describe(now)}) is saving to {self.root.path}; "
                    "stop it, or give this run its own checkpoint.dir"
                )

    def _write(self) -> None:
        owner = {"token": self.token, "host": socket.gethostname(), "pid": os.getpid(), "time": time.time()}
        self.root.publish(OWNER, json.dumps(owner).encode())

    def _beat(self) -> None:
        while not self._released.wait(HEARTBEAT_S):
            # A missed beat is no reason to stop training. The next save reports what is wrong.
            with contextlib.suppress(Exception):
                self.check()
                self._write()


def read_owner(root: Folder) -> dict[str, Any]:
    try:
        return dict(json.loads(root.read(OWNER) or b"{}"))
    except (ValueError, TypeError):
        return {}


def _describe(owner: dict[str, Any]) -> str:
    return f"process {owner.get('pid')!r} on {owner.get('host')!r}"


def _has_died_here(owner: dict[str, Any]) -> bool:
    if owner.get("host") != socket.gethostname() or not isinstance(owner.get("pid"), int):
        return False
    try:
        os.kill(owner["pid"], 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False
