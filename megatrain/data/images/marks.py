"""Each of a record's images as one character in its text, however the record gives them."""

import json
import mimetypes
import re
from typing import Any

from megatrain.data.batch import BadRecord, Record
from megatrain.data.chat.messages import speaker_of, spelled_messages
from megatrain.data.events import has_items

_FIRST_MARK = 0x10F000
_MOST_IMAGES = 0xF00
MARK = re.compile(f"([{chr(_FIRST_MARK)}-{chr(_FIRST_MARK + _MOST_IMAGES - 1)}])")
"""Private characters, which no text has."""
TAG = "<image>"

_PARTS = ("image", "image_url", "input_image")
_SOURCE_KEYS = ("image", "image_url", "url", "path", "base64")
_BEFORE_THE_PROMPT = ("system", "history")
_PROMPTS = ("messages", "conversations", "conversation", "instruction", "input", "prompt")
_ANSWERS = ("completion", "output", "chosen", "rejected")
_MAY_HAVE_PARTS = re.compile("|".join(f"""["']{part}["']""" for part in _PARTS))


def mark_of(index: int) -> str:
    return chr(_FIRST_MARK + index)


def index_of(mark: str) -> int:
    return ord(mark) - _FIRST_MARK


def with_marks(record: Record) -> tuple[Record, list[Any]]:
    """The record, and the source of each mark's image. A record without images is left as it is."""
    name, column = _column(record)
    if not column and not any(_has_parts(record.get(field)) for field in (*_PROMPTS, *_ANSWERS)):
        return record, []
    _check_count(column)
    marker = _Marker(column)
    marked = marker.marked(record)
    if column and not marker.most_taken and len(marker.sources) == len(column):
        marker.opening = "".join(map(mark_of, range(len(column))))
        marked = marker.marked(record)
    elif marker.most_taken != len(column):
        raise BadRecord(
            f"it has {len(column)} in `{name}`, but places for {marker.most_taken}; "
            f"write one {TAG} or one image part for each"
        )
    return {key: value for key, value in marked.items() if key != name or not column}, marker.sources


def image_in(source: Any) -> Any:
    """The image that a source names, without the mapping that `datasets` or an API puts around it."""
    while isinstance(source, dict):
        source = next((source[key] for key in ("bytes", "path", "url") if source.get(key)), None)
    return source


def _check_count(sources: list[Any]) -> None:
    if len(sources) > _MOST_IMAGES:
        raise BadRecord(f"it has more than {_MOST_IMAGES} images")


def _column(record: Record) -> tuple[str, list[Any]]:
    several, one = record.get("images"), record.get("image")
    if has_items(several):
        return "images", _listed(several)
    # A string that names no picture, as of a container's image, is a field like any other.
    if isinstance(one, str) and not one.startswith(("http://", "https://", "data:", "[")):
        # The system's table of types may lack these.
        is_picture = one.lower().endswith((".webp", ".jfif")) or "image" in str(mimetypes.guess_type(one)[0])
        has_place = any(TAG in str(record.get(field)) for field in _PROMPTS)
        return "image", [one] if one and (is_picture or has_place) else []
    return "image", _listed(one) if has_items(one) or hasattr(one, "getexif") else []


def _listed(value: Any) -> list[Any]:
    if isinstance(value, str) and value.lstrip().startswith("["):  # A CSV file's cell.
        try:
            value = json.loads(value)
        except ValueError as error:
            raise BadRecord(f"its images are a string that is not valid JSON: {error}") from None
    return [each for each in value if each is not None] if isinstance(value, list) else [value]


def _has_parts(value: Any) -> bool:
    if isinstance(value, str):
        return value.lstrip().startswith("[") and bool(_MAY_HAVE_PARTS.search(value))
    if isinstance(value, dict):
        return value.get("type") in _PARTS or _has_parts(value.get("content"))
    return isinstance(value, list) and any(map(_has_parts, value))


class _Marker:
    def __init__(self, column: list[Any]) -> None:
        self.sources, self._column = list(column), len(column)
        self.most_taken = self._taken = 0
        self.opening = ""
        """The marks of images that have no place, which go before the first question."""
        self._first_question: str | None = None

    def marked(self, record: Record) -> Record:
        changed: Record = {}
        self._taken = 0
        for name in (*_BEFORE_THE_PROMPT, *_PROMPTS, *_ANSWERS):
            if (value := record.get(name)) is None:
                continue
            value = (spelled_messages(value, name) or value) if isinstance(value, str) else value
            in_prompt = self._taken
            # A field may hold the whole conversation again.
            if name not in ("input", *_BEFORE_THE_PROMPT) and in_prompt == self._column:
                self._taken = 0
            if isinstance(value, str):
                role = "user" if name in _PROMPTS else "system" if name == "system" else "assistant"
                changed[name] = self._text(value, role)
            elif isinstance(value, list | dict):
                changed[name] = [self._message(m) for m in (value if isinstance(value, list) else [value])]
            self._taken = in_prompt if name in _ANSWERS else max(in_prompt, self._taken)
        return record | changed

    def _message(self, message: Any) -> Any:
        if isinstance(message, list) and len(message) == 2 and isinstance(message[0], str):
            return [self._text(message[0], "user"), message[1]]  # Alpaca's history.
        if not isinstance(message, dict):
            return message
        key, role = "content" if message.get("content") is not None else "value", speaker_of(message)
        content = message.get(key)
        if isinstance(content, str):
            return message | {key: self._text(content, role)}
        if isinstance(content, list):
            return message | {key: [self._part(part, role) for part in content]}
        return message

    def _part(self, part: Any, role: str | None) -> Any:
        if isinstance(part, str):
            return self._text(part, role)
        if not isinstance(part, dict):
            return part
        if part.get("type") not in _PARTS:
            return (
                part | {"text": self._text(part["text"], role)} if isinstance(part.get("text"), str) else part
            )
        if role == "assistant":
            raise BadRecord("a reply has an image, and a model can only be trained to write text")
        key = next((key for key in _SOURCE_KEYS if part.get(key) is not None), None)
        if key is None:
            return {"type": "text", "text": self._next_mark()}
        source = f"data:;base64,{part[key]}" if key == "base64" else part[key]
        if source not in self.sources[self._column :]:
            self.sources.append(source)
            _check_count(self.sources)
        return {"type": "text", "text": mark_of(self.sources.index(source, self._column))}

    def _text(self, text: str, role: str | None) -> str:
        if role == "assistant" or not self._column:
            return text
        if self.opening and role == "user" and self._first_question in (None, text):
            self._first_question = text
            return self.opening + text
        return re.sub(TAG, lambda _: self._next_mark(), text)

    def _next_mark(self) -> str:
        self._taken += 1
        self.most_taken = max(self.most_taken, self._taken)
        return mark_of(min(self._taken, _MOST_IMAGES) - 1)
