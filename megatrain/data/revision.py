"""Fitting a run's catalog to data that has changed, so that the run keeps its place."""

import itertools
import posixpath
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from megatrain.config.data import SourceConfig
from megatrain.config.durations import EPOCH
from megatrain.data.catalog import Catalog, Cataloguer, Entry, FileSet, paths_of
from megatrain.data.fingerprint import Sampled, sample_of, sampled_parts
from megatrain.data.formats.json_file import JsonFile
from megatrain.data.formats.part import Extent
from megatrain.data.formats.text_file import SeparatedText
from megatrain.data.older import is_guessed_then, parts_not_listed_then
from megatrain.data.sources.source import Source
from megatrain.data.stream.cursor import CursorState
from megatrain.data.stream.layout import UNIT_BYTES
from megatrain.data.stream.mix import layout_of
from megatrain.data.stream.windows import Address
from megatrain.errors import UserError, listed, one_line
from megatrain.io.integer_table import pack_table

_MIXING = ("weight", "repeat")
_ARCHIVE_STARTS = (b"\x1f\x8b\x08", b"\x28\xb5\x2f\xfd", b"BZh", b"\xfd7zXZ")


@dataclass(frozen=True)
class Past:
    """What a checkpoint says of the data consumed."""

    position: Mapping[str, Any]
    step: int
    consumed: int
    seed: int
    weight_starts: Mapping[str, int] = field(default_factory=dict)


@dataclass
class Revision:
    catalog: Catalog
    skips: dict[str, Any] = field(default_factory=dict)
    harmless: list[str] = field(default_factory=list)
    """Changes under which the batches so far would have been the same."""
    others: list[str] = field(default_factory=list)
    costs: list[str] = field(default_factory=list)
    """What going on reads again or passes over."""


class _Reading:
    """How far the lanes have come in one file set."""

    def __init__(self, catalog: Catalog, number: int, past: Past, now: Cataloguer) -> None:
        self._file_set, self.packed = catalog.file_sets[number], "lanes" in past.position
        lanes = past.position.get("lanes", 1)
        seed, seq_len = past.seed if now.data.shuffle else None, now.data.seq_len if self.packed else None
        self.layout = layout_of(catalog, number, lanes, seed, seq_len)
        stored = (past.position[f"lane {lane}"][number:] for lane in range(lanes))
        fresh = CursorState(Address(int(self._file_set.joined)))
        self._states = [CursorState.from_json(each[0]) if each else fresh for each in stored]

    @property
    def passes(self) -> float:
        file_set, whole = self._file_set, min(state.address.passes for state in self._states)
        read = sum(state.consumed for state in self._states) * file_set.repeat / max(1, file_set.worth)
        return min(max(whole, int(file_set.joined) + read), whole + 0.999)

    @cached_property
    def opened(self) -> set[int]:
        """The units that any lane has reached."""
        first, units = int(self._file_set.joined), set[int]()
        for team in range(self.layout.teams):
            address = self.furthest(team).address
            groups = self.layout.run(team, first).groups[
                : address.group + 1 if address.passes == first else None
            ]
            units.update(unit for group in groups for unit in group.tolist())
        return units

    def in_use(self, team: int) -> set[int]:
        """The units of the windows from the team's last lane to its first."""
        low = min(state.address for state in self._states[team :: self.layout.teams])
        high = self.furthest(team).address
        return {
            unit
            for passes in range(low.passes, high.passes + 1)
            for index, group in enumerate(self.layout.run(team, passes).groups)
            if low[:2] <= (passes, index) <= high[:2]
            for unit in group.tolist()
        }

    def furthest(self, team: int) -> CursorState:
        return max(self._states[team :: self.layout.teams], key=lambda state: (state.address, state.key))


_Earlier = dict[tuple[str, int], dict[int, dict[str | None, set[Sampled]]]]
"""The old catalog's files by base name and size, then sampled bytes, then sample."""


