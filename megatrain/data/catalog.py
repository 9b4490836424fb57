"""The files that a run's order was laid out over. A checkpoint keeps it, so the order outlives a change."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from megatrain.config.data import DataConfig, listed
from megatrain.config.durations import EPOCH
from megatrain.data.fingerprint import Sampled, sampled_parts, source_settings
from megatrain.data.formats.copied import copied_spans
from megatrain.data.formats.part import Extent, Part, all_items
from megatrain.data.formats.text_file import WholeText
from megatrain.data.formats.token_file import TokenFile
from megatrain.data.sources.source import Source, open_sources
from megatrain.data.stream import layout
from megatrain.data.stream.windows import ITEM_OVERHEAD_BYTES
from megatrain.errors import UserError
from megatrain.io.integer_table import Table, pack_table, unpack_table

logger = logging.getLogger(__name__)

Units = int | str
"""The size of a file that is one unit, or a packed table of each unit's start, stop and size."""
_LEAST_UNITS_TO_MIX = 8
MOST_COPIED_BYTES = 64 << 30
"""The stored size of all files that are copied to be shuffled. The sources share it equally."""


class Entry(NamedTuple):
    file: Sampled
    part: int | None
    """Its place among the source's parts; None once it is gone, and its units are empty."""
    units: Units
    record_units: Units | None = None
    """Its units in a stream of whole records, if those aren't pretraining's."""
    is_copied: bool = False
    """Its units are those of a `CopiedPart`."""

    def table(self, packed: bool) -> Table:
        units = self.units if packed or self.record_units is None else self.record_units
        return np.array([[0, -1, units]]) if isinstance(units, int) else unpack_table(units, 3)


@dataclass(frozen=True)
class FileSet:
    """Files that are shuffled together: a source as it was at first, or those that joined it at one time."""

    source: int | None
    """The source's index; None if it has nothing to train on. It keeps its place, as it may return."""
    settings: dict[str, Any]
    entries: list[Entry]
    source_count: int
    worth: int
    """The progress that `repeat` passes make."""
    repeat: int
    joined: float = 0.0
    """How many passes over the other data were behind the run by then."""

    def units(self, packed: bool) -> Table:
        """Rows of part, start, stop and size. A part or a stop of -1 is none."""
        tables = [entry.table(packed) for entry in self.entries]
        parts = [-1 if entry.part is None else entry.part for entry in self.entries]
        return np.column_stack([np.repeat(parts, list(map(len, tables))), np.concatenate(tables)])


@dataclass(frozen=True)
class Catalog:
    order: int
    file_sets: list[FileSet]
    """A lane's position has a cursor for each."""
    is_revised: bool = False
    """The data has changed under the run, so the share consumed is an estimate."""
    paths: list[str] = field(default_factory=list)
    first_seq_len: int | None = None
    """The length for which files are cut and windows are filled, if `data.seq_len` has changed since."""
    later_seq_lens: list[tuple[int, dict[str, list[int]]]] = field(default_factory=list)
    """Each later length, and by `FILE_SET TEAM` the last window that had been dealt before it."""

    def describes(self, data: DataConfig) -> bool:
        return self.paths == paths_of(data)

    def as_json(self) -> dict[str, Any]:
        return vars(self) | {"file_sets": [vars(each) for each in self.file_sets]}

    @staticmethod
    def from_json(stored: dict[str, Any]) -> "Catalog":
        def file_set(fields: dict[str, Any]) -> FileSet:
            entries = [Entry(Sampled(*file), *rest) for file, *rest in fields["entries"]]
            return replace(FileSet(**fields), entries=entries)

        return replace(Catalog(**stored), file_sets=list(map(file_set, stored["file_sets"])))


def paths_of(data: DataConfig) -> list[str]:
    """The sources' paths as digests, since a URL may carry a secret."""
    return [layout.keyed_number(source.path).to_bytes(8).hex() for source in listed(data.train)]


