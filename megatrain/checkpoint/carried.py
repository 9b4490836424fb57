"""What a checkpoint carries of its source beside the weights, so that an export needs nothing else."""

import json
import logging
from bisect import bisect
from collections.abc import Collection, Iterator
from fnmatch import fnmatch
from functools import partial
from itertools import accumulate
from pathlib import Path

from megatrain.checkpoint.manifest import GROWN_FROM
from megatrain.checkpoint.reader import Checkpoint
from megatrain.errors import listed
from megatrain.io.owned import is_run_folder
from megatrain.models.hf.file_layout import FileLayout
from megatrain.models.hf.internals import LazyTensors

logger = logging.getLogger(__name__)

SOURCE_TABLE = "source_keys.json"
SOURCE_PREFIX = "source/"
Table = dict[str, list[int] | None]
"""The keys of a source's weight files. A key has its shape if loading may have transposed it."""

WEIGHT_FILES = (
    *(f"{stem}{rest}" for stem in ("model", "adapter_model") for rest in (".safetensors*", "-*-of-*")),
    *(
        "pytorch_model*",
        "consolidated*",
        "model.bin",
        "model.pt",
        "model.ckpt*",
        "adapter_model.*",
        "*.index.json",
    ),
    *(f"*.{kind}" for kind in ("gguf", "h5", "msgpack", "onnx*", "ot", "tflite", "mlmodel", "nemo", "pth")),
)
"""Copies of the weights, in any format. They would be out of date in a result."""
VOCABULARY_FILES = (
    "vocab.*",
    "merges.txt",
    "*.model",
    "*.model.v*",
    "*.tiktoken",
    "tekken.json",
    "tokenizer.*",
)
TOKEN_FILES = ("special_tokens_map.json", "added_tokens.json")
_ABOUT_THE_WEIGHTS = (
    *("adapter_config.json", "trained_config.json", "*quant*config.json", SOURCE_TABLE, "copied_from.txt"),
    *("optimizer.*", "scheduler.pt", "scaler.pt", "training_args.bin", "trainer_state.json", GROWN_FROM),
)
_MOST_FILE_BYTES = 2 * 10**9


def table_of(source: FileLayout) -> Table:
    converted = {route.keys[0] for route in source.routes if route.converter and len(route.keys) == 1}
    shapes = {key: list(source.stored[key]().shape) for key in converted}
    return {key: shapes[key] if len(shapes.get(key, ())) > 1 else None for key in source.stored}


def table_file(table: Table) -> dict[str, bytes]:
    return {SOURCE_TABLE: json.dumps(table).encode()} if table else {}


def carried_in(checkpoint: Checkpoint) -> LazyTensors:
    keys = [key for key in checkpoint.shapes if key.startswith(SOURCE_PREFIX)]
    return {key.removeprefix(SOURCE_PREFIX): partial(checkpoint.read, key) for key in keys}


def other_files(folder: Path, weight_files: Collection[Path]) -> dict[str, bytes]:
    """A model folder's files by relative path, without its weights and its hidden files."""
    weights = {folder / path.name for path in weight_files}
    paths = sorted(set(_files_in(folder)) - weights, key=lambda path: (path.stat().st_size, path))
    count = bisect(list(accumulate(path.stat().st_size for path in paths)), _MOST_FILE_BYTES)
    if too_large := [str(path) for path in paths[count:]]:
        logger.warning("Too large to keep in every checkpoint; copy to the result: %s", listed(too_large))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in sorted(paths[:count])}


def _files_in(folder: Path) -> Iterator[Path]:
    for path in folder.iterdir():
        if path.name.startswith(".") or _is_any(path.name, (*WEIGHT_FILES, *_ABOUT_THE_WEIGHTS)):
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and not path.is_symlink() and not _is_another_model(path):
            yield from _files_in(path)


def without(files: dict[str, bytes], patterns: Collection[str]) -> dict[str, bytes]:
    return {name: data for name, data in files.items() if not _is_any(name, patterns)}


def _is_another_model(folder: Path) -> bool:
    names = [path.name for path in folder.iterdir()]
    return (
        folder.name == "__pycache__" or is_run_folder(names) or any(_is_any(n, WEIGHT_FILES) for n in names)
    )


def _is_any(name: str, patterns: Collection[str]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)
