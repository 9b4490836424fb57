"""The ranks' use of the servers: giving them weights, checking them, and waiting for them together."""

import concurrent.futures
import logging
import secrets
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from megatrain.config.rl import RlConfig
from megatrain.distributed.agreement import Ranks
from megatrain.errors import UserError
from megatrain.inference.event_loop import in_background
from megatrain.inference.interface import Completion, Request, SamplingRules
from megatrain.inference.server.client import Server, ServerError, Weights
from megatrain.inference.server.pool import NoServerLeft, ServerPool
from megatrain.inference.server.weight_folder import WeightWriter
from megatrain.io.owned import remove_matching
from megatrain.io.storage import Folder
from megatrain.kernels.packing import Ids

logger = logging.getLogger(__name__)

T = TypeVar("T")
LogProbs = Callable[[Ids, list[Ids], float], NDArray[np.float64]]
"""Collective. The trainer's own, for a prompt's answers at a temperature, end to end."""

_MEETING_S = 1.0
# Hot, so that even a confident model shows whether the temperature was applied.
_PROBE = SamplingRules(max_new_tokens=8, temperature=2.0)
_PROBE_SEEDS = range(4)
# Of the log-probabilities' spread. Rounding to 16 bits stays well below it, and another model well above.
_TOLERANCE = 0.1
_NOISES = (0.002, 0.008, 0.03, 0.12, 0.5, 2.0)
_LABEL = r"[0-9a-f]{8}-step_\d+"
_WEIGHT_FILES = r"(adapter_)?(config\.json|model(-\d+)?\.safetensors(\.index\.json)?)"
_QUANTIZED_BASE = "the quantized values, which `megatrain export` writes from a run with --train.stop_after 0"


class Check(NamedTuple):
    """The trainer's side of a server's check."""

    prompt: Ids
    log_probs: LogProbs
    adapted: Sequence[str]
    """The kinds of layer that have adapters."""
    with_noise: Callable[[str, float], AbstractContextManager[None]]
    """Within it, the adapters of that kind have noise of that size added."""


class _Draw(NamedTuple):
    answers: list[Ids]
    log_probs: NDArray[np.float64]


class Interrupted(Exception):
    """Raised on every rank at once, with the reason that the wait was given up."""


