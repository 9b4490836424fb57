"""Finds where each message of a conversation went in its rendering, and what the template left out.

The conversation is rendered a second time with a mark in each of its pieces. The marks show where a piece
went, whatever the template does to earlier turns and whatever the messages themselves spell.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from megatrain.data.batch import BadRecord
from megatrain.data.chat.messages import Message
from megatrain.data.chat.records import Conversation

Loss = tuple[int, str]
"""A message's index, or -1 for the tools, and the event that counts what it lost."""

_START, _END, _PIECE = "012"
# Escaping, trimming and changes of case all leave these characters alone.
_MARK = re.compile(r"~@5073([012])(\d+)@~")
# Templates recognise messages that are wrapped in a tag, such as <tool_response>, so marks go inside it.
_WRAPPED = re.compile(r"<(\w{2,30})>(.*)</\1>", re.DOTALL)
_FIRST_WORD = re.compile(r"\s*\S+")
_ENDS_THOUGHT = re.compile(r"/.*(think|thought|reason)|end.*(think|thought)|<channel\|>", re.IGNORECASE)
_CALL = "call"


@dataclass(frozen=True)
class Places:
    starts: dict[int, int]
    """Where a message's content starts, by its index; only for those that follow a turn without text."""
    ends: dict[int, int] | None
    """Where the contents that were written end; None if the template rewrites them."""
    lost: frozenset[Loss]


def is_only_text(message: Message) -> bool:
    return bool(message["content"].strip()) and "tool_calls" not in message


def locate(
    render: Callable[[Conversation], str], tags: re.Pattern[str], conversation: Conversation, text: str
) -> Places:
    """`tags` are where the template may cut a text. A lost question, call or result is refused."""
    pieces = _Pieces(conversation, tags)
    parts = _MARK.split(render(pieces.marked()))
    lost = pieces.lost(parts, text)
    # A mark may change what the template does. Fewer of them still show where the messages are.
    for mark_empty in (True, False):
        if "".join(parts[::3]) != text:
            messages = conversation.messages
            marked = [_with_bounds(messages, index, mark_empty) for index in range(len(messages))]
            parts = _MARK.split(render(replace(conversation, messages=marked)))
    if "".join(parts[::3]) != text:
        return Places({}, None, lost)
    places: dict[str, dict[int, int]] = {_START: {}, _END: {}, _PIECE: {}}
    offset = 0
    for before, kind, number in zip(parts[::3], parts[1::3], parts[2::3], strict=False):
        offset += len(before)
        places[kind][int(number)] = offset
    return Places(places[_START], places[_END], lost)


