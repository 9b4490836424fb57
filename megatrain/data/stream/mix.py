"""The lanes of one rank, each with a cursor in every file set, and the choice among them."""

import bisect
import functools
import math
import socket
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

from megatrain.config.data import DataConfig, EvalData
from megatrain.data import older
from megatrain.data.batch import LoaderPlan
from megatrain.data.catalog import Catalog, Cataloguer, FileSet, worths_of
from megatrain.data.evaluation_sets import evaluation_records, require_held_out
from megatrain.data.formats.choice import PIECE_BYTES_PER_TOKEN
from megatrain.data.formats.copied import CopiedPart
from megatrain.data.formats.part import Part
from megatrain.data.records.accounting import SOURCE
from megatrain.data.records.documents import DocumentEncoder
from megatrain.data.records.identity import Identify, content_key, document_content
from megatrain.data.records.preparation import Preparer, Separation
from megatrain.data.records.transform import TransformProcesses
from megatrain.data.sources.source import Source, name_unread_files, open_sources, require_records
from megatrain.data.stream import layout as layouts
from megatrain.data.stream.cursor import BY_KEY, Cursor, CursorState, Events, Workers
from megatrain.data.stream.layout import ORDER_VERSION, Layout
from megatrain.data.stream.teams import Team
from megatrain.data.stream.windows import Address
from megatrain.errors import UserError, one_line

_GOLDEN_STEP = 0x9E3779B97F4A7C15
_MOST_IDLE_CURSORS = 1024
"""No cursor reads ahead beyond so many, since one that does has its team deal to all the others."""
SKIPS = "skips"
"""A position's key for where the lanes go on, by each `FILE_SET TEAM` whose window has lost a file."""


def order_of(plan: LoaderPlan) -> int:
    return plan.order or (plan.position.get("order", 1) if plan.position else ORDER_VERSION)


def as_first_cut(data: DataConfig, plan: LoaderPlan) -> DataConfig:
    """The data at the run's first `seq_len`. A place in the files, and what is held out, depend on that."""
    first = data.first_seq_len if isinstance(data, EvalData) else plan.catalog and plan.catalog.first_seq_len
    return data.model_copy(update={"seq_len": first}) if first else data


class _Choices(NamedTuple):
    """What a lane draws from. It holds until a weight changes or one of the lane's cursors ends."""

    period: int
    file_sets: list[list[int]]
    """Each source's file sets that have more to give."""
    bounds: list[float]
    """The running sum of those sources' weights."""


