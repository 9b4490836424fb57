"""The model's own way to write a tool call, and to be told its result. Both are learnt from its template."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

from transformers import PreTrainedConfig
from transformers.utils.chat_parsing import parse_response
from transformers.utils.chat_parsing.response_templates import load_response_template

from megatrain.config.chat import ChatConfig
from megatrain.data.batch import BadRecord
from megatrain.data.chat.formatter import ChatFormatter
from megatrain.data.chat.layout import ARGUMENT, QUESTION, TOOLS
from megatrain.data.chat.messages import Message
from megatrain.data.chat.records import Conversation
from megatrain.data.chat.tokenizing import SpanTokenizer
from megatrain.errors import UserError
from megatrain.kernels.packing import Ids

_NOWHERE = "~@5077@~"
# Arguments that a parser should read back, the hardest first. The template itself may trim, or escape.
_SPACED = f"  {ARGUMENT} \n"
_TRIED_ARGUMENTS = (f"{_SPACED}</parameter> </arg_value> </tool_call> \n", _SPACED, ARGUMENT)
_TRIMMED_VALUE = r"\s*(?P<value>.*?)\s*"


def _template(opens: str, closes: str, content: str, **arguments: str) -> dict[str, Any]:
    function = {"name": "{name}", "arguments": "{content}"} if "<name>" in opens else "{content}"
    calls = {"open_pattern": opens, "close_pattern": closes, "content": content, "content_args": arguments}
    return {
        "start_anchor": _NOWHERE,
        "fields": {
            "reasoning_content": {"open": "<think>", "close": "</think>"},
            "tool_calls": calls | {"repeats": True, "transform": {"type": "function", "function": function}},
            "content": {},
        },
    }


def _value_until(closer: str, opener: str) -> str:
    """An argument may spell its `closer`. It ends at the one before the next `opener`, or at the last."""
    return rf"(?P<value>.*?){closer}(?=\s*{opener}|(?!.*?{closer}))"


# Any earlier one in the same call is part of an argument.
_END_OF_CALL = r"</tool_call>(?!(?:(?!<tool_call>)[\s\S])*?</tool_call>)\s*"
# Without a response template: ours and Qwen's, Qwen-Coder's, GLM's, Llama's, Mistral's, gpt-oss's.
_COMMON_FORMATS = [
    _template(r"\s*<tool_call>", r"(?<=\}\s*)" + _END_OF_CALL, "json"),
    _template(
        r"\s*<tool_call>\s*<function=(?P<name>[^>]+)>",
        r"</function>\s*" + _END_OF_CALL,
        "xml-inline",
        tag_pattern=r"<parameter=(?P<key>[^>]+)>\n?" + _value_until(r"\n?</parameter>", "<parameter="),
    ),
    _template(
        r"\s*<tool_call>(?P<name>[^<\s]+)",
        r"(?<=(?:</arg_value>|<tool_call>[^<\s]+)\s*)" + _END_OF_CALL,
        "xml-inline",
        tag_pattern=r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>"
        + _value_until("</arg_value>", "<arg_key>"),
    ),
    _template(r'(?:<\|python_tag\|>)?\{"name": "(?P<name>[^"]+)", "parameters":', r"\}\s*\Z", "json"),
    _template(r"\[TOOL_CALLS\](?P<name>[^\[]+)\[ARGS\]", r"(?=\[TOOL_CALLS\])|\Z", "json"),
    _template(r" to=functions\.(?P<name>[\w.-]+).{0,60}?<\|message\|>", r"\Z", "json"),
]


class ToolFormat:
    """A template's form of calls and results. A template whose calls can't be read back is refused."""

    def __init__(self, tokenizer: Any, chat: ChatConfig, architecture: PreTrainedConfig) -> None:
        from transformers.cli.serving.utils import get_response_template  # Slow to import.

        self._formatter = ChatFormatter(tokenizer, chat.model_copy(update={"markers": "text"}))
        self._tokens, self._added = SpanTokenizer(tokenizer), tokenizer.get_added_vocab()
        try:
            self._parser, self._reads_stop = self._find_parser(get_response_template(tokenizer, architecture))
            self.results(Conversation([], TOOLS), result_messages([("look_up", "Result86")]))
        except BadRecord as error:
            raise UserError(
                f"rl.tools: {error}. Give the tokenizer a `response_template`, or run sft with "
                "chat.template: chatml first"
            ) from None
        prompt = self._formatter.format_prompt(Conversation([QUESTION], TOOLS)).text
        if "look_up" not in prompt and "tools" not in chat.allow_dropped:
            raise UserError(
                "rl.tools: the chat template doesn't tell the model of its tools. Set chat.template to "
                "one that does, or describe them in the system text and add `tools` to chat.allow_dropped"
            )

    def parse(self, opened: str, text: str, stop: str, tools: list[dict[str, Any]] | None) -> Message:
        """A turn as a message. `opened` is what the template wrote of it. Raises ValueError if malformed."""
        try:
            turn = opened + text + stop * self._reads_stop
            message = parse_response(turn, self._parser, prefix="", tools=[*(tools or [])])
            for function in (call["function"] for call in message.get("tool_calls", [])):
                name, arguments = function["name"], function.setdefault("arguments", {})
                if not (isinstance(name, str) and isinstance(arguments, dict)):
                    raise TypeError
        except (KeyError, TypeError, AttributeError, RecursionError):
            raise ValueError("a call needs a name, and its arguments as an object") from None
        return {"role": "assistant", "content": ""} | message

    def results(self, settings: Conversation, results: list[Message]) -> Ids:
        """The ids between one turn and the next. `settings` has the tools and variables."""
        calls = [_call(index, result["name"], {"key": ARGUMENT}) for index, result in enumerate(results)]
        try:
            text = self._render(settings, calls, results)
        except BadRecord:  # Some templates take one call in a turn.
            text = self._render(settings, calls[:1], results)
        return self._tokens.encode(text[self._end_of_call(text).start() :])[0][1:]

    def _find_parser(self, own: dict[str, Any] | None) -> tuple[Any, bool]:
        """The parser that best reads back the template's calls, and whether it needs the stop token."""
        if not self._formatter.layout.writes_tool_calls:
            raise BadRecord("the chat template doesn't write tool calls")
        candidates = [(each, True) for each in _untrimmed(own)] + [(each, False) for each in _COMMON_FORMATS]
        header = self._formatter.layout.openings["user"].header
        for argument in _TRIED_ARGUMENTS:
            call = _call(0, "look_up", {"key": argument, "count": 2})
            reply = {"role": "assistant", "content": "", "tool_calls": [call]}
            whole = self._formatter.template.render(Conversation([QUESTION, reply], TOOLS))
            stop = self._end_of_call(whole)
            turn = whole[: stop.start()].rpartition(QUESTION["content"])[2].split(header or _NOWHERE, 1)[-1]
            for candidate, reads_stop in candidates:
                with suppress(ValueError, KeyError, TypeError):
                    parser = load_response_template(candidate)
                    parsed = parse_response(turn + stop[0] * reads_stop, parser, prefix="", tools=[*TOOLS])
                    if [each["function"] for each in parsed["tool_calls"]] == [call["function"]]:
                        return parser, reads_stop
        raise BadRecord(f"no known format reads the chat template's call {turn[-200:]!r}")

    def _render(self, settings: Conversation, calls: list[Message], results: list[Message]) -> str:
        messages = [QUESTION, {"role": "assistant", "content": "", "tool_calls": calls}, *results]
        conversation = self._formatter.markers.conversation_as_text(replace(settings, messages=messages))
        return self._formatter.template.render(conversation, generation_prompt=True)

    def _end_of_call(self, text: str) -> re.Match[str]:
        stop = self._formatter.layout.turn_end.search(text, max(0, text.find(ARGUMENT)))
        if stop is None or stop[0] not in self._added:
            raise BadRecord("the chat template doesn't end a call with a token to stop at")
        return stop


def _untrimmed(own: dict[str, Any] | None) -> list[dict[str, Any]]:
    """A model's response template, and forms of it that leave an argument's outer white space alone."""
    if not own:
        return []
    text, trimmed = json.dumps(own), json.dumps(_TRIMMED_VALUE)[1:-1]
    forms = (text.replace(trimmed, trimmed.replace(r"\\s*", edge)) for edge in (r"\\s*", "", r"\\n?"))
    return [json.loads(form) for form in dict.fromkeys(forms)]


def result_messages(results: list[tuple[str, str]]) -> list[Message]:
    return [
        {"role": "tool", "name": name, "tool_call_id": f"call{index:05d}", "content": content}
        for index, (name, content) in enumerate(results)
    ]


def _call(index: int, name: str, arguments: Any) -> Message:
    return {"id": f"call{index:05d}", "type": "function", "function": {"name": name, "arguments": arguments}}
