"""The bounded queue between the thread that makes batches and the loop."""

import contextlib
import queue
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Generic, Protocol

from megatrain.data.batch import Batch, Row

_CLOSE_TIMEOUT_S = 5
Digest = Callable[[Any], bytes] | None


class Batches(Protocol[Row]):
    def __iter__(self) -> Iterator[Batch[Row]]: ...

    def close(self) -> None: ...


class BackgroundLoader(Generic[Row]):
    """An error takes its batch's place in the queue, so it is raised at that batch."""

    def __init__(self, batches: Batches[Row], queue_size: int, digest: Digest = None) -> None:
        self._queue: queue.Queue[Batch[Row] | BaseException] = queue.Queue(queue_size)
        self._failure: BaseException | None = None
        self._taken: Batch[Row] | BaseException | None = None
        stop = threading.Event()
        thread = threading.Thread(
            target=_produce, args=(batches, digest, self._queue, stop), name="megatrain-batches", daemon=True
        )
        thread.start()
        # Also at exit: a thread that is inside a native library when Python shuts down aborts the process.
        self._shut_down = weakref.finalize(self, _shut_down, batches, self._queue, stop, thread)

    def __iter__(self) -> Iterator[Batch[Row]]:
        return self

    def is_ready(self, patience_s: float) -> bool:
        """Whether `next` would return or raise at once."""
        if self._failure is None and self._taken is None:
            with contextlib.suppress(queue.Empty):
                self._taken = self._queue.get(timeout=patience_s)
        return self._failure is not None or self._taken is not None

    def __next__(self) -> Batch[Row]:
        if self._failure is None:
            batch, self._taken = self._queue.get() if self._taken is None else self._taken, None
            if isinstance(batch, Batch):
                return batch
            self._failure = batch
        raise self._failure

    def close(self) -> None:
        self._failure = RuntimeError("the loader is closed")
        self._shut_down()


def _produce(batches: Batches[Row], digest: Digest, out: queue.Queue, stop: threading.Event) -> None:
    try:
        for batch in batches:
            if stop.is_set():
                return
            out.put(replace(batch, digests=list(map(digest, batch.rows))) if digest else batch)
    except BaseException as error:
        if not stop.is_set():
            out.put(error)


def _shut_down(
    batches: Batches[Row], out: queue.Queue, stop: threading.Event, thread: threading.Thread
) -> None:
    stop.set()
    batches.close()
    with contextlib.suppress(queue.Empty):
        while True:
            out.get_nowait()
    if thread is not threading.current_thread():
        thread.join(_CLOSE_TIMEOUT_S)
