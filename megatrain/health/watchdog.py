"""The watchdog ends a run that hangs or has lost a rank, so that it can restart, and names the rank.

It times stillness and not steps: a run is alive while any rank's code moves or its collectives finish.
"""

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import NamedTuple

from megatrain.distributed import tree
from megatrain.distributed.internals import collective_counts
from megatrain.distributed.launcher import is_first_on_host
from megatrain.distributed.mesh import Mesh
from megatrain.errors import printable
from megatrain.health import stalls
from megatrain.health.failure import LOST_CONTACT, RunFailed
from megatrain.health.links import Links, Message
from megatrain.health.stragglers import Stragglers

logger = logging.getLogger(__name__)

BEAT_S = 1.0
PATIENCE_S = 20.0
"""The stillness before a warning."""
LEAST_LIMIT_S = 60.0
ANSWER_S = 3.0
GRACE_S = 3.0
"""After a loss, this leaves gloo the time to raise an error, with which a run ends in good order."""
_TIMES_THE_USUAL = 4
_SAMPLE_S = 0.05
_LAST_WORDS_S = 5.0


class _Loss(NamedTuple):
    heard: float
    is_gone: bool
    """Otherwise the rank has raised an error, and perhaps one that all ranks are about to raise."""
    records: bool
    """Whether this rank is to record it."""


