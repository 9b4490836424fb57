"""Writes a conversation as text and says where the assistant's turns are."""

from typing import Any

from megatrain.config.chat import ChatConfig
from megatrain.data.batch import BadRecord
from megatrain.data.chat.layout import TurnLayout, learn_layout
from megatrain.data.chat.records import Conversation
from megatrain.data.chat.template import ChatTemplate
from megatrain.data.chat.turns import Extent, find_turns
from megatrain.errors import UserError

_MAX_LAYOUTS = 64
_CHECK = Conversation(
    [{"role": "user", "content": "A question"}, {"role": "assistant", "content": "A reply"}]
)


class ChatFormatter:
    """Refuses, when built, a template whose replies can't be found."""

    def __init__(self, tokenizer: Any, chat: ChatConfig) -> None:
        self._control_tokens = [token.content for token in tokenizer.added_tokens_decoder.values()]
        self._end_token = tokenizer.eos_token
        self._layouts: dict[str, TurnLayout] = {}
        try:
            self.template = ChatTemplate(tokenizer, chat)
            self.layout = self._layout_for({})
            self.format(_CHECK)
        except (BadRecord, ValueError) as error:
            raise UserError(
                f"the targets can't be found: {error}. Set chat.template to another Jinja file, "
                "or to chatml for the shipped template"
            ) from None

    def format(self, conversation: Conversation) -> tuple[str, dict[int, Extent]]:
        text = self.template.render(conversation)
        return text, find_turns(self.template, self._layout_for(conversation.variables), conversation, text)

    def is_formatted(self, prompt: str) -> bool:
        """Whether a string has been through the template already, and ends in its generation prompt."""
        opening = self.layout.openings["user"]
        endings = (opening.header.strip(), (opening.header + opening.prefill).strip())
        return prompt.rstrip().endswith(endings) and any(
            token in endings[0] for token in self._control_tokens if token.strip()
        )

    def _layout_for(self, variables: dict[str, Any]) -> TurnLayout:
        key = repr(variables)
        layout = self._layouts.get(key)
        if layout is None:
            layout = learn_layout(self.template, variables, self._control_tokens, self._end_token)
            if len(self._layouts) < _MAX_LAYOUTS:
                self._layouts[key] = layout
        return layout