class _Files:
    """A source's files as they are now, and which of them an earlier file has become."""

    def __init__(self, source: Source, earlier: _Earlier) -> None:
        self._source, self.sampled = source, sampled_parts(source)
        self._by_label: dict[str, list[int]] = defaultdict(list)
        self._by_name_and_size: dict[tuple[str, int], list[int]] = defaultdict(list)
        for part, file in enumerate(self.sampled):
            self._by_label[file.label].append(part)
            self._by_name_and_size[posixpath.basename(file.label), file.size].append(part)
        self.kept = {file for part in range(len(self.sampled)) for file in self._earlier_as(part, earlier)}
        """The earlier files that the source still has."""
        self.unchanged = {next(self._copies_of(file)) for file in self.kept}
        self._changed: dict[str, list[int]] = defaultdict(list)
        for part, file in enumerate(self.sampled):
            if part not in self.unchanged:
                self._changed[posixpath.basename(file.label)].append(part)

    def successors(self, file: Sampled) -> Iterator[int]:
        """The likeliest first. Sources often name shards alike, so a name alone claims no known file."""
        yield from self._copies_of(file)
        yield from (part for part in self._by_label.get(file.label, ()) if part not in self.unchanged)
        named = self._changed.get(posixpath.basename(file.label), ()) if file.sample else ()
        yield from (part for part in named if self.starts(part, file))

    def is_same(self, part: int, file: Sampled) -> bool:
        return self.sampled[part].size == file.size and self.starts(part, file)

    def starts(self, part: int, file: Sampled) -> bool:
        source = self._source
        return file.starts(source.files[part]) if source.has_own_readers else file == self.sampled[part]

    def _earlier_as(self, part: int, earlier: _Earlier) -> Iterator[Sampled]:
        now = self.sampled[part]
        for length, by_sample in earlier.get((posixpath.basename(now.label), now.size), {}).items():
            is_file = length and self._source.has_own_readers
            sample = sample_of(self._source.files[part], now.size, length) if is_file else None
            yield from (file for file in by_sample.get(sample, ()) if self.is_same(part, file))

    def _copies_of(self, file: Sampled) -> Iterator[int]:
        """The same file, found by its label or by its name, as a wider glob gives other labels."""
        alike = self._by_name_and_size.get((posixpath.basename(file.label), file.size), ())
        parts = itertools.chain(self._by_label.get(file.label, ()), alike)
        return (part for part in parts if self.is_same(part, file))


