"""The `chat` section."""

import datetime
from typing import Literal

from pydantic import Field, JsonValue

from megatrain.config.section import Section

Dropped = Literal["system", "tools", "reasoning", "text"]


class ChatConfig(Section):
    template: str | None = None
    """A Jinja chat template file to use instead of the tokenizer's, or `chatml` for the shipped one."""
    special_tokens: list[str] = Field(default_factory=list)
    """Tokens of that template to add to the tokenizer."""
    template_kwargs: dict[str, JsonValue] = Field(default_factory=dict)
    """Variables for the template, such as `enable_thinking`; a record's `chat_template_kwargs` win."""
    date: datetime.date | None = None
    """The day that a template prints as today's, such as 2026-01-31; by default the day of the launch."""
    train_on: Literal["assistant", "last", "all"] = "assistant"
    """The targets in SFT: every assistant turn, the last one, or every token."""
    allow_dropped: list[Dropped] = Field(default_factory=list)
    """What a row may lack because the template leaves it out: `system`, `tools`, `reasoning` or `text`."""
    markers: Literal["text", "tokens"] = "text"
    """What a turn marker such as `<|im_end|>` becomes where a message spells it."""
    plain_text: bool = False
    """Join a string `prompt` and its answer as they are, then the end token, without the template."""