class Mix:
    """Cursors go by the number of their file set, and `source_of` gives its source."""

    def __init__(
        self,
        data: DataConfig,
        plan: LoaderPlan,
        sources: list[Source],
        lanes: int,
        own: list[int],
        encoder: DocumentEncoder | None,
        identify: Identify | None,
    ) -> None:
        self._seq_len, data = data.seq_len, as_first_cut(data, plan)
        if encoder and data.seq_len != self._seq_len:
            sources = open_sources(data, packed=True)
        self.sources, self._identify = sources, identify
        self.cursors: dict[int, dict[int, Cursor]] = {lane: {} for lane in own}
        self.source_of: dict[int, int] = {}
        self.preparers: dict[int, Preparer] = {}
        self._data, self._plan, self._lanes, self._encoder = data, plan, lanes, encoder
        self._weighted = any(source.config.weight is not None for source in sources)
        self._changes = sorted({step for each in sources for step in each.config.steps})
        """The steps at which a weight changes."""
        self._choices: dict[int, _Choices] = {}
        self._chosen: dict[int, int | None] = {}
        self._positions: dict[int, list[Any]] = {}
        self._moved: dict[int, set[int | None]] = defaultdict(set)
        """The cursors of each lane that may have moved since its last position."""
        if data.processes and not any(source.config.transform for source in sources):
            raise UserError("data.processes is for running data.transform, and none is set")
        self._processes = TransformProcesses(data.workers) if data.processes else None
        self._worths: dict[int, int] = {}
        self._pool = ThreadPoolExecutor(data.workers, thread_name_prefix="megatrain-data")

    def start(self, events: Events) -> None:
        """Reads up to each cursor's first row, so it belongs in the background."""
        self._catalog = self._find_catalog()
        self.order = self._catalog.order
        self._starts = {lane: self._stored_states(lane) for lane in self.cursors}
        if self.order < 3:
            separation = Separation(older_place=older.held_out_place)
            for source in self.sources:
                older.read_archives_as_then(source)
        else:
            identify = self._identify or document_content
            records = evaluation_records(self._data, self._encoder is not None) if self._identify else ()
            separation = Separation(
                identify, {content_key(each, identify, folder) for each, folder in records}
            )
            if self._data.held_out and not (self._plan.position or isinstance(self._data, EvalData)):
                require_held_out(self._data, self.sources, identify)
        for number, file_set in enumerate(self._catalog.file_sets):
            if file_set.source is not None:
                source = replace(
                    self.sources[file_set.source], parts=self._parts_of(file_set), evaluated=frozenset()
                )
                self.source_of[number] = file_set.source
                self.preparers[number] = Preparer(
                    source, self._data, self._encoder, self._processes, separation
                )
        sizes = [self._open_cursors(number) * self._repeat(number) for number in self.source_of]
        self._worths = dict(zip(self.source_of, worths_of(sizes), strict=True))
        for cursors in self.cursors.values():
            for cursor in cursors.values():
                cursor.skip_to_row(events)

    def choose(self, lane: int, row: int, step: int) -> int | None:
        """The file set to take from next for a global row; None when the lane has ended."""
        cursors = self.cursors[lane]
        live = self._drawn_by_weight(lane, row, step) if self._weighted else []
        live = live or [number for number, cursor in cursors.items() if not cursor.ended]
        number = min(live, key=lambda n: self._urgency(n, cursors[n])) if live[1:] else next(iter(live), None)
        self._chosen[lane] = number
        self._moved[lane].add(number)
        return number

    def _drawn_by_weight(self, lane: int, row: int, step: int) -> list[int]:
        """The file sets of one source; none if no source that is left has any weight."""
        cursors, period = self.cursors[lane], bisect.bisect_right(self._changes, step)
        choices, last = self._choices.get(lane), self._chosen.get(lane)
        if choices is None or choices.period != period or (last is not None and cursors[last].ended):
            live: dict[int, list[int]] = defaultdict(list)
            for number in (number for number, cursor in cursors.items() if not cursor.ended):
                live[self.source_of[number]].append(number)
            bounds = list(accumulate(self.sources[source].config.weight_at(step) for source in sorted(live)))
            choices = self._choices[lane] = _Choices(
                period, [live[source] for source in sorted(live)], bounds
            )
        if not (choices.bounds and choices.bounds[-1]):
            return []
        # Evenly spaced over the lanes, and by the golden ratio over time: close to the weights in every
        # batch and in every lane, with nothing to store.
        draw = ((row // self._lanes * _GOLDEN_STEP % 2**64) / 2**64 + lane / self._lanes) % 1
        total = choices.bounds[-1]
        return choices.file_sets[
            bisect.bisect_right(choices.bounds, min(draw * total, math.nextafter(total, 0)))
        ]

    def position(self, lane: int) -> dict[str, Any]:
        cursors, moved = self.cursors[lane], self._moved.pop(lane, set())
        if lane not in self._positions:
            self._positions[lane], moved = [start.as_json() for start in self._starts[lane]], set(cursors)
        states = self._positions[lane] = list(self._positions[lane])
        for number in (number for number in moved if number is not None):
            states[number] = cursors[number].state().as_json()
        return {f"lane {lane}": states, "order": self.order}

    def consumed(self) -> int:
        total = 0
        for number, worth in self._worths.items():
            file_set = self._catalog.file_sets[number]
            consumed = sum(cursors[number].consumed() for cursors in self.cursors.values())
            if self._catalog.is_revised:
                passes = consumed * file_set.repeat / max(1, file_set.worth)
                passes += int(file_set.joined) * len(self.cursors) / self._lanes
                consumed = int(passes * worth / self._repeat(number))
            total += consumed
        return total

    def ended(self) -> bool:
        return all(cursor.ended for cursors in self.cursors.values() for cursor in cursors.values())

    def epochs(self) -> tuple[int, dict[str, int]]:
        """The whole epochs behind this rank's slowest lane, and in a mix each source's passes."""
        passes: dict[str, int] = {}
        for number, source in self.source_of.items():
            name = self.sources[source].name
            least = min(each[number].passes for each in self.cursors.values())
            passes[name] = min(least, passes.get(name, least))
        epoch = min(passes[each.name] // each.config.repeat for each in self.sources if each.name in passes)
        return epoch, passes if len(self.sources) > 1 else {}

    def count(self, events: Events, file_set: int, amount: int, prefix: str = SOURCE) -> None:
        if len(self.sources) > 1:
            events.counts[prefix + self.sources[self.source_of[file_set]].name] += amount

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        if self._processes is not None:
            self._processes.close()

    def _repeat(self, number: int) -> int:
        return self.sources[self.source_of[number]].config.repeat

    def _urgency(self, number: int, cursor: Cursor) -> tuple[bool, float, int]:
        """Finish the document, then keep the file sets level, or in the order given."""
        repeat, place = self._repeat(number), cursor.place_in_source
        if not self._data.shuffle:
            return not cursor.tokens, cursor.passes // repeat, self.source_of[number]
        joined = self._catalog.file_sets[number].joined
        if joined % 1 and place < math.ceil(joined):  # Its first pass is spread over the rest of the others'.
            place = joined + place % 1 * (1 - joined % 1)
        return not cursor.tokens, place / repeat, 0

    def _find_catalog(self) -> Catalog:
        data, catalog = self._data, self._plan.catalog
        if catalog is not None and catalog.describes(data):
            return catalog
        sources = self.sources if self._encoder else open_sources(data, packed=True)
        require_records(sources)
        if not isinstance(data, EvalData):  # A run has named them already.
            name_unread_files(sources)
        return Cataloguer(data, sources, order_of(self._plan), samples=False).catalog()

    def _parts_of(self, file_set: FileSet) -> list[Part]:
        source = self.sources[file_set.source or 0]
        present = [(entry.part, entry.file) for entry in file_set.entries if entry.part is not None]
        for part, file in present:
            if part >= len(source.parts) or source.parts[part].size != file.size:
                raise UserError(
                    f"{one_line(file.label)} of {source.name} has changed since the run started, or differs "
                    f"on {socket.gethostname()}; give every host the same files, and run again"
                )
        return [source.parts[part] for part, _ in present]

    def _stored_states(self, lane: int) -> list[CursorState]:
        file_sets, position = self._catalog.file_sets, self._plan.position
        stored = position.get(f"lane {lane}") if position else []
        if not isinstance(stored, list) or len(stored) > len(file_sets):
            raise UserError("the checkpoint's data position is for other data; set new_data to start afresh")
        fresh = [CursorState(Address(int(file_set.joined))) for file_set in file_sets[len(stored) :]]
        return [*map(CursorState.from_json, stored), *fresh]

    def _open_cursors(self, number: int) -> int:
        """Gives the bytes that are left of the file set."""
        file_set, plan = self._catalog.file_sets[number], self._plan
        source = self.sources[self.source_of[number]]
        seq_len = self._data.seq_len if self._encoder else None
        layout = layout_of(
            self._catalog, number, self._lanes, plan.seed if self._data.shuffle else None, seq_len
        )
        layout.later = self._later_seq_lens(number, layout.teams) if seq_len else ()
        end_pass = None if plan.epochs is None else plan.epochs * source.config.repeat
        workers = self._workers(has_transform=bool(source.config.transform))
        team_class, parts = older.FirstTeam if self.order == 1 else Team, list(source.parts)
        for entry in file_set.entries:
            if entry.is_copied and entry.part is not None:
                part, config = parts[entry.part], source.config
                key = repr(
                    [part.name, entry.file[:2], seq_len, config.format, config.encoding, config.separator]
                )
                parts[entry.part] = CopiedPart(part, len(entry.table(True)), layouts.UNIT_BYTES // 4, key)
        for index in sorted({lane % layout.teams for lane in self.cursors}):
            own = [lane for lane in self.cursors if lane % layout.teams == index]
            starts = {lane: self._starts[lane][number] for lane in own}
            if skip := (plan.position or {}).get(SKIPS, {}).get(f"{number} {index}"):
                onward = CursorState.from_json(skip)._replace(items=BY_KEY)
                starts = {lane: onward._replace(consumed=start.consumed) for lane, start in starts.items()}
            addresses = {lane // layout.teams: start.address for lane, start in starts.items()}
            team = team_class(layout, parts, index, addresses, end_pass, (file_set.worth, file_set.repeat))
            for lane, start in starts.items():
                shares = functools.partial(team.next_share, lane // layout.teams)
                self.cursors[lane][number] = Cursor(shares, self.preparers[number], workers, start, end_pass)
        return int(layout.sizes[layout.units[:, 0] >= 0].sum())

    def _later_seq_lens(self, number: int, teams: int) -> list[tuple[int, int, dict[int, list[int]]]]:
        data, found = self._data, []
        later = [(self._seq_len, {})] if isinstance(data, EvalData) else self._catalog.later_seq_lens
        for seq_len, reached in later:
            joins = seq_len > data.seq_len
            own = {team: reached.get(f"{number} {team}", []) for team in range(teams)}
            found.append((seq_len, joins * PIECE_BYTES_PER_TOKEN * seq_len, own))
        return found

    def _workers(self, has_transform: bool) -> Workers:
        data, lanes = self._data, len(self.cursors)
        sources = len(self.source_of)
        is_crowded = lanes * (sources - 1) > _MOST_IDLE_CURSORS
        job_bytes = max(6 * data.seq_len, min(64 << 10, (1 << 20) // self._lanes))
        return Workers(
            self._pool,
            first_job_bytes=data.seq_len if is_crowded else 5 * data.seq_len,
            job_bytes=2 * data.seq_len if is_crowded else job_bytes,
            job_items=32 if has_transform else 512,
            jobs_ahead=0 if is_crowded else math.ceil(2 * data.workers / lanes / sources),
            skip_bad_rows=data.max_bad_rows > 0,
        )


def layout_of(catalog: Catalog, number: int, lanes: int, seed: int | None, seq_len: int | None) -> Layout:
    file_set, key = catalog.file_sets[number], None if seed is None else (seed, number)
    units = file_set.units(seq_len is not None)
    if catalog.order == 1:
        return older.FirstLayout(units, lanes, key, file_set.source_count, 1, seq_len=None)
    return Layout(units, lanes, key, file_set.source_count, catalog.order, seq_len)
