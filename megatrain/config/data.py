"""The `data` section."""

import codecs
import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    TypeAdapter,
    model_validator,
)

from megatrain.config.durations import parse_duration, parse_span
from megatrain.config.section import Section

Format = Literal["json", "parquet", "arrow", "csv", "tsv", "text", "tokens"]


def _known_encoding(name: str) -> str:
    try:
        "".encode(name)
        return codecs.lookup(name).name
    except LookupError:
        raise ValueError(f"{name!r} is not a text encoding; write one such as cp1252 or utf-16") from None


def _with_line_breaks(text: str) -> str:
    """A shell passes `\\n` as two characters. Text with a real line break came from elsewhere."""
    return text if "\n" in text else text.replace("\\n", "\n")


def _lone_placeholder(value: Any) -> Any:
    """YAML reads an unquoted `{question}` as a mapping."""
    is_one = isinstance(value, dict) and list(value.values()) == [None]
    return f"{{{next(iter(value))}}}" if is_one else value


def _parse_starts(weight: Any) -> Any:
    """A start is a step, or a duration whose step is known once the run has reached it."""
    if not isinstance(weight, dict):
        return weight
    spans = {parse_duration(start): value for start, value in weight.items()}
    return {str(s) if s.amount and s.unit != "steps" else int(s.amount): value for s, value in spans.items()}


Weight = Annotated[
    NonNegativeFloat | dict[int | str, NonNegativeFloat] | None, BeforeValidator(_parse_starts)
]
Text = Annotated[str, Field(min_length=1), AfterValidator(_with_line_breaks)]
Template = Annotated[Text | dict[str, Text] | None, BeforeValidator(_lone_placeholder)]


class SourceConfig(Section):
    """One source, where a bare path isn't enough."""

    path: Annotated[str, Field(min_length=1)]
    """A file, glob, folder, URL or `hf://` dataset."""
    name: str | None = None
    """The source's name in logs; the end of its path by default."""
    weight: Weight = None
    """Its relative share of tokens (of rows, outside pretraining), or `{start: weight}`, as `{80%: 2}`."""
    repeat: PositiveInt = 1
    """Passes over this source in one epoch."""
    fields: dict[str, str] | None = None
    """Replaces `data.fields` for this source."""
    template: Template = None
    """Replaces `data.template` for this source."""
    transform: str | None = None
    """Replaces `data.transform` for this source."""
    format: Format | None = None
    """The files' format, where their names don't tell it."""
    encoding: Annotated[str, AfterValidator(_known_encoding)] | None = None
    """The text encoding, where it is not UTF-8 and no byte order mark tells it."""
    separator: Text | None = None
    """What ends a document in plain text, or a cell in CSV."""
    dtype: Literal["uint16", "int32", "uint32", "int64"] | None = None
    """The type of the tokens in a `.bin` file; told from its first values by default."""
    config: str | None = None
    """The configuration of an `hf://` dataset."""
    split: str | None = None
    """The split of a dataset or folder; `train` by default, and `validation` or `test` in `data.eval`."""
    revision: str | None = None
    """The branch, tag or commit of an `hf://` dataset."""

    @property
    def is_used(self) -> bool:
        if not isinstance(self.weight, dict):
            return self.weight != 0
        return any(self.weight.values()) or bool(self.durations)

    def weight_at(self, step: int) -> float:
        if not isinstance(self.weight, dict):
            return 1.0 if self.weight is None else self.weight
        starts = [start for start in self.steps if start <= step]
        return self.weight[max(starts)] if starts else 0.0

    @property
    def steps(self) -> list[int]:
        """The steps at which its weight is known to change."""
        starts = self.weight if isinstance(self.weight, dict) else {}
        return [each for each in starts if isinstance(each, int)]

    @property
    def durations(self) -> list[str]:
        """The other starts of its weights, the shortest first."""
        starts = self.weight if isinstance(self.weight, dict) else {}
        return sorted((each for each in starts if isinstance(each, str)), key=_amount)

    def by_step(self, reached: Mapping[str, int]) -> Self:
        """The source with the step of each duration that has been reached."""
        if not isinstance(self.weight, dict):
            return self
        steps = {reached[each]: self.weight[each] for each in self.durations if each in reached}
        return self.model_copy(update={"weight": self.weight | steps})


def _amount(duration: str) -> float:
    return parse_span(duration).amount


