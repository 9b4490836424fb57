"""Brings a message, in any of the usual spellings, into the form that chat templates read."""

import ast
import json
import mimetypes
import re
from collections.abc import Mapping, Sequence
from typing import Any

from megatrain.data.batch import BadRecord
from megatrain.data.events import has_items, no_media

Message = dict[str, Any]
"""A message has a `role` and a string `content`. The record's marks on the targets become:

- `train`: its own `train` or `weight`
- `excluded`: another tool's flag leaves it out
- `untrained`: the spans of the content that are no targets
- `started`: so many characters of the content came with the prompt
"""
Span = tuple[int, int]
"""The offsets of a first character and of the one after the last."""

MARK_KEYS = ("excluded", "untrained", "started")
MESSAGE_KEYS = frozenset(
    ["role", "content", "reasoning_content", "tool_calls", "tool_call_id", "id", "name", "train", *MARK_KEYS]
)

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(["human", "prompter"], "user"),
    **dict.fromkeys(["gpt", "chatgpt", "model", "bot", "function_call"], "assistant"),
    **dict.fromkeys(["observation", "function", "function_response", "ipython"], "tool"),
}
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_ARGUMENT_FIELDS = ("arguments", "parameters", "args", "input")
_TEXT_PARTS = ("text", "input_text", "output_text")
_FLAGS = (
    *["training", "trainable", "label"],
    *["loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask"],
)
_SPELLED_FLAGS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
_MEDIA = ("image", "video", "audio")
_OPENS_MESSAGES = re.compile(r"""\s*(\[\s*)?\{\s*["']""")
_NAMES_SPEAKER = re.compile(rf"""["'](?:role|from)["']\s*:\s*["'](?:{"|".join(_ROLES)})["']""", re.IGNORECASE)
_OPENS_AS_CHAT = re.compile(r"""\s*\[\s*\{\s*["'](?:role|content|from)["']""")


def read_messages(value: Any, field: str, tools: Sequence[dict[str, Any]] = ()) -> list[Message]:
    if isinstance(value, str):
        value = spelled_messages(value, field) or parse_json(value, field)
    if isinstance(value, dict):
        value = [value]
    if not isinstance(value, list):
        raise BadRecord(f"`{field}` must be a list of messages, not {type(value).__name__}")
    if not value:
        raise BadRecord(f"`{field}` has no messages")
    functions = [tool["function"] if isinstance(tool.get("function"), dict) else tool for tool in tools]
    schemas = {str(function.get("name")): function.get("parameters") for function in functions}
    return [_read_message(item, f"{field}[{index}]", schemas) for index, item in enumerate(value)]


