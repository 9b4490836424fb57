"""Running a suspicious step again on other ranks, which tells a faulty device from the data.

A rank's rows move with its random generators and keep their micro-batches. So dropout draws the same masks,
float8 finds the same scales, and healthy devices repeat every figure.
"""

import logging
import math
import socket
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from megatrain.distributed.fingerprints import Fingerprints, taking
from megatrain.distributed.mesh import Mesh
from megatrain.errors import UserError, listed
from megatrain.health.attempts import Attempts
from megatrain.health.guard import NO_UPDATE, Limits
from megatrain.learning.step import GlobalBatch, StepResult
from megatrain.models.extending import replacing

logger = logging.getLogger(__name__)

_ROUNDS = 4
_MOST_STEPS_WITHOUT_A_RANK = 3


class FaultyDevice(UserError):
    """No update can be trusted. The run's state is that of the step before."""


class _Difference(NamedTuple):
    """The first norm in which two runs of the same rows differ, as the first run has it."""

    rank: int
    other_rank: int
    is_received: bool
    is_larger: bool


@dataclass
class _Pass:
    """One run of a step, with the rows moved on by `shift` data ranks. It is an observer of the learner."""

    shift: int
    own: Fingerprints
    result: StepResult = StepResult(math.nan, math.nan)  # noqa: RUF009
    gathered: list[tuple[int, NDArray[np.float32], NDArray[np.bool_]]] | None = None

    def before_update(self, batch: GlobalBatch) -> None:
        """What has run so far, such as a launch's checks, isn't repeated."""
        self.own.norms.clear()
        self.own.are_received.clear()

    def after_update(self, grad_norm: float) -> None:
        return

    def by_rows(self, mesh: Mesh) -> list[tuple[int, NDArray[np.float32], NDArray[np.bool_]]]:
        """Collective at first. Each rank with its fingerprints, ordered by the rows that it had."""
        if self.gathered is None:
            replicas = mesh.by_data_rank(mesh.world.gather_objects((mesh.world.rank, *self.own.read())))
            self.gathered = [
                each for part in replicas[self.shift :] + replicas[: self.shift] for each in part
            ]
        return self.gathered


