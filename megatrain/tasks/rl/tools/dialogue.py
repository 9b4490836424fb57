"""An episode with tools: the model's turns as messages, and the tokens that answer its calls."""

import asyncio
import math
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
from megatrain.tasks.rl.rewards.samples import Sample, ToolUse
from megatrain.tasks.rl.tools.formats import ToolFormat, result_messages
from megatrain.tasks.rl.tools.toolbox import Environment, Toolbox, failure

T = TypeVar("T")

_LONGEST_TOKEN = 256
"""The length is in characters."""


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

    def begin(self, rows: Sequence[PromptRow], origins: Sequence[str], size: int) -> list[list[Dialogue]]:
        """A group for each row."""
        return _all(
            _gathered([self._begin(*each) for _ in range(size)]) for each in zip(rows, origins, strict=True)
        )

    async def answer(self, dialogue: Dialogue, turn: Completion, room: int) -> Ids | None:
        """The sampler's partner."""
        opened = (
            self._opened(dialogue)
            if not dialogue.turns
            else opened_block(self._tokenizer, dialogue.context, "")
        )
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

    def samples(self, dialogues: list[Dialogue], completions: list[Completion]) -> list[Sample]:
        rewards = _all(self.toolbox.reward(each.environment, each.origin) for each in dialogues)
        return [self._sample(*each) for each in zip(dialogues, completions, rewards, strict=True)]

    def release(self, dialogues: list[Dialogue]) -> None:
        """It frees the dialogues' environments, once the rewards have seen them."""
        for dialogue in dialogues:
            if dialogue.environment:
                self.toolbox.release(dialogue.environment)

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
        if sum(len(result["content"]) for result in results) > _LONGEST_TOKEN * dialogue.room:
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

    def _opened(self, dialogue: Dialogue) -> str:
        return opened_block(self._tokenizer, dialogue.row.input_ids, dialogue.row.last_text)

    def _sample(self, dialogue: Dialogue, completion: Completion, reward: Any) -> Sample:
        opened = self._opened(dialogue)
        text = opened + reply_text(self._tokenizer, completion, dialogue.row.input_ids if opened else None)
        instance = dialogue.environment and dialogue.environment.instance
        use = ToolUse(dialogue.messages, dialogue.turns, dialogue.errors, instance, _number(reward))
        completion = replace(completion, truncated=completion.truncated or dialogue.is_cut_off)
        return Sample(dialogue.row, dialogue.origin, completion, text, use)


def _settings(row: PromptRow) -> Conversation:
    record = {key: row.columns.get(key) for key in ("tools", "chat_template_kwargs")}
    return read_prompt(record | {"prompt": "-"})[0]


def _number(reward: Any) -> float:
    try:
        if reward is None or not (isinstance(reward, str) or math.isinf(reward)):
            return math.nan if reward is None else float(reward)
    except TypeError:
        pass
    raise UserError(
        f"rl.environment: get_reward() returned {reward!r:.100}, and must return a number or None"
    )


async def _gathered(works: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    return await asyncio.gather(*works)


def _all(works: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    return in_background(_gathered(works)).result()