def spelled_messages(text: str, field: str) -> list[dict[str, Any]] | None:
    """The messages that a string spells in JSON, or in Python as pandas writes them; None for other text."""
    if not (_OPENS_MESSAGES.match(text) and _NAMES_SPEAKER.search(text)):
        return None
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        try:
            value = ast.literal_eval(text.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if _OPENS_AS_CHAT.match(text) and text.rstrip().endswith("]"):
                raise BadRecord(f"`{field}` spells messages, but is not valid JSON: {error}") from None
            return None
    items = value if isinstance(value, list) else [value]
    return items if all(map(is_message, items)) else None


def is_message(value: Any) -> bool:
    return (
        isinstance(value, dict)
        and speaker_of(value) is not None
        and not value.keys().isdisjoint(("content", "value", "tool_calls", "function_call"))
    )


def speaker_of(given: dict[str, Any]) -> str | None:
    return _ROLES.get(str(given.get("role") or given.get("from")).strip().lower())


def read_flag(value: Any) -> bool | None:
    """A value that is neither true nor false gives None."""
    return _SPELLED_FLAGS.get(str(value).strip().lower()) if isinstance(value, str | int | float) else None


def refuse_media(given: dict[str, Any], prefix: str = "") -> None:
    for kind in _MEDIA:
        several, one = given.get(kind + "s"), given.get(kind)
        # A string that names no such file, as of a container's image, is a field like any other.
        is_file = (
            str(mimetypes.guess_type(one)[0]).startswith(kind) if isinstance(one, str) else one is not None
        )
        if has_items(several) or (is_file and not isinstance(one, int | float)):
            raise no_media(prefix + (kind + "s" if has_items(several) else kind))


def read_text(value: Any, field: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise BadRecord(f"`{field}` must be text, not {type(value).__name__}")
    return str(value)


def parse_json(text: str, field: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadRecord(f"`{field}` is a string that is not valid JSON: {error}") from None


def without(spans: list[Span], holes: list[Span]) -> list[Span]:
    """What is left of the spans, in order."""
    waiting, left = sorted((hole for hole in holes if hole[0] < hole[1]), reverse=True), []
    covered = 0
    for start, end in sorted(spans):
        while waiting and waiting[-1][0] < end:
            first, after = waiting.pop()
            left.append((max(start, covered), first))
            covered = max(covered, after)
        left.append((max(start, covered), end))
    return [(start, end) for start, end in left if start < end]


def without_nulls(value: Any, schemas: Mapping[str, Any] | None = None) -> Any:
    """Parquet and Arrow give every object the keys of all the others in its column, as nulls.

    A null is meant where it is an argument that its tool's schema requires. `schemas` has those by name.
    """
    if isinstance(value, list):
        return [without_nulls(item, schemas) for item in value]
    if not isinstance(value, dict):
        return value
    kept = {key: without_nulls(item, schemas) for key, item in value.items() if item is not None}
    if schemas and isinstance(arguments := value.get("arguments"), dict):
        schema = schemas.get(str(value.get("name")))
        if isinstance(schema, dict) and isinstance(required := schema.get("required"), list):
            given = kept["arguments"]
            kept["arguments"] = {key: given.get(key) for key in arguments if key in given or key in required}
    return kept


def _read_message(given: Any, field: str, schemas: Mapping[str, Any]) -> Message:
    if isinstance(given, str) and (spelled := spelled_messages(given, field)) and len(spelled) == 1:
        (given,) = spelled
    if not isinstance(given, dict):
        raise BadRecord(f"`{field}` must be a message with `role` and `content`, not {type(given).__name__}")
    extras = {key: value for key, value in without_nulls(given, schemas).items() if key not in MARK_KEYS}
    speaker = extras.pop("role", None) or extras.pop("from", None)
    if not isinstance(speaker, str):
        raise BadRecord(f"`{field}` has no `role`; its fields are {list(given)}")
    if (spelling := speaker.strip().lower()) not in _ROLES:
        raise BadRecord(f"`{field}` has the role {speaker[:40]!r}; use system, user, assistant or tool")
    content = extras.pop("content") if "content" in extras else extras.pop("value", None)
    if extras:
        refuse_media(extras, f"{field}.")
    message = {"role": _ROLES[spelling], "content": "", **extras}
    if spelling == "function_call":
        message["tool_calls"], content = content, None
    _read_tool_calls(message, field)
    _read_reasoning(message, field)
    if content is not None:
        _read_content(message, content, f"{field}.content")
    elif not message.keys() & {"tool_calls", "reasoning_content"}:
        raise BadRecord(f"`{field}` has no `content`, or a null one; its fields are {list(given)}")
    if extras:
        _read_flags(message, field)
        _read_train_detail(message, field)
    return message


def _read_content(message: Message, content: Any, field: str) -> None:
    is_parts = isinstance(content, list) and all(isinstance(p, dict) and "type" in p for p in content)
    if message["role"] == "tool" and isinstance(content, dict | list) and not (is_parts and content):
        message["content"] = json.dumps(content, ensure_ascii=False, default=str)
    elif not isinstance(content, list):
        message["content"] = read_text(content, field)
    else:
        for index, part in enumerate(content):
            key, text = _read_part(part, f"{field}[{index}]")
            before = message.get(key, "")
            message[key] = before + text
            is_flagged = isinstance(part, dict) and _is_excluded(part, ("train", "weight", *_FLAGS))
            if key == "content" and is_flagged:
                message["untrained"] = [*message.get("untrained", []), (len(before), len(message[key]))]


def _read_part(part: Any, field: str) -> tuple[str, str]:
    """The message's field that the part belongs in, and its text."""
    if not isinstance(part, dict):
        return "content", read_text(part, field)
    kind = part.get("type", "text")
    if kind in _TEXT_PARTS:
        return "content", read_text(part.get("text"), f"{field}.text")
    if kind in _REASONING_FIELDS:
        return "reasoning_content", read_text(part.get(kind, part.get("text")), f"{field}.{kind}")
    raise BadRecord(f"`{field}` has the type {str(kind)[:40]!r}; only text can be trained on")


def _read_reasoning(message: Message, field: str) -> None:
    given = [read_text(message.pop(name), f"{field}.{name}") for name in _REASONING_FIELDS if name in message]
    if any(given):
        message["reasoning_content"] = next(filter(None, given))


def _is_excluded(given: dict[str, Any], flags: tuple[str, ...]) -> bool:
    return read_flag(given.get("masked")) is True or any(read_flag(given.get(n)) is False for n in flags)


def _read_flags(message: Message, field: str) -> None:
    """A flag that can't be obeyed, such as half a weight, stays to be named as unused."""
    if _is_excluded(message, _FLAGS):
        message["excluded"] = True
    for name in _FLAGS:
        if read_flag(message.get(name)) is not None:
            del message[name]
    for name in ("train", "weight"):
        if name in message:
            flag = read_flag(message.pop(name))
            if flag is None:
                raise BadRecord(f"`{field}.{name}` must be 0, 1, true or false")
            message["train"] = flag
            return


def _read_train_detail(message: Message, field: str) -> None:
    """Axolotl's spans. They include their last character, and what none of them covers is no target."""
    details = message.pop("train_detail", None) or message.pop("training_detail", None)
    if not details:
        return
    details = parse_json(details, f"{field}.train_detail") if isinstance(details, str) else details
    try:
        wanted = [each for each in details if read_flag(each["train"])]
        trained = sorted((int(each["begin_offset"]), int(each["end_offset"]) + 1) for each in wanted)
    except (KeyError, TypeError, ValueError, OverflowError):
        raise BadRecord(
            f"`{field}.train_detail` must be a list of objects with `begin_offset`, `end_offset` and `train`"
        ) from None
    if not trained:
        message["excluded"] = True
    message["untrained"] = without([(0, len(message["content"]))], trained)


def _read_tool_calls(message: Message, field: str) -> None:
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    field = f"{field}.tool_calls"
    if calls := parse_json(calls, field) if calls and isinstance(calls, str) else calls:
        calls = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [_read_call(call, field) for call in calls]


def _read_call(call: Any, field: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRecord(f"`{field}` holds a call without a function's `name`")
    arguments: Any = next(filter(None, map(function.get, _ARGUMENT_FIELDS)), {})
    if isinstance(arguments, str):
        # OpenAI's API sends a string; templates expect an object, and would quote the string again.
        arguments = parse_json(arguments, f"{field}.arguments")
    identity = {"id": call["id"]} if "id" in call else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}
