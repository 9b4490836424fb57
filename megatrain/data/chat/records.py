"""Recognises the usual record formats and reads them as conversations."""

from dataclasses import dataclass, field, replace
from typing import Any

from megatrain.data.batch import BadRecord, Record
from megatrain.data.chat.messages import (
    Message,
    is_message,
    parse_json,
    read_flag,
    read_messages,
    read_text,
    refuse_media,
    speaker_of,
    spelled_messages,
    without_nulls,
)
from megatrain.data.events import has_items

_MESSAGE_FIELDS = ("messages", "conversations", "conversation")
_PROMPT_FIELDS = ("prompt", *_MESSAGE_FIELDS, "instruction")
# Left unmapped beside two bare answers, these would train a model on pairs without their question.
_OTHER_PROMPT_NAMES = ("question", "query", "input", "problem", "context", "system")
_ALPACA_FIELDS = ("instruction", "input", "history")
_SYSTEM_FIELDS = ("system", "system_prompt", "system_message")
SETTING_FIELDS = (*_SYSTEM_FIELDS, "history", "context", "tools")
"""What a record may add to its prompt."""
VERDICT_FIELDS = ("label", "kto_tag")


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    variables: dict[str, Any] = field(default_factory=dict)
    """The template's variables."""
    prompt_length: int = 0
    """This many messages at the start are context, even the assistant's."""
    fields: frozenset[str] = frozenset()
    """The record's fields that it was read from."""

    @property
    def last_question(self) -> int:
        """The index of the user's last message, or -1."""
        return max((i for i, message in enumerate(self.messages) if message["role"] == "user"), default=-1)


def with_messages_parsed(record: Record) -> Record:
    """A prompt or an answer that spells messages in a string, as in a CSV file, becomes those messages."""
    refuse_media(record)
    parsed = {}
    for name in ("prompt", "instruction", "completion", "output", "chosen", "rejected"):
        value = record.get(name)
        messages = spelled_messages(value, name) if isinstance(value, str) else None
        # An answer that spells no reply is text: the model is to write that JSON.
        if messages and (name in _PROMPT_FIELDS or "assistant" in map(speaker_of, messages)):
            parsed[name] = messages
    return record | parsed if parsed else record


def has_conversation(record: Record) -> bool:
    return _first_present(record, _PROMPT_FIELDS) is not None


def has_reply(record: Record) -> bool:
    """Whether there is more to it than a prompt for the model to answer."""
    if not has_conversation(record) or _first_present(record, ("completion", "output")):
        return True
    return read_prompt(with_messages_parsed(record))[2]


def is_undesirable(record: Record) -> bool:
    """KTO's mark on a bad answer. A `label` of 0 may as well be a class, so it doesn't count."""
    label = record.get("label")
    is_false = label is False or (isinstance(label, str) and label.strip().lower() == "false")
    return is_false or read_flag(record.get("kto_tag")) is False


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
        return _conversation(record, opening, source)
    reply = _read_answer(record, answer)
    whole = _conversation(record, _joined(opening, reply), source, answer)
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
    chosen, rejected = (
        _conversation(record, _after(opening, answer, is_text), source, "chosen", "rejected")
        for answer in answers
    )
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


def read_prompt(record: Record) -> tuple[Conversation, dict[str, Any], bool]:
    """The conversation for the model to continue, the record's other fields, and whether a reply was dropped.

    A reply at the end of `prompt` is the start of the model's. At the end of a conversation, it is an answer.
    """
    source = _first_present(record, _PROMPT_FIELDS)
    if source is None:
        raise _unrecognised(record, "`prompt`, `messages`, `conversations` or `instruction`")
    messages = _read_opening(record, source)
    last, dropped = messages[-1], False
    if last["role"] == "assistant":
        is_started = (source == "prompt" or last.get("prefix") is True) and "tool_calls" not in last
        has_text = bool(last["content"] or last.keys() & {"reasoning_content", "tool_calls"})
        if not (is_started and has_text):
            messages, dropped = messages[:-1], has_text
    if not messages or (len(messages) == 1 and messages[0] is last and last["role"] == "assistant"):
        raise BadRecord(f"`{source}` has nothing before the assistant's turn")
    used = {"prompt", *(_ALPACA_FIELDS if source == "instruction" else [source])}
    columns = {key: item for key, item in record.items() if key not in used}
    return _conversation(record, messages, source), columns, dropped


def _first_present(record: Record, names: tuple[str, ...]) -> str | None:
    return next((name for name in names if record.get(name) is not None), None)


def _unrecognised(record: Record, wanted: str) -> BadRecord:
    present = [name for name, value in record.items() if value is not None]
    return BadRecord(
        f"a record needs {wanted}, but this one has {present}; map other names with the source's `fields`"
    )


def _read_opening(record: Record, source: str) -> list[Message]:
    if source == "instruction" and not isinstance(record[source], list):
        names = [name for name in ("instruction", "input") if record.get(name) is not None]
        texts = filter(None, (read_text(record[name], name) for name in names))
        return [{"role": "user", "content": "\n\n".join(texts)}]
    if source == "prompt" and not isinstance(record[source], list | dict):
        return [{"role": "user", "content": read_text(record[source], source)}]
    return read_messages(record[source], source, _read_tools(record) or ())


