"""The watchdog names a rank that holds the others up, by being stuck or by being slow step after step."""

import json
import logging
import secrets
import socket
import statistics
import sys
import threading
import time
import traceback
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from megatrain.distributed.mesh import Mesh
from megatrain.errors import listed, printable

logger = logging.getLogger(__name__)

STEPS_OF_PATIENCE = 4
LEAST_PATIENCE_S = 20.0
LONG_PATIENCE_S = 600.0
"""This holds for the first step, which may compile, and while all ranks evaluate or save."""
ANSWER_S = 3.0
COMPARE_EVERY_S = 60.0
_SAMPLE_S = 0.05
_SLOW_FACTOR = 1.25
_SLOW_COMPARISONS = 3
_COLLECTIVES = ("torch.distributed", "deepspeed.comm", "megatrain.distributed")
_PASSED_THROUGH = ("threading", "concurrent", "contextlib", "torch._ops")
_SHOWN_FRAMES = 25


class Watchdog:
    """A thread on each rank watches the loop. They talk through the store, as collectives may be stuck."""

    def __init__(self, mesh: Mesh) -> None:
        """Collective."""
        self._mesh, self._world = mesh, mesh.world
        self._key = f"megatrain/watchdog/{self._world.broadcast(secrets.token_hex(4))}"
        self._hosts = self._world.gather(socket.gethostname())
        self._loop = threading.get_ident()
        self._meeting = (0, time.monotonic())
        self._step_times_s: deque[float] = deque(maxlen=8)
        self._own_s, self._tokens, self._compared_s = 0.0, 0, 0.0
        self._slow_for: Counter[int] = Counter()
        self._is_paused = False
        self.finding = ""
        """Who is stuck now, if this rank has found out."""

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._meeting, ended = (0, time.monotonic()), threading.Event()
        threading.Thread(target=self._watch, args=(ended,), name="watchdog", daemon=True).start()
        try:
            yield
        finally:
            ended.set()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """The block is work between steps, which may take far longer than a step."""
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def met(self, tokens: int, waited_s: float) -> None:
        """All ranks have just agreed on a batch, or on waiting for one."""
        self._meeting, self.finding = (self._meeting[0] + 1, time.monotonic()), ""
        self._tokens += tokens
        self._own_s += waited_s * (self._mesh.device.type == "cuda")

    def after_update(self, elapsed_s: float) -> None:
        """Collective, with a time that all ranks agree on."""
        self._step_times_s.append(time.monotonic() - self._meeting[1])
        span_s, mesh = elapsed_s - self._compared_s, self._mesh
        if span_s < COMPARE_EVERY_S or mesh.world.size == 1:
            return
        # A host waits for its GPU in the same places whichever rank is slow, so there a probe tells.
        probe_s = time_matmuls(mesh.device) if mesh.device.type == "cuda" else 0
        own = [round(self._own_s * 1e6), round(probe_s * 1e9), self._tokens]
        self._own_s, self._tokens, self._compared_s = 0.0, 0, elapsed_s
        found, per_stage = mesh.world.gather_integers(own), mesh.world.size // mesh.degrees.pipeline
        slow = {
            first + rank: cause
            for first in range(0, len(found), per_stage)
            for rank, cause in slow_ranks(found[first : first + per_stage], span_s).items()
        }
        self._slow_for = Counter({rank: self._slow_for[rank] + 1 for rank in slow})
        for rank in [rank for rank in slow if self._slow_for[rank] == _SLOW_COMPARISONS][:8]:
            logger.warning(
                "Rank %d on %s keeps holding up the others: %s.", rank, self._hosts[rank], slow[rank]
            )

    def _watch(self, ended: threading.Event) -> None:
        handled, sampled = (0, 0), time.monotonic()
        while not ended.wait(_SAMPLE_S):
            now, (count, last) = time.monotonic(), self._meeting
            if self._mesh.device.type == "cpu" and not _is_in_collective(self._frame()):
                self._own_s += now - sampled
            usual_s = max(self._step_times_s.copy(), default=LONG_PATIENCE_S / STEPS_OF_PATIENCE)
            patience_s = max(LEAST_PATIENCE_S, STEPS_OF_PATIENCE * usual_s)
            # Ranks time their steps differently, so each answers well before another may ask.
            marks_s = (patience_s / 2, patience_s, max(patience_s, LONG_PATIENCE_S))
            if (passed := sum(now - last > mark_s for mark_s in marks_s)) and (count, passed) > handled:
                handled = (count, passed)
                with suppress(dist.DistError):  # The store's host is gone, which the collectives report.
                    self._answer(count)
                    if passed > 1:
                        self._report(count, last, ended, is_long=passed == len(marks_s))
            sampled = time.monotonic()

    @property
    def _store(self) -> dist.Store:
        return dist.distributed_c10d._get_default_store()

    def _frame(self) -> FrameType | None:
        return sys._current_frames().get(self._loop)

    def _answer(self, count: int) -> None:
        """Each rank reuses one key, since the store forgets nothing."""
        frame = self._frame()
        stack = "".join(traceback.format_stack(frame, _SHOWN_FRAMES))
        own = {"meeting": count, "waits": _is_in_collective(frame), "paused": self._is_paused, "stack": stack}
        self._store.set(f"{self._key}/{self._world.rank}", json.dumps(own))

    def _report(self, count: int, last: float, ended: threading.Event, is_long: bool) -> None:
        world, store = self._world, self._store
        # The first rank has the log. Another speaks only if it doesn't.
        if ended.wait(ANSWER_S * (1 if world.is_first else 2)) or self._meeting[0] != count:
            return
        if store.add(f"{self._key}/speaker/{count}/{is_long}", 1) > 1 and not world.is_first:
            return
        keys = {rank: f"{self._key}/{rank}" for rank in range(world.size)}
        newest = {rank: json.loads(store.get(each)) for rank, each in keys.items() if store.check([each])}
        answers = {rank: answer for rank, answer in newest.items() if answer["meeting"] == count}
        are_all_paused = sum(answer["paused"] for answer in answers.values()) == world.size
        if self._meeting[0] != count or (are_all_paused and not is_long):
            return
        self.finding, stack = describe_stall(answers, self._hosts)
        message = f"No step has ended for {time.monotonic() - last:.0f} s. {self.finding}{stack}"
        logger.warning("%s", message)
        if not world.is_first:
            print(f"warning: {printable(message)}", file=sys.stderr, flush=True)


