"""Renders conversations with a tokenizer's chat template."""

import copy
import datetime
import inspect
import json
import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

from megatrain.config.chat import ChatConfig
from megatrain.data.batch import BadRecord
from megatrain.data.chat.messages import Message
from megatrain.data.chat.records import Conversation
from megatrain.data.images.marks import MARK, mark_of

_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_PROBE = "Question81"


class ChatTemplate:
    """`apply_chat_template` with the run's variables, on a day that doesn't change."""

    def __init__(self, tokenizer: Any, chat: ChatConfig) -> None:
        self._tokenizer = tokenizer
        self._variables = chat.template_kwargs
        self._reserved = {"messages", *inspect.signature(tokenizer.apply_chat_template).parameters}
        self._reserved.remove("documents")
        sources = [tokenizer.get_chat_template(), tokenizer.get_chat_template(tools=[{}])]
        day = chat.date or datetime.date.today()
        self._without_tools, self._with_tools = (_on_day(source, day) for source in sources)
        self.date = day if any(_TODAY.search(source) for source in sources) else None
        """The day printed, if the template prints one."""
        self.source = "\n".join(dict.fromkeys(sources))
        self.after_reply = self.after_call = ""
        """What ends a conversation's last turn, if the template leaves that to the next turn's header."""
        self._image_token = self._bare_image = ""
        self._takes_only_parts = False
        if not self._writes(_PROBE, _PROBE):  # As LLaVA's passes over a content that is a string.
            self._takes_only_parts = True
            self._takes_only_parts = self._writes(_PROBE, _PROBE)

    def learn_images(self, token: str, bare: str) -> None:
        """Images' marks then go where the template writes images. `bare` is for one that writes none."""
        self._image_token = token
        if not self._writes(mark_of(0) + _PROBE, mark_of(0)):
            self._bare_image = bare

    def _writes(self, content: str, wanted: str) -> bool:
        with suppress(BadRecord):
            return wanted in self._apply(Conversation([{"role": "user", "content": content}]), False)
        return False

    def render(self, conversation: Conversation, generation_prompt: bool = False) -> str:
        text, last = self._apply(conversation, generation_prompt), conversation.messages[-1]
        if generation_prompt or last["role"] != "assistant":
            return text
        return text + (self.after_call if "tool_calls" in last else self.after_reply)

    def _apply(self, conversation: Conversation, generation_prompt: bool) -> str:
        messages = conversation.messages
        marks = (
            [mark for each in messages for mark in MARK.findall(each["content"])] if self._image_token else []
        )
        if marks or self._takes_only_parts:
            conversation = replace(conversation, messages=[self._as_taken(each) for each in messages])
        text = self._run(conversation, generation_prompt)
        if not marks:
            return text
        first, *rest = text.split(self._image_token)
        if len(rest) != len(marks):
            raise BadRecord(f"it has {len(marks)} images, but its rendering has {len(rest)} image tokens")
        return first + "".join(mark + after for mark, after in zip(marks, rest, strict=True))

    def _as_taken(self, message: Message) -> Message:
        content = MARK.sub(self._bare_image, message["content"]) if self._bare_image else message["content"]
        pieces = MARK.split(content) if self._image_token else [content]
        if len(pieces) == 1 and not self._takes_only_parts:
            return message | {"content": content}
        parts = [
            {"type": "image"} if index % 2 else {"type": "text", "text": piece}
            for index, piece in enumerate(pieces)
            if piece or len(pieces) == 1
        ]
        return message | {"content": parts}

    def _run(self, conversation: Conversation, generation_prompt: bool) -> str:
        variables = self._variables | conversation.variables
        if reserved := sorted(variables.keys() & self._reserved):
            raise BadRecord(f"{reserved} can't be set as template variables")
        options = {
            "tools": conversation.tools,
            "chat_template": self._with_tools if conversation.tools else self._without_tools,
            "add_generation_prompt": generation_prompt,
            "tokenize": False,
            **variables,
        }
        try:
            try:
                return self._tokenizer.apply_chat_template(conversation.messages, **options)
            except TypeError:  # Some templates join a call's arguments to other text.
                messages = [_with_arguments_as_text(message) for message in conversation.messages]
                return self._tokenizer.apply_chat_template(messages, **options)
        except Exception as error:  # A template is a program, and can fail in any way.
            raise BadRecord(f"the chat template failed: {str(error)[:300]!r}") from None


def _with_arguments_as_text(message: Message) -> Message:
    message = copy.deepcopy(message)
    for call in message.get("tool_calls", []):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return message


def _on_day(source: str, day: datetime.date) -> str:
    return _TODAY.sub(lambda call: json.dumps(day.strftime(call[2]), ensure_ascii=False), source)
