"""Writes a conversation as text and says where the assistant's turns are, and what it lost."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from megatrain.config.chat import ChatConfig
from megatrain.data.batch import BadRecord
from megatrain.data.chat.layout import (
    TOOL_USE,
    TOOLS,
    TWO_EXCHANGES,
    TurnLayout,
    learn_layout,
    learn_open_ends,
    token_finder,
)
from megatrain.data.chat.markers import Markers, tag_tokens
from megatrain.data.chat.marks import Loss, locate
from megatrain.data.chat.messages import Span, without
from megatrain.data.chat.reasoning import ReasoningStyle, learn_reasoning, tags_of
from megatrain.data.chat.records import Conversation
from megatrain.data.chat.template import ChatTemplate
from megatrain.data.chat.turns import find_turns
from megatrain.errors import UserError

_MAX_LAYOUTS = 64
_CONTINUE_HERE = "~@5075@~"
_SYSTEM = {"role": "system", "content": "System80"}
# By the event that counts a loss: its name in `chat.allow_dropped`, and what is lost.
_REFUSED = {
    "system_dropped": ("system", "the system text"),
    "tools_dropped": ("tools", "all or part of a tool's schema"),
    "reasoning_dropped": ("reasoning", "a reply's reasoning (chat.template_kwargs may turn thinking on)"),
    "call_text_dropped": ("text", "the text beside a tool call"),
    "text_dropped": ("text", "a part of a reply"),
}


@dataclass(frozen=True)
class Formatted:
    text: str
    turns: dict[int, Span]
    """The assistant's turns, by the message's index. A prompt has none."""
    ends: dict[int, int]
    """Where each message's content ends."""
    lost: frozenset[Loss]

    def counted_losses(self, trained: Collection[int], allowed: Collection[str]) -> dict[str, int]:
        """The events to count. A reply that isn't among the `trained` may lose what it loses when served."""
        always = ("system_dropped", "tools_dropped")
        events = {event for index, event in self.lost if index in trained or event in always}
        # A question that nothing answers doesn't make the last reply an earlier one.
        last = max(self.turns, default=-1)
        if last in trained and (last, "earlier_reasoning_dropped") in self.lost:
            events.add("reasoning_dropped")
        refused = [loss for event, loss in _REFUSED.items() if event in events and loss[0] not in allowed]
        if refused:
            names, parts = zip(*refused, strict=True)
            raise BadRecord(
                f"the chat template leaves out {', and '.join(parts)}. To keep that, set chat.template to "
                "chatml or to a Jinja file that writes it; to accept the loss, set "
                f"chat.allow_dropped: [{', '.join(dict.fromkeys([*allowed, *names]))}]"
            )
        return {event: 1 for _, event in self.lost}


