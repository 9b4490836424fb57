"""Learns how a chat template opens and closes an assistant's turn, by rendering small conversations."""

import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from megatrain.data.batch import BadRecord
from megatrain.data.chat.messages import Message
from megatrain.data.chat.records import Conversation
from megatrain.data.chat.template import ChatTemplate

QUESTION: Message = {"role": "user", "content": "Question81"}
_REPLY: Message = {"role": "assistant", "content": "Reply82"}
_FOLLOW_UP: Message = {"role": "user", "content": "Question83"}
_LAST_REPLY: Message = {"role": "assistant", "content": "Reply84"}
ARGUMENT = "Argument85"
_FUNCTION = {"name": "look_up", "arguments": {"key": ARGUMENT}}
_CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "call00001", "type": "function", "function": _FUNCTION}],
}
_RESULT: Message = {"role": "tool", "name": "look_up", "tool_call_id": "call00001", "content": "Result86"}
_TYPES = {
    "key": {"type": "string", "description": "A key."},
    "count": {"type": "integer", "description": "A count."},
}
_PARAMETERS = {"type": "object", "properties": _TYPES}
TOOLS = [
    {"type": "function", "function": {"name": "look_up", "description": "Looks.", "parameters": _PARAMETERS}}
]
TWO_EXCHANGES = [QUESTION, _REPLY, _FOLLOW_UP, _LAST_REPLY]
TOOL_USE = [QUESTION, _CALL, _RESULT, _LAST_REPLY]


@dataclass(frozen=True)
class Opening:
    """What the template writes before the model's first token."""

    header: str
    """The text before every reply."""
    prefill: str
    """The rest of the generation prompt, such as `<think>`, which only some replies have."""


@dataclass(frozen=True)
class TurnLayout:
    openings: dict[str, Opening]
    """The openings by the role that spoke before, with "" for any other."""
    stops: tuple[str, ...]
    """What ends the turn that a model is generating."""
    turn_end: re.Pattern[str]
    """A pattern for the stops, and for what ends an earlier turn."""
    writes_tool_calls: bool


def common_prefix(first: str, second: str) -> str:
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return first[: next(differences, min(len(first), len(second)))]


def shared_start(first: str, second: str) -> str:
    """The common prefix, without the half of a tag or a word."""
    common = common_prefix(first, second)
    if len(common) == min(len(first), len(second)):
        return common
    return re.sub(r"(<[^<>]*|\[[^\[\]]*|\w+)\Z", "", common)


def learn_layout(
    template: ChatTemplate, variables: dict[str, Any], control_tokens: Collection[str], end_token: str | None
) -> TurnLayout:
    """It raises BadRecord with the reason if the template's replies can't be told from its other text."""
    probe = _Probe(template, Conversation([], variables=variables), token_finder(control_tokens), end_token)
    after_user, after_others = probe.openings([QUESTION])
    openings = {"user": after_user, "": after_others}
    stops = [probe.last_turn_end()]
    ends = probe.earlier_turn_end()
    with_tools = replace(probe, blank=replace(probe.blank, tools=TOOLS))
    writes_tool_calls = False
    with suppress(BadRecord):  # Many templates know nothing of tools.
        closing = with_tools.text_after(ARGUMENT, [QUESTION, _CALL])
        writes_tool_calls = True
        stops += with_tools.end_among(closing) or probe.find_tokens(closing)[-1:]
    with suppress(BadRecord):
        openings["tool"] = with_tools.openings([QUESTION, _CALL, _RESULT])[0]
    turn_end = re.compile("|".join(map(re.escape, dict.fromkeys(stops + ends))))
    return TurnLayout(openings, tuple(dict.fromkeys(stops)), turn_end, writes_tool_calls)


def learn_open_ends(template: ChatTemplate, control_tokens: Collection[str]) -> tuple[str, str]:
    """What must follow a last reply, and a last call, if only the next turn's header ends one, as in GLM."""
    probe = _Probe(template, Conversation([]), token_finder(control_tokens), None)
    exchange = template.render(Conversation([QUESTION, _REPLY]))
    if not exchange.rstrip().endswith(_REPLY["content"]):
        return "", ""
    after_reply = after_call = probe.next_header([QUESTION, _REPLY], _FOLLOW_UP)
    with suppress(BadRecord):
        with_tools = replace(probe, blank=Conversation([], TOOLS))
        after_call = with_tools.next_header([QUESTION, _CALL], _RESULT) or after_reply
    return after_reply, after_call


