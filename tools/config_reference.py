"""Rewrites the key tables at the end of docs/configuration.md from the schema and the stages' defaults."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel

from megatrain.config.loading import flatten, sections_in
from megatrain.config.schema import Config
from megatrain.config.stages import STAGES

PAGE = Path(__file__).resolve().parents[1] / "docs" / "configuration.md"
MARK = "<!-- Written by tools/config_reference.py from here on. -->"


def page_with_reference() -> str:
    lines = [PAGE.read_text().partition(MARK)[0] + MARK, *_stage_defaults(), *_tables(Config, "", set())]
    return "\n".join(lines) + "\n"


def _stage_defaults() -> Iterator[str]:
    plain = flatten(Config().model_dump(mode="json"))
    yield f"\n## Each stage's defaults\n\n| Key | {' | '.join(STAGES)} |\n|---|{'---|' * len(STAGES)}"
    for key in sorted({key for stage in STAGES.values() for key in stage.defaults}):
        values = (_code(stage.defaults.get(key, plain[key])) for stage in STAGES.values())
        yield f"| `{key}` | {' | '.join(values)} |"


def _tables(section: type[BaseModel], prefix: str, done: set[type[BaseModel]]) -> Iterator[str]:
    section.model_rebuild()
    done.add(section)
    title = f"`{prefix[:-1]}`" if prefix else "Top-level keys"
    yield f"\n## {title}\n\n| Key | Default | Meaning |\n|---|---|---|"
    for name, field in section.model_fields.items():
        if field.description:
            default = (
                "required" if field.is_required() else _code(field.get_default(call_default_factory=True))
            )
            choices = _choices(field.annotation)
            meaning = field.description + (f" One of {', '.join(map(_code, choices))}." if choices else "")
            yield f"| `{name}` | {default} | {' '.join(meaning.split())} |"
    for name, field in section.model_fields.items():
        for inner in sections_in(field.annotation):
            if inner not in done:
                yield from _tables(
                    inner, f"{prefix}{name}." if inner is field.annotation else f"{prefix}{name}[].", done
                )


def _choices(annotation: Any) -> tuple[Any, ...]:
    """The values of a key that takes one of several names, or null."""
    if type(None) in (kinds := get_args(annotation)) and len(kinds) == 2:
        annotation = kinds[0]
    return get_args(annotation) if get_origin(annotation) is Literal and len(get_args(annotation)) > 1 else ()


def _code(value: Any) -> str:
    is_json = isinstance(value, bool | int | float | list | tuple | dict | None) or value == ""
    return f"`{json.dumps(value) if is_json else value}`"


if __name__ == "__main__":
    PAGE.write_text(page_with_reference())
