"""Brings a message, in any of the usual spellings, into the form that chat templates read."""

import json
from typing import Any

from megatrain.data.batch import BadRecord

Message = dict[str, Any]
"""Has a `role` and a string `content`, and `train` if the record flagged it."""

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(["human", "prompter"], "user"),
    **dict.fromkeys(["gpt", "chatgpt", "model", "bot", "function_call"], "assistant"),
    **dict.fromkeys(["observation", "function", "function_response", "ipython"], "tool"),
}
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_TEXT_PARTS = ("text", "input_text", "output_text")


def read_messages(value: Any, field: str) -> list[Message]:
    if isinstance(value, str):
        value = parse_json(value, field)
    if isinstance(value, dict):
        value = [value]
    if not isinstance(value, list):
        raise BadRecord(f"`{field}` must be a list of messages, not {type(value).__name__}")
    if not value:
        raise BadRecord(f"`{field}` has no messages")
    return [_read_message(item, f"{field}[{index}]") for index, item in enumerate(value)]


def read_text(value: Any, field: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise BadRecord(f"`{field}` must be text, not {type(value).__name__}")
    return str(value)


def parse_json(text: str, field: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadRecord(f"`{field}` is a string that is not valid JSON: {error}") from None


def without_nulls(value: Any) -> Any:
    """Parquet and Arrow give every object the keys of all the others in its column, as nulls."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [without_nulls(item) for item in value]
    return value


def _read_message(given: Any, field: str) -> Message:
    if not isinstance(given, dict):
        raise BadRecord(f"`{field}` must be a message with `role` and `content`, not {type(given).__name__}")
    extras = without_nulls(given)
    speaker = extras.pop("role", None) or extras.pop("from", None)
    if not isinstance(speaker, str):
        raise BadRecord(f"`{field}` has no `role`; its fields are {list(given)}")
    if speaker.lower() not in _ROLES:
        raise BadRecord(f"`{field}` has the role {speaker[:40]!r}; use system, user, assistant or tool")
    content = extras.pop("content") if "content" in extras else extras.pop("value", None)
    message = {"role": _ROLES[speaker.lower()], "content": "", **extras}
    if speaker.lower() == "function_call":
        message["tool_calls"], content = content, None
    _read_tool_calls(message, field)
    _read_reasoning(message, field)
    _read_flag(message, field)
    if content is not None:
        _read_content(message, content, f"{field}.content")
    elif not message.keys() & {"tool_calls", "reasoning_content"}:
        raise BadRecord(f"`{field}` has no `content`; its fields are {list(given)}")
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
            message[key] = message.get(key, "") + text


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


def _read_flag(message: Message, field: str) -> None:
    for name in ("train", "weight"):
        if name in message:
            flag = message.pop(name)
            if flag not in (0, 1):
                raise BadRecord(f"`{field}.{name}` must be 0, 1, true or false")
            message["train"] = bool(flag)
            return


def _read_tool_calls(message: Message, field: str) -> None:
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if not calls:
        return
    field = f"{field}.tool_calls"
    calls = parse_json(calls, field) if isinstance(calls, str) else calls
    if calls:
        message["tool_calls"] = [
            _read_call(c, field) for c in (calls if isinstance(calls, list) else [calls])
        ]


def _read_call(call: Any, field: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRecord(f"`{field}` holds a call without a function's `name`")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        # OpenAI's API sends a string; templates expect an object, and would quote the string again.
        arguments = parse_json(arguments, f"{field}.arguments")
    identity = {"id": call["id"]} if "id" in call else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}
