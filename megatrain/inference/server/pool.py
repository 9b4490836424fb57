"""A rank's requests over all servers: shared out, tried again, and never answered by other weights."""

import asyncio
import fcntl
import itertools
import logging
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

from megatrain.config.rl import RlConfig
from megatrain.errors import UserError
from megatrain.inference.interface import Completion, Request, SamplingRules
from megatrain.inference.server.client import Server, ServerError, Weights
from megatrain.inference.transcript import Transcript

logger = logging.getLogger(__name__)

_RETRY_S = 0.5


class NoServerLeft(Exception):
    """Its message has each server's last failure."""


class ServerPool:
    """Its coroutines run on one event loop. Servers are named by their places in `rl.server`."""

    def __init__(self, config: RlConfig, rank: int) -> None:
        self.servers = [Server(url, config.server_timeout.amount) for url in config.server]
        self._wait_s, self._slots = config.server_wait.amount, asyncio.Semaphore(config.max_sequences)
        self._homes, self._resending = itertools.count(rank), asyncio.Lock()
        self.weights: Weights | None = None
        """What the servers are to hold."""
        self.admitted: set[int] = set()
        """Those that have passed the start-up check."""
        self.down: dict[int, str] = {}
        """Those whose last request failed, with the cause."""
        self.may_have_restarted: set[int] = set()
        """Those that have failed since they were last given weights."""
        self._failures = [0] * len(self.servers)

    async def load(self, weights: Weights, first: Sequence[int], eligible: Sequence[int]) -> list[int]:
        """Send the weights to the `first`, or while none of them takes them to any; give those that did."""
        deadline = time.monotonic() + self._wait_s
        for attempt in itertools.count():
            places = eligible if attempt else first
            taken = await asyncio.gather(*(self._load(place, weights) for place in places))
            if set(eligible).intersection(loaded := list(itertools.compress(places, taken))):
                return loaded
            if attempt and time.monotonic() > deadline:
                break
            await asyncio.sleep(_RETRY_S)
        raise self._none_left()

    async def sample(self, requests: Sequence[Request], rules: SamplingRules) -> list[list[Completion]]:
        groups = [Transcript.each_of(request, rules.max_new_tokens) for request in requests]
        try:
            async with asyncio.TaskGroup() as tasks:
                # A group stays on one server, which then computes its prompt once.
                for group, home in zip(groups, self._homes, strict=False):
                    for transcript in group:
                        tasks.create_task(self._converse(transcript, rules, home))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [[transcript.completion() for transcript in group] for group in groups]

    async def close(self) -> None:
        await asyncio.gather(*(server.close() for server in self.servers))

    async def _load(self, place: int, weights: Weights) -> bool:
        try:
            await self.servers[place].load(weights)
        except ServerError as error:
            if error.status == 500 and not self.admitted:
                raise UserError(
                    f"rl.server: {self.servers[place].name} can't load our weights ({error}); it must serve "
                    f"this run's model, and see the folder {weights.folder} under that path"
                    + (f"; {weights.adapter.advice}" if weights.adapter else "")
                ) from None
            self.mark_down(place, error)
            return False
        return True

    async def _converse(self, transcript: Transcript, rules: SamplingRules, home: int) -> None:
        while await transcript.add(
            await self._turn(transcript, replace(rules, max_new_tokens=transcript.room), home)
        ):
            pass

    async def _turn(self, transcript: Transcript, rules: SamplingRules, home: int) -> Completion:
        tried, deadline = dict.fromkeys(sorted(self.admitted), 0), None
        while True:
            async with self._slots:
                best = min((place in self.down, count) for place, count in tried.items())
                choices = [place for place, count in tried.items() if (place in self.down, count) == best]
                place = choices[home % len(choices)]
                try:
                    return await self._complete(place, transcript, rules)
                except ServerError as error:
                    self.mark_down(place, error)
            tried[place] += 1
            deadline = deadline or time.monotonic() + self._wait_s
            if min(tried.values()) > 1 and time.monotonic() > deadline:
                raise self._none_left()
            if self.down.keys() >= tried.keys():
                await asyncio.sleep(_RETRY_S)

    async def _complete(self, place: int, transcript: Transcript, rules: SamplingRules) -> Completion:
        server, weights = self.servers[place], self.weights
        assert weights is not None
        if not self._holds_ours(place, label := await server.label()):
            async with self._resending, _among_ranks(weights):
                if not self._holds_ours(place, label := await server.label()):
                    logger.warning("%s has lost our weights, as after a restart; sending them.", server.name)
                    # Under another label, so that what it sampled in between can't pass for ours.
                    again = replace(weights, label=f"{weights.label}+{secrets.token_hex(4)}")
                    await server.load(again, in_flight="keep")
                    label = label and again.label
                    self.may_have_restarted.discard(place)
        failures = self._failures[place]
        completion = await server.complete(transcript.ids, transcript.seed, rules, bool(weights.adapter))
        if await server.label() != label:
            raise ServerError("its weights were changed during a completion; another run may be using it")
        if label is None and self._failures[place] != failures:  # It may have come after a restart.
            return await self._complete(place, transcript, rules)
        self.down.pop(place, None)
        return completion

    def _holds_ours(self, place: int, label: str | None) -> bool:
        """Any failure of a server that keeps no label may have been a restart."""
        assert self.weights is not None
        return place not in self.may_have_restarted if label is None else label.startswith(self.weights.label)

    def mark_down(self, place: int, error: ServerError | str) -> None:
        if place not in self.down:
            logger.warning("Leaving out %s until it answers: %s.", self.servers[place].name, error)
        self.down[place] = str(error)
        self.may_have_restarted.add(place)
        self._failures[place] += 1

    def _none_left(self) -> NoServerLeft:
        return NoServerLeft(
            "; ".join(f"{self.servers[place].name}: {why}" for place, why in self.down.items())
        )


@asynccontextmanager
async def _among_ranks(weights: Weights) -> AsyncIterator[None]:
    """So that one rank sends the weights. Where files can't be locked each may, which only takes longer."""
    with (weights.folder.parent / "sending.lock").open("a") as file:
        with suppress(OSError):
            await asyncio.to_thread(fcntl.lockf, file, fcntl.LOCK_EX)
        yield
