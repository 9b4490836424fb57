"""Reading files and flags into a checked configuration."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, get_args

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from megatrain.config.schema import Config
from megatrain.config.suggestions import suggestion
from megatrain.errors import UserError

M = TypeVar("M", bound=BaseModel)

Settings = dict[str, Any]
"""Some of the configuration's keys, nested as in a file."""

_FLAG_ALIASES = {"deepspeed_config": "ds_config", "deepspeed": "ds_config"}


class _Loader(yaml.SafeLoader):
    """Reads `3e-4` as a number and dates as text, and refuses a key that is given twice."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode) and key.value != "<<"):
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen.add(key.value)
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?\d[\d_]*\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)


def read_settings(arguments: Sequence[str]) -> Settings:
    """What the user set: each `--config FILE` in order, then each `--section.key value`."""
    from_files: Settings = {}
    from_flags: Settings = {}
    for flag, text in _flags(arguments):
        if flag == "deepspeed" and text is None:
            from_flags["engine"] = "deepspeed"
        elif flag == "config":
            from_files = merge(from_files, read_file(Path(_required(flag, text))))
        elif flag not in ("local_rank", "local-rank"):
            key = _FLAG_ALIASES.get(flag, flag)
            from_flags = merge(from_flags, nest({key: _flag_value(key, text)}))
    return merge(from_files, _with_engine(from_flags))


def read_layer(source: object) -> Settings:
    """A layer is a mapping with nested or dotted keys, a file's path, or command-line words."""
    if isinstance(source, Mapping):
        return _with_engine(nest(_plain(source)))
    if isinstance(source, str | os.PathLike):
        return read_file(Path(source))
    if isinstance(source, list | tuple):
        return read_settings([str(word) for word in source])
    raise UserError(f"a config is a mapping, a file's path or a list of command-line words, not {source!r}")


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _with_engine(settings: Settings) -> Settings:
    """`ds_config` implies its engine, and choosing FSDP sets aside an earlier layer's `ds_config`."""
    if settings.get("engine") == "fsdp":
        return {"ds_config": None} | settings
    return {"engine": "deepspeed"} | settings if settings.get("ds_config") else settings


def read_file(path: Path, children: tuple[Path, ...] = ()) -> Settings:
    """A YAML or JSON file, on top of the files that it `extends`."""
    if path.resolve() in children:
        raise UserError(f"{path} extends itself, directly or through another file")
    return with_bases(read_mapping(path), path, children)


def with_bases(written: Mapping[str, Any], path: Path, children: tuple[Path, ...] = ()) -> Settings:
    """Settings that were written in that file, on top of the files that they name in `extends`."""
    settings = nest(written)
    parents = settings.pop("extends", None) or []
    bases = [
        read_file(path.parent / str(parent), (*children, path.resolve()))
        for parent in (parents if isinstance(parents, list) else [parents])
    ]
    return merge(*bases, _with_engine(settings))


