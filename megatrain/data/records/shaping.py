"""The user's field names and templates."""

import re
from typing import Any

from megatrain.config.data import SourceConfig
from megatrain.data.batch import BadRecord, Record
from megatrain.errors import UserError

_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]+)\}|[{}]")
_MOST_LISTED_FIELDS = 30
KNOWN_FIELDS = frozenset(
    [
        "text",
        "input_ids",
        "labels",
        "prompt",
        "completion",
        "messages",
        "conversations",
        "conversation",
        "instruction",
        "input",
        "output",
        "chosen",
        "rejected",
        "system",
        "system_prompt",
        "system_message",
        "history",
        "context",
        "tools",
        "label",
        "image",
        "images",
        "answer",
        "solution",
    ]
)
"""The names that the built-in stages read."""


def with_known_names(record: Record) -> Record:
    """The record with `prompt` beside its `Prompt`, and so on. A task or reward may ask for either."""
    names = {key.lower() for key in record if isinstance(key, str) and not key.islower()} & KNOWN_FIELDS
    aliases = {name: record[key] for name in sorted(names) if (key := find_key(record, name))}
    return record | aliases if aliases else record


def find_key(record: Record, name: str) -> str | None:
    """The key of that name, or the only one that differs from it just in case."""
    if name in record:
        return name
    similar = [key for key in record if str(key).lower() == name.lower()]
    return similar[0] if len(similar) == 1 else None


def missing_field(record: Record, name: str, advice: str) -> BadRecord:
    present = ", ".join(repr(str(key)[:60]) for key in list(record)[:_MOST_LISTED_FIELDS]) or "none"
    return BadRecord(f"no field {name!r}; the fields are {present}. {advice}")


class Shaper:
    def __init__(self, source: SourceConfig) -> None:
        self._fields = source.fields or {}
        template = source.template or {}
        self._templates = {"text": template} if isinstance(template, str) else template
        for text in self._templates.values():
            if any(found[0] in "{}" for found in _PLACEHOLDER.finditer(text)):
                raise UserError(f"the template {text!r} has a lone brace; write {{{{ or }}}} for a brace")
        if self._templates and not any(re.search(r"\{[^{}]+\}", text) for text in self._templates.values()):
            raise UserError(f"the template {template!r} names no field; write one as in '{{question}}'")

    def __call__(self, record: Record) -> Record:
        if not self._fields and not self._templates:
            return record
        renamed = {ours: _look_up(record, theirs, "Correct fields.") for ours, theirs in self._fields.items()}
        both = record | renamed
        built = {name: _fill(template, both) for name, template in self._templates.items()}
        kept = {key: value for key, value in record.items() if key not in self._fields.values()}
        return kept | renamed | built


def _look_up(record: Record, name: str, advice: str) -> Any:
    """Dots lead into nested objects and lists, as in `answers.text.0`."""
    if (key := find_key(record, name)) is not None:
        return record[key]
    value: Any = record
    for step in name.split("."):
        if isinstance(value, dict) and (key := find_key(value, step)) is not None:
            value = value[key]
        elif isinstance(value, list) and step.isdecimal() and int(step) < len(value):
            value = value[int(step)]
        else:
            raise missing_field(value if isinstance(value, dict) else record, name, advice)
    return value


def _fill(template: str, record: Record) -> str:
    def value_of(found: re.Match[str]) -> str:
        if found[1] is None:
            return found[0][0]
        value = _look_up(record, found[1], "Correct the template.")
        if not isinstance(value, str | int | float):
            kind = "null" if value is None else f"a {type(value).__name__}"
            raise BadRecord(f"the template's field {found[1]!r} is {kind}, not text or a number")
        return str(value)

    return _PLACEHOLDER.sub(value_of, template)
