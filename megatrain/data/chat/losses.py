"""Decides whether a row may lack what its template left out."""

from collections.abc import Collection

from megatrain.data.batch import BadRecord
from megatrain.data.chat.marks import Loss

# By the event that counts a loss: its name in `chat.allow_dropped`, and what is lost.
_REFUSED = {
    "system_dropped": ("system", "the system text"),
    "tools_dropped": ("tools", "all or part of a tool's schema"),
    "reasoning_dropped": ("reasoning", "a reply's reasoning (chat.template_kwargs may turn thinking on)"),
    "call_text_dropped": ("text", "the text beside a tool call"),
    "text_dropped": ("text", "a part of a reply"),
}


def counted_losses(
    lost: Collection[Loss], trained: Collection[int], allowed: Collection[str]
) -> dict[str, int]:
    """The events to count. A reply that isn't among the `trained` may lose what it loses when served."""
    events = {
        event for index, event in lost if index in trained or event in ("system_dropped", "tools_dropped")
    }
    refused = [loss for event, loss in _REFUSED.items() if event in events and loss[0] not in allowed]
    if refused:
        names, parts = zip(*refused, strict=True)
        raise BadRecord(
            f"the chat template leaves out {', and '.join(parts)}. To keep that, set chat.template to chatml "
            "or to a Jinja file that writes it; to accept the loss, set "
            f"chat.allow_dropped: [{', '.join(dict.fromkeys([*allowed, *names]))}]"
        )
    return {event: 1 for _, event in lost}