class _Reviser:
    def __init__(self, catalog: Catalog, past: Past, now: Cataloguer) -> None:
        self._old, self._past, self._now = catalog, past, now
        self._revision = Revision(catalog)
        earlier: _Earlier = defaultdict(lambda: defaultdict(lambda: defaultdict(set)))
        for file in (entry.file for file_set in catalog.file_sets for entry in file_set.entries):
            earlier[posixpath.basename(file.label), file.size][file.sampled_bytes][file.sample].add(file)
        self._files = [_Files(source, earlier) for source in now.sources]
        self._holders: dict[Sampled, list[int]] = defaultdict(list)
        for index, files in enumerate(self._files):
            for file in files.kept:
                self._holders[file].append(index)
        self._unclaimed = [set(range(len(files.sampled))) for files in self._files]
        self._settings = [self._how_read(now.settings(index)) for index in range(len(self._files))]
        self._tails: dict[int, dict[int, Entry]] = defaultdict(dict)
        self._passes: dict[int, float] = {}
        self._is_exact = not catalog.is_revised

    def revise(self) -> Revision:
        kept = [self._fit(number, file_set) for number, file_set in enumerate(self._old.file_sets)]
        added = [each for index in range(len(self._files)) if (each := self._newcomers(index))]
        self._compare_mixing(kept)
        is_exact = self._is_exact and not added and not self._revision.others
        self._revision.catalog = replace(
            self._old, file_sets=kept + added, is_revised=not is_exact, paths=paths_of(self._now.data)
        )
        return self._revision

    def change_seq_len(self, before: int, after: int) -> None:
        """Windows that a lane has reached stay dealt as they are, so every cursor means what it did."""
        reached: dict[str, list[int]] = {}
        for number in (number for number, each in enumerate(self._old.file_sets) if each.entries):
            reading = _Reading(self._old, number, self._past, self._now)
            teams = range(reading.layout.teams)
            reached |= {f"{number} {team}": list(reading.furthest(team).address[:3]) for team in teams}
        revision, later = self._revision, [*self._old.later_seq_lens, (after, reached)]
        revision.catalog = replace(
            revision.catalog, first_seq_len=self._now.data.seq_len, later_seq_lens=later
        )
        revision.others.insert(0, f"data.seq_len: {before} -> {after}")

    def _fit(self, number: int, file_set: FileSet) -> FileSet:
        index, revision = self._source_of(file_set), self._revision
        if index is None:
            if file_set.source is not None:
                self._is_exact = False
                changes = revision.others if self._had_weight(file_set.settings) else revision.harmless
                changes.append(
                    f"the source with {file_set.entries[0].file.label} is gone, or is read otherwise"
                )
            return replace(file_set, source=None)
        reading = _Reading(self._old, number, self._past, self._now)
        if file_set.source is None:
            revision.others.append(f"the source {self._now.sources[index].name} is back")
        is_unread = not self._had_weight(file_set.settings) and reading.passes < 1 and not file_set.joined
        self._passes[index] = min(reading.passes, self._passes.get(index, reading.passes))
        entries, first, disturbed = [], 0, set[int]()
        for entry in file_set.entries:
            units = range(first, first := first + len(entry.table(reading.packed)))
            fitted, disturbs = self._fit_entry(index, entry, units, reading, is_unread)
            entries.append(fitted)
            disturbed.update(units if disturbs else ())
        teams = [
            team for team in range(reading.layout.teams) if disturbed and disturbed & reading.in_use(team)
        ]
        revision.skips |= {f"{number} {team}": reading.furthest(team).as_json() for team in teams}
        if teams and (reading.layout.lanes > 1 or self._old.order == 1) and not is_unread:
            revision.costs.append(
                f"some records of {self._now.sources[index].name} that were shuffled with those files, "
                "about a window at most, are passed over in this epoch"
            )
        is_left = any(entry.part is not None for entry in entries)
        return replace(
            file_set, source=index if is_left else None, settings=self._now.settings(index), entries=entries
        )

    def _source_of(self, file_set: FileSet) -> int | None:
        """The source that is read the same way and has the most of its files."""

        def score(index: int) -> tuple[int, int, bool]:
            found = [
                (entry, self._find(index, entry)) for entry in file_set.entries if entry.part is not None
            ]
            files = self._files[index]
            same = sum(files.is_same(part, entry.file) for entry, part in found if part is not None)
            return same, sum(part is not None for _, part in found), index == file_set.source

        settings = self._how_read(file_set.settings)
        holders = {
            index
            for entry in file_set.entries
            if entry.part is not None
            for index in self._holders[entry.file]
        }
        alike = [index for index in sorted(holders) if self._settings[index] == settings]
        alike = alike or [index for index, each in enumerate(self._settings) if each == settings]
        scores = {index: score(index) for index in alike}
        return max((index for index in alike if scores[index][1]), key=scores.__getitem__, default=None)

    def _how_read(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        order = self._old.order
        return {k: v for k, v in settings.items() if k not in _MIXING and not is_guessed_then(k, v, order)}

    def _find(self, index: int, entry: Entry) -> int | None:
        is_tail, parts = entry.table(packed=True)[0, 0] > 0, self._files[index].successors(entry.file)
        return next((part for part in parts if is_tail or part in self._unclaimed[index]), None)

    def _fit_entry(
        self, index: int, entry: Entry, units: range, reading: _Reading, is_unread: bool
    ) -> tuple[Entry, bool]:
        """The entry as it is now, and whether the windows that hold its units have changed."""
        if entry.part is None:
            return entry, False
        part, revision, source = self._find(index, entry), self._revision, self._now.sources[index]
        files = self._files[index]
        if part in source.evaluated and self._now.order >= 3:
            part = None
        if part is not None and files.is_same(part, entry.file):
            self._unclaimed[index].discard(part)
            return entry._replace(part=part, file=files.sampled[part]), False
        self._is_exact = False
        is_opened = not is_unread and not reading.opened.isdisjoint(units)
        changes = revision.others if is_opened else revision.harmless
        if part is None:
            changes.append(f"{entry.file.label} is gone from {source.name}")
            return entry._replace(part=None), True
        file, name = files.sampled[part], source.parts[part].name
        sizes = f"{entry.file.size} -> {file.size} bytes" if file.size != entry.file.size else "same size"
        change = f"{name} has changed: {sizes}"
        has_grown = file.size > entry.file.size and files.starts(part, entry.file)
        if has_grown and (grown := self._with_tail(index, part, entry, reading.packed)):
            is_end_opened = is_opened and units[-1] in reading.opened
            (revision.others if is_end_opened else revision.harmless).append(change)
            return grown, source.files[part].read(entry.file.size - 1, 1) != b"\n"
        was_cut = has_grown and self._was_cut(index, part, entry.file.size)
        if isinstance(entry.units, int) and (was_cut or not is_opened):
            revision.harmless.append(change)
            self._unclaimed[index].discard(part)
            return entry._replace(part=part, file=file), is_unread
        changes.append(change)
        if is_opened:
            revision.costs.append(f"{name} is read from its start")
        return entry._replace(part=None), True

    def _was_cut(self, index: int, part: int, size: int) -> bool:
        """Reading such an archive fails before its end, so the run has only had what is still there."""
        file = self._now.sources[index].files[part]
        return file.read(0, 6).startswith(_ARCHIVE_STARTS) and not file.read(size, 6).startswith(
            _ARCHIVE_STARTS
        )

    def _with_tail(self, index: int, part: int, entry: Entry, packed: bool) -> Entry | None:
        """A grown file of lines keeps the units that it had, and the rest joins as new."""
        reader, size = self._now.sources[index].parts[part], entry.file.size
        file = self._files[index].sampled[part]
        if not (size and isinstance(reader, JsonFile | SeparatedText) and reader.spans(size)[0].stop == size):
            return None
        table = entry.table(packed).copy()
        table[-1, 1] = size if table[-1, 1] < 0 else table[-1, 1]
        self._unclaimed[index].discard(part)
        # Earlier tails of the file come here in turn, and the last one tells where the new one starts.
        start, step = int(table[-1, 1]), max(UNIT_BYTES, file.size >> 12)
        rest = [
            (at, min(at + step, file.size), min(step, file.size - at)) for at in range(start, file.size, step)
        ]
        self._tails[index][part] = Entry(file, part, pack_table(rest))
        return Entry(file, part, pack_table(table))

    def _newcomers(self, index: int) -> FileSet | None:
        source, revision = self._now.sources[index], self._revision
        passed_over = source.evaluated | parts_not_listed_then(source, self._old.order)
        if not (self._unclaimed[index] - passed_over or self._tails[index]):
            return None
        file_set = self._now.file_set(index, sorted(self._unclaimed[index] - passed_over))
        entries = [
            entry
            for entry in [*file_set.entries, *self._tails[index].values()]
            if self._has_items(index, entry)
        ]
        if not entries:
            return None
        changes = revision.others if self._had_weight(file_set.settings) else revision.harmless
        if again := [entry.file.label for entry in entries if entry.part in self._files[index].unchanged]:
            revision.costs.append(
                f"{source.name} reads from their start files that the run has had before: {listed(again)}"
            )
        if index in self._passes:
            known = {
                entry.file.label
                for each in self._old.file_sets
                for entry in each.entries
                if entry.part is not None
            }
            changes += [
                f"{source.parts[entry.part or 0].name} is new"
                for entry in entries
                if entry.file.label not in known
            ]
            # A source may have ended this epoch before the others. What it gains still belongs to it.
            passes, end = self._passes[index], (self._past.consumed // EPOCH + 1) * source.config.repeat
            joined = passes - 0.001 if passes == end else passes
            return replace(file_set, source=index, entries=entries, joined=joined)
        changes.append(f"the source {source.name} is new")
        is_weighted = len(self._files) > 1 and any(
            each.config.weight is not None for each in self._now.sources
        )
        joined = 0 if is_weighted else self._past.consumed * source.config.repeat / EPOCH
        return replace(file_set, source=index, entries=entries, joined=joined)

    def _has_items(self, index: int, entry: Entry) -> bool:
        part, start = self._now.sources[index].parts[entry.part or 0], int(entry.table(packed=True)[0, 0])
        if start == 0 and part.size > UNIT_BYTES:
            return True
        return next(part.read(Extent(start, None, part.size), start, 0).items, None) is not None

    def _mixing(self, settings: Mapping[str, Any]) -> SourceConfig:
        mixing = {key: settings[key] for key in _MIXING if key in settings}
        return SourceConfig(path="-", **mixing).by_step(self._past.weight_starts)

    def _had_weight(self, settings: Mapping[str, Any]) -> bool:
        config = self._mixing(settings)
        return any(config.weight_at(step) for step in self._steps([config]))

    def _steps(self, configs: list[SourceConfig]) -> set[int]:
        """One step of each stretch of the past in which the weights stood still."""
        changes = {step for each in configs for step in each.steps}
        return {1} | {step for step in changes if 1 < step <= self._past.step}

    def _compare_mixing(self, kept: list[FileSet]) -> None:
        pairs = {
            new.source: (self._mixing(old.settings), self._mixing(new.settings))
            for old, new in zip(self._old.file_sets, kept, strict=True)
            if new.source is not None and old.source is not None
        }
        before = [self._mixing(each.settings) for each in self._old.file_sets if each.source is not None]
        now = [source.config.by_step(self._past.weight_starts) for source in self._now.sources]
        steps = self._steps(before + now)

        def shares(side: int) -> list[list[float]]:
            weights = [[pair[side].weight_at(step) for pair in pairs.values()] for step in sorted(steps)]
            return [[round(weight / (sum(each) or 1), 12) for weight in each] for each in weights]

        were_weighted, are_weighted = (
            any(each.weight is not None for each in side) for side in (before, now)
        )
        is_same = len(pairs) < 2 or (were_weighted == are_weighted and shares(0) == shares(1))
        for index, (old, new) in pairs.items():
            name = self._now.sources[index].name
            if old.repeat != new.repeat:
                self._revision.others.append(f"repeat of {name}: {old.repeat} -> {new.repeat}")
            if old.weight != new.weight:
                changes = self._revision.harmless if is_same else self._revision.others
                changes.append(f"weight of {name}: {old.weight} -> {new.weight}")
        if not is_same and were_weighted != are_weighted:
            self._revision.others.append(
                f"the sources are now mixed by {'weight' if are_weighted else 'size'}"
            )


def revise(
    catalog: Catalog, past: Past, now: Cataloguer, seq_lens: tuple[int, int] | None = None
) -> Revision:
    """`now` has the run's first `seq_len`. `seq_lens` are the checkpoint's and a new one, if any."""
    reviser = _Reviser(catalog, past, now)
    revision = reviser.revise()
    if seq_lens:
        reviser.change_seq_len(*seq_lens)
    return revision


def as_it_was(catalog: Catalog, now: Cataloguer) -> Catalog:
    """An earlier catalog that gives the same rows from the present files, which may be more, or longer."""
    by_source = [_Files(source, {}) for source in now.sources]

    def found(entry: Entry, index: int) -> Entry:
        if entry.part is None:
            return entry
        files, source, size = by_source[index], now.sources[index], entry.file.size
        for part in files.successors(entry.file):
            if files.is_same(part, entry.file):
                return entry._replace(part=part)
            reader = source.parts[part]
            has_lines = isinstance(reader, JsonFile | SeparatedText) and files.starts(part, entry.file)
            if has_lines and size and reader.spans(size)[0].stop == size:
                table = entry.table(packed=True).copy()
                table[-1, 1] = size if table[-1, 1] < 0 else table[-1, 1]
                return Entry(files.sampled[part], part, pack_table(table))
        raise UserError(
            f"{one_line(entry.file.label)} of {source.name} has changed since that step, or is gone"
        )

    def fitted(file_set: FileSet) -> FileSet:
        if (index := file_set.source) is None:
            return file_set
        if index >= len(by_source) or file_set.settings.get("transform") != now.settings(index).get(
            "transform"
        ):
            raise UserError("the sources or their transforms have changed since that step")
        return replace(file_set, entries=[found(entry, index) for entry in file_set.entries])

    return replace(catalog, file_sets=list(map(fitted, catalog.file_sets)), paths=paths_of(now.data))
