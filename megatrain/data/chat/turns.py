"""Finds the assistant's turns in a rendered conversation, and the targets in them."""

import re
from bisect import bisect_right

from megatrain.data.batch import BadRecord
from megatrain.data.chat.layout import TurnLayout, shared_start
from megatrain.data.chat.marks import Places, is_only_text
from megatrain.data.chat.messages import Message, Span

_WORD = re.compile(r"<[^<>\s]*>|[^<\s]+|<")


def find_turns(layout: TurnLayout, messages: list[Message], text: str, places: Places) -> dict[int, Span]:
    """Each reply's span by its index, from its first character to the last of its end-of-turn token."""
    starts, ends = places.starts, places.ends
    if ends is None:
        raise BadRecord("the chat template rewrites the messages' text, so the replies can't be found in it")
    spans: dict[int, Span] = {}
    reached = 0
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            text_end = ends.get(index) if is_only_text(message) else None
            if text_end is not None and text_end < reached:  # The template joined it to the turn before.
                spans[index] = spans[index - 1]
                continue
            previous_role = messages[index - 1]["role"] if index else ""
            start = _reply_start(layout, text, previous_role, reached, text_end)
            limit = starts.get(index + 1) if index + 1 < len(messages) else len(text)
            reached = _reply_end(layout, text, start, text_end, limit)
            spans[index] = (start, reached)
        elif message["role"] in ("user", "tool") or _precedes_reply(messages, index):
            # Otherwise a system message is no guide: some templates move it to the last question.
            reached = max(reached, ends.get(index, 0))
    _check_only_replies(spans, [end for index, end in ends.items() if index not in spans])
    return spans


def place_of(rest: str, text: str, within: Span) -> int:
    """Where the rest of a content starts in `text`, in a span that ends where the content does.

    It goes back word by word, as a template may have changed the white space, or dropped the beginning.
    """
    start, end = within
    rest = rest.rstrip()
    if text.endswith(rest, start, end):
        return end - len(rest)
    for word in reversed(_WORD.findall(rest)):
        if (found := text.rfind(word, start, end)) < 0:
            break
        end = found
    return end


def _precedes_reply(messages: list[Message], index: int) -> bool:
    return index + 1 < len(messages) and messages[index + 1]["role"] == "assistant"


def _check_only_replies(spans: dict[int, Span], other_ends: list[int]) -> None:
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