class ServerSampler:
    """All but `submit` and `close` is collective."""

    def __init__(
        self,
        config: RlConfig,
        writer: WeightWriter,
        folder: Path,
        ranks: Ranks,
        stop_request: Callable[[], str | None],
        is_quantized: bool = False,
    ) -> None:
        self._to_serve = _QUANTIZED_BASE if is_quantized else "this run's model.path"
        self._pool, self._writer, self._ranks = ServerPool(config, ranks.rank), writer, ranks
        self._folder, self._stop_request = folder.resolve(), stop_request
        self._launch = ranks.broadcast(secrets.token_hex(4))
        self._in_flight: list[Future[Any]] = []
        self._absences = [0] * len(config.server)
        ranks.on_rank_zero(self._remove_weights)

    def submit(self, requests: Sequence[Request], rules: SamplingRules) -> Future[list[list[Completion]]]:
        """The servers sample with the weights that were published last."""
        self._in_flight.append(future := in_background(self._pool.sample(requests, rules)))
        return future

    def wait(self, future: Future[T]) -> T:
        """However long it takes: the ranks meet every second, so no collective times out."""
        while True:
            is_done = bool(concurrent.futures.wait([future], _MEETING_S).done)
            error = future.exception() if is_done else None
            stop = self._stop_request()
            waits, fails, stops = self._ranks.reduce_integers([not is_done, bool(error), bool(stop)], "max")
            if fails:
                self._ranks.raise_any(None if isinstance(error, NoServerLeft) else error)  # type: ignore[arg-type]
                cause = next(filter(None, self._ranks.gather(error and str(error))))
                if not self._pool.admitted:
                    raise UserError(f"rl.server: no server answered within rl.server_wait. {cause}")
                raise Interrupted(f"the loss of every inference server ({cause})")
            if not waits:
                return future.result()
            if stops:
                raise Interrupted(next(filter(None, self._ranks.gather(stop))))

    def publish(self, version: int, check: Check) -> None:
        """Give the servers the engine's weights, once all that was submitted has been sampled.

        A server is used only after it has passed the `check`.
        """
        pool, label = self._pool, f"{self._launch}-step_{version:06d}"
        weights, earlier = Weights(self._folder / label, label, self._writer.adapter), pool.weights
        self._writer.write(weights.folder)
        while self._in_flight:
            self.wait(self._in_flight[0])
            del self._in_flight[0]
        places = range(len(pool.servers))
        for down in self._ranks.gather(list(pool.down.items())):
            pool.down |= dict(down)
        self._absences = [(count + 1) * (place in pool.down) for place, count in enumerate(self._absences)]
        # Each try may cost a whole time limit, so one that stays away is tried ever more rarely.
        first = [place for place in places if self._absences[place].bit_count() <= 1]
        loaded = self._on_first_rank(lambda: pool.load(weights, first, sorted(pool.admitted) or places))
        pool.weights = weights
        pool.down = {
            place: pool.down.get(place, "it took no weights") for place in places if place not in loaded
        }
        pool.may_have_restarted = set(pool.down)
        self._admit([place for place in loaded if place not in pool.admitted], weights, check)
        if not pool.admitted:
            raise UserError(f"rl.server: no server could be checked: {'; '.join(pool.down.values())}")
        if earlier and earlier != weights and self._ranks.is_first:
            self._remove_weights(earlier.folder.name)

    def shortest_limit(self) -> float:
        """The least of the servers' limits on a sequence's length. Only the first rank knows it."""
        return min(server.longest for server in self._pool.servers)

    def close(self) -> None:
        for future in self._in_flight:
            future.cancel()
        in_background(self._pool.close()).result()
        if self._ranks.is_first:
            self._remove_weights()

    def _remove_weights(self, label: str | None = None) -> None:
        """Remove one version, or all that any launch has left."""
        with suppress(OSError):
            written = rf"{label or _LABEL}/({_WEIGHT_FILES})"
            remove_matching(Folder.at(self._folder), written if label else rf"{written}|sending\.lock")

    def _on_first_rank(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        async def result() -> T | None:
            return await work() if self._ranks.is_first else None

        future = in_background(result())
        try:
            return self._ranks.broadcast(self.wait(future))
        finally:
            future.cancel()

    def _admit(self, places: list[int], weights: Weights, check: Check) -> None:
        draws = {place: draw for place in places if (draw := self._draw(place, check.prompt))}
        gaps = {place: self._gap(self._pool.servers[place], draw, check) for place, draw in draws.items()}
        for kind in check.adapted if gaps else ():
            self._check_adapter(kind, gaps, next(iter(draws.values())).answers, weights, check)
        for place, gap in gaps.items():
            if check.adapted:
                self._draw(place, check.prompt, weights)
            if place not in self._pool.down:
                self._pool.admitted.add(place)
                name = self._pool.servers[place].name
                logger.info("Sampling on %s, whose log-probabilities are within %.1g of ours.", name, gap)

    def _draw(self, place: int, prompt: Ids, weights: Weights | None = None) -> _Draw | None:
        """A few answers, after loading any `weights`. A server that fails is left out."""
        server, is_adapter = self._pool.servers[place], self._writer.is_adapter

        async def probe() -> list[list[list[float]]] | str:
            try:
                if weights:
                    await server.load(weights)
                drawn = [await server.complete(prompt, seed, _PROBE, is_adapter) for seed in _PROBE_SEEDS]
            except ServerError as error:
                return str(error)
            return [[each.ids.tolist() for each in drawn], [each.log_probs.tolist() for each in drawn]]

        if place in self._pool.down:
            return None
        if isinstance(drawn := self._on_first_rank(probe), str):
            self._pool.mark_down(place, drawn)
            return None
        return _Draw([np.array(ids, np.int64) for ids in drawn[0]], np.concatenate(drawn[1]))

    def _check_adapter(
        self, kind: str, gaps: dict[int, float], answers: list[Ids], weights: Weights, check: Check
    ) -> None:
        """A new adapter is zero, and a server skips in silence what it can't apply. So it is given noise.

        The noise is the least that moves the log-probabilities well beyond the servers' `gaps` from ours.
        """

        def ours(answers: list[Ids]) -> NDArray[np.float64]:
            return check.log_probs(check.prompt, answers, _PROBE.temperature)

        plain, wanted = ours(answers), max(0.02, 10 * max(gaps.values()))
        for noise in _NOISES:
            with check.with_noise(kind, noise):
                if self._ranks.broadcast(_distance(ours(answers), plain) >= wanted):
                    break
        label = f"{self._ranks.broadcast(secrets.token_hex(4))}-step_0"
        noisy = replace(weights, folder=self._folder / label, label=label)
        with check.with_noise(kind, noise):
            self._writer.write(noisy.folder)
            draws = {place: draw for place in gaps if (draw := self._draw(place, check.prompt, noisy))}
            expected = {place: ours(draw.answers) for place, draw in draws.items()}
        if self._ranks.is_first:
            self._remove_weights(label)
        for place, draw in draws.items():
            gap, effect = (_distance(expected[place], each) for each in (draw.log_probs, ours(draw.answers)))
            name, advice = self._pool.servers[place].name, weights.adapter and weights.adapter.advice
            with self._ranks.together():
                if not gap <= max(effect / 2, 3 * gaps[place] + 1e-3):
                    raise UserError(
                        f"rl.server: {name} doesn't apply the adapter of {kind} as we do; leave that layer "
                        f"out of lora.targets, or, {advice}"
                    )

    def _gap(self, server: Server, draw: _Draw, check: Check) -> float:
        """How far the server's log-probabilities are from ours, if that is no more than rounding."""
        ours, untempered = (check.log_probs(check.prompt, draw.answers, t) for t in (_PROBE.temperature, 1.0))
        gap, untempered_gap = (_distance(draw.log_probs, each) for each in (ours, untempered))
        with self._ranks.together():
            if untempered_gap < gap / 2 and gap > 1e-3:
                raise UserError(
                    f"rl.server: the log-probabilities of {server.name} ignore the temperature; start it "
                    "with --logprobs-mode processed_logprobs"
                )
            if not gap <= _TOLERANCE * ours.std() + 1e-3:
                raise UserError(
                    f"rl.server: the log-probabilities of {server.name} are {gap:.2g} from ours on average; "
                    f"start it on {self._to_serve}, with --generation-config vllm and --logprobs-mode "
                    "processed_logprobs"
                )
        return gap


def _distance(first: NDArray[np.float64], second: NDArray[np.float64]) -> float:
    return float(np.abs(first - second).mean())
