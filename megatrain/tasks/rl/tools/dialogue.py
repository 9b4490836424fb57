"""An episode with tools: the model's turns as messages, and the tokens that answer its calls."""

import asyncio
from collections.abc import Coroutine, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from megatrain.building.start import StartingModel
from megatrain.config.schema import Config
from megatrain.data.batch import BadRecord, Encoded, Record
from megatrain.data.chat.encoder import ConversationEncoder
from megatrain.data.chat.messages import Message
from megatrain.data.chat.records import Conversation, has_conversation, read_prompt
from megatrain.data.chat.rows import PromptRow
from megatrain.errors import UserError
from megatrain.inference.event_loop import in_background
from megatrain.inference.interface import Completion
from megatrain.inference.reply_text import opened_block, reply_text
from megatrain.kernels.packing import Ids
from megatrain.tasks.rl.rewards.samples import Sample, ToolUse, as_reward
from megatrain.tasks.rl.tools.formats import ToolFormat, result_messages
from megatrain.tasks.rl.tools.toolbox import Environment, Toolbox, failure

T = TypeVar("T")

_LONGEST_TOKEN_CHARS = 256


@dataclass
class Dialogue:
    row: PromptRow
    origin: str
    environment: Environment | None
    context: Ids
    """What the template wrote last."""
    room: int
    """The number of tokens that further results may take."""
    messages: list[Message] = field(default_factory=list)
    turns: int = 0
    errors: int = 0
    is_cut_off: bool = False


class Dialogues:
    def __init__(self, config: Config, start: StartingModel, encoder: ConversationEncoder, room: int) -> None:
        """`room` bounds what the model doesn't write: the prompt and the results together."""
        if config.chat.plain_text:
            raise UserError("rl.tools and rl.environment need a chat template; turn chat.plain_text off")
        self._tokenizer, self._encoder, self._room = start.tokenizer, encoder, room
        self._format = ToolFormat(start.tokenizer, config.chat, start.architecture)
        self._max_turns, self._has_environment = config.rl.max_turns, bool(config.rl.environment)
        self.toolbox = Toolbox(config.rl)

    def encode(self, record: Record) -> Encoded[PromptRow]:
        """The record's prompt, with the schemas of our tools in place of any that it has."""
        if self._has_environment and not has_conversation(record):  # `reset` gives the whole question.
            record = record | {"prompt": [{"role": "user", "content": ""}]}
        return self._prompt(record | {"tools": self.toolbox.schemas(record)})

    def begin(self, prompts: Sequence[tuple[PromptRow, str]]) -> list[Dialogue]:
        return _all(self._begin(*each) for each in prompts)

    async def answer(self, dialogue: Dialogue, turn: Completion, room: int) -> Ids | None:
        """The sampler's partner, which runs a turn's calls and gives the ids of their results."""
        written = "" if dialogue.turns else dialogue.row.last_text
        opened = opened_block(self._tokenizer, dialogue.context, written)
        text = reply_text(self._tokenizer, turn, dialogue.context if opened else None)
        settings = _settings(dialogue.row)
        message, calls, results = {"role": "assistant", "content": opened + text}, [], []
        try:
            if not turn.truncated:
                parsed = self._format.parse(
                    opened, text, self._tokenizer.decode(turn.ids[-1:]), settings.tools
                )
                calls = [call["function"] for call in parsed.get("tool_calls", [])]
                message = parsed if calls else message
        except ValueError as error:
            results = [failure(f"the call is malformed: {''.join(str(error).splitlines()[:1])[:100]}")]
        dialogue.messages.append(message)
        dialogue.turns += 1
        if not (calls or results):
            return None
        ids = None
        if room and dialogue.turns < self._max_turns:
            results = results or await self.toolbox.call(calls, dialogue.environment)
            ids = self._tell(dialogue, settings, result_messages([each[:2] for each in results]))
        dialogue.errors += sum(has_failed for *_, has_failed in results)
        dialogue.is_cut_off = ids is None
        return ids

    def with_tool_use(self, dialogues: list[Dialogue], samples: list[Sample]) -> list[Sample]:
        rewards = _all(self.toolbox.reward(each.environment, each.origin) for each in dialogues)
        return [_with_tool_use(*each) for each in zip(dialogues, samples, rewards, strict=True)]

    def release(self, dialogues: list[Dialogue], samples: list[Sample]) -> list[Sample]:
        """It frees the environments and takes them off the samples, since they can't leave the process."""
        for dialogue in dialogues:
            if dialogue.environment:
                self.toolbox.release(dialogue.environment)
        return [replace(each, tools=each.tools and replace(each.tools, environment=None)) for each in samples]

    def _prompt(self, record: Record) -> Encoded[PromptRow]:
        # The schemas are ours, not the record's, and `ToolFormat` has seen that the template names the tools.
        return self._encoder.prompt(record, allow_dropped=["tools"])

    async def _begin(self, row: PromptRow, origin: str) -> Dialogue:
        record: Record = {"prompt": row.prompt} | row.columns
        fields = {key: value for key, value in record.items() if key != "tools"}
        environment, observation = await self.toolbox.begin(fields, origin)
        if observation:
            if isinstance(row.prompt, str):
                record["prompt"] += observation
            else:  # Its messages already hold the fields that add to a prompt.
                *earlier, last = row.prompt
                record = {key: record.get(key) for key in ("tools", "chat_template_kwargs")}
                record["prompt"] = [*earlier, last | {"content": last["content"] + observation}]
            if (observed := self._prompt(record).row) is None:
                raise UserError(
                    f"{origin}: with what reset() returned, the prompt is longer than data.seq_len; raise it"
                )
            row = replace(observed, columns=row.columns)
        return Dialogue(row, origin, environment, row.input_ids, self._room - len(row.input_ids))

    def _tell(self, dialogue: Dialogue, settings: Conversation, results: list[Message]) -> Ids | None:
        if sum(len(result["content"]) for result in results) > _LONGEST_TOKEN_CHARS * dialogue.room:
            return None  # Tokenizing megabytes would hold up every other episode.
        try:
            ids = self._format.results(settings, results)
        except BadRecord:
            return None
        if len(ids) > dialogue.room:
            return None
        dialogue.messages += results
        dialogue.context, dialogue.room = ids, dialogue.room - len(ids)
        return ids


def _with_tool_use(dialogue: Dialogue, sample: Sample, reward: Any) -> Sample:
    if (number := as_reward(reward)) is None:
        raise UserError(f"rl.environment: get_reward() returned {reward!r:.100}; return a number or None")
    instance = dialogue.environment and dialogue.environment.instance
    use = ToolUse(dialogue.messages, dialogue.turns, dialogue.errors, instance, number)
    completion = replace(sample.completion, truncated=sample.completion.truncated or dialogue.is_cut_off)
    return replace(sample, completion=completion, tools=use)


def _settings(row: PromptRow) -> Conversation:
    record = {key: row.columns.get(key) for key in ("tools", "chat_template_kwargs")}
    return read_prompt(record | {"prompt": "-"})[0]


def _all(works: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    async def gathered() -> list[T]:
        return await asyncio.gather(*works)

    return in_background(gathered()).result()
