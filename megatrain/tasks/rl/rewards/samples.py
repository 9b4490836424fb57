"""What rewards are given, and what they may return."""

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from megatrain.data.chat.rows import PromptRow
from megatrain.inference.interface import Completion


@dataclass(frozen=True)
class ToolUse:
    messages: list[dict[str, Any]]
    """The model's turns and the tools' results."""
    turns: int
    errors: int
    environment: Any
    reward: float
    """The environment's own reward, or NaN."""


@dataclass(frozen=True)
class Sample:
    """A completion with its prompt."""

    row: PromptRow
    origin: str
    """The prompt's `file:line`."""
    completion: Completion
    text: str
    tools: ToolUse | None = None

    @property
    def answer(self) -> str | list[dict[str, Any]]:
        """The completion in the form of its prompt: a string, or a list of messages."""
        if self.tools:
            return self.tools.messages
        return (
            self.text if isinstance(self.row.prompt, str) else [{"role": "assistant", "content": self.text}]
        )

    @property
    def prompt_text(self) -> str:
        prompt = self.row.prompt
        if isinstance(prompt, str):
            return prompt
        return next((str(m["content"]) for m in reversed(prompt) if m["role"] != "assistant"), "")

    def describe_prompt(self) -> str:
        shortened = self.prompt_text if len(self.prompt_text) <= 200 else self.prompt_text[:200] + "..."
        return f"the prompt at {self.origin}, {shortened!r}"


def as_reward(value: Any) -> float | None:
    """A missing reward becomes NaN. What is no finite number becomes None."""
    with suppress(TypeError, ValueError, OverflowError, RuntimeError):
        if not isinstance(value, str | bytes):
            number = math.nan if value is None else float(value)
            return None if math.isinf(number) else number
    return None
