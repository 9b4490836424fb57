"""Starting a stage's ranks, and passing signals on to them.

They are started directly: torchrun would kill them 30 seconds after a signal, perhaps during a save.
"""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import IO

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
# After one rank has failed, the others have this long to say why and end.
GRACE_S = 15.0


class Launcher:
    def __init__(self) -> None:
        self.signal: str | None = None
        """The first that was passed on."""
        self._processes: list[subprocess.Popen[bytes]] = []

    def run(self, module_and_arguments: Sequence[str], ranks: int, launcher: Sequence[str] = ()) -> int:
        """The first exit status that isn't 0, or else 0. No process outlives the call."""
        with self.forwarding_signals():
            return self.launch(module_and_arguments, ranks, launcher, {}, None)

    def launch(
        self,
        module_and_arguments: Sequence[str],
        ranks: int,
        launcher: Sequence[str],
        variables: dict[str, str],
        output: IO[bytes] | None,
    ) -> int:
        """`run` for several threads at once, while the main one is in `forwarding_signals`."""
        command = [*(launcher or [sys.executable, "-m"]), *module_and_arguments]
        processes: list[subprocess.Popen[bytes]] = []
        try:
            for environment in [{}] if launcher else _environments(ranks):
                environment = os.environ | variables | environment
                processes.append(subprocess.Popen(command, env=environment, stdout=output, stderr=output))
            self._processes += processes
            if self.signal:  # It came while they were being started.
                for process in processes:
                    process.send_signal(signal.Signals[self.signal])
            return _wait(processes)
        finally:
            for process in processes:
                process.kill()
                process.wait()

    @contextmanager
    def forwarding_signals(self) -> Iterator[None]:
        # One that is ignored, as under nohup, stays so.
        caught = [number for number in _SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
        previous = {number: signal.signal(number, self._forward) for number in caught}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _forward(self, number: int, frame: FrameType | None) -> None:
        self.signal = self.signal or signal.Signals(number).name
        for process in self._processes:
            process.send_signal(number)  # It passes over one that has ended.


def _wait(processes: list[subprocess.Popen[bytes]]) -> int:
    status, deadline = 0, float("inf")
    while time.monotonic() < deadline:
        statuses = [process.poll() for process in processes]
        if not status and (status := next(filter(None, statuses), 0)):
            deadline = time.monotonic() + GRACE_S
        if None not in statuses:
            break
        time.sleep(0.05)
    return status


def _environments(ranks: int) -> list[dict[str, str]]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    return [
        {key: str(value) for key, value in (shared | {"RANK": rank, "LOCAL_RANK": rank}).items()}
        for rank in range(ranks)
    ]
