"""The one encoder of conversations, preference pairs and prompts."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megatrain.config.chat import ChatConfig
from megatrain.data.batch import BadRecord, Encoded, Record, TokenRow
from megatrain.data.chat.formatter import ChatFormatter
from megatrain.data.chat.layout import common_prefix
from megatrain.data.chat.preparation import ChatSetup, prepare_chat_tokenizer
from megatrain.data.chat.records import (
    Conversation,
    is_pair_of_texts,
    read_conversation,
    read_pair,
    read_prompt,
)
from megatrain.data.chat.rows import PairRow, PromptRow, single_document
from megatrain.data.chat.tokens import Masked, SpanTokenizer, start_token
from megatrain.data.chat.turns import Extent

__all__ = ["NO_LIMIT", "ChatSetup", "ConversationEncoder", "PairRow", "PromptRow", "prepare_chat_tokenizer"]

NO_LIMIT = 2**30
"""As a `seq_len`, it cuts nothing."""


@dataclass(frozen=True)
class _Text:
    text: str
    targets: list[Extent]


class ConversationEncoder:
    """Takes a tokenizer that `prepare_chat_tokenizer` has seen. Several threads may share one encoder."""

    def __init__(self, tokenizer: Any, chat: ChatConfig, seq_len: int) -> None:
        self._chat = chat
        self._seq_len = seq_len
        self._tokens = SpanTokenizer(tokenizer)
        self._formatter = None if chat.plain_text else ChatFormatter(tokenizer, chat)
        self._start = start_token(tokenizer)
        self._end = tokenizer.eos_token
        self._boundary_id = tokenizer.eos_token_id if tokenizer.bos_token is None else tokenizer.bos_token_id

    def conversation(self, record: Record) -> Encoded[TokenRow]:
        """The first `seq_len` tokens of the conversation, or no row if they hold no target."""
        conversation = read_conversation(record)
        counts = {}
        if self._is_plain(record, "completion"):
            written = self._join(record["prompt"], record["completion"])
            if self._chat.train_on == "all":
                written = _Text(written.text, [(0, len(written.text))])
        else:
            written = self._write_for_sft(conversation)
            if _loses_last_reasoning(conversation, written.text):
                counts["reasoning_dropped"] = 1
        ids, mask = self._tokens.encode(written.text, written.targets)
        mask[:1] = False
        if len(ids) > self._seq_len:
            counts["truncated"] = 1
            ids, mask = ids[: self._seq_len].copy(), mask[: self._seq_len].copy()
        if not mask.any():
            return Encoded(None, counts | {"no_target": 1})
        return Encoded(single_document(ids, mask), counts)

    def pair(self, record: Record) -> Encoded[PairRow]:
        """Each answer is cut to fit `seq_len` with the prompt; no row if nothing is left of one."""
        texts = self._write_pair(record)
        sides = [self._tokenize_answer(text) for text in texts]
        if not all(mask.any() for _, mask in sides):
            return Encoded(None, {"no_target": 1})
        shared = _shared_tokens(*sides)
        prompt = sides[0][0][:shared] if shared else self._stand_in_prompt()
        if _have_one_prompt(*texts):
            # The prompt's last characters may have merged into one answer only; the other scores them too.
            for _, mask in sides:
                mask[shared : mask.argmax()] = True
        end = shared + max(0, self._seq_len - len(prompt))
        counts = {"truncated": 1} if any(len(ids) > end for ids, _ in sides) else {}
        (chosen, chosen_mask), (rejected, rejected_mask) = ((i[shared:end], m[shared:end]) for i, m in sides)
        if not (chosen_mask.any() and rejected_mask.any()):
            return Encoded(None, counts | {"no_target": 1})
        if np.array_equal(chosen, rejected):
            counts["identical_answers"] = 1
        return Encoded(PairRow(prompt, chosen, rejected, chosen_mask, rejected_mask), counts)

    def prompt(self, record: Record) -> Encoded[PromptRow]:
        """No row if the prompt is longer than `seq_len`: a cut one would ask another question."""
        conversation, columns = read_prompt(record)
        if self._is_plain(record):
            text = self._with_start(record["prompt"])
        else:
            text = self._need_formatter().template.render(conversation, generation_prompt=True)
        ids, _ = self._tokens.encode(text)
        if not len(ids):
            raise BadRecord("the prompt is empty")
        if len(ids) > self._seq_len:
            return Encoded(None, {"prompt_too_long": 1})
        given = record.get("prompt")
        return Encoded(PromptRow(ids, given if isinstance(given, str) else conversation.messages, columns))

    def _is_plain(self, record: Record, *answers: str) -> bool:
        if not all(isinstance(record.get(name), str) for name in ("prompt", *answers)):
            return False
        if self._formatter:
            return self._formatter.is_formatted(record["prompt"])
        if record.get("system") or record.get("tools"):
            raise BadRecord("chat.plain_text has no place for `system` or `tools`; put them in the `prompt`")
        return True

    def _need_formatter(self) -> ChatFormatter:
        if self._formatter is None:
            raise BadRecord(
                "chat.plain_text is for records whose `prompt` and answers are strings; turn it off"
            )
        return self._formatter

    def _with_start(self, prompt: str) -> str:
        return prompt if prompt.startswith(self._start) else self._start + prompt

    def _join(self, prompt: str, answer: str) -> _Text:
        stops = (
            self._formatter.layout.stops if self._formatter and self._formatter.is_formatted(prompt) else ()
        )
        ends = [end for end in (*stops, self._end) if end]
        if not ends:
            raise BadRecord("the tokenizer has no end token to put after a plain-text answer")
        prompt = self._with_start(prompt)
        text = prompt + (answer.rstrip() if answer.rstrip().endswith(tuple(ends)) else answer + ends[0])
        return _Text(text, [(len(prompt), len(text))])

    def _write_for_sft(self, conversation: Conversation) -> _Text:
        text, turns = self._need_formatter().format(conversation)
        messages = conversation.messages
        excluded = [index for index in turns if not messages[index].get("train", True)]
        if self._chat.train_on == "all":
            edges = [0, *(edge for index in excluded for edge in turns[index]), len(text)]
            return _Text(text, list(zip(edges[::2], edges[1::2], strict=True)))
        if any(message.get("train") and message["role"] != "assistant" for message in messages):
            raise BadRecord(
                "only the assistant's messages can be flagged for training; or set chat.train_on: all"
            )
        wanted = [index for index in turns if index >= conversation.prompt_length]
        wanted = wanted[-1:] if self._chat.train_on == "last" else wanted
        return _Text(text, [turns[index] for index in wanted if index not in excluded])

    def _write_pair(self, record: Record) -> list[_Text]:
        answers = [record.get("chosen"), record.get("rejected")]
        if self._is_plain(record, "chosen", "rejected"):
            return [self._join(record["prompt"], str(answer)) for answer in answers]
        if is_pair_of_texts(record):
            prompt = common_prefix(record["chosen"], record["rejected"])
            return [self._join(prompt, str(answer)[len(prompt) :]) for answer in answers]
        texts = []
        for side in read_pair(record):
            text, turns = self._need_formatter().format(side)
            texts.append(_Text(text, [span for index, span in turns.items() if index >= side.prompt_length]))
        return texts

    def _tokenize_answer(self, written: _Text) -> Masked:
        """Up to the last end-of-turn token."""
        ids, mask = self._tokens.encode(written.text, written.targets)
        end = len(mask) - int(mask[::-1].argmax())
        return ids[:end], mask[:end]

    def _stand_in_prompt(self) -> NDArray[np.int64]:
        """A first token can't be scored, so answers that share none follow the start or end token."""
        return np.array([self._boundary_id], dtype=np.int64)


def _shared_tokens(chosen: Masked, rejected: Masked) -> int:
    """How many tokens both have in common before either's first target."""
    most = int(min(chosen[1].argmax(), rejected[1].argmax()))
    differences = np.flatnonzero(chosen[0][:most] != rejected[0][:most])
    return int(differences[0]) if len(differences) else most


def _have_one_prompt(chosen: _Text, rejected: _Text) -> bool:
    return chosen.text[: chosen.targets[0][0]] == rejected.text[: rejected.targets[0][0]]


def _loses_last_reasoning(conversation: Conversation, text: str) -> bool:
    return conversation.messages[-1].get("reasoning_content", "").strip() not in text
