"""The model's own way to write a tool call, and to be told its result. Both are learnt from its template."""

import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from transformers import PreTrainedConfig
from transformers.utils.chat_parsing import parse_response
from transformers.utils.chat_parsing.response_templates import load_response_template

from megatrain.config.chat import ChatConfig
from megatrain.data.batch import BadRecord
from megatrain.data.chat.formatter import ChatFormatter
from megatrain.data.chat.messages import Message
from megatrain.data.chat.records import Conversation
from megatrain.data.chat.rows import SpanTokenizer
from megatrain.errors import UserError
from megatrain.kernels.packing import Ids

_QUESTION: Message = {"role": "user", "content": "Question81"}
_ARGUMENT, _TOKEN = "Argument85", "~@5076@~"
_PROBE = {"name": "look_up", "arguments": {"key": _ARGUMENT, "count": 2}}
_TYPES = {
    "key": {"type": "string", "description": "A key."},
    "count": {"type": "integer", "description": "A count."},
}
_PARAMETERS = {"type": "object", "properties": _TYPES}
_TOOLS = [
    {"type": "function", "function": {"name": "look_up", "description": "Looks.", "parameters": _PARAMETERS}}
]


def _template(opens: str, closes: str, content: str, **arguments: str) -> dict[str, Any]:
    function = {"name": "{name}", "arguments": "{content}"} if "<name>" in opens else "{content}"
    calls = {"open_pattern": opens, "close_pattern": closes, "content": content, "content_args": arguments}
    return {
        "start_anchor": _TOKEN,
        "fields": {
            "reasoning_content": {"open": "<think>", "close": "</think>"},
            "tool_calls": calls | {"repeats": True, "transform": {"type": "function", "function": function}},
            "content": {},
        },
    }


# Without a response template: ours and Qwen's, Qwen-Coder's, GLM's, Llama's, Mistral's, gpt-oss's.
_COMMON_FORMATS = [
    _template(r"\s*<tool_call>", r"</tool_call>\s*", "json"),
    _template(
        r"\s*<tool_call>\s*<function=(?P<name>[^>]+)>",
        r"</function>\s*</tool_call>\s*",
        "xml-inline",
        tag_pattern=r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>",
    ),
    _template(
        r"\s*<tool_call>(?P<name>[^<\s]+)",
        r"</tool_call>\s*",
        "xml-inline",
        tag_pattern=r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
    ),
    _template(r'(?:<\|python_tag\|>)?\{"name": "(?P<name>[^"]+)", "parameters":', r"\}\s*\Z", "json"),
    _template(r"\[TOOL_CALLS\](?P<name>[^\[]+)\[ARGS\]", r"(?=\[TOOL_CALLS\])|\Z", "json"),
    _template(r" to=functions\.(?P<name>[\w.-]+).{0,60}?<\|message\|>", r"\Z", "json"),
]


