"""One lane's place in one source, with the records after it being prepared in the background."""

import bisect
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from megatrain.data.batch import BadRow
from megatrain.data.formats.part import Item
from megatrain.data.records.accounting import PREFIX
from megatrain.data.records.preparation import UNREAD, Prepared, Preparer
from megatrain.data.stream.teams import TeamShare
from megatrain.data.stream.windows import Address
from megatrain.errors import UserError, one_line

MOST_BAD_ROWS_IN_A_ROW = 100
_MOST_BYTES_TO_COUNT_LINES_IN = 4 << 20


def cheap_origin(item: Item) -> str:
    """`file:line`, or the byte where finding the line would mean reading much of the file again."""
    return item.part.locate(item, exact=item.line > 0 or item.at <= _MOST_BYTES_TO_COUNT_LINES_IN)


@dataclass
class Events:
    """What happened on the way to one batch."""

    exact_lines: bool = False
    counts: Counter[str] = field(default_factory=Counter)
    bad_rows: list[BadRow] = field(default_factory=list)

    def settle(self, fate: str | None) -> None:
        """Counts what has become of a record."""
        if fate is not None:
            self.counts[PREFIX + fate] += 1

    def skip(self, item: Item, cause: str, passes: int) -> None:
        """A bad row counts against the limit once, however many epochs pass over it."""
        if passes == 0:
            origin = item.part.locate(item, exact=True) if self.exact_lines else cheap_origin(item)
            self.bad_rows.append(BadRow(origin, cause))
        else:
            self.counts["bad_rows_in_later_epochs"] += 1


def bad_row_error(item: Item, cause: str, in_a_row: bool) -> UserError:
    advice = "Correct it, or set data.max_bad_rows to skip such rows."
    if in_a_row:
        advice = f"{MOST_BAD_ROWS_IN_A_ROW} rows in a row are bad, so check the source's format and fields."
    return UserError(f"{item.part.locate(item, exact=True)}: {one_line(cause.rstrip('.'))}. {advice}")


class CursorState(NamedTuple):
    address: Address = Address()
    items: int = 0
    """Items of the lane's share of that window that are behind it."""
    tokens: int = 0
    """Tokens of the next item that are behind it."""
    consumed: int = 0
    key: int = 0
    """The lane has touched no item of that window with this key or a higher one."""

    def as_json(self) -> list[Any]:
        address = self.address
        return [*address[:3], [list(each) for each in address.cursors], *self[1:], address.turn]

    @staticmethod
    def from_json(stored: list[Any]) -> "CursorState":
        padded: list[Any] = [*stored, 0, 0]  # Order 1 stored no key or turn.
        passes, group, window, cursors, items, tokens, consumed, key, turn = padded[:9]
        address = Address(passes, group, window, tuple(map(tuple, cursors)), turn)
        return CursorState(address, items, tokens, consumed, key)


BY_KEY = -1
"""The `CursorState.items` of a window that has lost a file, where only the key tells where to go on."""


@dataclass(frozen=True)
class Workers:
    """How records are prepared ahead. None of it changes the stream."""

    pool: Executor
    first_job_bytes: int
    """A cursor's jobs grow from this size, so that the first batch waits for little more than itself."""
    job_bytes: int
    job_items: int
    jobs_ahead: int
    skip_bad_rows: bool


class _Job(NamedTuple):
    share: TeamShare
    first: int
    outcomes: Future[list[Prepared]]


