"""Renders conversations with a tokenizer's chat template."""

import copy
import datetime
import inspect
import json
import re
from typing import Any

from megatrain.config.chat import ChatConfig
from megatrain.data.batch import BadRecord
from megatrain.data.chat.messages import Message
from megatrain.data.chat.records import Conversation

_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


class ChatTemplate:
    """`apply_chat_template` with the run's variables, on a day that doesn't change."""

    def __init__(self, tokenizer: Any, chat: ChatConfig) -> None:
        self._tokenizer = tokenizer
        self._variables = chat.template_kwargs
        self._reserved = {"messages", *inspect.signature(tokenizer.apply_chat_template).parameters}
        self._reserved.remove("documents")
        # Such a tokenizer encodes these as text inside messages, and then can't say where its tokens lie.
        added = tokenizer.added_tokens_decoder.values() if tokenizer.sanitize_control_tokens else []
        self._sanitized_tokens = [token.content for token in added if token.special]
        sources = [tokenizer.get_chat_template(), tokenizer.get_chat_template(tools=[{}])]
        day = chat.date or datetime.date.today()
        self._without_tools, self._with_tools = (_on_day(source, day) for source in sources)
        self.date = day if any(_TODAY.search(source) for source in sources) else None
        """The day printed, if the template prints one."""
        self.source = "\n".join(dict.fromkeys(sources))
        self.after_reply = self.after_call = ""
        """What ends a conversation's last turn, if the template leaves that to the next turn's header."""

    def render(self, conversation: Conversation, generation_prompt: bool = False) -> str:
        text, last = self._apply(conversation, generation_prompt), conversation.messages[-1]
        if generation_prompt or last["role"] != "assistant":
            return text
        return text + (self.after_call if "tool_calls" in last else self.after_reply)

    def _apply(self, conversation: Conversation, generation_prompt: bool) -> str:
        variables = self._variables | conversation.variables
        if reserved := sorted(variables.keys() & self._reserved):
            raise BadRecord(f"{reserved} can't be set as template variables")
        if any(token in repr(conversation.messages) for token in self._sanitized_tokens):
            raise BadRecord(
                "a message spells a control token, which this tokenizer doesn't allow in messages"
            )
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
