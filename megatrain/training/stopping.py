"""A rank's reasons to want the run stopped. The ranks act on them together, between steps."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType

from megatrain.config.durations import Span
from megatrain.monitor.run_folder import RunFolder

STOP_FILE = "the STOP file"
_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
REASONS = (STOP_FILE, "train.time_limit", "the launcher's end", *(number.name for number in _SIGNALS))
"""Ranks exchange a reason as its place here."""

# One Ctrl-C can arrive twice: from the terminal, and again from the launcher.
_ECHO_S = 0.3


class StopWatcher:
    def __init__(self, folder: RunFolder, time_limit: Span | None) -> None:
        self._folder = folder
        self._deadline = time.monotonic() + time_limit.amount if time_limit else None
        self._launcher = os.getppid() if "LOCAL_RANK" in os.environ and "WORLD_SIZE" in os.environ else None
        self._signal: str | None = None
        self._interrupted_at: float | None = None

    def wish(self, watches_folder: bool) -> str | None:
        if self._signal:
            return self._signal
        if self._launcher is not None and os.getppid() != self._launcher:
            return "the launcher's end"
        if self._deadline is not None and time.monotonic() >= self._deadline:
            return "train.time_limit"
        return STOP_FILE if watches_folder and self._folder.stop_is_requested() else None

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        numbers = _SIGNALS if threading.current_thread() is threading.main_thread() else ()
        previous = {number: signal.signal(number, self._on_signal) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        self._signal = self._signal or signal.Signals(number).name
        if number != signal.SIGINT:
            return
        if self._interrupted_at is None:
            self._interrupted_at = time.monotonic()
            if os.environ.get("LOCAL_RANK", "0") == "0":
                with suppress(OSError):
                    os.write(2, b"\nSaving after this step. Press Ctrl-C again to exit at once.\n")
        elif time.monotonic() - self._interrupted_at > _ECHO_S:
            os._exit(128 + signal.SIGINT)