def token_finder(tokens: Collection[str]) -> Callable[[str], list[str]]:
    longest_first = sorted((token for token in tokens if token.strip()), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)").findall


@dataclass(frozen=True)
class _Probe:
    template: ChatTemplate
    blank: Conversation
    find_tokens: Callable[[str], list[str]]
    end_token: str | None

    def text_after(self, content: str, messages: list[Message], generation_prompt: bool = False) -> str:
        text = self.template.render(replace(self.blank, messages=messages), generation_prompt)
        if text.count(content) != 1:
            raise BadRecord("the chat template doesn't write each message's text once and unchanged")
        return text.partition(content)[2]

    def next_header(self, messages: list[Message], following: Message) -> str:
        """The control token that the template writes first for a further message."""
        before, after = (
            self.template.render(replace(self.blank, messages=each))
            for each in (messages, [*messages, following])
        )
        added = after[len(shared_start(before, after)) :].partition(following["content"])[0]
        if not after.startswith(before):  # It writes a turn differently once that is history.
            added = added.rpartition(_REPLY["content"])[2]
        tokens = self.find_tokens(added)
        return added[: added.index(tokens[0])] + tokens[0] if tokens else ""

    def _reply_variants(self, prompt: list[Message]) -> list[list[Message]]:
        """Continuations whose first turn a template may open differently; the first is the plainest."""
        variants = [[_REPLY, _FOLLOW_UP, _LAST_REPLY], [_REPLY], [_REPLY | {"reasoning_content": "Hm87"}]]
        return [reply for reply in [*variants, [_CALL]] if self._renders(prompt + reply)] or [[_REPLY]]

    def _renders(self, messages: list[Message]) -> bool:
        with suppress(BadRecord):
            return bool(self.template.render(replace(self.blank, messages=messages)))
        return False

    def openings(self, prompt: list[Message]) -> tuple[Opening, Opening]:
        """The opening after this prompt, and the part of it that doesn't depend on the prompt's role."""
        content = prompt[-1]["content"]
        lead = self.text_after(content, prompt, generation_prompt=True)
        answered = [self.text_after(content, prompt + reply) for reply in self._reply_variants(prompt)]
        between, found, _ = answered[0].partition(_REPLY["content"])
        if not found:
            raise BadRecord("the chat template doesn't write the assistant's text after the prompt")
        closing = shared_start(self.text_after(content, prompt), between)
        if lead.strip() == closing.strip() and between.strip() != closing.strip():
            lead = between  # The template has no generation prompt.
        always = lead
        for text in answered:
            # A template that drops tool calls may drop their whole turn.
            always = shared_start(always, text) if len(text) > len(closing) else always
        header, prefill = always[len(closing) :], lead[len(always) :]
        if header.strip():
            return Opening(header.lstrip(), prefill), Opening(header.lstrip(), prefill)
        if prefill.strip() and between[len(always) :].strip() and not between.startswith(lead):
            raise BadRecord("the chat template's generation prompt is not how it opens an assistant's turn")
        # As with [/INST], the end of the prompt is all that opens the reply.
        tokens = self.find_tokens(always)
        return Opening(always[always.rindex(tokens[-1]) :] if tokens else always, prefill), Opening("", "")

    def end_among(self, closing: str) -> list[str]:
        """The token in `closing` that also ends a user's turn, or the tokenizer's end token."""
        likely = [*self.find_tokens(self.text_after(QUESTION["content"], [QUESTION]))[:1], self.end_token]
        # An end token that follows only the last turn ends the document instead, and comes second.
        if self.end_token in self.find_tokens(self._between_exchanges()):
            likely.reverse()
        present = self.find_tokens(closing)
        return [token for token in likely if token and token in present][:1]

    def last_turn_end(self) -> str:
        closing = self.text_after(_REPLY["content"], [QUESTION, _REPLY])
        if not closing.strip():
            raise BadRecord(
                "the chat template writes no end-of-turn token after the last reply, "
                "so a model would never learn to stop"
            )
        return (self.end_among(closing) or self.find_tokens(closing) or closing.split())[-1]

    def earlier_turn_end(self) -> list[str]:
        closing = self._between_exchanges()
        if self.last_turn_end() in closing:
            return []
        return self.end_among(closing) or (self.find_tokens(closing) or closing.split())[:1]

    def _between_exchanges(self) -> str:
        if not self._renders(TWO_EXCHANGES):
            return ""
        return self.text_after(_REPLY["content"], TWO_EXCHANGES).partition(_FOLLOW_UP["content"])[0]
