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
from megatrain.data.formats.part import Part
from megatrain.data.formats.text_file import WholeText
from megatrain.data.formats.token_file import TokenFile
from megatrain.data.sources.source import Source, open_sources
from megatrain.data.stream import layout
from megatrain.io.integer_table import Table, pack_table, unpack_table

logger = logging.getLogger(__name__)

Units = int | str
"""The size of a file that is one unit, or a packed table of each unit's start, stop and size."""
_LEAST_UNITS_TO_MIX = 4


class Entry(NamedTuple):
    file: Sampled
    part: int | None
    """Its place among the source's parts; None once it is gone, and its units are empty."""
    units: Units
    record_units: Units | None = None
    """Where a stream of whole records cuts it otherwise than pretraining does."""

    def table(self, packed: bool) -> Table:
        units = self.units if packed or self.record_units is None else self.record_units
        return np.array([[0, -1, units]]) if isinstance(units, int) else unpack_table(units, 3)


@dataclass(frozen=True)
class FileSet:
    """Files that are shuffled together: a source as it was at first, or those that joined it at one time."""

    source: int | None
    """None once the source is gone. Its place is kept, in case it comes back."""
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

    def describes(self, data: DataConfig) -> bool:
        return self.paths == paths_of(data)

    def serving(self, data: DataConfig) -> "Catalog":
        """For the same files, wherever they are now."""
        return replace(self, paths=paths_of(data))

    def as_json(self) -> dict[str, Any]:
        return vars(self) | {"file_sets": [vars(each) for each in self.file_sets]}

    @staticmethod
    def from_json(stored: dict[str, Any]) -> "Catalog":
        def file_set(fields: dict[str, Any]) -> FileSet:
            entries = [Entry(Sampled(*file), *rest) for file, *rest in fields["entries"]]
            return replace(FileSet(**fields), entries=entries)

        return replace(Catalog(**stored), file_sets=list(map(file_set, stored["file_sets"])))


def paths_of(data: DataConfig) -> list[str]:
    """As digests, since a URL may carry a secret."""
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
        worths = worths_of(source.size * source.config.repeat for source in self.sources)
        file_sets = [replace(self.file_set(index), worth=worth) for index, worth in enumerate(worths)]
        return Catalog(self.order, file_sets, paths=paths_of(self.data))

    def file_set(self, index: int, parts: list[int] | None = None) -> FileSet:
        source, count = self.sources[index], len(self.sources)
        files = sampled_parts(source, self._samples)
        parts = list(range(len(files))) if parts is None else parts
        unit_bytes = self.unit_bytes([files[part].size for part in parts], count)
        entries = [self.entry(index, part, files[part], unit_bytes) for part in parts]
        return FileSet(index, self.settings(index), entries, count, EPOCH, source.config.repeat)

    def settings(self, index: int) -> dict[str, Any]:
        return source_settings(self.sources[index], self.data)

    def unit_bytes(self, sizes: list[int], source_count: int) -> int | None:
        return layout.unit_bytes(sizes, source_count, self.order) if self.data.shuffle else None

    def entry(self, index: int, part: int, file: Sampled, unit_bytes: int | None) -> Entry:
        packed, whole = (sources[index].parts[part] for sources in (self.sources, self._as_records))
        units = _units(packed, unit_bytes)
        other = _units(whole, unit_bytes) if isinstance(whole, WholeText | TokenFile) else units
        return Entry(file, part, units, None if other == units else other)

    def warn_of_large_units(self, catalog: Catalog) -> None:
        for file_set in catalog.file_sets if self.data.shuffle else ():
            if file_set.source is None:
                continue
            units = file_set.units(packed=True)
            part, *_, size = units[units[:, 3].argmax()].tolist()
            if (
                part >= 0
                and size > 2 * layout.WINDOW_BYTES
                and _LEAST_UNITS_TO_MIX * size > units[:, 3].sum()
            ):
                logger.warning(
                    "%s (%d MB) can only be read in order, so its records are shuffled within %d MB at a "
                    "time. If it is sorted, the run trains topic by topic: split it into 32 files or "
                    "more, or store it as plain JSON lines.",
                    *(self.sources[file_set.source].parts[part].name, size >> 20, layout.WINDOW_BYTES >> 20),
                )


def _units(part: Part, unit_bytes: int | None) -> Units:
    spans = [] if unit_bytes is None else part.spans(unit_bytes)
    if not spans or spans == [(0, None, part.size)]:
        return part.size
    return pack_table([(start, -1 if stop is None else stop, size) for start, stop, size in spans])
