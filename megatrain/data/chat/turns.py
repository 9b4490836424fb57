"""Finds the assistant's turns in a rendered conversation.

The conversation is rendered a second time with marks in its messages. They show where each message went,
whatever the template does to earlier turns and whatever the messages themselves spell.
"""

import re
from bisect import bisect_right
from dataclasses import replace

from megatrain.data.batch import BadRecord
from megatrain.data.chat.layout import TurnLayout, shared_start
from megatrain.data.chat.messages import Message
from megatrain.data.chat.records import Conversation
from megatrain.data.chat.template import ChatTemplate

Extent = tuple[int, int]
"""Characters from the first of a reply to the last of its end-of-turn token."""

_START, _END = "0", "1"
# Escaping, trimming and changes of case all leave these characters alone.
_MARK = re.compile(r"~@5073([01])(\d+)@~")
# Templates recognise messages that are wrapped in a tag, such as <tool_response>, so marks go inside it.
_WRAPPED = re.compile(r"<(\w{2,30})>(.*)</\1>", re.DOTALL)


def find_turns(
    template: ChatTemplate, layout: TurnLayout, conversation: Conversation, text: str
) -> dict[int, Extent]:
    """The span in `text` of each assistant message, by the message's index."""
    messages = conversation.messages
    if not layout.writes_tool_calls and any("tool_calls" in message for message in messages):
        raise BadRecord("the chat template doesn't write tool calls; set chat.template to one that does")
    starts, ends = _locate_messages(template, conversation, text)
    spans: dict[int, Extent] = {}
    reached = 0
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            text_end = ends.get(index) if _is_only_text(message) else None
            if text_end is not None and text_end < reached:  # The template joined it to the turn before.
                spans[index] = spans[index - 1]
                continue
            previous_role = messages[index - 1]["role"] if index else ""
            start = _reply_start(layout, text, previous_role, reached, text_end)
            limit = starts.get(index + 1) if index + 1 < len(messages) else len(text)
            reached = _reply_end(layout, text, start, text_end, limit)
            spans[index] = (start, reached)
        elif message["role"] in ("user", "tool"):
            if index not in ends and message["content"].strip():
                raise BadRecord(f"the chat template leaves out message {index}, from the {message['role']}")
            reached = max(reached, ends.get(index, 0))
        elif index + 1 < len(messages) and messages[index + 1]["role"] == "assistant":
            # Otherwise a system message is no guide: some templates move it to the last question.
            reached = max(reached, ends.get(index, 0))
    _check_only_replies(spans, [end for index, end in ends.items() if index not in spans])
    return spans


def _check_only_replies(spans: dict[int, Extent], other_ends: list[int]) -> None:
    other_ends.sort()
    if any(bisect_right(other_ends, start) != bisect_right(other_ends, end) for start, end in spans.values()):
        raise BadRecord("the chat template writes another message inside an assistant's turn")


def _reply_start(
    layout: TurnLayout, text: str, previous_role: str, reached: int, text_end: int | None
) -> int:
    opening = layout.openings.get(previous_role, layout.openings[""])
    header = text.find(opening.header, reached, text_end)
    if header < 0:
        raise BadRecord("the chat template doesn't open one of these assistant turns as it opens others")
    start = header + len(opening.header)
    return start + len(shared_start(opening.prefill, text[start : start + len(opening.prefill)]))


def _reply_end(layout: TurnLayout, text: str, start: int, text_end: int | None, limit: int | None) -> int:
    if text_end is None and limit is not None:
        # Tool calls have no mark, so work back from the next message.
        end = next(reversed(list(layout.turn_end.finditer(text, start, limit))), None)
    else:
        end = layout.turn_end.search(text, max(start, text_end or 0))
    if end is None:
        raise BadRecord("the chat template writes no end-of-turn token after one of these assistant turns")
    return end.end()


def _is_only_text(message: Message) -> bool:
    return bool(message["content"].strip()) and "tool_calls" not in message


def _locate_messages(
    template: ChatTemplate, conversation: Conversation, text: str
) -> tuple[dict[int, int], dict[int, int]]:
    """Where messages' contents start and end in `text`, by index, for those that were marked and written."""
    for mark_empty in (True, False):
        marked = [_marked(conversation.messages, i, mark_empty) for i in range(len(conversation.messages))]
        parts = _MARK.split(template.render(replace(conversation, messages=marked)))
        if "".join(parts[::3]) != text:
            continue
        places: dict[str, dict[int, int]] = {_START: {}, _END: {}}
        offset = 0
        for before, kind, index in zip(parts[::3], parts[1::3], parts[2::3], strict=False):
            offset += len(before)
            places[kind][int(index)] = offset
        return places[_START], places[_END]
    raise BadRecord("the chat template rewrites the messages' text, so the replies can't be found in it")


def _marked(messages: list[Message], index: int, mark_empty: bool) -> Message:
    message = messages[index]
    content = message["content"]
    is_reply = message["role"] == "assistant"
    if not (_is_only_text(message) if is_reply else content.strip() or mark_empty):
        return message
    end = len(content.rstrip())
    start = end - len(content.strip())
    if not is_reply and (wrapped := _WRAPPED.fullmatch(content, start, end)):
        start, end = wrapped.span(2)
    before = messages[index - 1]
    bounds_a_call = index and not is_reply and before["role"] == "assistant" and not _is_only_text(before)
    inside = (_mark(_START, index) if bounds_a_call else "") + content[start:end] + _mark(_END, index)
    return message | {"content": content[:start] + inside + content[end:]}


def _mark(kind: str, index: int) -> str:
    return f"~@5073{kind}{index}@~"
