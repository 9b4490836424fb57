"""Recognises the usual record formats and reads them as conversations."""

from dataclasses import dataclass, field, replace
from typing import Any

from megatrain.data.batch import BadRecord, Record
from megatrain.data.chat.messages import Message, parse_json, read_messages, read_text, without_nulls

_MESSAGE_FIELDS = ("messages", "conversations", "conversation")
_PROMPT_FIELDS = ("prompt", *_MESSAGE_FIELDS, "instruction")
# Left unmapped beside two bare answers, these would train a model on pairs without their question.
_OTHER_PROMPT_NAMES = ("question", "query", "input", "problem", "context", "system")
_ALPACA_FIELDS = ("instruction", "input", "history")


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    variables: dict[str, Any] = field(default_factory=dict)
    """For the template."""
    prompt_length: int = 0
    """This many messages at the start are context, even the assistant's."""


def read_conversation(record: Record) -> Conversation:
    source = _first_present(record, (*_MESSAGE_FIELDS, "instruction", "prompt"))
    answer = _first_present(record, ("output", "completion") if source == "instruction" else ("completion",))
    if source is None or (
        answer is None and isinstance(record[source], str) and source not in _MESSAGE_FIELDS
    ):
        raise _unrecognised(
            record, "`messages`, `conversations`, `instruction` with `output`, or `prompt` with `completion`"
        )
    opening = _read_opening(record, source)
    if answer is None or (source in _MESSAGE_FIELDS and opening[-1]["role"] == "assistant"):
        return _conversation(record, opening)
    reply = _read_answer(record, answer)
    whole = _conversation(record, opening + reply)
    # Alpaca's history is trained on, like the earlier turns of any conversation.
    return replace(whole, prompt_length=len(whole.messages) - len(reply)) if source == "prompt" else whole


def read_pair(record: Record) -> tuple[Conversation, Conversation]:
    """The chosen and the rejected conversation; the messages that they share are their prompt."""
    if record.get("chosen") is None or record.get("rejected") is None:
        raise _unrecognised(record, "`chosen` and `rejected`")
    source = _first_present(record, _PROMPT_FIELDS)
    opening = _read_opening(record, source) if source else []
    answers = [_read_answer(record, name) for name in ("chosen", "rejected")]
    if opening[-1:] in answers:
        opening = opening[:-1]
    is_text = source == "prompt" and isinstance(record["prompt"], str)
    chosen, rejected = (_conversation(record, _after(opening, answer, is_text)) for answer in answers)
    shared = 0
    for first, second in zip(chosen.messages[:-1], rejected.messages[:-1], strict=False):
        if first != second:
            break
        shared += 1
    for name, side in (("chosen", chosen), ("rejected", rejected)):
        if len(side.messages) == 1:
            raise BadRecord(f"`{name}` is a single message, and the record has no `prompt`")
        if not any(message["role"] == "assistant" for message in side.messages[shared:]):
            raise BadRecord(f"`{name}` has no assistant turn after the prompt")
    return replace(chosen, prompt_length=shared), replace(rejected, prompt_length=shared)


def is_pair_of_texts(record: Record) -> bool:
    """Whether `chosen` and `rejected` are whole texts, each with the prompt inside."""
    has_prompt = _first_present(record, _PROMPT_FIELDS) is not None
    if has_prompt or not all(isinstance(record.get(name), str) for name in ("chosen", "rejected")):
        return False
    for name in _OTHER_PROMPT_NAMES:
        if isinstance(record.get(name), str) and record[name].strip() not in record["chosen"]:
            raise _unrecognised(record, f"a `prompt`, which may be its `{name}`")
    return True


def read_prompt(record: Record) -> tuple[Conversation, dict[str, Any]]:
    """The conversation for the model to continue, and the record's other fields."""
    source = _first_present(record, _PROMPT_FIELDS)
    if source is None:
        raise _unrecognised(record, "`prompt`, `messages`, `conversations` or `instruction`")
    messages = _read_opening(record, source)
    if messages[-1]["role"] == "assistant":
        messages.pop()
    if not messages:
        raise BadRecord(f"`{source}` has nothing before the assistant's turn")
    used = {"prompt", *(_ALPACA_FIELDS if source == "instruction" else [source])}
    return _conversation(record, messages), {key: item for key, item in record.items() if key not in used}


def _first_present(record: Record, names: tuple[str, ...]) -> str | None:
    return next((name for name in names if record.get(name) is not None), None)


def _unrecognised(record: Record, wanted: str) -> BadRecord:
    present = [name for name, value in record.items() if value is not None]
    return BadRecord(
        f"a record needs {wanted}, but this one has {present}; map other names with the source's `fields`"
    )


def _read_opening(record: Record, source: str) -> list[Message]:
    if source == "instruction":
        return _read_alpaca(record)
    if source == "prompt" and not isinstance(record[source], list | dict):
        return [{"role": "user", "content": read_text(record[source], source)}]
    return read_messages(record[source], source)


def _read_alpaca(record: Record) -> list[Message]:
    history = record.get("history") or []
    history = parse_json(history, "history") if isinstance(history, str) else history
    if not isinstance(history, list) or not all(isinstance(t, list) and len(t) == 2 for t in history):
        raise BadRecord("`history` must be a list of [instruction, output] pairs")
    messages = [
        {"role": role, "content": read_text(text, "history")}
        for turn in history
        for role, text in zip(("user", "assistant"), turn, strict=True)
    ]
    parts = [
        read_text(record[name], name) for name in ("instruction", "input") if record.get(name) is not None
    ]
    return [*messages, {"role": "user", "content": "\n\n".join(filter(None, parts))}]


def _read_answer(record: Record, name: str) -> list[Message]:
    if isinstance(record[name], list | dict):
        return read_messages(record[name], name)
    return [{"role": "assistant", "content": read_text(record[name], name)}]


def _after(opening: list[Message], answer: list[Message], opening_is_text: bool) -> list[Message]:
    """Many datasets hold whole conversations and repeat the prompt in a field of its own."""
    question = next((message for message in opening if message["role"] == "user"), None)
    if answer[0]["role"] == "assistant":
        return answer if opening and answer[: len(opening)] == opening else opening + answer
    if opening_is_text or answer[: len(opening)] == opening:
        return answer
    if question in answer[:2]:
        system = [m for m in opening[:1] if m["role"] == "system" and answer[0]["role"] != "system"]
        return system + answer
    return opening + answer


def _conversation(record: Record, messages: list[Message]) -> Conversation:
    if record.get("system") and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": read_text(record["system"], "system")}, *messages]
    variables = _read_structure(record, "chat_template_kwargs") or {}
    if not isinstance(variables, dict):
        raise BadRecord("`chat_template_kwargs` must be an object")
    return Conversation(messages, _read_tools(record), variables)


def _read_tools(record: Record) -> list[dict[str, Any]] | None:
    tools = _read_structure(record, "tools")
    if not tools:
        return None
    if isinstance(tools, list):
        tools = [parse_json(tool, "tools") if isinstance(tool, str) else tool for tool in tools]
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise BadRecord("`tools` must be a list of JSON schemas")
    if record.get("conversations") is None:
        return tools
    # ShareGPT lists bare functions.
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def _read_structure(record: Record, name: str) -> Any:
    value = record.get(name)
    return parse_json(value, name) if isinstance(value, str) and value else without_nulls(value)
