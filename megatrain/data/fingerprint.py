"""What decides the stream, in a form that can be stored and compared."""

import functools
import hashlib
import os
import re
from typing import NamedTuple

import xxhash
from pydantic import JsonValue

from megatrain.config.data import DataConfig, SourceConfig
from megatrain.data.records.shaping import Shaper
from megatrain.data.records.transform import transform_digest
from megatrain.data.sources.source import Source, open_sources
from megatrain.errors import one_line
from megatrain.io.storage import File

_STREAM_SETTINGS = ("seq_len", "shuffle", "isolate_documents", "lanes", "held_out")
_SAMPLED_BYTES = 8 << 20
_LEAST_SAMPLED_BYTES = 3 << 10
_MOST_NAMED_FILES = 256
_MOST_HASHED_FILE_BYTES = 2 << 30
_MOST_HASHED_BYTES = 32 << 30
"""Local files are hashed whole until the data has reached this size."""
CONTENTS = "contents of the larger files"
EVALUATED = "files that data.eval has"
_MOST_SAMPLED_REMOTE_FILES = 8


class Sampled(NamedTuple):
    """What is known of a file's content."""

    label: str
    size: int
    sample: str | None = None
    sampled_bytes: int = 0
    digest: str | None = None
    """A hash of the whole, where the sample isn't one."""
    version: str | None = None
    """The time of the last write, or a remote file's ETag, where neither hash covers the whole."""

    def starts(self, file: File) -> bool:
        """Whether the file begins with this content."""
        return (
            file.size >= self.size
            and (self.sample is None or self.sample == sample_of(file, self.size, self.sampled_bytes))
            and (self.digest is None or file.remote is not None or self.digest == _hash(file, self.size))
        )


def fingerprint(data: DataConfig, sources: list[Source] | None = None) -> dict[str, JsonValue]:
    """All that decides the stream but the seed and tokenizer. Raises `UserError` for an unusable source."""
    found: dict[str, JsonValue] = {f"data.{key}": getattr(data, key) for key in _STREAM_SETTINGS}
    sources = sources or open_sources(data, packed=True)
    for number, source in enumerate(sources, 1):
        Shaper(source.config)  # It refuses a wrong template.
        prefix = f"source {number} " if len(sources) > 1 else ""
        described = source_settings(source, data) | describe_files(source)
        found |= {prefix + key: value for key, value in described.items()}
    if digests := [file.digest for source in sources for file in sampled_files(source) if file.digest]:
        found[CONTENTS] = _digest(repr(digests).encode())
    if evaluated := [source.files[part].label for source in sources for part in sorted(source.evaluated)]:
        found[EVALUATED] = evaluated  # type: ignore[assignment]
    return found


def is_source_key(key: str) -> bool:
    """Whether a catalog covers this key of a fingerprint."""
    name = re.sub(r"^source \d+ ", "", key)
    return (
        name.startswith("file ")
        or name in ("files", "order of the files", "strict_transform", CONTENTS, EVALUATED)
        or name.partition(".")[0] in SourceConfig.model_fields
    )


def source_settings(source: Source, data: DataConfig) -> dict[str, JsonValue]:
    settings = source.config.model_dump(mode="json", exclude={"path", "name"}, exclude_defaults=True)
    if source.config.transform:
        settings["transform"] = transform_digest(source.config.transform)
        settings["strict_transform"] = data.strict_transform
    return {key: value for key, value in settings.items() if value != {}}


def sampled_bytes(file_count: int) -> int:
    return max(_LEAST_SAMPLED_BYTES, _SAMPLED_BYTES // file_count)


def sampled_files(source: Source, samples: bool = True) -> list[Sampled]:
    files, budget = source.files, sampled_bytes(len(source.files))
    stride = -(-len(files) // _MOST_SAMPLED_REMOTE_FILES)
    found, reached = [], source.bytes_before
    for index, file in enumerate(files):
        known, reached = Sampled(file.label, file.size), reached + file.size
        if samples and (file.remote is None or index % stride == 0):
            known = known._replace(sample=sample_of(file, file.size, budget), sampled_bytes=budget)
        if samples and file.size > known.sampled_bytes:
            if file.remote is None and file.size <= _MOST_HASHED_FILE_BYTES and reached <= _MOST_HASHED_BYTES:
                known = known._replace(digest=_hash(file, file.size))
            else:
                known = known._replace(version=file.version)
        found.append(known)
    return found


def sampled_parts(source: Source, samples: bool = True) -> list[Sampled]:
    """A shard that `datasets` reads may come from any of the files."""
    files = sampled_files(source, samples)
    if source.has_own_readers:
        return files
    listing = _digest(repr([file[:3] for file in files]).encode())
    return [Sampled(f"shard {index} of {listing}", part.size) for index, part in enumerate(source.parts)]


def describe_files(source: Source) -> dict[str, JsonValue]:
    files = sampled_files(source)
    described: dict[str, JsonValue] = {}
    for index, file in enumerate(files):
        key = f"file {one_line(file.label)}"
        sample = f", sample {file.sample}" if file.sample else ""
        described[f"{key} #{index + 1}" if key in described else key] = f"{file.size} bytes{sample}"
    if len(files) > _MOST_NAMED_FILES:
        return {
            "files": f"{len(files)} files, {source.size} bytes, digest {_digest(repr(described).encode())}"
        }
    if list(described) != sorted(described):
        described["order of the files"] = _digest(repr(list(described)).encode())
    return described


def _hash(file: File, size: int) -> str:
    """A hash of a local file's first `size` bytes."""
    status = os.stat(file.path)
    return _hash_once(file.path, size, status.st_ino, status.st_ctime_ns)


@functools.lru_cache(1 << 20)
def _hash_once(path: str, size: int, inode: int, changed_ns: int) -> str:
    digest, file = xxhash.xxh3_64(), File(path, size, "")
    for start in range(0, size, 1 << 20):
        digest.update(file.read(start, 1 << 20))
    return digest.hexdigest()


def sample_of(file: File, size: int, budget: int) -> str:
    """A hash of the start, the middle and the end of a file's first `size` bytes."""
    if (size, budget) not in file.samples:
        length = size if size <= budget else budget // 3
        starts = (0,) if size <= budget else (0, (size - length) // 2, size - length)
        file.samples[size, budget] = _digest(b"".join(file.read(start, length) for start in starts))
    return file.samples[size, budget]


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
