"""Event loops on threads of their own, for what waits while the main thread computes."""

import asyncio
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")


def in_background(work: Coroutine[Any, Any, T], loop: str = "rollouts") -> Future[T]:
    return asyncio.run_coroutine_threadsafe(work, _loop(loop))


@cache
def _loop(name: str) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name=f"megatrain-{name}", daemon=True).start()
    return loop
