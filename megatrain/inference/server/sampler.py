"""The ranks' use of the servers: giving them weights, checking them, and waiting for them together."""

import concurrent.futures
import logging
import secrets
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from megatrain.config.rl import RlConfig
from megatrain.distributed.agreement import Ranks
from megatrain.errors import UserError
from megatrain.inference.event_loop import in_background
from megatrain.inference.interface import Completion, Request, SamplingRules
from megatrain.inference.server.client import ServerError, Weights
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
_LABEL = r"[0-9a-f]{8}-step_\d+"
_WEIGHT_FILES = r"(adapter_)?(config\.json|model(-\d+)?\.safetensors(\.index\.json)?)"
_QUANTIZED_BASE = "the quantized values, which `megatrain export` writes from a run with --train.stop_after 0"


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

    def publish(self, version: int, check: tuple[Ids, LogProbs]) -> None:
        """Give the servers the engine's weights, once all that was submitted has been sampled.

        A server is used only after it has passed the `check`, on that prompt.
        """
        pool, label = self._pool, f"{self._launch}-step_{version:06d}"
        weights, earlier = Weights(self._folder / label, label, self._writer.is_adapter), pool.weights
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
        for place in loaded:
            if place not in pool.admitted:
                self._check(place, *check)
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

    def _check(self, place: int, prompt: Ids, log_probs: LogProbs) -> None:
        server, is_adapter = self._pool.servers[place], self._writer.is_adapter

        async def probe() -> list[list[list[float]]] | str:
            try:
                drawn = [await server.complete(prompt, seed, _PROBE, is_adapter) for seed in _PROBE_SEEDS]
            except ServerError as error:
                return str(error)
            return [[each.ids.tolist() for each in drawn], [each.log_probs.tolist() for each in drawn]]

        if isinstance(drawn := self._on_first_rank(probe), str):
            self._pool.mark_down(place, drawn)
            return
        answers, theirs = [np.array(ids, np.int64) for ids in drawn[0]], np.concatenate(drawn[1])
        ours, untempered = (log_probs(prompt, answers, each) for each in (_PROBE.temperature, 1.0))
        gap, untempered_gap = (float(np.abs(theirs - each).mean()) for each in (ours, untempered))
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
        self._pool.admitted.add(place)
        logger.info("Sampling on %s, whose log-probabilities are within %.1g of ours.", server.name, gap)
