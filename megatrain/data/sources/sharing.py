"""Remote sources are listed once in a run, by its first rank, which tells the others."""

import base64
import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from megatrain.data.formats.part import Part
from megatrain.io.hub_file import HubFile
from megatrain.io.storage import File, open_file_system


class Listing(NamedTuple):
    files: list[File]
    shards: Sequence[Part] = ()
    """Streams of `datasets`, which are read instead of the files."""
    by_line: bool = False
    """The files are text with a record on each line."""
    unread: Sequence[tuple[str, str]] = ()
    """The name of each file or folder that is passed over, and the reason."""


_listings: dict[str, Listing] | None = None


@contextmanager
def listing_once() -> Iterator[None]:
    global _listings
    _listings = {}
    try:
        yield
    finally:
        _listings = None


def known_listing(key: str) -> Listing | None:
    return (_listings or {}).get(key)


def keep_listing(key: str, listing: Listing) -> None:
    if _listings is not None and all(file.remote for file in listing.files):
        _listings[key] = listing


def listings_as_json() -> dict[str, Any]:
    def described(file: File) -> list[Any]:
        url = file.remote.url if isinstance(file.remote, HubFile) else None
        return [
            file.remote.unstrip_protocol(file.path),
            file.size,
            file.label,
            url,
            list(file.samples.items()),
        ]

    # A stream goes to the other ranks as `datasets` sends it to its own workers. It is never stored.
    return {
        key: [list(map(described, files)), base64.b64encode(pickle.dumps(shards)).decode(), by_line]
        for key, (files, shards, by_line, _) in (_listings or {}).items()
    }


def adopt_listings(stored: dict[str, Any]) -> None:
    def file(name: str, size: int, label: str, url: str | None, samples: list[Any]) -> File:
        system, path = (HubFile(url), name.removeprefix("hf://")) if url else open_file_system(name)
        return File(path, size, label, system, samples={tuple(key): digest for key, digest in samples})

    for key, (files, shards, by_line) in stored.items():
        if known_listing(key) is None:
            streams = pickle.loads(base64.b64decode(shards))
            keep_listing(key, Listing([file(*each) for each in files], streams, by_line))
