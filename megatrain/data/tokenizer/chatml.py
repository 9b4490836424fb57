"""The chat format that megatrain ships: ChatML, with reasoning and tool calls."""

from importlib.resources import files

TURN_START = "<|im_start|>"
TURN_END = "<|im_end|>"


def shipped_template() -> str:
    return files(__package__).joinpath("chatml.jinja").read_text(encoding="utf-8")