class Watchdog:
    """A thread on each rank watches its loop, and tells its neighbours. The first rank judges a stall."""

    def __init__(self, mesh: Mesh, timeout_s: float) -> None:
        """Collective. `timeout_s` is that of the collectives, from which the watchdog's limits follow."""
        self._world, self._is_on_cpu, self._timeout_s = mesh.world, mesh.device.type == "cpu", timeout_s
        self._links = Links(mesh.world)
        self._stragglers = Stragglers(mesh, self._links.hosts)
        self._above = [tree.parent_of(mesh.world.rank)] * (not mesh.world.is_first)
        self._below = tree.children_of(mesh.world.rank, mesh.world.size)
        self._loop = threading.get_ident()
        self._loop_clock = time.pthread_getcpuclockid(self._loop)
        self._record: Callable[[str], None] = lambda reason: None
        self._is_in_step = self._is_paused = False

        self._now = 0.0
        """A clock that stands while the process is suspended. The times below are by it."""
        self._heard = dict.fromkeys(self._links.neighbours, 0.0)
        self._moved = dict.fromkeys([mesh.world.rank, *self._below], 0.0)
        """When this rank, and anything in each child's subtree, last moved."""
        self._counts: object = None
        self._place, self._beats_away, self._computed_s = 0, 0, 0.0
        self._stillest_s, self._recent_stillest_s = 0.0, deque[float](maxlen=8)
        self._asked, self._answers = 0.0, dict[int, stalls.Answer]()
        self._gone: set[int] = set()
        self._loss: _Loss | None = None
        self.finding = ""
        """Who is stuck or lost, if this rank has found out."""

    @contextmanager
    def watching(self, record: Callable[[str], None] = lambda reason: None) -> Iterator[None]:
        """If the block hangs, `record` is given the reason and the process exits."""
        self._record, ended, farewell = record, threading.Event(), {"left": "without a fault"}
        thread = threading.Thread(target=self._watch, args=(ended,), name="watchdog", daemon=True)
        thread.start()
        try:
            yield
        except (RunFailed, SystemExit, KeyboardInterrupt):
            farewell = {"left": "has failed"}
            raise
        finally:
            ended.set()
            thread.join()
            with closing(self._links):
                self._links.send(farewell, self._links.neighbours)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """The block is work between steps, which may wait for any time."""
        self._is_paused, self._is_in_step = True, False
        try:
            yield
        finally:
            self._is_paused = False

    def met(self, tokens: int, waited_s: float) -> None:
        """All ranks have just agreed on a batch, or on waiting for one."""
        self._is_in_step, self._moved[self._world.rank] = not self._is_paused, self._now
        self._stragglers.tokens += tokens
        self._stragglers.own_s += waited_s * (not self._is_on_cpu)

    def after_update(self, elapsed_s: float) -> None:
        """Collective, with a time that all ranks agree on."""
        self._recent_stillest_s.append(self._stillest_s)
        self._is_in_step, self._stillest_s = False, 0.0
        self._stragglers.compare_if_due(elapsed_s)

    @property
    def _still_s(self) -> float:
        return self._now - max(self._moved.values())

    def _limits_s(self) -> tuple[float, float]:
        """The stillness that brings a warning, and that which ends the run."""
        if not (recent := self._recent_stillest_s.copy()):  # At first, NCCL connects and libraries tune.
            return max(PATIENCE_S, self._timeout_s / 12), max(LEAST_LIMIT_S, self._timeout_s / 3)
        patience_s = max(PATIENCE_S, _TIMES_THE_USUAL * max(recent))
        return patience_s, max(patience_s, LEAST_LIMIT_S, self._timeout_s / 10)

    def _watch(self, ended: threading.Event) -> None:
        sampled, beaten = time.monotonic(), 0.0
        while not ended.wait(_SAMPLE_S):
            passed_s, sampled = time.monotonic() - sampled, time.monotonic()
            self._now += min(passed_s, BEAT_S)
            if self._is_on_cpu and (self._is_in_step or self._recent_stillest_s):
                waits = any(map(stalls.is_in_collective, stalls.stacks_of(self._loop)[:1]))
                self._stragglers.own_s += passed_s * (not waits)
            for rank, message in self._links.receive():
                self._hear(rank, message)
            if self._now - beaten >= BEAT_S:
                beaten = self._now
                self._beat()

    def _beat(self) -> None:
        # A loop that polls is seen away from its place now and then, but hardly twice in a row.
        counts, place = (
            (tree.messages.total(), collective_counts()),
            stalls.place_of(stalls.stacks_of(self._loop)),
        )
        self._beats_away = (self._beats_away + 1) * (place != self._place)
        if self._computes() or counts != self._counts or self._beats_away > 1:
            self._counts, self._place, self._beats_away = counts, place, 0
            self._moved[self._world.rank] = self._now
        self._links.send({"still_s": self._still_s}, self._links.neighbours)

        if self._loss:
            heard, is_gone, records = self._loss
            waited_s = self._now - (heard if is_gone else max(heard, self._moved[self._world.rank]))
            if waited_s >= GRACE_S and (is_gone or not stalls.is_at_work(self._answer())):
                self._end(f"{LOST_CONTACT}. {self.finding}", records)
            return
        for rank, heard in self._heard.items():
            if (silent_s := self._now - heard) > self._limits_s()[1]:
                who = f"rank {rank} on {self._links.hosts[rank]}"
                self._end(f"the run hung: no answer from {who} for {silent_s:.0f} s")
        if self._world.is_first:
            self._look_into_stillness()

    def _computes(self) -> bool:
        """Whether an operation of PyTorch's is using the CPU. With a GPU, a wait that spins would pass."""
        before_s, self._computed_s = self._computed_s, time.clock_gettime(self._loop_clock)
        is_busy = self._is_on_cpu and self._computed_s > before_s
        return is_busy and any(map(stalls.is_in_operation, stalls.stacks_of(self._loop)))

    def _hear(self, rank: int, message: Message) -> None:
        self._heard[rank] = self._now
        match message:
            case {"still_s": still_s} if rank in self._below:
                self._moved[rank] = self._now - still_s
            case {"ask": asked}:
                self._links.send(message, self._below)
                self._links.send(
                    {"to": asked, "rank": self._world.rank, "answer": self._answer()}, self._above
                )
            case {"to": asked, "rank": sender, "answer": answer}:
                self._links.send(message, self._above)
                if self._answers and asked == self._asked:
                    self._answers[sender] = answer
            case {"left": "without a fault"}:
                self._gone.add(rank)
            case {"left": how} | {"closed": how} if rank not in self._gone:
                self._gone.add(rank)
                finding = f"Rank {rank} on {self._links.hosts[rank]} {how}."
                self._note_loss(finding, "closed" in message, records=True)
            case {"loss": finding, "is_gone": is_gone}:
                self._note_loss(finding, is_gone, records=self._world.is_first)
            case {"end": reason}:
                self._end(reason, records=self._world.is_first)

    def _note_loss(self, finding: str, is_gone: bool, records: bool) -> None:
        """Later losses are only the echoes of the first."""
        if not self._loss:
            self._loss, self.finding = _Loss(self._now, is_gone, records), finding
            self._links.send({"loss": finding, "is_gone": is_gone}, self._links.neighbours)

    def _look_into_stillness(self) -> None:
        still_s, (patience_s, limit_s) = self._still_s, self._limits_s()
        self._stillest_s = max(self._stillest_s, still_s * self._is_in_step)
        if still_s <= patience_s:
            self._answers, self.finding = {}, ""
        elif not self._answers and self._now - self._asked >= PATIENCE_S / 2:
            self._asked, self._answers = self._now, {0: self._answer()}
            self._links.send({"ask": self._asked}, self._below)
        elif self._answers and (len(self._answers) == self._world.size or self._now - self._asked > ANSWER_S):
            stall, self._answers = stalls.judge(self._answers, self._links.hosts), {}
            if not self.finding and (stall.is_hang or still_s > limit_s):
                self.finding, stack = stall.who, f"\n{stall.stack}".rstrip()
                logger.warning("%s", f"Nothing has moved for {still_s:.0f} s. {stall.who}{stack}")
            if stall.is_hang and still_s > limit_s:
                self._end(f"the run hung: nothing moved for {still_s:.0f} s. {stall.who}")

    def _answer(self) -> stalls.Answer:
        return stalls.own_answer(self._loop, self._is_in_step)

    def _end(self, reason: str, records: bool = True) -> None:
        """No exception reaches a thread that waits in a collective, so the process exits from here."""

        def last_words() -> None:
            if records:
                self._record(reason)
            if records or is_first_on_host():
                with suppress(OSError):
                    os.write(2, f"error: {printable(reason)}\n".encode())

        # The storage may be what hangs.
        (writing := threading.Thread(target=last_words, daemon=True)).start()
        writing.join(_LAST_WORDS_S)
        if not self._loss:
            self._links.send({"end": reason}, self._links.neighbours)
        os._exit(1)
