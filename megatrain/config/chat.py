"""The `chat` section."""

from megatrain.config.section import Section


class ChatConfig(Section):
    template: str | None = None
    """A Jinja chat template file to use instead of the tokenizer's."""
