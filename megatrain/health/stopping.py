"""A rank's reasons to want the run stopped. The ranks act on them together, between steps."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType

from megatrain.config.durations import Span
from megatrain.distributed.launcher import is_under_torchrun, launcher_has_ended, spans_hosts_under_torchrun
from megatrain.errors import UserError
from megatrain.io.storage import pending_reads
from megatrain.monitor.run_folder import RunFolder

STOP_FILE = "the STOP file"
_TIME_LIMIT = "train.time_limit"
_LAUNCHER_ENDED = "the launcher's end"
_SIGNALS = (signal.SIGHUP, signal.SIGUSR1, signal.SIGTERM, signal.SIGINT)
REASONS = (_TIME_LIMIT, STOP_FILE, _LAUNCHER_ENDED, *(number.name for number in _SIGNALS))
"""Ranks exchange a reason as its place here, and the latest place wins."""

# One Ctrl-C can arrive twice: from the terminal, and again from a wrapper that forwards it.
_ECHO_S = 0.3
# Each host's torchrun looks for hosts that wait to join about once a second.
_TORCHRUN_LOOKS_S = 3.0


class StopAgreed(Exception):
    """Raised on every rank at once, with one of `REASONS` or a task's own."""


class StopWatcher:
    def __init__(self, folder: RunFolder | None, time_limit: Span | None) -> None:
        """One rank is enough to watch the folder."""
        self._folder = folder
        self._deadline = time.monotonic() + time_limit.amount if time_limit else None
        self._signal: str | None = None

    def stop_request(self) -> str | None:
        if reason := self.urgent_request():
            return reason
        if self._folder and self._folder.stop_is_requested():
            return STOP_FILE
        return _TIME_LIMIT if self._deadline is not None and time.monotonic() >= self._deadline else None

    def urgent_request(self) -> str | None:
        """A reason that a kill may soon follow."""
        return self._signal or (_LAUNCHER_ENDED if launcher_has_ended() else None)

    def is_stopped_from_another_host(self, reason: str) -> bool:
        """Whether torchrun ended another host's ranks, and doesn't end this one's.

        It ends them all to take in a new host, but takes an exit before its own signal for the run's end.
        """
        if reason != signal.SIGTERM.name or not spans_hosts_under_torchrun():
            return False
        deadline = time.monotonic() + _TORCHRUN_LOOKS_S
        while not self._signal and time.monotonic() < deadline:
            time.sleep(0.05)
        return not self._signal

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        numbers = [number for number in _SIGNALS if not (number == signal.SIGHUP and under_nohup)]
        previous = {number: signal.signal(number, self._on_signal) for number in numbers}

        def restore() -> None:
            while previous:
                signal.signal(*previous.popitem())

        def restore_in_child() -> None:
            """A process that the user's code forks must still end when that code terminates it."""
            if previous:
                signal.set_wakeup_fd(-1)
                restore()

        os.register_at_fork(after_in_child=restore_in_child)
        try:
            with _exiting_on_second_interrupt():
                yield
        finally:
            restore()

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        self._signal = self._signal or signal.Signals(number).name
        # Only start-up reads data on this thread, and then there is nothing to save.
        if awaited := pending_reads.get(id(threading.main_thread())):
            raise UserError(f"stopped by {self._signal} while waiting for {awaited}")


@contextmanager
def _exiting_on_second_interrupt() -> Iterator[None]:
    """A thread watches, because Python runs no handler while the main thread is in a collective."""
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    previous = signal.set_wakeup_fd(writing, warn_on_full_buffer=False)
    threading.Thread(target=_watch_interrupts, args=(reading,), name="interrupts", daemon=True).start()
    try:
        yield
    finally:
        signal.set_wakeup_fd(previous)
        os.close(writing)


def _watch_interrupts(pipe: int) -> None:
    # torchrun passes the first Ctrl-C on as SIGINT, and the second as SIGTERM.
    seconds = (signal.SIGINT, signal.SIGTERM) if is_under_torchrun() else (signal.SIGINT,)
    first_at = None
    while caught := os.read(pipe, 1):
        if first_at is None and caught[0] == signal.SIGINT:
            first_at = time.monotonic()
            if os.environ.get("LOCAL_RANK", "0") == "0":
                with suppress(OSError):
                    os.write(2, b"\nSaving after this step. Press Ctrl-C again to exit at once.\n")
        elif first_at is not None and caught[0] in seconds and time.monotonic() - first_at > _ECHO_S:
            os._exit(128 + signal.SIGINT)
    os.close(pipe)
