"""What rewards are given."""

from dataclasses import dataclass
from typing import Any

from megatrain.data.chat.rows import PromptRow
from megatrain.inference.interface import Completion


@dataclass(frozen=True)
class Sample:
    """A completion with its prompt."""

    row: PromptRow
    origin: str
    """The prompt's `file:line`."""
    completion: Completion
    text: str

    @property
    def answer(self) -> str | list[dict[str, Any]]:
        """The completion in the form of its prompt: a string, or a list of messages."""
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
