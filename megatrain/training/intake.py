"""Taking a batch, and the agreement on it that opens every step."""

import hashlib
import logging
import socket
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple

from megatrain.data.batch import Batch
from megatrain.data.events import EventWarnings, without_notes
from megatrain.data.records.accounting import losses, refuse_large_loss
from megatrain.data.stream.background import BackgroundLoader
from megatrain.distributed.agreement import MEETING_S
from megatrain.distributed.mesh import Mesh
from megatrain.errors import UserError, listed
from megatrain.health.stopping import REASONS, StopAgreed
from megatrain.io import storage
from megatrain.learning.learner import Learner
from megatrain.learning.task import GlobalBatch
from megatrain.monitor.run_folder import RunFolder

logger = logging.getLogger(__name__)

_HASH_RANGE = 2**63
_TERA = 10**12
BAD_ROWS = "bad_rows.jsonl"


class _Report(NamedTuple):
    """What each rank tells the others."""

    failed: int = 0
    waiting: int = 0
    stop: int = -1
    weight: int = 0
    micro_batches: int = 0
    rows: int = 0
    tokens: int = 0
    targets: int = 0
    teraflops: int = 0
    flops: int = 0
    """The remainder, since the whole count may not fit in 64 bits."""
    digest: int = 0
    epoch: int = -1
    consumed: int = 0
    last: int = 1
    bad_rows: int = 0
    lost_records: int = 0
    warnings: int = 0
    waited_us: int = 0
    elapsed_ms: int = 0


@dataclass(frozen=True)
class BatchTotals:
    """What the log and the clocks count of a global batch."""

    rows: int
    tokens: int
    targets: int
    flops: int
    batch_hash: str
    epoch: int
    consumed: int
    last: bool
    waited_s: float
    """The longest that a rank waited for its data."""
    elapsed_s: float
    """The time since the intake was made, by the first rank's clock."""


Taken = tuple[Batch[Any], GlobalBatch, BatchTotals]


class StepData:
    """What a step has consumed: its batch, and any more that its task asked for."""

    def __init__(self, take: Callable[[], Taken], first: Taken, batch_size: int) -> None:
        self._take, self._batch_size, self.batches = take, batch_size, 1
        self.batch, agreed, self.totals = first
        self.agreed = replace(agreed, take_more=self._take_more)

    def _take_more(self) -> GlobalBatch | None:
        if self.totals.last:
            return None
        (batch, agreed, new), old = self._take(), self.totals
        offset, self.batches = self.batches * self._batch_size, self.batches + 1
        indices = [offset + index for index in agreed.indices]
        self.batch = replace(
            batch,
            indices=self.batch.indices + indices,
            origins=self.batch.origins + batch.origins,
            counts=Counter(self.batch.counts) + Counter(batch.counts),
        )
        self.totals = replace(
            new,
            rows=old.rows + new.rows,
            tokens=old.tokens + new.tokens,
            targets=old.targets + new.targets,
            flops=old.flops + new.flops,
            batch_hash=old.batch_hash,
            waited_s=old.waited_s + new.waited_s,
        )
        return replace(agreed, indices=indices)


class BadRowBook:
    """Counts each skipped row once, however many epochs or evaluations meet it."""

    def __init__(self, limit: int, folder: RunFolder | None) -> None:
        self._limit, self._folder = limit, folder
        self.origins: set[str] = set()

    def enter(self, step: int, rows: list[tuple[str, str]]) -> None:
        fresh = {origin: cause for origin, cause in rows if origin not in self.origins}
        if self._folder:
            self._folder.append(
                BAD_ROWS, ({"step": step, "row": row, "cause": why} for row, why in fresh.items())
            )
        total = len(self.origins) + len(fresh)
        if fresh and total > self._limit:
            origin, cause = list(fresh.items())[-1]
            raise UserError(
                f"{origin}: {cause}. That makes {total} bad rows, and data.max_bad_rows allows "
                f"{self._limit}; {BAD_ROWS} in the run folder lists them"
            )
        self.origins |= fresh.keys()