def worths_of(sizes: Iterable[int]) -> list[int]:
    """Shares of an epoch that add up exactly."""
    bounds = [0, *accumulate(sizes)]
    return [b * EPOCH // bounds[-1] - a * EPOCH // bounds[-1] for a, b in pairwise(bounds)]


class Cataloguer:
    """Enters the files of the present data."""

    def __init__(self, data: DataConfig, sources: list[Source], order: int, samples: bool = True) -> None:
        """`sources` are opened for packing. Without `samples`, the result serves only this launch."""
        self.data, self.sources, self.order, self._samples = data, sources, order, samples
        cut_otherwise = any(isinstance(p, WholeText | TokenFile) for each in sources for p in each.parts)
        self._as_records = open_sources(data, packed=False) if cut_otherwise else sources

    def catalog(self) -> Catalog:
        file_sets = [self.file_set(index) for index in range(len(self.sources))]
        if not any(each.entries for each in file_sets):
            raise UserError(
                "every file of data.train is in data.eval, and evaluation data isn't trained on. Give "
                "data.eval other files, use data.held_out, or set data.train_on_eval: true"
            )
        worths = worths_of(sum(max(1, e.file.size) for e in each.entries) * each.repeat for each in file_sets)
        file_sets = [replace(each, worth=worth) for each, worth in zip(file_sets, worths, strict=True)]
        return Catalog(self.order, file_sets, paths=paths_of(self.data))

    def refreshed(self, catalog: Catalog) -> Catalog:
        """A catalog of these same files, with their present paths, hashes and versions."""
        files = [sampled_parts(source) for source in self.sources]

        def fresh(file_set: FileSet) -> FileSet:
            if (index := file_set.source) is None:
                return file_set
            entries = [
                e if e.part is None else e._replace(file=files[index][e.part]) for e in file_set.entries
            ]
            return replace(file_set, entries=entries)

        return replace(catalog, file_sets=list(map(fresh, catalog.file_sets)), paths=paths_of(self.data))

    def file_set(self, index: int, parts: list[int] | None = None) -> FileSet:
        source, count = self.sources[index], len(self.sources)
        files = sampled_parts(source, self._samples)
        if parts is None:
            parts = [part for part in range(len(files)) if self.order < 3 or part not in source.evaluated]
        unit_bytes = self.unit_bytes([files[part].size for part in parts], count)
        entries = [self.entry(index, part, files[part], unit_bytes) for part in parts]
        if self.data.shuffle and self.order >= 3 and entries:
            entries = self._without_large_units(index, entries)
        return FileSet(
            index if entries else None, self.settings(index), entries, count, EPOCH, source.config.repeat
        )

    def settings(self, index: int) -> dict[str, Any]:
        return source_settings(self.sources[index], self.data)

    def unit_bytes(self, sizes: list[int], source_count: int) -> int | None:
        return layout.unit_bytes(sizes, source_count, self.order) if self.data.shuffle else None

    def entry(self, index: int, part: int, file: Sampled, unit_bytes: int | None) -> Entry:
        packed, whole = (sources[index].parts[part] for sources in (self.sources, self._as_records))
        units = _units(packed, unit_bytes)
        other = _units(whole, unit_bytes) if isinstance(whole, WholeText | TokenFile) else units
        return Entry(file, part, units, None if other == units else other)

    def _without_large_units(self, index: int, entries: list[Entry]) -> list[Entry]:
        """A unit is read in order. One that outlasts a window is cut up, unless many such are mixed."""
        budget = layout.window_budget(len(self.sources), self.order)
        room = MOST_COPIED_BYTES // len(self.sources)
        tables = [entry.table(packed=True) for entry in entries]
        sizes = np.concatenate(tables)[:, 2]
        least = sizes.sum() / layout.MOST_FILES_TO_CUT
        if np.count_nonzero(sizes > least) >= _LEAST_UNITS_TO_MIX:
            least = sizes.sum() / _LEAST_UNITS_TO_MIX
        found = []
        for entry, table in zip(entries, tables, strict=True):
            part, size = self.sources[index].parts[entry.part or 0], int(table[:, 2].max())
            if size > least and _outlasts(part, size, budget):
                if part.seekable and len(table) == 1 and len(part.spans(layout.UNIT_BYTES)) > 1:
                    unit_bytes = self.unit_bytes([part.size], len(self.sources)) or layout.UNIT_BYTES
                    entry = self.entry(index, entry.part or 0, entry.file, unit_bytes)
                elif (room := room - part.size) >= 0:
                    units = _packed(copied_spans(part.size, layout.copy_units(part.size)))
                    entry = Entry(entry.file, entry.part, units, is_copied=True)
                else:
                    logger.warning(
                        "%s can only be read in order and is too large to copy, so it is shuffled %d MB at "
                        "a time. If it is sorted, split it into 32 files or store it as plain JSON lines.",
                        *(part.name, budget >> 20),
                    )
            found.append(entry)
        return found


def _outlasts(part: Part, unit_size: int, budget: int) -> bool:
    """Whether a unit of this stored size holds more than a window.

    The file is read that far to see, since an archive expands and short records take more than their size.
    """
    if unit_size > budget or (part.seekable and unit_size < budget // 8):
        return unit_size > budget
    sizes = accumulate(item.size + ITEM_OVERHEAD_BYTES for item in all_items(part))
    return any(size * unit_size > budget * part.size for size in sizes)


def _units(part: Part, unit_bytes: int | None) -> Units:
    spans = [] if unit_bytes is None else part.spans(unit_bytes)
    return part.size if not spans or spans == [(0, None, part.size)] else _packed(spans)


def _packed(spans: list[Extent]) -> str:
    return pack_table([(start, -1 if stop is None else stop, size) for start, stop, size in spans])