def read_mapping(path: Path) -> dict[str, Any]:
    try:
        content = _parse(path.read_bytes())
    except OSError as error:
        raise UserError(f"can't read {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(f"{path}:{line}: {error.problem}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{path} isn't readable as YAML or JSON in UTF-8 or UTF-16: {error}") from None
    if not isinstance(content, dict | None):
        raise UserError(f"{path} must hold `key: value` settings, not a {type(content).__name__}")
    return content or {}


def _parse(content: bytes) -> Any:
    try:
        return json.loads(content)  # JSON may be indented with tabs, which YAML refuses.
    except ValueError:
        return yaml.load(content, _Loader)


def build_config(*layers: Settings) -> Config:
    """Check the layers, later ones winning."""
    return validated(Config, merge(*layers))


def validated(schema: type[M], settings: Settings) -> M:
    """The error has one line for each wrong key."""
    try:
        return schema.model_validate(settings)
    except ValidationError as error:
        known = _annotations(schema)
        by_key: dict[str, list[ErrorDetails]] = {}
        for problem in error.errors():
            by_key.setdefault(_key_of(problem, known), []).append(problem)
        raise UserError("\n".join(_explain(*each, known) for each in by_key.items())) from None


def merge(*layers: Settings) -> Settings:
    merged: Settings = {}
    for layer in layers:
        for key, value in layer.items():
            both_nested = isinstance(value, dict) and isinstance(merged.get(key), dict)
            merged[key] = merge(merged[key], value) if both_nested else value
    return merged


def nest(dotted: Mapping[str, Any]) -> Settings:
    """`{"a.b": 1}` as `{"a": {"b": 1}}`."""
    nested: Settings = {}
    for key, value in dotted.items():
        first, *rest = str(key).split(".")
        for part in reversed(rest):
            value = {part: value}
        nested = merge(nested, {first: value})
    return nested


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """`{"a": {"b": 1}}` as `{"a.b": 1}`."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def differences(
    before: Mapping[str, Any], after: Mapping[str, Any], *, exact: bool = False
) -> dict[str, str]:
    """A line for each dotted key whose value differs. A null equals an absent key, unless it is `exact`."""
    old, new = flatten(before), flatten(after)

    def shown(values: dict[str, Any], key: str) -> str:
        return json.dumps(values[key], ensure_ascii=False) if key in values else "absent"

    return {
        key: f"{key}: {shown(old, key)} -> {shown(new, key)}"
        for key in old | new
        if old.get(key) != new.get(key) or (exact and (key in old) != (key in new))
    }


def _explain(key: str, problems: list[ErrorDetails], known: Iterable[str]) -> str:
    if problems[0]["type"] == "extra_forbidden":
        return f"unknown key {key}{suggestion(key, list(known))}"
    causes = dict.fromkeys(problem["msg"].removeprefix("Value error, ") for problem in problems)
    value = problems[0]["input"]
    return f"{key}: {'; or '.join(causes)}" + ("" if isinstance(value, dict) else f" (got {value!r})")


def _key_of(problem: ErrorDetails, known: Iterable[str]) -> str:
    # The location also names the branch of each union, which means nothing to the user.
    names, location = {part for key in known for part in key.split(".")}, problem["loc"]
    if problem["type"] == "extra_forbidden":
        return ".".join([*(str(part) for part in location[:-1] if part in names), str(location[-1])])
    return ".".join(str(part) for part in location if part in names)


@cache
def _annotations(schema: type[BaseModel], prefix: str = "") -> dict[str, Any]:
    """Every dotted key of the schema, with its type."""
    found = {}
    for name, field in schema.model_fields.items():
        found[prefix + name] = field.annotation
        for section in sections_in(field.annotation):
            found |= _annotations(section, f"{prefix}{name}.")
    return found


def sections_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from sections_in(argument)


def _flags(arguments: Sequence[str]) -> Iterator[tuple[str, str | None]]:
    words = list(arguments)
    while words:
        word = words.pop(0)
        if not word.startswith("--"):
            raise UserError(f"unexpected argument {word!r}; write --config FILE or --section.key value")
        flag, equals, text = word[2:].partition("=")
        if equals:
            yield flag, text
        else:
            yield flag, words.pop(0) if words and not words[0].startswith("--") else None


def _required(flag: str, text: str | None) -> str:
    if text is None:
        raise UserError(f"--{flag} needs a value")
    return text


def _flag_value(key: str, text: str | None) -> Any:
    annotation = _annotations(Config).get(key)
    if text is None and (annotation is None or bool in (annotation, *get_args(annotation))):
        return True
    text = _required(key, text)
    if text == "null":
        return None
    # A path or template must reach its key as typed: YAML would read `007`, `no` and `{a}` otherwise.
    if annotation in (str, str | None):
        return text
    try:
        value = yaml.load(text, _Loader)
    except yaml.YAMLError:
        return text
    is_structure = isinstance(value, list | dict) and text.lstrip()[:1] in "[{"
    is_scalar = isinstance(value, bool | int | float) and "#" not in text and ":" not in text
    takes_text = str in get_args(annotation)
    return value if is_structure or (is_scalar and not takes_text) else text