class ToolFormat:
    """Refuses, when built, a template whose calls can't be read back."""

    def __init__(self, tokenizer: Any, chat: ChatConfig, architecture: PreTrainedConfig) -> None:
        from transformers.cli.serving.utils import get_response_template  # Slow to import.

        self._formatter, self._tokenizer = ChatFormatter(tokenizer, chat), tokenizer
        self._tokens, self._plain = SpanTokenizer(tokenizer), SpanTokenizer(tokenizer, added_tokens=False)
        self._added = {text: index for text, index in tokenizer.get_added_vocab().items() if text.strip()}
        self._spellings = re.compile(
            "|".join(map(re.escape, sorted(self._added, key=len, reverse=True))) or "(?!)"
        )
        try:
            self._parser, self._reads_stop = self._find_parser(get_response_template(tokenizer, architecture))
            self.results(Conversation([], _TOOLS), [_result(0, "look_up", "Result86")])
        except BadRecord as error:
            raise UserError(
                f"rl.tools: {error}. Give the tokenizer a `response_template`, or run sft with "
                "chat.template: chatml first"
            ) from None

    def parse(self, opened: str, text: str, stop: str, tools: list[dict[str, Any]] | None) -> Message:
        """A turn as a message. `opened` is what the template wrote of it. Raises ValueError if malformed."""
        try:
            message = parse_response(
                opened + text + stop * self._reads_stop, self._parser, prefix="", tools=[*(tools or [])]
            )
            for call in message.get("tool_calls", []):
                function = call["function"]
                if not isinstance(function["name"], str) or not isinstance(
                    function.setdefault("arguments", {}), dict
                ):
                    raise TypeError
        except (KeyError, TypeError, AttributeError, RecursionError):
            raise ValueError("a call needs a name, and its arguments as an object") from None
        return {"role": "assistant", "content": ""} | message

    def results(self, settings: Conversation, results: list[Message]) -> Ids:
        """From the end of a turn to the start of the next. `settings` has the tools and variables."""
        spelt = [
            each for result in results for each in self._spellings.findall(_without_mark(result["content"]))
        ]
        hidden = [
            result | {"content": self._spellings.sub(_TOKEN, _without_mark(result["content"]))}
            for result in results
        ]
        calls = [_call(index, result["name"], {"key": _ARGUMENT}) for index, result in enumerate(results)]
        try:
            text = self._render(settings, calls, hidden)
        except BadRecord:  # Some templates take one call in a turn.
            text = self._render(settings, calls[:1], hidden)
        stop = self._end_of_call(text)
        first, *others = text[stop.start() :].split(_TOKEN)
        parts = [self._tokens.encode(first)[0][1:]]
        for spelling, following in zip(spelt, others, strict=False):
            parts += [self._as_text(spelling), self._tokens.encode(following)[0]]
        return np.concatenate(parts)

    def _find_parser(self, own: dict[str, Any] | None) -> tuple[Any, bool]:
        """The first that reads back a call which the template wrote, and whether it needs the stop token."""
        settings, template = Conversation([_QUESTION], _TOOLS), self._formatter.template
        if not self._formatter.layout.writes_tool_calls:
            raise BadRecord("the chat template doesn't write tool calls")
        reply = {"role": "assistant", "content": "", "tool_calls": [_call(0, "look_up", _PROBE["arguments"])]}
        whole = template.render(replace(settings, messages=[_QUESTION, reply]))
        stop, header = self._end_of_call(whole), self._formatter.layout.openings["user"].header
        turn = whole[: stop.start()].rpartition(_QUESTION["content"])[2].split(header or _TOKEN, 1)[-1]
        for candidate, ending in [*[(own, stop[0])] * bool(own), *((each, "") for each in _COMMON_FORMATS)]:
            with suppress(ValueError, KeyError, TypeError):
                parser = load_response_template(candidate)
                calls = parse_response(turn + ending, parser, prefix="", tools=[*_TOOLS])["tool_calls"]
                if [call["function"] for call in calls] == [_PROBE]:
                    return parser, bool(ending)
        raise BadRecord(f"no known format reads the chat template's call {turn[-200:]!r}")

    def _render(self, settings: Conversation, calls: list[Message], results: list[Message]) -> str:
        messages = [_QUESTION, {"role": "assistant", "content": "", "tool_calls": calls}, *results]
        return self._formatter.template.render(replace(settings, messages=messages), generation_prompt=True)

    def _end_of_call(self, text: str) -> re.Match[str]:
        stop = self._formatter.layout.turn_end.search(text, max(0, text.find(_ARGUMENT)))
        if stop is None or stop[0] not in self._added:
            raise BadRecord("the chat template doesn't end a call with a token to stop at")
        return stop

    def _as_text(self, spelling: str) -> Ids:
        ids = self._plain.encode(spelling)[0]
        if self._added[spelling] not in ids:
            return ids
        # The vocabulary itself has the piece.
        return np.concatenate([self._plain.encode(character)[0] for character in spelling])


def result_messages(results: list[tuple[str, str]]) -> list[Message]:
    return [_result(index, name, content) for index, (name, content) in enumerate(results)]


def _call(index: int, name: str, arguments: Any) -> Message:
    return {"id": f"call{index:05d}", "type": "function", "function": {"name": name, "arguments": arguments}}


def _result(index: int, name: str, content: str) -> Message:
    return {"role": "tool", "name": name, "tool_call_id": f"call{index:05d}", "content": content}


def _without_mark(text: str) -> str:
    return text.replace(_TOKEN, "~")
