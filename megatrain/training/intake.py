"""Taking a batch, and the agreement on it that opens every step."""

import hashlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from megatrain.data.batch import Batch
from megatrain.distributed.agreement import Ranks
from megatrain.errors import UserError
from megatrain.monitor.run_folder import RunFolder
from megatrain.training.stopping import REASONS, StopAgreed
from megatrain.training.task import Share, Stepper, Task, Workload

Row = TypeVar("Row")

_HASH_RANGE = 2**63
BAD_ROWS = "bad_rows.jsonl"


class _Report(NamedTuple):
    """What each rank tells the others."""

    failed: int = 0
    stop: int = -1
    weight: int = 0
    passes: int = 0
    rows: int = 0
    tokens: int = 0
    targets: int = 0
    digest: int = 0
    epoch: int = -1
    consumed: int = 0
    last: int = 1
    bad_rows: int = 0
    waited_us: int = 0
    elapsed_ms: int = 0


@dataclass(frozen=True)
class BatchTotals:
    """The global batch, as every rank knows it."""

    workload: Workload
    rows: int
    tokens: int
    targets: int
    batch_hash: str
    epoch: int
    consumed: int
    last: bool
    waited_s: float
    """The longest that a rank waited for its data."""
    elapsed_s: float
    """Since the intake was made, by the first rank's clock."""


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


class Intake(Generic[Row]):
    def __init__(self, task: Task[Row], stepper: Stepper[Row], ranks: Ranks, bad_rows: BadRowBook) -> None:
        self._task, self._stepper, self._ranks, self._bad_rows = task, stepper, ranks, bad_rows
        self._started = time.monotonic()

    def take(
        self,
        loader: Iterator[Batch[Row]],
        step: int,
        stop_request: Callable[[], str | None] = lambda: None,
        error: Exception | None = None,
    ) -> tuple[Batch[Row], Share[Row], BatchTotals]:
        """Collective. Every rank raises if any wishes to stop, or has an error of its own or its loader's."""
        report = _Report(failed=1)
        if error is None:
            try:
                began = time.monotonic()
                batch = next(loader)
                report = self._report(batch, time.monotonic() - began)
            except Exception as caught:
                error = caught
        if reason := stop_request():
            report = report._replace(stop=REASONS.index(reason))
        reports = [_Report(*values) for values in self._ranks.gather_integers(report)]
        # Before errors, since the signal that stops a run may also have ended its loader's worker processes.
        if (stop := max(report.stop for report in reports)) >= 0:
            raise StopAgreed(REASONS[stop])
        if any(report.failed for report in reports):
            self._ranks.raise_any(error)
        totals = _totals(reports)
        if any(report.bad_rows for report in reports):
            parts = self._ranks.gather([(row.origin, row.cause) for row in batch.bad_rows])
            with self._ranks.together():
                self._bad_rows.enter(step, [(origin, cause) for part in parts for origin, cause in part])
        return batch, Share(batch.rows, batch.indices, step, batch.origins), totals

    def _report(self, batch: Batch[Row], waited_s: float) -> _Report:
        sizes = [self._task.measure(row) for row in batch.rows]
        # A sum of digests that include each row's place is the same for any split of the batch.
        digests = (
            hashlib.blake2b(self._task.content(row), digest_size=8, salt=index.to_bytes(8)).digest()
            for index, row in zip(batch.indices, batch.rows, strict=True)
        )
        return _Report(
            **self._stepper.workload(batch.rows)._asdict(),
            rows=len(sizes),
            tokens=sum(size.tokens for size in sizes),
            targets=sum(size.targets for size in sizes),
            digest=sum(map(int.from_bytes, digests)) % _HASH_RANGE,
            epoch=-1 if batch.epoch is None else batch.epoch,
            consumed=batch.consumed,
            last=int(batch.last),
            bad_rows=len(batch.bad_rows),
            waited_us=round(waited_s * 1e6),
            elapsed_ms=round((time.monotonic() - self._started) * 1e3),
        )


def _totals(reports: list[_Report]) -> BatchTotals:
    total = _Report(*map(sum, zip(*reports, strict=True)))
    most = _Report(*map(max, zip(*reports, strict=True)))
    return BatchTotals(
        workload=Workload(total.weight, most.passes),
        rows=total.rows,
        tokens=total.tokens,
        targets=total.targets,
        batch_hash=f"{total.digest % _HASH_RANGE:016x}",
        epoch=min((report.epoch for report in reports if report.epoch >= 0), default=0),
        consumed=total.consumed,
        last=total.last == len(reports),
        waited_s=most.waited_us / 1e6,
        elapsed_s=reports[0].elapsed_ms / 1e3,
    )