def _read_answer(record: Record, name: str) -> list[Message]:
    if isinstance(record[name], list | dict):
        return read_messages(record[name], name, _read_tools(record) or ())
    return [{"role": "assistant", "content": read_text(record[name], name)}]


def _after(opening: list[Message], answer: list[Message], opening_is_text: bool) -> list[Message]:
    """Many datasets hold whole conversations and repeat the prompt in a field of its own."""
    question = next((message for message in opening if message["role"] == "user"), None)
    if answer[0]["role"] == "assistant":
        return answer if opening and answer[: len(opening)] == opening else _joined(opening, answer)
    if opening_is_text or answer[: len(opening)] == opening:
        return answer
    if question in answer[:2]:
        system = [m for m in opening[:1] if m["role"] == "system" and answer[0]["role"] != "system"]
        return system + answer
    return opening + answer


def _joined(opening: list[Message], answer: list[Message]) -> list[Message]:
    """An answer continues the reply that its prompt ends in."""
    ends_in_reply = opening and opening[-1]["role"] == "assistant" and "tool_calls" not in opening[-1]
    if not (ends_in_reply and answer[0]["role"] == "assistant"):
        return opening + answer
    start, rest = opening[-1], answer[0]
    length = len(start["content"])
    reply = rest | {"content": start["content"] + rest["content"], "started": length}
    if thought := start.get("reasoning_content", "") + rest.get("reasoning_content", ""):
        reply["reasoning_content"] = thought
    if not length and ("reasoning_content" in rest or not thought):
        reply["started"] = None
    if "untrained" in rest:
        reply["untrained"] = [(first + length, end + length) for first, end in rest["untrained"]]
    return [*opening[:-1], reply, *answer[1:]]


def _conversation(record: Record, messages: list[Message], source: str | None, *answers: str) -> Conversation:
    """The messages, with what the record's other fields hold unless they have it already."""
    is_alpaca = source == "instruction" and not isinstance(record[source], list)
    fields = {source or "", *answers, "tools", "chat_template_kwargs", *(["input"] if is_alpaca else [])}
    added = set()
    if (with_passage := _with_passage(messages, record.get("context"))) is not messages:
        messages = with_passage
        added.add("context")
    for name in ("history", "context"):
        earlier = _read_earlier_turns(record, name, is_strict=is_alpaca and name == "history")
        start = int(messages[0]["role"] == "system")
        if earlier and messages[0]["role"] == earlier[0]["role"] == "system":
            earlier = earlier[1:] if earlier[0] == messages[0] else earlier
        if earlier and (is_alpaca or messages[start : start + len(earlier)] != earlier):
            messages = messages[:start] + earlier + messages[start:]
            added.add(name)
    system = next((name for name in _SYSTEM_FIELDS if record.get(name)), None)
    if system and messages[0]["role"] != "system" and (system == "system" or isinstance(record[system], str)):
        messages = [{"role": "system", "content": read_text(record[system], system)}, *messages]
        added.add(system)
    variables = _read_structure(record, "chat_template_kwargs") or {}
    if not isinstance(variables, dict):
        raise BadRecord("`chat_template_kwargs` must be an object")
    return Conversation(messages, _read_tools(record), variables, 0, frozenset(fields | added))


def _with_passage(messages: list[Message], context: Any) -> list[Message]:
    """Like Alpaca's `input`, a passage follows the first question after a blank line."""
    if isinstance(context, list) and all(isinstance(each, str) for each in context):
        context = "\n\n".join(context)
    if not isinstance(context, str) or not has_items(context) or spelled_messages(context, "context"):
        return messages
    given = [index for index, message in enumerate(messages) if message["role"] != "assistant"]
    first = next((index for index in given if messages[index]["role"] == "user"), None)
    if first is None or any(context.strip() in messages[index]["content"] for index in given):
        return messages
    question = messages[first] | {"content": "\n\n".join(filter(None, [messages[first]["content"], context]))}
    return [*messages[:first], question, *messages[first + 1 :]]


def _read_earlier_turns(record: Record, name: str, is_strict: bool) -> list[Message]:
    """Messages, or pairs of a question and its reply. Anything else is left unused, unless `is_strict`."""
    turns = record.get(name)
    if isinstance(turns, str) and turns:
        try:
            turns = spelled_messages(turns, name) or (parse_json(turns, name) if name == "history" else None)
        except BadRecord:
            if is_strict:
                raise
    if not turns:
        return []
    if isinstance(turns, list) and all(map(is_message, turns)):
        return read_messages(turns, name)
    has_pairs = isinstance(turns, list) and all(isinstance(t, list) and len(t) == 2 for t in turns)
    if name == "history" and has_pairs:
        return [
            {"role": role, "content": read_text(text, name)}
            for turn in turns
            for role, text in zip(("user", "assistant"), turn, strict=True)
        ]
    if is_strict:
        raise BadRecord("`history` must be a list of [instruction, output] pairs, or of messages")
    return []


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
