"""What decides the stream, in a form that can be stored and compared."""

import hashlib

from pydantic import JsonValue

from megatrain.config.data import DataConfig, EvalData
from megatrain.data.records.preparation import Preparer
from megatrain.data.records.transform import transform_digest
from megatrain.data.sources.source import Source, open_sources
from megatrain.data.stream.layout import ORDER_VERSION
from megatrain.errors import UserError, one_line
from megatrain.io.storage import File

_STREAM_SETTINGS = ("seq_len", "shuffle", "isolate_documents", "lanes", "held_out")
_SAMPLED_BYTES = 8 << 20
_LEAST_SAMPLED_BYTES = 3 << 10
_MOST_NAMED_FILES = 256
_MOST_SAMPLED_REMOTE_FILES = 8


def fingerprint(data: DataConfig) -> dict[str, JsonValue]:
    """All that decides the stream but the seed and tokenizer. Raises `UserError` for an unusable source."""
    found: dict[str, JsonValue] = {f"data.{key}": getattr(data, key) for key in _STREAM_SETTINGS}
    found["data order version"] = ORDER_VERSION
    sources = open_sources(data, packed=True)
    _check(sources, data)
    for number, source in enumerate(sources, 1):
        prefix = f"source {number} " if len(sources) > 1 else ""
        found |= {prefix + key: value for key, value in (_settings(source, data) | _files(source)).items()}
    return found


def _check(sources: list[Source], data: DataConfig) -> None:
    preparers = [Preparer(source, data, encoder=None) for source in sources]  # loads templates and transforms
    if isinstance(data, EvalData) and data.held_out and not any(each.has_record() for each in preparers):
        raise UserError(f"data.held_out ({data.held_out}) holds out no readable record; raise it")


def _settings(source: Source, data: DataConfig) -> dict[str, JsonValue]:
    settings = source.config.model_dump(mode="json", exclude={"path", "name"}, exclude_defaults=True)
    if source.config.transform:
        settings["transform"] = transform_digest(source.config.transform)
        settings["strict_transform"] = data.strict_transform
    return {key: value for key, value in settings.items() if value != {}}


def _files(source: Source) -> dict[str, JsonValue]:
    files = source.files
    budget = max(_LEAST_SAMPLED_BYTES, _SAMPLED_BYTES // len(files))
    stride = -(-len(files) // _MOST_SAMPLED_REMOTE_FILES)
    described: dict[str, JsonValue] = {}
    for index, file in enumerate(files):
        key = f"file {one_line(file.label)}"
        sample = f", sample {_sample(file, budget)}" if file.remote is None or index % stride == 0 else ""
        described[f"{key} #{index + 1}" if key in described else key] = f"{file.size} bytes{sample}"
    if len(files) > _MOST_NAMED_FILES:
        return {
            "files": f"{len(files)} files, {source.size} bytes, digest {_digest(repr(described).encode())}"
        }
    if list(described) != sorted(described):
        described["order of the files"] = _digest(repr(list(described)).encode())
    return described


def _sample(file: File, budget: int) -> str:
    if file.size <= budget:
        return _digest(file.read(0, file.size))
    length = budget // 3
    starts = (0, (file.size - length) // 2, file.size - length)
    return _digest(b"".join(file.read(start, length) for start in starts))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