class Intake:
    def __init__(self, learner: Learner, mesh: Mesh, bad_rows: BadRowBook) -> None:
        self._task, self._limits, self._mesh, self._bad_rows = learner.task, learner.limits, mesh, bad_rows
        self._warnings = EventWarnings()
        self.on_meeting: Callable[[int, float], None] = lambda tokens, waited_s: None
        self._started = time.monotonic()

    def take(
        self,
        loader: Iterator[Batch[Any]],
        step: int,
        stop_request: Callable[[], str | None] = lambda: None,
        error: Exception | None = None,
        counts: Mapping[str, int] | None = None,
        most_left_out: float = 1.0,
    ) -> Taken:
        """Collective. Every rank raises if any asks to stop, or has an error of its own or its loader's.

        `counts` is this rank's part of the run's so far, with which the batch is held to `most_left_out`.
        """
        began, notice_s, batch = time.monotonic(), storage.STALL_S, None
        while True:  # The ranks keep meeting while one waits, so that all of them hear a stop request.
            try:
                if error is None and batch is None and _is_ready(loader):
                    batch = next(loader)
                    report = self._report(batch, time.monotonic() - began)
                elif batch is None:
                    report = _Report(waiting=1, waited_us=round((time.monotonic() - began) * 1e6))
            except Exception as caught:
                error = caught
            reports = self._agree(report if error is None else _Report(failed=1), stop_request(), error)
            if not (waiting := [rank for rank, each in enumerate(reports) if each.waiting]):
                break
            self.on_meeting(0, 0)
            if (waited_s := reports[waiting[0]].waited_us / 1e6) >= notice_s:
                self._say_what_is_awaited(waiting, step, waited_s)
                notice_s = 2 * waited_s
        assert batch is not None
        self.on_meeting(report.tokens, report.waited_us / 1e6)
        most = _Report(*map(max, zip(*reports, strict=True)))
        reports = [_same_rows(replica, step) for replica in self._mesh.by_data_rank(reports)]
        total = _Report(*map(sum, zip(*reports, strict=True)))
        if total.bad_rows:
            parts = self._mesh.data.gather([(row.origin, row.cause) for row in batch.bad_rows])
            with self._mesh.world.together():
                self._bad_rows.enter(step, [(origin, cause) for part in parts for origin, cause in part])
        if total.lost_records and most_left_out < 1:
            so_far = self._mesh.data.reduce_counts(Counter(counts) + Counter(batch.counts), "sum")
            refuse_large_loss(so_far, most_left_out)
        if total.warnings:
            self._warnings.warn(chain(*self._mesh.data.gather(self._warnings.due(batch.counts))))
        agreed = GlobalBatch(step, batch.rows, batch.indices, total.weight, most.micro_batches, batch.origins)
        agreed = replace(agreed, documents=batch.documents)
        return replace(batch, counts=without_notes(batch.counts)), agreed, _totals(reports, total, most)

    def _agree(self, report: _Report, stop: str | None, error: Exception | None) -> list[_Report]:
        report = report._replace(stop=REASONS.index(stop)) if stop else report
        reports = list(map(_Report._make, self._mesh.world.gather_integers(report)))
        # Before errors, since the signal that stops a run may also have ended its loader's worker processes.
        if (agreed := max(report.stop for report in reports)) >= 0:
            raise StopAgreed(REASONS[agreed])
        if any(report.failed for report in reports):
            self._mesh.world.raise_any(error)
        return reports

    def _say_what_is_awaited(self, ranks: list[int], step: int, waited_s: float) -> None:
        own = [socket.gethostname(), sorted(set(storage.pending_reads.copy().values()))]
        host, reads = self._mesh.world.broadcast(own, ranks[0])
        others = f" and {len(ranks) - 1} more" * (len(ranks) > 1)
        cause = f"no answer from {listed(reads)}" if reads else "still reading or transforming records"
        where = f"rank {ranks[0]} ({host}){others}"
        logger.warning("Step %d has waited %.0f s for data on %s: %s", step, waited_s, where, cause)

    def _report(self, batch: Batch[Any], waited_s: float) -> _Report:
        sizes = [self._task.measure_row(row) for row in batch.rows]
        teraflops, flops = divmod(round(self._task.count_row_flops(batch.rows) or 0), _TERA)
        return _Report(
            weight=sum(size.weight for size in sizes),
            micro_batches=len(self._limits.split([size.tokens for size in sizes])),
            rows=len(sizes),
            tokens=sum(size.tokens for size in sizes),
            targets=sum(size.targets for size in sizes),
            teraflops=teraflops,
            flops=flops,
            digest=batch_digest(batch.indices, batch.digests),
            epoch=-1 if batch.epoch is None else batch.epoch,
            consumed=batch.consumed,
            last=int(batch.last),
            bad_rows=len(batch.bad_rows),
            lost_records=losses(batch.counts).total(),
            warnings=len(self._warnings.due(batch.counts)),
            waited_us=round(waited_s * 1e6),
            elapsed_ms=round((time.monotonic() - self._started) * 1e3),
        )


def batch_digest(indices: Iterable[int], digests: Iterable[bytes]) -> int:
    """A sum of digests that include each row's place is the same for any split of the batch."""
    placed = (
        hashlib.blake2b(digest, digest_size=8, salt=index.to_bytes(8)).digest()
        for index, digest in zip(indices, digests, strict=True)
    )
    return sum(map(int.from_bytes, placed)) % _HASH_RANGE


def _is_ready(loader: Iterator[Batch[Any]]) -> bool:
    return not isinstance(loader, BackgroundLoader) or loader.is_ready(MEETING_S)


def _same_rows(replica: list[_Report], step: int) -> _Report:
    if len({(report.digest, report.weight, report.tokens) for report in replica}) > 1:
        raise UserError(
            f"ranks that split the same rows read different ones at step {step}; under `parallel`, the "
            "data's transform and the task's encode() must give the same row on every rank"
        )
    return replica[0]


def _totals(reports: list[_Report], total: _Report, most: _Report) -> BatchTotals:
    return BatchTotals(
        rows=total.rows,
        tokens=total.tokens,
        targets=total.targets,
        flops=total.teraflops * _TERA + total.flops,
        batch_hash=f"{total.digest % _HASH_RANGE:016x}",
        epoch=min((report.epoch for report in reports if report.epoch >= 0), default=0),
        consumed=total.consumed,
        last=total.last == len(reports),
        waited_s=most.waited_us / 1e6,
        elapsed_s=reports[0].elapsed_ms / 1e3,
    )
