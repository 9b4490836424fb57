"""Keeps the turn markers that a message spells from becoming tokens.

Before the template runs, each spelling gets `BREAK` after its first character. Neither the template nor the
tokenizer then recognises it, and `SpanTokenizer` takes the break out again.
"""

import re
from collections.abc import Iterable
from dataclasses import replace
from itertools import groupby
from typing import Any

from megatrain.data.chat.messages import Message
from megatrain.data.chat.records import Conversation

BREAK = "~@5076@~"
"""No template trims or escapes these characters."""

_BRACKETED = re.compile(r"[<\[◁].+[>\]▷]")
# Other templates' markers: a tokenizer often has more than its own template writes.
_NAMED_AS_MARKER = re.compile(
    r"\W+(s|bos|eos|pad|eo[tm](_id)?|im_\w+|\w+_header_id|(begin|start|end).?of.?(text|turn|sentence)"
    r"|system|user|assistant|tool|observation|inst)\W+",
    re.IGNORECASE,
)
# Templates write these between turns, too, but they also look for them in messages.
_BELONGS_IN_MESSAGES = re.compile(r"think|thought|reason|\A</?tool_response>\Z", re.IGNORECASE)


def tag_tokens(tokenizer: Any) -> set[str]:
    """The added tokens that stand for structure, unlike added words and runs of spaces."""
    added = tokenizer.added_tokens_decoder.values()
    tags = {token.content for token in added if token.special or _BRACKETED.fullmatch(token.content)}
    return {tag for tag in tags if len(tag.strip()) > 1}


class Markers:
    """What stays text, by where it is spelled. Without arguments, nothing does."""

    def __init__(
        self, in_text: Iterable[str] = (), in_calls: Iterable[str] = (), in_results: Iterable[str] = ()
    ) -> None:
        self._in_text, self._in_calls, self._in_results = map(
            _first_characters, (in_text, in_calls, in_results)
        )

    @classmethod
    def of(cls, tokenizer: Any, template: str, between_turns: set[str]) -> "Markers":
        """`template` is Jinja source, and `between_turns` has the tags that it writes outside replies."""
        tags = tag_tokens(tokenizer)
        named = {tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token, tokenizer.unk_token}
        markers = {tag for tag in between_turns if not _BELONGS_IN_MESSAGES.search(tag)}
        markers |= {tag for tag in tags if tag in named or _NAMED_AS_MARKER.fullmatch(tag)} | {BREAK}
        # An argument must not end its call, and nothing that a tool returns has a meaning to keep.
        in_calls = markers | {tag for tag in tags if tag in template}
        every = in_calls | {
            token.content for token in tokenizer.added_tokens_decoder.values() if token.special
        }
        if tokenizer.sanitize_control_tokens:  # Its makers serve the model so.
            return cls(every, every, every)
        return cls(markers, in_calls, every)

    def opens(self, text: str) -> bool:
        return bool(self._in_text.match(text.lstrip()))

    def as_text(self, content: str, role: str) -> str:
        return _broken(content, self._in_results if role == "tool" else self._in_text)

    def conversation_as_text(self, conversation: Conversation) -> Conversation:
        return replace(
            conversation,
            messages=[self._message(message) for message in conversation.messages],
            tools=_broken(conversation.tools, self._in_calls),
            variables=_broken(conversation.variables, self._in_text),
        )

    def _message(self, message: Message) -> Message:
        spellings = self._in_results if message["role"] == "tool" else self._in_text
        return {
            key: _broken(value, self._in_calls if key == "tool_calls" else spellings)
            for key, value in message.items()
        }


def _first_characters(spellings: Iterable[str]) -> re.Pattern[str]:
    by_first = groupby(sorted(each for each in spellings if len(each) > 1), key=lambda each: each[0])
    patterns = [
        f"{re.escape(first)}(?={'|'.join(re.escape(each[1:]) for each in group)})"
        for first, group in by_first
    ]
    return re.compile("|".join(patterns) or r"\A(?!)")


def _broken(value: Any, spellings: re.Pattern[str]) -> Any:
    if isinstance(value, str):
        return spellings.sub(lambda first: first[0] + BREAK, value)
    if isinstance(value, dict):
        return {_broken(key, spellings): _broken(item, spellings) for key, item in value.items()}
    return [_broken(item, spellings) for item in value] if isinstance(value, list) else value
