"""The configured sources, opened."""

import posixpath
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from megatrain.config.data import DataConfig, EvalData, SourceConfig, listed
from megatrain.data.formats.choice import READERS_OF_OPTION, open_part
from megatrain.data.formats.part import Extent, Item, Part
from megatrain.data.sources.hub import DatasetShard, dataset_name, open_dataset
from megatrain.data.sources.listing import list_files
from megatrain.data.sources.sharing import Listing, keep_listing, known_listing
from megatrain.errors import UserError, one_line
from megatrain.io.storage import File, shown_path

_MOST_SEPARATE_PATHS = 16


@dataclass(frozen=True)
class Source:
    name: str
    config: SourceConfig
    """With the `data` section's fields, template and transform filled in."""
    files: list[File]
    parts: list[Part]

    @property
    def size(self) -> int:
        return sum(max(1, part.size) for part in self.parts)

    @cached_property
    def has_own_readers(self) -> bool:
        """Each part is then the file in the same place."""
        return not any(isinstance(part, DatasetShard) for part in self.parts)

    def items(self) -> Iterator[Item]:
        """Everything, in the files' own order."""
        for part in self.parts:
            yield from part.read(Extent(0, None, part.size), 0, 1).items


def open_sources(data: DataConfig, packed: bool) -> list[Source]:
    """With `packed`, long text files and token arrays come in pieces sized for `seq_len`."""
    configs = [_with_defaults(config, data) for config in listed(data.train) if config.is_used]
    if not configs:
        raise UserError("data.train is not set; give it a file, glob, folder, URL or hf:// dataset")
    seq_len = data.seq_len if packed else None
    sources = [
        _open(name, config, seq_len, isinstance(data, EvalData) and not data.held_out)
        for name, config in zip(_names(configs), configs, strict=True)
    ]
    # A glob that the shell expanded is one source, and must not cost a shuffle window per file.
    if len(sources) > _MOST_SEPARATE_PATHS and _differ_only_in_path(configs):
        files = [file for source in sources for file in source.files]
        return [Source("train", configs[0], files, [part for source in sources for part in source.parts])]
    return sources


def _differ_only_in_path(configs: list[SourceConfig]) -> bool:
    first = configs[0].model_copy(update={"weight": None})
    return all(config.model_copy(update={"path": first.path}) == first for config in configs)


def _with_defaults(config: SourceConfig, data: DataConfig) -> SourceConfig:
    unset = [key for key in ("fields", "template", "transform") if getattr(config, key) is None]
    return config.model_copy(update={key: getattr(data, key) for key in unset})


def _names(configs: list[SourceConfig]) -> list[str]:
    names: dict[str, None] = {}
    for number, config in enumerate(configs, 1):
        named_parts = [part for part in shown_path(config.path).split("/") if part and "*" not in part]
        name = one_line(config.name or posixpath.join(*named_parts[-1:] or ["source"]))
        names[f"{name}#{number}" if name in names else name] = None
    return list(names)


def _open(name: str, config: SourceConfig, seq_len: int | None, evaluation: bool) -> Source:
    key = repr((config.model_dump(include={"path", "config", "split", "revision", "format"}), evaluation))
    if known := known_listing(key):
        listing = known
    elif (dataset := dataset_name(config.path)) is not None:
        listing = open_dataset(dataset, config, evaluation)
    elif config.config is not None or config.revision is not None:
        raise UserError(f"{shown_path(config.path)}: config and revision are for hf://NAME datasets only")
    else:
        listing = Listing(list_files(config, evaluation))
    keep_listing(key, listing)
    files, by_line = listing.files, listing.by_line
    reading = config.model_copy(update={"separator": "\n"}) if by_line and not config.separator else config
    parts = list(listing.shards) or [open_part(file, reading, seq_len, len(files) == 1) for file in files]
    _refuse_idle_options(config, parts)
    source = Source(name, config, files, parts)
    if not known and next(source.items(), None) is None:
        raise UserError(f"the source {shown_path(config.path)} has no row; remove it or check the path")
    return source


def _refuse_idle_options(config: SourceConfig, parts: list[Part]) -> None:
    for option, readers in READERS_OF_OPTION.items():
        if getattr(config, option) is not None and not any(isinstance(part, readers) for part in parts):
            raise UserError(f"{shown_path(config.path)}: {option} has no meaning for its format; remove it")