class Cursor:
    """A cursor stands at a record that gives a row, a failure or the end, once `skip_to_row` has run."""

    def __init__(
        self,
        next_share: Callable[[], TeamShare | None],
        prepare: Preparer,
        workers: Workers,
        start: CursorState,
        end_pass: int | None,
    ) -> None:
        self._next_share, self._prepare, self._workers = next_share, prepare, workers
        self._start, self._end_pass = start, end_pass
        self._address, self._index, self.tokens, self._consumed, self._key = start
        self.ended = False
        self._failure: UserError | None = None
        self._share: TeamShare | None = None
        self._outcomes: deque[Prepared] = deque()
        self._jobs: deque[_Job | UserError | None] = deque()
        self._unsent: tuple[TeamShare, int] | None = None
        self._sent_all = False
        self._job_bytes = workers.first_job_bytes
        self._bad_in_a_row = 0
        self._pass_of_last_row = start.address.passes - 1
        self._send_jobs(1)

    @property
    def value(self) -> Any:
        if self._failure is not None:
            raise self._failure
        return self._outcomes[0].value

    @property
    def fate(self) -> str | None:
        return self._outcomes[0].fate

    @property
    def item(self) -> Item:
        assert self._share is not None
        return self._share.items[self._index]

    @property
    def previous_item(self) -> Item | None:
        """The item before, if it is in the same share."""
        return self._share.items[self._index - 1] if self._share and self._index else None

    @property
    def passes(self) -> int:
        return self._address.passes

    @property
    def place_in_source(self) -> float:
        if self._share is None or not self._outcomes:
            return self.passes
        return self._share.first_place + self._index * self._share.place_step

    def consumed(self) -> int:
        if not self.tokens or not self._outcomes or self._outcomes[0].value is None:
            return self._consumed
        return self._consumed + self._gain() * self.tokens // len(self._outcomes[0].value.ids)

    def state(self) -> CursorState:
        key = self._key
        if self._share is not None and self._share.keys and self._share.address == self._address:
            keys, touched = self._share.keys, self._index + (self.tokens > 0)
            key = max(key, keys[touched - 1] + 1) if touched else key
        return CursorState(self._address, self._index, self.tokens, self._consumed, key)

    def take_unread(self, most: int, events: Events) -> list[Item]:
        """Takes at least one item, where preparing leaves them as they are."""
        if self._failure is not None:
            raise self._failure
        assert self._share is not None
        first, end = self._index, self._index + min(most, len(self._outcomes))
        items, marks = self._share.items[first:end], self._share.marks
        for _ in range(len(items) - 1):
            self._outcomes.popleft()
        self._index, self._consumed = end - 1, self._consumed + marks[end - 1] - marks[first]
        self.advance(events)
        return items

    def advance(self, events: Events) -> None:
        self._pass_of_last_row, self._bad_in_a_row = self.passes, 0
        self._step(events)
        self.skip_to_row(events)

    def skip_to_row(self, events: Events) -> None:
        """A failure waits until its record is needed, so that the batches before it are delivered."""
        try:
            while self._outcomes or self._load():
                outcome = self._outcomes[0]
                if outcome.value is not None:
                    return
                if outcome.fault is not None:
                    self._skip(outcome.fault, events)
                events.settle(outcome.fate)
                self._step(events)
        except UserError as error:
            self._failure = error

    def _skip(self, fault: str, events: Events) -> None:
        if not self._workers.skip_bad_rows:
            raise bad_row_error(self.item, fault, in_a_row=False)
        self._bad_in_a_row += 1
        limit = MOST_BAD_ROWS_IN_A_ROW
        if self._bad_in_a_row >= limit or (
            self.passes == 0 and self._prepare.starts_bad_run(self.item, limit)
        ):
            raise bad_row_error(self.item, fault, in_a_row=True)
        events.skip(self.item, fault, self.passes)

    def _step(self, events: Events) -> None:
        outcome = self._outcomes.popleft()
        for event in outcome.events:
            events.counts[event] += 1
        if outcome.fault is None:
            self._bad_in_a_row = 0
        self._consumed += self._gain()
        self._index, self.tokens = self._index + 1, 0

    def _gain(self) -> int:
        assert self._share is not None
        return self._share.marks[self._index + 1] - self._share.marks[self._index]

    def _load(self) -> bool:
        while not self._outcomes and not self.ended:
            self._send_jobs(1 if self._prepare.leaves_unread else self._workers.jobs_ahead + 1)
            job = self._jobs.popleft()
            if isinstance(job, UserError):
                raise job
            reached = (self._end_pass or 0) if job is None else job.share.address.passes
            if reached > self._pass_of_last_row + 1:
                self._prepare.require_rows()
            if job is None:
                self.ended = True
                if reached > self.passes:
                    self._address, self._index, self._key = Address(reached), 0, 0
            elif job.share.items:
                self._key = self._key if job.share.address == self._address else 0
                self._share, self._address, self._index = job.share, job.share.address, job.first
                self._outcomes.extend(job.outcomes.result())
            else:
                self._consumed += job.share.marks[-1] - job.share.marks[0]
        return not self.ended

    def _send_jobs(self, count: int) -> None:
        while len(self._jobs) < count and not self._sent_all:
            try:
                job = self._next_job()
            except UserError as error:
                self._jobs.append(error)
                self._sent_all = True
            else:
                self._jobs.append(job)
                self._sent_all = job is None

    def _next_job(self) -> _Job | None:
        if self._unsent is None:
            if (share := self._next_share()) is None:
                return None
            first = self._start.items if share.address == self._start.address else 0
            if first == BY_KEY:
                first = bisect.bisect_left(share.keys, self._start.key) if share.keys else len(share.items)
            self._unsent = (share, first)
        share, first = self._unsent
        if self._prepare.leaves_unread:
            self._unsent, outcomes = None, Future[list[Prepared]]()
            outcomes.set_result([UNREAD] * (len(share.items) - first))
            return _Job(share, first, outcomes)
        end, size = first, 0
        while end < min(len(share.items), first + self._workers.job_items) and size < self._job_bytes:
            end, size = end + 1, size + share.items[end].size
        self._job_bytes = min(2 * self._job_bytes, self._workers.job_bytes)
        self._unsent = (share, end) if end < len(share.items) else None
        return _Job(share, first, self._workers.pool.submit(self._prepare, share.items[first:end]))
