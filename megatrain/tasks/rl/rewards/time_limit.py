"""Interrupting users' code that runs too long.

The code stays on the main thread and SIGALRM stays free, because answer checkers use it for their own limits.
"""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_REPEAT_S = 0.1


class TimeIsUp(BaseException):
    """It is no `Exception`, which users' code often catches wholesale."""


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    main = threading.main_thread()
    if threading.current_thread() is not main:  # Only the main thread can be interrupted.
        yield
        return
    deadline, is_running, done = time.monotonic() + seconds, True, threading.Event()

    def interrupt(*_: object) -> None:
        if is_running and time.monotonic() >= deadline:
            raise TimeIsUp

    def watch() -> None:
        while not done.wait(max(_REPEAT_S, deadline - time.monotonic())):
            signal.pthread_kill(main.ident or 0, signal.SIGVTALRM)

    # The thread catches code that waits. The timer catches code that computes and never lets the thread run.
    watcher = threading.Thread(target=watch, daemon=True)
    previous = signal.signal(signal.SIGVTALRM, interrupt)
    try:
        watcher.start()
        signal.setitimer(signal.ITIMER_VIRTUAL, seconds, _REPEAT_S)
        yield
    finally:
        is_running = False
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        done.set()
        watcher.join()
        signal.signal(signal.SIGVTALRM, previous)