class Replay:
    def __init__(self, mesh: Mesh, tolerance: float, record: Callable[[dict[str, Any]], None]) -> None:
        """`tolerance` is the share by which a healthy device's norm may differ between two runs."""
        self._mesh, self._tolerance, self._record = mesh, tolerance, record
        # Ranks that share out experts move together, so that each expert gets the same tokens again.
        self._shift = mesh.expert_degree // math.gcd(mesh.expert_degree, mesh.sequence.size) % mesh.data.size
        self._steps_without_a_rank: list[int] = []
        self.place = "on other ranks" if self._shift else "in place"

    def run(self, attempts: Attempts, batch: GlobalBatch, limits: Limits, trusted: Limits) -> StepResult:
        """Collective. Beyond the `trusted` figures, a result counts only if two runs in a row give it."""
        passes = [self._pass(attempts, batch, limits.within(trusted))]
        if not attempts.can_repeat:
            raise UserError("guard.replay can't repeat a step that makes several updates or takes more data")
        if not passes[0].result.skipped:
            return passes[0].result
        shares = self._mesh.data.gather_objects((batch.rows, batch.indices, attempts.generators))
        rows, indices, generators = shares[self._mesh.data.rank - self._shift]
        moved_batch = replace(batch, rows=rows, indices=indices, origins=(), documents=())
        for _ in range(_ROUNDS):
            moved = self._pass(attempts, moved_batch, NO_UPDATE, generators=generators)
            again = self._pass(attempts, batch, limits, like=moved)
            passes += [moved, again]
            if not again.result.skipped or self._agree(moved, again):
                if wrong := [each for each in passes[:-2] if not self._agree(each, again)]:
                    ranks = {found.rank for each in wrong for found in self._causes(each, again)}
                    self._report(batch.step, sorted(ranks), "The step was run again without the error")
                return again.result
        return self._go_around(attempts, batch, limits, shares, self._most_suspected(passes))

    def _pass(
        self,
        attempts: Attempts,
        batch: GlobalBatch,
        limits: Limits,
        generators: dict[str, Any] | None = None,
        like: _Pass | None = None,
        mutes: bool = False,
    ) -> _Pass:
        """Rows with `generators` are moved ones. A pass that isn't `like` that one makes no update."""
        new, learner = _Pass(self._shift if generators else 0, Fingerprints(mutes)), attempts.learner
        if like:
            limits = limits.within(Limits(grad_norm=like.result.grad_norm * (1 + self._tolerance)))
        with taking(new.own), replacing(learner, "observers", (*learner.observers, new)):
            new.result = attempts.run(
                batch, limits, lambda: not (like and list(self._differences(like, new))), generators
            )
        return new

    def _agree(self, first: _Pass, second: _Pass) -> bool:
        """The global figures also show an error in the sum over ranks, which no rank's own norms do."""
        one, other = (np.array([each.result.loss, each.result.grad_norm]) for each in (first, second))
        return (
            not list(self._differences(first, second)) and not self._are_apart(one, other, floor=1e-6).any()
        )

    def _differences(self, first: _Pass, second: _Pass) -> Iterator[_Difference]:
        pairs = zip(first.by_rows(self._mesh), second.by_rows(self._mesh), strict=True)
        for (rank, norms, are_received), (other_rank, others, _) in pairs:
            count = min(len(norms), len(others))
            # A gradient that should be zero holds only rounding errors, which needn't repeat.
            floor = self._tolerance * np.median(np.nan_to_num(others)) if count else 0
            if len(places := np.flatnonzero(self._are_apart(norms[:count], others[:count], floor))):
                at = places[0]
                yield _Difference(
                    rank,
                    other_rank,
                    bool(are_received[at]),
                    bool(np.isnan(norms[at]) or norms[at] > others[at]),
                )

    def _are_apart(self, first: NDArray[Any], second: NDArray[Any], floor: Any) -> NDArray[np.bool_]:
        are_finite = np.isfinite(first) | np.isfinite(second)
        return are_finite & ~np.isclose(first, second, rtol=self._tolerance, atol=floor)

    def _causes(self, first: _Pass, second: _Pass) -> list[_Difference]:
        found = list(self._differences(first, second))
        own = [each for each in found if not each.is_received]
        return own or found

    def _most_suspected(self, passes: list[_Pass]) -> list[int]:
        """A rank that is always wrong differs from both neighbours. Of two, it is the one that spiked."""
        votes: Counter[int] = Counter()
        for first, second in pairwise(passes):
            for rank, other, _, is_larger in self._causes(first, second):
                votes.update([rank, other, rank if is_larger else other])
        return sorted(rank for rank, count in votes.items() if count == max(votes.values()))

    def _go_around(
        self, attempts: Attempts, batch: GlobalBatch, limits: Limits, shares: list[Any], ranks: list[int]
    ) -> StepResult:
        """The next data rank takes the faulty one's rows on top of its own."""
        mesh, own = self._mesh, self._mesh.data.rank
        replicas = mesh.by_data_rank(range(mesh.world.size))
        faulty = [index for index, replica in enumerate(replicas) if set(replica) & set(ranks)]
        recent = [step for step in self._steps_without_a_rank if batch.step - 10 < step < batch.step]
        self._steps_without_a_rank = [*recent, batch.step]
        if (
            len(faulty) != 1
            or self._shift != 1
            or mesh.expert_degree > 1
            or len(recent) >= _MOST_STEPS_WITHOUT_A_RANK
        ):
            attempts.rewind()
            message = self._report(batch.step, ranks, "It keeps doing so")
            raise FaultyDevice(f"{message} The step before is saved: resume on other hardware.")
        self._report(batch.step, ranks, "It did so each time, so another rank took its rows for this step")
        taken = (
            [] if own == faulty[0] else [own, *faulty] if own == (faulty[0] + 1) % mesh.data.size else [own]
        )
        rows, indices = ([each for rank in taken for each in shares[rank][part]] for part in (0, 1))
        others = attempts.learner.batch_of(rows, indices, batch.step)
        return self._pass(attempts, others, limits, mutes=own == faulty[0]).result

    def _report(self, step: int, ranks: list[int], outcome: str) -> str:
        hosts = self._mesh.world.gather(socket.gethostname())
        ranks = ranks if len(hosts) > 1 else [0]
        named = listed([f"rank {rank} on {hosts[rank]}" for rank in ranks]) if ranks else "the sum over ranks"
        message = f"A device is at fault in step {step}: {named} computed wrongly. {outcome}."
        logger.warning("%s", message)
        self._record(
            {"step": step, "event": "device", "ranks": ranks, "hosts": [hosts[rank] for rank in ranks]}
        )
        return message