class _Pieces:
    """A mark for every part of a conversation, and what each mark stands for."""

    def __init__(self, conversation: Conversation, tags: re.Pattern[str]) -> None:
        self._conversation, self._tags = conversation, tags
        self._question = conversation.last_question
        self._losses: list[Loss] = []
        self._last_pieces: dict[int, str] = {}
        """The event for a loss at the end of each message's content."""

    def marked(self) -> Conversation:
        messages, tools = self._conversation.messages, self._conversation.tools
        return replace(
            self._conversation,
            messages=[self._message(index, message) for index, message in enumerate(messages)],
            tools=tools and [self._tool(tool) for tool in tools],
        )

    def lost(self, parts: list[str], text: str) -> frozenset[Loss]:
        found = set(zip(parts[1::3], map(int, parts[2::3]), strict=True))
        lost = {loss for number, loss in enumerate(self._losses) if (_PIECE, number) not in found}
        is_written = cache(text.__contains__)
        for index, message in enumerate(self._conversation.messages):
            role, calls = message["role"], message.get("tool_calls", ())
            if (_END, index) not in found and message["content"].strip():
                if role in ("user", "tool"):
                    raise BadRecord(f"the chat template leaves out message {index}, from the {role}")
                lost.add((index, self._last_pieces.get(index, _text_event(message))))
            if (index, _CALL) in lost or not all(is_written(call["function"]["name"]) for call in calls):
                raise BadRecord(
                    f"the chat template leaves out a tool call of message {index}; give each call a turn of "
                    "its own, or set chat.template to one that writes them all"
                )
        # A mark in a parameter's name could change the order of the parameters.
        if not all(name in text for tool in self._conversation.tools or () for name in _parameters(tool)):
            lost.add((-1, "tools_dropped"))
        return frozenset(lost)

    def _with_mark(self, text: str, index: int, event: str) -> str:
        """The mark follows the first word, since the end of a message has a mark of its own."""
        word = _FIRST_WORD.match(text)
        if word is None:
            return text
        self._losses.append((index, event))
        return f"{word[0]}{_mark(_PIECE, len(self._losses) - 1)}{text[word.end() :]}"

    def _message(self, index: int, message: Message) -> Message:
        is_reply, text_event = message["role"] == "assistant", _text_event(message)
        thought_event = "reasoning_dropped" if index > self._question else "earlier_reasoning_dropped"
        marked = _with_bounds(self._conversation.messages, index, True, beside_calls=True)
        if message["content"].strip():
            parts = self._tags.split(marked["content"])
            closers = (n for n in range(1, len(parts), 2) if is_reply and _ENDS_THOUGHT.search(parts[n]))
            thought_end = max(closers, default=0)
            for number in range(0, len(parts), 2):
                if _MARK.sub("", parts[number]).strip():
                    event = self._last_pieces[index] = thought_event if number < thought_end else text_event
                    parts[number] = self._with_mark(parts[number], index, event)
            marked = marked | {"content": "".join(parts)}
        if thought := message.get("reasoning_content"):
            with_mark = self._with_mark(thought, index, thought_event)
            marked = marked | {
                key: with_mark for key in message if key != "content" and message[key] is thought
            }
        if "tool_calls" in message:
            marked = marked | {"tool_calls": [self._call(index, call) for call in message["tool_calls"]]}
        return marked

    def _call(self, index: int, call: dict[str, Any]) -> dict[str, Any]:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        values = arguments.items() if isinstance(arguments, dict) else ()
        if texts := {key: value for key, value in values if isinstance(value, str) and value.strip()}:
            arguments = arguments | {key: self._with_mark(text, index, _CALL) for key, text in texts.items()}
        elif name not in str(call.get("id", "")):  # Some templates write only an id that spells the name.
            name = self._with_mark(name, index, _CALL)
        return call | {"function": {"name": name, "arguments": arguments}}

    def _tool(self, tool: dict[str, Any]) -> dict[str, Any]:
        if isinstance(tool.get("function"), dict):
            return tool | {"function": self._tool(tool["function"])}
        for key in ("description", "name"):
            if isinstance(tool.get(key), str) and tool[key].strip():
                return tool | {key: self._with_mark(tool[key], -1, "tools_dropped")}
        return tool


def _parameters(schema: Any) -> list[str]:
    """The names that no template would escape."""
    for key in ("function", "parameters", "properties"):
        inner = schema.get(key, schema if key == "function" else None)
        schema = inner if isinstance(inner, dict) else {}
    return [name for name in map(str, schema) if name.isascii() and name.isidentifier()]


def _text_event(message: Message) -> str:
    if message["role"] in ("system", "developer"):
        return "system_dropped"
    return "call_text_dropped" if "tool_calls" in message else "text_dropped"


def _with_bounds(
    messages: list[Message], index: int, mark_empty: bool, beside_calls: bool = False
) -> Message:
    message = messages[index]
    content = message["content"]
    is_reply = message["role"] == "assistant"
    if is_reply and not (content.strip() if beside_calls else is_only_text(message)):
        return message
    if not (content.strip() or mark_empty):
        return message
    end = len(content.rstrip())
    start = end - len(content.strip())
    if not is_reply and (wrapped := _WRAPPED.fullmatch(content, start, end)):
        start, end = wrapped.span(2)
    before = messages[index - 1]
    bounds_a_call = index and not is_reply and before["role"] == "assistant" and not is_only_text(before)
    inside = (_mark(_START, index) if bounds_a_call else "") + content[start:end] + _mark(_END, index)
    return message | {"content": content[:start] + inside + content[end:]}


def _mark(kind: str, number: int) -> str:
    return f"~@5073{kind}{number}@~"