def describe_stall(answers: dict[int, dict[str, Any]], hosts: list[str]) -> tuple[str, str]:
    """Who is stuck, and where."""

    def named(ranks: list[int]) -> str:
        return listed([f"rank {rank} on {hosts[rank]}" for rank in ranks], 8)

    if silent := [rank for rank in range(len(hosts)) if rank not in answers]:
        return f"No answer from {named(silent)}: the process is frozen, or its host is cut off.", ""
    suspects = [rank for rank, answer in answers.items() if not answer["waits"]] or list(answers)
    places = Counter(answers[rank]["stack"] for rank in suspects)
    stack = min(places, key=places.__getitem__)
    stuck = [rank for rank in suspects if answers[rank]["stack"] == stack]
    who = "every rank" if len(stuck) == len(hosts) > 1 else named(stuck)
    return f"Stuck: {who}.", f"\n{stack.rstrip()}"


def slow_ranks(found: list[list[int]], span_s: float) -> dict[int, str]:
    """`found` has each rank's microseconds outside collectives, its probe's time and its tokens."""
    usual_us, usual_probe, usual_tokens = (
        statistics.median_low(column) for column in zip(*found, strict=True)
    )
    slow = {}
    for rank, (own_us, probe, tokens) in enumerate(found):
        fair_us = usual_us * max(1, tokens / max(1, usual_tokens))
        if probe > _SLOW_FACTOR * usual_probe:
            slow[rank] = f"its GPU takes {probe / usual_probe:.1f} times as long for a matrix product"
        elif usual_tokens and (extra := (own_us - fair_us) / 1e6 / span_s) > 1 - 1 / _SLOW_FACTOR:
            slow[rank] = f"they wait for it {min(1, extra):.0%} of the time"
    return slow


def time_matmuls(device: torch.device, size: int = 2048, count: int = 32) -> float:
    """The best of three, in seconds."""
    matrix, times = torch.full((size, size), 1 / size, dtype=torch.float16, device=device), []
    for _ in range(3):
        matrix[0, 0].item()
        began = time.perf_counter()
        for _ in range(count):
            product = matrix @ matrix
        product[0, 0].item()
        times.append(time.perf_counter() - began)
    return min(times)


def _is_in_collective(frame: FrameType | None) -> bool:
    while frame is not None and frame.f_globals.get("__name__", "").startswith(_PASSED_THROUGH):
        frame = frame.f_back
    if frame is None:
        return False
    module = frame.f_globals.get("__name__", "")
    return module.startswith(_COLLECTIVES) or (
        module.startswith("deepspeed") and "wait" in frame.f_code.co_name
    )
