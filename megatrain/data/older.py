"""What only runs under earlier data orders need, so that they go on with exactly their next batch.

Order 1 dealt whole records, in teams of equal size, and its checkpoints have no catalog. Orders 1 and 2
passed over more of a folder's files, held records out by all their fields, and used `gzip.open`.
"""

import bz2
import gzip
import hashlib
import json
import lzma
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from megatrain.data.batch import Record
from megatrain.data.catalog import Catalog, Cataloguer, Entry, FileSet, worths_of
from megatrain.data.fingerprint import (
    CONTENTS,
    EVALUATED,
    Sampled,
    describe_files,
    is_source_key,
    sampled_bytes,
    sampled_parts,
)
from megatrain.data.formats.choice import is_compressed
from megatrain.data.formats.decoding import TextFile, decompressed
from megatrain.data.sources.source import Source
from megatrain.data.stream.layout import LARGE_UNITS_OPEN, Layout, keyed_number, permutation
from megatrain.data.stream.teams import Dealt, Team
from megatrain.data.stream.windows import Window

UNITS_PER_TEAM = 32
_MOST_TEAMS = 32
_SOURCE_KEY = re.compile(r"(?:source (\d+) )?(.*)", re.DOTALL)
_NOT_LISTED = re.compile(r"(^|/)(_|state\.json$)", re.IGNORECASE)
_OPENERS: dict[str, Any] = {"gzip": gzip.open, "bz2": bz2.open, "xz": lzma.open}


def parts_not_listed_then(source: Source, order: int) -> set[int]:
    return {part for part, file in enumerate(source.files) if order < 3 and _NOT_LISTED.search(file.label)}


def is_guessed_then(setting: str, value: Any, order: int) -> bool:
    """Whether the setting only names what was guessed, so that a stopped run may be given it."""
    return order < 3 and setting == "encoding" and value.startswith("utf-16")


def held_out_place(record: Record) -> float:
    """A number from 0 to 1. The record, before its transform, is held out if that is under the share."""
    text = record.get("text")
    if not isinstance(text, str) or not text:
        text = json.dumps(
            record, sort_keys=True, default=lambda v: v.tolist() if hasattr(v, "tolist") else repr(v)
        )
    return (
        int.from_bytes(hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=6).digest()) / 2**48
    )


def read_archives_as_then(source: Source) -> None:
    """A file's turns in a mix followed how far `gzip.open` had read ahead."""

    def blocks(compression: str, stored: IO[bytes]) -> Iterator[bytes]:
        if compression not in _OPENERS:
            return decompressed(compression, stored)
        stream = _OPENERS[compression](stored)
        return iter(lambda: stream.read(64 << 10), b"")

    for part in source.parts:
        if isinstance(part, TextFile):
            part.text.decompress = blocks


class FirstLayout(Layout):
    def _team_count(self) -> int:
        most = min(_MOST_TEAMS, self.size // (UNITS_PER_TEAM * int(self.sizes.max())))
        return max(count for count in range(1, max(1, most) + 1) if self.lanes % count == 0)

    def _units_in_a_group(self, fitting: int, source_count: int) -> int:
        return max(1, max(LARGE_UNITS_OPEN, fitting) // self.teams)

    def _start_of(self, team: int, before: NDArray[np.int64]) -> int:
        return int(before[np.searchsorted(before, self._exact_start(team))])


class FirstTeam(Team):
    def _divide(self, window: Window, low: int, high: int) -> Iterator[Dealt]:
        """Every lane gets an equal range of the window, and which one turns."""
        address, items, key = window.address, window.items, self._layout.key
        if key:
            items = [
                items[i] for i in permutation(len(items), key, "items", self._team, *address[:3]).tolist()
            ]
        ends = np.cumsum([0] + [item.size + 1 for item in items]) / max(1, sum(i.size + 1 for i in items))
        marks = (low + (ends * (high - low)).astype(np.int64)).tolist() if items else [low, high]
        middles = (ends[:-1] + ends[1:]) / 2
        slots, firsts = np.unique((middles * self._lanes).astype(np.int64), return_index=True)
        bounds = [*firsts.tolist(), len(items)]
        turn = keyed_number(key, self._team, *address[:3]) if key else sum(address[:3])
        for index, slot in enumerate(slots.tolist() or [0]):
            first, end = bounds[index : index + 2] if items else (0, 1)
            yield (slot + turn) % self._lanes, items[first:end], marks[first : end + 1], ()


def catalog_of_order_1(fingerprint: Mapping[str, Any], now: Cataloguer) -> Catalog | None:
    """The catalog of a checkpoint that has none; None if its order rests on files that are gone."""
    described: dict[int, dict[str, Any]] = defaultdict(dict)
    for key, value in fingerprint.items():
        if is_source_key(key) and key not in (CONTENTS, EVALUATED) and (found := _SOURCE_KEY.fullmatch(key)):
            described[int(found[1] or 1) - 1][found[2]] = value
    file_sets = []
    for index, fields in sorted(described.items()):
        files = {key: value for key, value in fields.items() if re.match("file |files$|order of the", key)}
        entries = _earlier_entries(files, index, len(described), now)
        if entries is None:
            return None
        settings = {key: value for key, value in fields.items() if key not in files}
        file_sets.append(FileSet(index, settings, entries, len(described), 0, settings.get("repeat", 1)))
    worths = worths_of(
        sum(max(1, entry.file.size) for entry in each.entries) * each.repeat for each in file_sets
    )
    return Catalog(1, [replace(each, worth=worth) for each, worth in zip(file_sets, worths, strict=True)])


def _earlier_entries(
    described: dict[str, Any], index: int, count: int, now: Cataloguer
) -> list[Entry] | None:
    for each in sorted(range(len(now.sources)), key=lambda each: each != index):
        if describe_files(now.sources[each]) == described:
            files = sampled_parts(now.sources[each])
            unit_bytes = now.unit_bytes([file.size for file in files], count)
            return [now.entry(each, part, file, unit_bytes) for part, file in enumerate(files)]
    if "files" in described or index >= len(now.sources) or not now.sources[index].has_own_readers:
        return None
    named = {key.removeprefix("file "): text for key, text in described.items() if key.startswith("file ")}
    files = [
        Sampled(label, int(text.split()[0]), text.partition("sample ")[2] or None, sampled_bytes(len(named)))
        for label, text in named.items()
    ]
    unit_bytes, source = now.unit_bytes([file.size for file in files], count), now.sources[index]
    present = {(file.label, file.size): part for part, file in enumerate(source.files)}
    entries: list[Entry] = []
    for file in files:
        if unit_bytes is None or is_compressed(file.label):
            entries.append(Entry(file, len(entries), file.size))
        elif (part := present.get(file[:2])) is not None and file.starts(source.files[part]):
            entries.append(now.entry(index, part, file, unit_bytes))
        else:
            return None
    return entries