class ChatFormatter:
    """A chat template, and where it puts the replies. One whose replies can't be found is refused."""

    def __init__(self, tokenizer: Any, chat: ChatConfig, image: str = "") -> None:
        """`image` is what stands for an image in a row. Its tokens count as turn markers."""
        self._control_tokens = [token.content for token in tokenizer.added_tokens_decoder.values()]
        self._end_token = tokenizer.eos_token
        self._layouts: dict[str, tuple[TurnLayout, ReasoningStyle]] = {}
        try:
            self.template = ChatTemplate(tokenizer, chat)
            self._tags = tags_of(self.template)
            open_ends = learn_open_ends(self.template, self._control_tokens)
            self.template.after_reply, self.template.after_call = open_ends
            self.layout, _ = self._layout_for({})
            self.markers = Markers()
            exchange = self.format(Conversation(TWO_EXCHANGES[:2]))
        except (BadRecord, ValueError) as error:
            raise UserError(
                f"the targets can't be found: {error}. Set chat.template to another Jinja file, "
                "or to chatml for the shipped template"
            ) from None
        if chat.markers == "text":
            self.markers = self._learn_markers(tokenizer, image)
        self._opens_with_marker = self.markers.opens(exchange.text)

    def format(self, conversation: Conversation) -> Formatted:
        conversation = self.markers.conversation_as_text(conversation)
        whole = self._write(conversation, generation_prompt=False, finds_turns=True)
        if any(event == "system_dropped" for _, event in whole.lost):
            with suppress(BadRecord):
                return self._with_prompt_as_served(conversation, whole)
        return whole

    def format_prompt(self, conversation: Conversation) -> Formatted:
        """The text for the model to continue, which ends in the generation prompt or in a last reply."""
        conversation = self.markers.conversation_as_text(conversation)
        *earlier, last = conversation.messages
        if last["role"] != "assistant":
            return self._write(conversation, generation_prompt=True, finds_turns=False)
        started = replace(
            conversation, messages=[*earlier, last | {"content": last["content"] + _CONTINUE_HERE}]
        )
        whole = self._write(started, generation_prompt=False, finds_turns=False)
        text, found, _ = whole.text.rpartition(_CONTINUE_HERE)
        if not found:
            raise BadRecord("the chat template leaves out the reply that the prompt starts")
        return replace(whole, text=text)

    def is_formatted(self, prompt: str) -> bool:
        """Whether a string has been through the template already, unlike one that only quotes a header."""
        opening = self.layout.openings["user"]
        endings = (opening.header.strip(), (opening.header + opening.prefill).strip())
        return (
            prompt.rstrip().endswith(endings)
            and any(token in endings[0] for token in self._control_tokens if token.strip())
            and (self.markers.opens(prompt) or not self._opens_with_marker)
        )

    def _learn_markers(self, tokenizer: Any, image: str) -> Markers:
        """The markers are the tags that end a turn, or that the template writes outside the replies."""
        find_tags = token_finder(tag_tokens(tokenizer))
        found = set(find_tags(" ".join([*self.layout.stops, image])))
        probes = [Conversation(TWO_EXCHANGES), Conversation(TOOL_USE, TOOLS)]
        for probe in probes:
            # Our own system text replaces the template's, which may name the tags that replies should have.
            for opening in ([_SYSTEM], []):
                with suppress(BadRecord):
                    written = self.format(replace(probe, messages=opening + probe.messages))
                    text, replies = written.text, list(written.turns.values())
                    outside = {
                        tag for a, b in without([(0, len(text))], replies) for tag in find_tags(text[a:b])
                    }
                    inside = {tag for a, b in replies for tag in find_tags(text[a:b])}
                    ends = set(self.layout.turn_end.findall(text)) & inside
                    # The text about the tools shows how to write a call.
                    found |= ends | (outside - inside if probe.tools else outside)
                    break
        found -= set(find_tags(self.layout.openings["user"].prefill))
        return Markers.of(tokenizer, self.template.source, found)

    def _write(self, conversation: Conversation, generation_prompt: bool, finds_turns: bool) -> Formatted:
        layout, style = self._layout_for(conversation.variables)
        if not layout.writes_tool_calls and any("tool_calls" in message for message in conversation.messages):
            raise BadRecord("the chat template doesn't write tool calls; set chat.template to one that does")

        def render(each: Conversation) -> str:
            return style.restore(self.template.render(each, generation_prompt))

        def write(each: Conversation) -> Formatted:
            text = render(each)
            places = locate(render, self._tags, each, text)
            turns = find_turns(layout, each.messages, text, places) if finds_turns else {}
            return Formatted(text, turns, places.ends or {}, places.lost)

        if (adapted := style.adapt(conversation)) is not conversation:
            # A template may refuse reasoning beside a call. The row then lacks it, which is counted.
            with suppress(BadRecord):
                return write(adapted)
        return write(conversation)

    def _with_prompt_as_served(self, conversation: Conversation, whole: Formatted) -> Formatted:
        """Some templates write the system text only while a question ends the conversation."""
        question = conversation.last_question
        if question not in whole.ends:
            return whole
        prompt = replace(conversation, messages=conversation.messages[: question + 1])
        served = self._write(prompt, generation_prompt=True, finds_turns=True)
        regained = [index for index, event in whole.lost - served.lost if event == "system_dropped"]
        cut = served.ends[question]
        if not regained or any(served.ends.get(index, cut) >= cut for index in regained):
            return whole
        shift = cut - whole.ends[question]
        return Formatted(
            served.text[:cut] + whole.text[cut - shift :],
            served.turns | {i: (a + shift, b + shift) for i, (a, b) in whole.turns.items() if i > question},
            served.ends | {index: end + shift for index, end in whole.ends.items() if index > question},
            served.lost | {(index, event) for index, event in whole.lost if index > question},
        )

    def _layout_for(self, variables: dict[str, Any]) -> tuple[TurnLayout, ReasoningStyle]:
        key = repr(variables)
        learned = self._layouts.get(key)
        if learned is None:
            layout = learn_layout(self.template, variables, self._control_tokens, self._end_token)
            learned = layout, learn_reasoning(self.template, variables)
            if len(self._layouts) < _MAX_LAYOUTS:
                self._layouts[key] = learned
        return learned
