"""The user's function over records, run in this process or in others."""

import copy
import functools
import hashlib
import multiprocessing
import os
import signal
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from megatrain.data.batch import BadRecord, Record
from megatrain.errors import UserError, one_line
from megatrain.io.storage import describe
from megatrain.io.user_code import import_function, import_source

Transformed = Record | BadRecord | None


def load_transform(spec: str) -> Callable[[Record], Record | None]:
    return import_function(spec, "transform")


def transform_digest(spec: str) -> str:
    load_transform(spec)
    if (file := getattr(import_source(spec, "transform"), "__file__", None)) is None:
        return spec  # built into Python
    path, name = Path(file), spec.rpartition(":")[2]
    return f"{path.name}:{name}, digest {hashlib.sha256(path.read_bytes()).hexdigest()[:16]}"


def apply_transform(function: Callable[[Record], Record | None], records: list[Record]) -> list[Transformed]:
    return [_apply(function, record) for record in records]


class TransformProcesses:
    def __init__(self, count: int) -> None:
        # Not forked: this process has threads, and may have a CUDA context.
        context = multiprocessing.get_context("spawn")
        self._pool = ProcessPoolExecutor(count, context, initializer=_follow_parent)

    def apply(self, spec: str, records: list[Record]) -> list[Transformed]:
        try:
            return self._pool.submit(_load_and_apply, spec, records).result()
        except Exception as error:  # a dead worker, or a result that can't be pickled
            raise UserError(
                f"a process running the transform {one_line(spec)} failed ({describe(error)}); "
                "try it with data.processes: false"
            ) from error

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)


def _apply(function: Callable[[Record], Record | None], record: Record) -> Transformed:
    try:
        result = function(copy.deepcopy(record))  # a failure halfway must leave the record as it was
    except (Exception, SystemExit) as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = one_line(f"{Path(frame.filename).name}:{frame.lineno}")
        return BadRecord(f"the transform failed at {place} with {describe(error)}")
    if result is None or isinstance(result, dict):
        return result
    return BadRecord(f"the transform returned a {type(result).__name__}, not a dict or None")


# A worker keeps the function that it began with, even if its file is edited during the run.
_load_once = functools.cache(load_transform)


def _load_and_apply(spec: str, records: list[Record]) -> list[Transformed]:
    return apply_transform(_load_once(spec), records)


def _follow_parent() -> None:
    """The trainer decides what a signal means, and its workers end with it even if it is killed."""
    for number in (signal.SIGINT, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)

    def wait() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=wait, daemon=True).start()
