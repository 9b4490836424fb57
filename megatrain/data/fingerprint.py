"""What decides the stream, in a form that can be stored and compared."""

import hashlib
from typing import NamedTuple

from pydantic import JsonValue

from megatrain.config.data import DataConfig, EvalData
from megatrain.data.records.preparation import Preparer
from megatrain.data.records.transform import transform_digest
from megatrain.data.sources.source import Source, open_sources
from megatrain.errors import UserError, one_line
from megatrain.io.storage import File

_STREAM_SETTINGS = ("seq_len", "shuffle", "isolate_documents", "lanes", "held_out")
_SAMPLED_BYTES = 8 << 20
_LEAST_SAMPLED_BYTES = 3 << 10
_MOST_NAMED_FILES = 256
_MOST_SAMPLED_REMOTE_FILES = 8


class Sampled(NamedTuple):
    """What is known of a file's content."""

    label: str
    size: int
    sample: str | None = None
    sampled_bytes: int = 0

    def starts(self, file: File) -> bool:
        """Whether the file begins with this content."""
        return file.size >= self.size and (
            self.sample is None or self.sample == _sample(file, self.size, self.sampled_bytes)
        )


def fingerprint(data: DataConfig, sources: list[Source] | None = None) -> dict[str, JsonValue]:
    """All that decides the stream but the seed and tokenizer. Raises `UserError` for an unusable source."""
    found: dict[str, JsonValue] = {f"data.{key}": getattr(data, key) for key in _STREAM_SETTINGS}
    sources = sources or open_sources(data, packed=True)
    _check(sources, data)
    for number, source in enumerate(sources, 1):
        prefix = f"source {number} " if len(sources) > 1 else ""
        described = source_settings(source, data) | describe_files(source)
        found |= {prefix + key: value for key, value in described.items()}
    return found


def _check(sources: list[Source], data: DataConfig) -> None:
    preparers = [Preparer(source, data, encoder=None) for source in sources]  # loads templates and transforms
    if isinstance(data, EvalData) and data.held_out and not any(each.has_record() for each in preparers):
        raise UserError(f"data.held_out ({data.held_out}) holds out no readable record; raise it")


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
    return [
        Sampled(file.label, file.size, _sample(file, file.size, budget), budget)
        if samples and (file.remote is None or index % stride == 0)
        else Sampled(file.label, file.size)
        for index, file in enumerate(files)
    ]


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


def _sample(file: File, size: int, budget: int) -> str:
    """Of its first `size` bytes."""
    if (size, budget) not in file.samples:
        length = size if size <= budget else budget // 3
        starts = (0,) if size <= budget else (0, (size - length) // 2, size - length)
        file.samples[size, budget] = _digest(b"".join(file.read(start, length) for start in starts))
    return file.samples[size, budget]


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
