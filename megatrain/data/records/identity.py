"""What makes two records copies of each other: the content that reaches the row, and nothing else."""

import hashlib
import json
import os
import re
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
from megatrain.data.images.marks import image_in, with_marks

Identify = Callable[[Record], Any]
"""Gives a record's content as JSON values, or the record itself if that isn't known."""


def content_key(record: Record, identify: Identify, folder: str) -> int:
    """A hash of the record's content, whose images' paths start from `folder`."""
    return int.from_bytes(hashlib.blake2b(_content(record, identify, folder), digest_size=8).digest())


def held_out_place(record: Record, identify: Identify) -> float:
    """A number from 0 to 1. The record is held out if that is under the share."""
    return int.from_bytes(hashlib.blake2b(_content(record, identify, None), digest_size=6).digest()) / 2**48


def _content(record: Record, identify: Identify, folder: str | None) -> bytes:
    """The bytes to hash. `folder` is None for holding out, where too many may safely count as copies."""
    content: Any = record
    with suppress(BadRecord, RecursionError):  # The encoder will say what is wrong with it.
        marked, images = (record, []) if identify is document_content else with_marks(record)
        content = identify(marked)
        if content is marked and folder is None:
            content = document_content(record)
        elif images:
            content = [content, [_image(source, folder) for source in images]]
    text = content if isinstance(content, str) else json.dumps(content, sort_keys=True, default=_as_json)
    return text.encode(errors="surrogatepass")


def _image(source: Any, folder: str | None) -> Any:
    """An image's bytes, URL or whole path."""
    source = image_in(source)
    if folder is None or not isinstance(source, str) or re.match(r"\w+:", source):
        return source
    return os.path.normpath(os.path.join(os.path.realpath(folder), source))


def document_content(record: Record) -> Any:
    """The text or the token ids."""
    if isinstance(text := record.get("text"), str):
        return text
    return record.get("input_ids", record)


def conversation_content(record: Record) -> Any:
    if not has_conversation(record):
        return record.get("input_ids", record)
    parsed = with_messages_parsed(record)
    try:
        return _said(read_conversation(parsed))
    except BadRecord:  # Distillation also takes prompts alone.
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
