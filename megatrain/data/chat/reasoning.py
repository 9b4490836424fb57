"""Gives a reply's reasoning to a chat template in the form that the template writes.

Records hold it in a field or between tags in the text. A template reads one of several fields, or the tags,
or strips it as it would from a chat's history, although the last reply's is what there is to learn.
"""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from megatrain.data.batch import BadRecord
from megatrain.data.chat.messages import Message
from megatrain.data.chat.records import Conversation
from megatrain.data.chat.template import ChatTemplate

_TAG = re.compile(r"</?((?:\w+:)?(?:think|thinking|thought|reasoning))>")
_ANY_TAG = re.compile(r"<[^<>\s'\"]{2,40}>|\[/?[A-Z_]{2,40}\]")
_FIELDS = ("reasoning_content", "thinking", "reasoning", "thought")
_QUESTION, _THOUGHT, _REPLY = "Question81", "Hm87", "Reply82"
# They stand in for a reply's start and its tags while the template runs, so that it strips nothing.
_REPLY_START, _OPENER, _CLOSER = (f"~@5074{name}@~" for name in ("reply", "thought", "/thought"))


@dataclass(frozen=True)
class ReasoningStyle:
    field: str | None
    """The message's field that the template writes as reasoning."""
    tag: str | None = None
    """The name in a tag such as `<think>`, if the template spells one."""
    prefill: str = ""
    """The opening tag, if the generation prompt ends in it."""
    strips: bool = False
    """It drops reasoning that is in the text."""
    doubles: bool = False
    """It writes a block of its own before one that is in the text."""
    adds_opener: bool = False
    """It supplies the opening tag where the text has only the closing one."""

    def adapt(self, conversation: Conversation) -> Conversation:
        """It returns the same object if nothing needs to change."""
        given, question = conversation.messages, conversation.last_question
        messages = [
            self._adapted(message, index > question) if message["role"] == "assistant" else message
            for index, message in enumerate(given)
        ]
        return conversation if messages == given else replace(conversation, messages=messages)

    def restore(self, text: str) -> str:
        """The rendered text without the stand-ins, or the template's empty block before them."""
        if _REPLY_START not in text:
            return text
        opener, closer = f"<{self.tag}>", f"</{self.tag}>"
        text = re.sub(rf"(?:{opener}\s*)?(?:{closer}\s*)?{_REPLY_START}", "", text)
        return text.replace(_OPENER, opener).replace(_CLOSER, closer)

    def _adapted(self, message: Message, is_current: bool) -> Message:
        if self.tag:
            message = self._in_tags(message, is_current)
        if self.field not in (None, "reasoning_content") and "reasoning_content" in message:
            message = message | {self.field: message["reasoning_content"]}
        return message

    def _in_tags(self, message: Message, is_current: bool) -> Message:
        opener, closer, content = f"<{self.tag}>", f"</{self.tag}>", message["content"]
        is_opened, is_closed = content.lstrip().startswith(opener), closer in content
        if "reasoning_content" in message and not is_closed:
            if self.field or not is_current:
                return message
            message = dict(message)
            content = f"{opener}\n{message.pop('reasoning_content').strip()}\n{closer}\n\n{content}"
            is_opened = is_closed = True
        if not (is_opened or is_closed):
            return message
        mishandles = self.strips or self.doubles
        inside = content.lstrip().removeprefix(opener).lstrip("\n")
        if is_closed and mishandles and self.field and "reasoning_content" not in message:
            thought, _, answer = inside.partition(closer)
            return message | {"reasoning_content": thought.strip(), "content": answer.lstrip("\n")}
        hides = (is_current or self.doubles) and (mishandles or not is_closed)
        if is_current and self.prefill and (hides or not (is_opened or self.adds_opener)):
            content = self.prefill + inside
        if hides:
            content = _REPLY_START + content.replace(opener, _OPENER).replace(closer, _CLOSER)
        return message | {"content": content}


def tags_of(template: ChatTemplate) -> re.Pattern[str]:
    """Where the template may cut a message, and what may enclose reasoning in one."""
    tags = {*_ANY_TAG.findall(template.source), "<think>", "</think>", _REPLY_START, _OPENER, _CLOSER}
    return re.compile(f"({'|'.join(map(re.escape, sorted(tags)))})")


def learn_reasoning(template: ChatTemplate, variables: dict[str, Any]) -> ReasoningStyle:
    def after_question(*replies: Message) -> str:
        messages = [{"role": "user", "content": _QUESTION}, *({"role": "assistant", **r} for r in replies)]
        with suppress(BadRecord):
            text = template.render(Conversation(messages, variables=variables), generation_prompt=not replies)
            return text.partition(_QUESTION)[2]
        return ""

    written = (name for name in _FIELDS if _THOUGHT in after_question({"content": _REPLY, name: _THOUGHT}))
    field, tags = next(written, None), _TAG.findall(template.source)
    if not tags:
        return ReasoningStyle(field)
    tag = max(tags, key=tags.count)
    opener, closer = f"<{tag}>", f"</{tag}>"
    bare = f"{_THOUGHT}\n{closer}\n\n{_REPLY}"
    whole = after_question({"content": f"{opener}\n{bare}"})
    prefill = re.search(rf"{opener}\s*\Z", after_question())
    return ReasoningStyle(
        field,
        tag,
        prefill=prefill[0] if prefill else "",
        strips=_THOUGHT not in whole,
        doubles=whole.count(opener) > 1 or whole.count(closer) > 1,
        adds_opener=opener in after_question({"content": bare}),
    )