def _parse_sources(value: Any) -> Any:
    """Picks the union's branch by shape, so that a mistake gives one error rather than one per branch."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, dict):
        return SourceConfig.model_validate(value)
    if isinstance(value, list | tuple):
        if not value:
            raise ValueError("the list of sources is empty")
        return TypeAdapter(list[Annotated[Any, BeforeValidator(_parse_entry)]]).validate_python(value)
    if isinstance(value, str | SourceConfig | None) and value != "":
        return value
    raise ValueError("write a path, a mapping with a path, or a list of those")


def _parse_entry(value: Any) -> Any:
    if isinstance(value, list | tuple | None):
        raise ValueError("write a path or a mapping with a path")
    return _parse_sources(value)


def _parse_eval(value: Any) -> Any:
    if isinstance(value, dict) and value and "path" not in value:
        return TypeAdapter(dict[str, Annotated[Any, BeforeValidator(_parse_sources)]]).validate_python(value)
    return _parse_sources(value)


Sources = str | SourceConfig | list[str | SourceConfig]


def listed(sources: Sources | None) -> list[SourceConfig]:
    entries = [] if sources is None else sources if isinstance(sources, list) else [sources]
    return [SourceConfig(path=entry) if isinstance(entry, str) else entry for entry in entries]


class DataConfig(Section):
    train: Annotated[Sources | None, BeforeValidator(_parse_sources)] = None
    """One source or a list of them."""
    eval: Annotated[Sources | dict[str, Sources] | None, BeforeValidator(_parse_eval)] = None
    """Sources to evaluate on, or named sets as `{name: sources}`."""
    held_out: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The share of training records to evaluate on instead, chosen by a hash of their content."""
    train_on_eval: bool = False
    """Also train on the files and records that `eval` has, as when checking that a model can overfit."""
    fields: dict[str, str] = Field(default_factory=dict)
    """Your names for the fields that a stage reads, such as `{text: content}`."""
    template: Template = None
    """Builds `text` from other fields, as in `"{question}\\n{answer}"`; a mapping builds several fields."""
    transform: str | None = None
    """`file.py:function` or `module:function`, which takes a record and returns one, or None to drop it."""
    strict_transform: bool = True
    """A record on which the transform fails is a bad row. If false, it goes on unchanged."""
    seq_len: PositiveInt = 1024
    """Tokens in a pretraining row; the longest row in the other stages."""
    shuffle: bool = True
    """Read the data in a new seeded order each epoch."""
    isolate_documents: bool = True
    """Packed documents don't attend to each other."""
    lanes: PositiveInt | None = None
    """Streams that pretraining packs rows from in turn; the first batch's size by default."""
    max_bad_rows: NonNegativeInt = 0
    """Bad rows to skip and report before the run stops."""
    max_left_out: Annotated[float, Field(ge=0, le=1)] = 0.2
    """The share of the records that may be left out, as for being too long, before the run stops."""
    workers: PositiveInt = 2
    """Threads on each rank that parse, transform and tokenize."""
    processes: bool = False
    """Run the transform in `workers` processes, which helps when it is slow Python."""
    queue_size: PositiveInt = 4
    """Batches that each rank prepares ahead."""

    @property
    def eval_by_name(self) -> dict[str, Sources]:
        """A lone set without a name is called ""."""
        return self.eval if isinstance(self.eval, dict) else {} if self.eval is None else {"": self.eval}

    @property
    def durations(self) -> list[str]:
        """The starts of the sources' weights that aren't steps, the shortest first."""
        starts = dict.fromkeys(each for source in listed(self.train) for each in source.durations)
        return sorted(starts, key=_amount)

    def by_step(self, reached: Mapping[str, int]) -> Self:
        """The data with the step of each of its `durations` that has been reached."""
        sources = [source.by_step(reached) for source in listed(self.train)]
        return self.model_copy(update={"train": sources}) if self.durations else self

    @model_validator(mode="after")
    def _some_source_always_has_weight(self) -> Self:
        late = {10**15 + place: start for place, start in enumerate(self.durations)}
        sources = listed(self.by_step({start: step for step, start in late.items()}).train)
        for step in sorted({1} | {step for source in sources for step in source.steps} - {0}):
            if sources and not any(source.weight_at(step) for source in sources):
                raise ValueError(f"every source of train has weight 0 at {late.get(step, f'step {step}')}")
        return self


class EvalData(DataConfig):
    """An evaluation set, with its sources in `train`. With `held_out` set it is the held-out records."""

    first_seq_len: int | None = None
    """The length for which training cuts the files, if it isn't `seq_len`."""
