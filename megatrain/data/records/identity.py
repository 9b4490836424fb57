"""What makes two records copies of each other: the content that reaches the row, and nothing else."""

import hashlib
import json
import posixpath
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from megatrain.data.batch import BadRecord, Record
from megatrain.data.chat.records import (
    Conversation,
    has_conversation,
    read_conversation,
    read_pair,
    read_prompt,
    with_messages_parsed,
)
from megatrain.data.images.marks import with_marks

Identify = Callable[[Record], Any]
"""Gives a record's content as JSON values, or raises `BadRecord`."""
KEY_RANGE = 1 << 64


def content_key(record: Record, identify: Identify, folder: str = "") -> int:
    """A hash of the record's content. With `folder`, images' paths are taken from there."""
    content: Any = record
    with suppress(BadRecord, RecursionError):  # The encoder will say what is wrong with it.
        marked, images = (record, []) if identify is document_content else with_marks(record)
        content = identify(marked)
        if images:
            content = [content, [posixpath.join(folder, i) if isinstance(i, str) else i for i in images]]
    text = content if isinstance(content, str) else json.dumps(content, default=_as_json)
    return int.from_bytes(hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest())


def document_content(record: Record) -> Any:
    """The text or the token ids. A record with neither is for a task of the user's, and counts whole."""
    if isinstance(text := record.get("text"), str):
        return text.strip()
    return (
        record["input_ids"]
        if "input_ids" in record
        else dict(sorted(record.items(), key=lambda i: str(i[0])))
    )


def conversation_content(record: Record) -> Any:
    if not has_conversation(record):
        return record["input_ids"] if "input_ids" in record else document_content(record)
    parsed = with_messages_parsed(record)
    try:
        return _said(read_conversation(parsed))
    except BadRecord:  # Distillation also takes prompts alone, and a user's task anything.
        return prompt_content(parsed)


def pair_content(record: Record) -> Any:
    parsed = with_messages_parsed(record)
    try:
        return [_said(side) for side in read_pair(parsed)]
    except BadRecord:  # Two whole texts.
        return [parsed.get("chosen"), parsed.get("rejected")]


def prompt_content(record: Record) -> Any:
    return _said(read_prompt(with_messages_parsed(record))[0])


def _said(conversation: Conversation) -> list[Any]:
    """Templates trim the messages, and leave out reasoning from before the last question."""
    last_question = conversation.last_question
    return [
        [
            message["role"],
            str(message.get("content")).strip(),
            message.get("reasoning_content") if index > last_question else None,
            [call.get("function", call) for call in message.get("tool_calls", ())],
        ]
        for index, message in enumerate(conversation.messages)
    ]


def _as_json(value: Any) -> Any:
    if isinstance(value, bytes) or hasattr(value, "getexif"):  # An image.
        return hashlib.sha256(value if isinstance(value, bytes) else value.tobytes()).hexdigest()
    return value.tolist() if hasattr(value, "tolist") else repr(value)
