"""`hf://` datasets. `datasets` resolves the name; the order of the records is ours."""

import dataclasses
import functools
import itertools
import logging
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from megatrain.config.data import SourceConfig
from megatrain.data.formats.choice import format_by_name
from megatrain.data.formats.part import Extent, Item, Reading, value_size
from megatrain.data.formats.tables import Table
from megatrain.data.sources.listing import choose_split, list_remote
from megatrain.data.sources.sharing import Listing
from megatrain.errors import UserError
from megatrain.io.storage import File, describe, is_busy, retried, shown_path, with_retries

_BUILDERS_WE_READ = ("parquet", "arrow", "json", "csv", "text")
_SETTINGS_OF_ANY_BUILDER = ("name", "version", "data_dir", "data_files", "description", "features")

_log = logging.getLogger(__name__)


def dataset_name(path: str) -> str | None:
    """The dataset that a path names; None for anything else, such as files inside a repository."""
    if not path.startswith("hf://"):
        return None
    name = path.removeprefix("hf://")
    if os.path.isdir(name):
        return name
    name = name.removeprefix("datasets/").rstrip("/")
    return name if name.count("/") <= 1 and "*" not in name else None


class DatasetShard(Table):
    """A shard that only `datasets` can read. Its cursor is the number of rows before."""

    seekable = False

    def __init__(self, dataset: Any, index: int, name: str, rows: int | None, size: int, local: bool) -> None:
        self._dataset, self._index, self._rows = dataset, index, rows
        self._retries = 0 if local else None
        self.name = f"{name} shard {index}" if local else f"hf://datasets/{name}/shard {index}"
        self.size = size

    def spans(self, span_bytes: int) -> list[Extent]:
        return [Extent(0, None, self.size)]

    def read(self, span: Extent, at: int, line: int) -> Reading:
        return Reading(self._items(at), lambda row: row / self._rows if self._rows else row / (row + 1e5))

    def _items(self, row: int) -> Iterator[Item]:
        while True:
            items = with_retries(functools.partial(self._open_at, row), self.name, self._retries)
            try:
                for item in items:
                    row = item.at + 1
                    yield item
                return
            except Exception as error:  # one that lasts is raised when the shard is opened again
                _log.warning("reading %s failed (%s); opening it again", self.name, describe(error))

    def _open_at(self, first: int) -> Iterator[Item]:
        """The first item is read at once."""
        rows = itertools.islice(
            enumerate(self._dataset.shard(self._dataset.num_shards, self._index)), first, None
        )
        items = (Item(self, row, row + 1, record, value_size(record)) for row, record in rows)
        return itertools.chain(list(itertools.islice(items, 1)), items)


def open_dataset(name: str, source: SourceConfig, evaluation: bool) -> Listing:
    name, _, revision = (name, "", "") if os.path.isdir(name) else name.partition("@")
    resolve = _resolve if os.path.isdir(name) else _resolve_once
    try:
        asked = (name, source.config, source.split, source.revision or revision or None, evaluation)
        return retried(
            lambda: resolve(*asked),
            shown_path(source.path),
            lambda error: is_busy(error) and not isinstance(error, UserError),
        )
    except UserError:
        raise
    except Exception as error:  # datasets raises a dozen unrelated types
        raise UserError(
            f"can't open {shown_path(source.path)}: {describe(error)}. Check its name, config and revision."
        ) from error


def _resolve(
    name: str, config: str | None, split: str | None, revision: str | None, evaluation: bool
) -> Listing:
    import datasets

    builder = datasets.load_dataset_builder(name, config, revision=revision)
    by_split = {str(key): list(urls) for key, urls in builder.config.data_files.items()}
    split = choose_split(by_split, split, evaluation, f"hf://{name}")
    with ThreadPoolExecutor(16) as pool:
        files = list(pool.map(_file, by_split[split]))
    if _is_plain(builder) and all(format_by_name(file.label) for file in files):
        return Listing(files, by_line=builder.name == "text")
    dataset = builder.as_streaming_dataset(split)
    if dataset.features:
        dataset = dataset.decode(False)  # images and audio stay bytes, as they do in Parquet
    known = (builder.info.splits or {}).get(split)
    rows = known.num_examples // dataset.num_shards if known else None
    size = sum(file.size for file in files) // dataset.num_shards
    local = all(file.remote is None for file in files)
    shards = [
        DatasetShard(dataset, i, shown_path(name), rows, size, local) for i in range(dataset.num_shards)
    ]
    return Listing(files, shards)


# A branch may move during a run, and each evaluation opens its sets anew.
_resolve_once = functools.cache(_resolve)


def _file(url: str) -> File:
    if "://" in url:
        return list_remote(url)[0][0]
    return File(url, os.path.getsize(url), os.path.basename(url))


def _is_plain(builder: Any) -> bool:
    """Whether the files mean what they would by themselves. Our own readers can then seek in them."""
    defaults = type(builder.config)()
    return builder.name in _BUILDERS_WE_READ and all(
        getattr(builder.config, field.name) == getattr(defaults, field.name)
        for field in dataclasses.fields(defaults)
        if field.name not in _SETTINGS_OF_ANY_BUILDER
    )
