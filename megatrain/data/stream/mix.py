"""The lanes of one rank, each with a cursor in every source, and the choice among the sources."""

import functools
import math
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, pairwise
from typing import Any

from megatrain.config.data import DataConfig
from megatrain.config.durations import EPOCH
from megatrain.data.batch import LoaderPlan
from megatrain.data.events import CORRECTED, ROW_RULES
from megatrain.data.records.documents import DocumentEncoder
from megatrain.data.records.preparation import Preparer
from megatrain.data.records.transform import TransformProcesses
from megatrain.data.sources.source import open_sources
from megatrain.data.stream.cursor import Cursor, CursorState, Events, Workers
from megatrain.data.stream.layout import Layout
from megatrain.data.stream.windows import Team
from megatrain.errors import UserError

_GOLDEN_STEP = 0x9E3779B97F4A7C15


class Mix:
    def __init__(
        self, data: DataConfig, plan: LoaderPlan, lanes: int, own: list[int], encoder: DocumentEncoder | None
    ) -> None:
        self.sources = open_sources(data, packed=encoder is not None)
        self.cursors: dict[int, list[Cursor]] = {lane: [] for lane in own}
        self._data, self._plan, self._lanes = data, plan, lanes
        self._row_rules: int = plan.position.get("row_rules", 1) if plan.position else ROW_RULES
        self.has_older_rules = self._row_rules < ROW_RULES
        """The run began when some records gave other rows."""
        self._weighted = any(source.config.weight is not None for source in self.sources)
        self._starts = {lane: self._stored_states(lane) for lane in own}
        if data.processes and not any(source.config.transform for source in self.sources):
            raise UserError("data.processes is for running data.transform, and none is set")
        self._processes = TransformProcesses(data.workers) if data.processes else None
        self._preparers = [Preparer(source, data, encoder, self._processes) for source in self.sources]
        self._pool = ThreadPoolExecutor(data.workers, thread_name_prefix="megatrain-data")

    def start(self) -> None:
        """Reads the first windows, so it belongs in the background."""
        sizes = [0, *accumulate(source.size * source.config.repeat for source in self.sources)]
        worths = [b * EPOCH // sizes[-1] - a * EPOCH // sizes[-1] for a, b in pairwise(sizes)]
        for index, worth in enumerate(worths):
            self._open_cursors(index, worth)

    def skip_to_row(self, events: Events) -> None:
        for cursors in self.cursors.values():
            for cursor in cursors:
                cursor.skip_to_row(events)

    def choose(self, lane: int, row: int, step: int) -> int | None:
        """The source to take from next for a global row; None when the lane has ended."""
        cursors = self.cursors[lane]
        live = [index for index, cursor in enumerate(cursors) if not cursor.ended]
        if len(live) <= 1:
            return live[0] if live else None
        weights = [self.sources[index].config.weight_at(step) for index in live] if self._weighted else []
        if not any(weights):
            return min(live, key=lambda index: self._urgency(index, cursors[index]))
        # Evenly spaced over the lanes, and by the golden ratio over time: close to the weights in every
        # batch and in every lane, with nothing to store.
        draw = ((row // self._lanes * _GOLDEN_STEP % 2**64) / 2**64 + lane / self._lanes) % 1
        bounds = list(accumulate(weights))
        drawn = (index for index, bound in zip(live, bounds, strict=True) if draw * bounds[-1] < bound)
        return next(drawn, live[weights.index(max(weights))])

    def position(self, lane: int) -> dict[str, Any]:
        states = [cursor.state().as_json() for cursor in self.cursors[lane]]
        return {f"lane {lane}": states, "row_rules": self._row_rules}

    def reported(self, events: Events) -> dict[str, int]:
        return {key: n for key, n in events.counts.items() if key != CORRECTED or self.has_older_rules}

    def consumed(self) -> int:
        return sum(cursor.consumed() for cursors in self.cursors.values() for cursor in cursors)

    def ended(self) -> bool:
        return all(cursor.ended for cursors in self.cursors.values() for cursor in cursors)

    def epoch(self) -> int:
        passes = self._passes()
        return min(passes[source.name] // source.config.repeat for source in self.sources)

    def source_epochs(self) -> dict[str, int]:
        return self._passes() if len(self.sources) > 1 else {}

    def count(self, events: Events, source: int, amount: int) -> None:
        if len(self.sources) > 1:
            events.counts[f"source/{self.sources[source].name}"] += amount

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        if self._processes is not None:
            self._processes.close()

    def _passes(self) -> dict[str, int]:
        return {
            source.name: min(cursors[index].passes for cursors in self.cursors.values())
            for index, source in enumerate(self.sources)
        }

    def _urgency(self, index: int, cursor: Cursor) -> tuple[bool, float]:
        """Without weights: finish the document, then keep the sources level, or in the order given."""
        repeat = self.sources[index].config.repeat
        return (
            not cursor.tokens,
            cursor.place_in_source / repeat if self._data.shuffle else cursor.passes // repeat,
        )

    def _stored_states(self, lane: int) -> list[CursorState]:
        if not self._plan.position:
            return [CursorState()] * len(self.sources)
        stored = self._plan.position.get(f"lane {lane}")
        if not isinstance(stored, list) or len(stored) != len(self.sources):
            raise UserError("the checkpoint's data position is for other data; set new_data to start afresh")
        return [CursorState.from_json(each) for each in stored]

    def _open_cursors(self, index: int, worth: int) -> None:
        source, plan = self.sources[index], self._plan
        layout = Layout(
            source, self._lanes, (plan.seed, index) if self._data.shuffle else None, len(self.sources)
        )
        end_pass = None if plan.epochs is None else plan.epochs * source.config.repeat
        workers = self._workers(has_transform=bool(source.config.transform))
        for number in sorted({lane % layout.teams for lane in self.cursors}):
            lanes = {lane // layout.teams: lane for lane in self.cursors if lane % layout.teams == number}
            starts = {member: self._starts[lane][index].address for member, lane in lanes.items()}
            team = Team(layout, number, starts, end_pass, (worth, source.config.repeat))
            for member, lane in lanes.items():
                shares, start = functools.partial(team.next_share, member), self._starts[lane][index]
                self.cursors[lane].append(Cursor(shares, self._preparers[index], workers, start, end_pass))

    def _workers(self, has_transform: bool) -> Workers:
        data, lanes = self._data, len(self.cursors)
        return Workers(
            self._pool,
            first_job_bytes=5 * data.seq_len,
            job_bytes=max(6 * data.seq_len, min(64 << 10, (1 << 20) // lanes)),
            job_items=32 if has_transform else 512,
            jobs_ahead=math.ceil(2 * data.workers / lanes),
            skip_bad_rows=data.max_bad_rows > 0,
            skip_newly_bad_rows=self.has_older_rules,
        )
