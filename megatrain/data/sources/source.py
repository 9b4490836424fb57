"""The configured sources, opened."""

import filecmp
import logging
import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from megatrain.config.data import DataConfig, EvalData, SourceConfig, listed
from megatrain.data.formats.choice import READERS_OF_OPTION, open_part
from megatrain.data.formats.part import Item, Part, all_items
from megatrain.data.formats.text_file import WholeText
from megatrain.data.sources.hub import DatasetShard, dataset_name, open_dataset
from megatrain.data.sources.listing import identity_of, list_files
from megatrain.data.sources.sharing import Listing, keep_listing, known_listing
from megatrain.errors import UserError, one_line
from megatrain.errors import listed as in_one_line
from megatrain.io.storage import File, shown_path

logger = logging.getLogger(__name__)

_MOST_SEPARATE_PATHS = 16
_MOST_NAMED_FILES = 100


@dataclass(frozen=True)
class Source:
    name: str
    config: SourceConfig
    """Its settings, with the `data` section's fields, template and transform filled in."""
    files: list[File]
    parts: list[Part]
    unread: Sequence[tuple[str, str]] = ()
    """The name of each file or folder that is passed over, and the reason."""
    evaluated: frozenset[int] = frozenset()
    """The parts that `data.eval` names too, which aren't trained on."""
    bytes_before: int = 0
    """The size of the sources before this one."""

    @cached_property
    def size(self) -> int:
        return sum(max(1, part.size) for part in self.parts)

    @cached_property
    def has_own_readers(self) -> bool:
        """Each part is then the file in the same place."""
        return not any(isinstance(part, DatasetShard) for part in self.parts)

    def items(self) -> Iterator[Item]:
        """The records to train on, in the files' own order."""
        for number, part in enumerate(self.parts):
            yield from () if number in self.evaluated else all_items(part)


def open_sources(data: DataConfig, packed: bool) -> list[Source]:
    """The training sources. If `packed`, long text files and token arrays are cut to suit `seq_len`."""
    configs = [_with_defaults(config, data) for config in listed(data.train) if config.is_used]
    if not configs:
        raise UserError("data.train is not set; give it a file, glob, folder, URL or hf:// dataset")
    seq_len = data.seq_len if packed else None
    is_evaluation = isinstance(data, EvalData) and not data.held_out
    apart = [] if is_evaluation or data.train_on_eval else _evaluation_files(data)
    evaluated = set(map(identity_of, apart))
    by_size: dict[int, list[str]] = defaultdict(list)
    for file in (file for file in apart if not file.remote):
        by_size[file.size].append(file.path)

    def is_evaluated(file: File, part: Part) -> bool:
        """A copy of a text file counts too, since it may be cut into other records than its original."""
        alike = by_size.get(file.size, ()) if isinstance(part, WholeText) and not file.remote else ()
        return identity_of(file) in evaluated or any(filecmp.cmp(file.path, o, shallow=False) for o in alike)

    sources = [
        _open(name, config, seq_len, is_evaluation, evaluated)
        for name, config in zip(source_names(configs), configs, strict=True)
    ]
    # A glob that the shell expanded is one source, and must not cost a shuffle window per file.
    if len(sources) > _MOST_SEPARATE_PATHS and _differ_only_in_path(configs):
        files = [file for source in sources for file in source.files]
        parts = [part for source in sources for part in source.parts]
        sources = [Source("train", configs[0], files, parts, [each for s in sources for each in s.unread])]
    found, size = [], 0
    for source in sources:
        files = source.files if evaluated and source.has_own_readers else []
        shared = frozenset(part for part, file in enumerate(files) if is_evaluated(file, source.parts[part]))
        found.append(replace(source, evaluated=shared, bytes_before=size))
        size += source.size
    return found


def name_unread_files(sources: Iterable[Source]) -> None:
    """Logs what the sources' folders and globs hold beside their data."""
    by_reason: dict[str, dict[str, None]] = defaultdict(dict)
    for source in sources:
        for name, reason in source.unread:
            by_reason[reason][name] = None
    for reason, names in by_reason.items():
        shown = list(names)
        if len(names) > _MOST_NAMED_FILES:
            kinds = Counter(f"{posixpath.dirname(n)}/*{posixpath.splitext(n)[1]}" for n in names)
            shown = [f"{pattern} ({count:,})" for pattern, count in kinds.most_common()]
        level = logging.WARNING if "format" in reason or "glob" in reason else logging.INFO
        logger.log(level, "Not read as data (%s): %s", reason, in_one_line(shown, _MOST_NAMED_FILES))


def _evaluation_files(data: DataConfig) -> list[File]:
    configs = [config for each in data.eval_by_name.values() for config in listed(each)]
    return [file for config in configs for file in _listing(config, True, set()).files]


def _differ_only_in_path(configs: list[SourceConfig]) -> bool:
    first = configs[0].model_copy(update={"weight": None})
    return all(config.model_copy(update={"path": first.path}) == first for config in configs)


def _with_defaults(config: SourceConfig, data: DataConfig) -> SourceConfig:
    unset = [key for key in ("fields", "template", "transform") if getattr(config, key) is None]
    return config.model_copy(update={key: getattr(data, key) for key in unset})


def source_names(configs: list[SourceConfig]) -> list[str]:
    names: dict[str, None] = {}
    for number, config in enumerate(configs, 1):
        named_parts = [part for part in shown_path(config.path).split("/") if part and "*" not in part]
        name = one_line(config.name or posixpath.join(*named_parts[-1:] or ["source"]))
        names[f"{name}#{number}" if name in names else name] = None
    return list(names)


def _listing(config: SourceConfig, evaluation: bool, evaluated: set[object]) -> Listing:
    key = repr((config.model_dump(include={"path", "config", "split", "revision", "format"}), evaluation))
    if listing := known_listing(key):
        return listing
    if (dataset := dataset_name(config.path)) is not None:
        listing = open_dataset(dataset, config, evaluation)
    elif config.config is not None or config.revision is not None:
        raise UserError(f"{shown_path(config.path)}: config and revision are for hf://NAME datasets only")
    else:
        listing = list_files(config, evaluation, evaluated)
    keep_listing(key, listing)
    return listing


def _open(
    name: str, config: SourceConfig, seq_len: int | None, evaluation: bool, evaluated: set[object]
) -> Source:
    files, shards, by_line, unread = _listing(config, evaluation, evaluated)
    reading = config.model_copy(update={"separator": "\n"}) if by_line and not config.separator else config
    parts = list(shards) or [open_part(file, reading, seq_len, len(files) == 1) for file in files]
    _refuse_idle_options(config, parts)
    return Source(name, config, files, parts, unread)


def require_records(sources: Iterable[Source]) -> None:
    """The sources must be opened for packing, or a long text file would be read whole."""
    for source in sources:
        if not any(next(all_items(part), None) for part in source.parts):
            path = shown_path(source.config.path)
            raise UserError(f"the source {path} has no row; remove it or check the path")


def _refuse_idle_options(config: SourceConfig, parts: list[Part]) -> None:
    for option, readers in READERS_OF_OPTION.items():
        if getattr(config, option) is not None and not any(isinstance(part, readers) for part in parts):
            raise UserError(f"{shown_path(config.path)}: {option} has no meaning for its format; remove it")
