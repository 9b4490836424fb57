"""The one encoder of conversations, preference pairs and prompts."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megatrain.config.chat import ChatConfig
from megatrain.data.batch import BadRecord, Encoded, Record, Row, RowImage, TokenRow
from megatrain.data.chat.formatter import ChatFormatter, Formatted
from megatrain.data.chat.layout import common_prefix
from megatrain.data.chat.messages import MARK_KEYS, MESSAGE_KEYS, Message, Span, without
from megatrain.data.chat.preparation import ChatSetup, prepare_chat_tokenizer
from megatrain.data.chat.records import (
    SETTING_FIELDS,
    Conversation,
    has_conversation,
    is_pair_of_texts,
    is_undesirable,
    read_conversation,
    read_pair,
    read_prompt,
    with_messages_parsed,
)
from megatrain.data.chat.rows import Masked, PairRow, PromptRow, SpanTokenizer, single_document, start_token
from megatrain.data.chat.turns import place_of
from megatrain.data.events import unused_fields
from megatrain.data.images.processor import PROCESSED, ImageProcessor
from megatrain.data.images.tokens import cut_between_images, require_own_tokens, spelled_out
from megatrain.data.records.token_ids import TOKEN_FIELDS, read_token_ids

__all__ = ["NO_LIMIT", "ChatSetup", "ConversationEncoder", "PairRow", "PromptRow", "prepare_chat_tokenizer"]

NO_LIMIT = 2**30
"""As a `seq_len`, it cuts nothing."""


@dataclass(frozen=True)
class _Text:
    text: str
    targets: list[Span]
    counts: dict[str, int] = field(default_factory=dict)
    images: tuple[RowImage, ...] = ()

    def showing(self, images: Sequence[RowImage]) -> "_Text":
        text, targets, ordered = spelled_out(self.text, self.targets, images)
        return _Text(text, targets, self.counts | ({"images": len(ordered)} if ordered else {}), ordered)


class ConversationEncoder:
    """Takes a tokenizer that `prepare_chat_tokenizer` has seen. Several threads may share one encoder."""

    def __init__(
        self, tokenizer: Any, chat: ChatConfig, seq_len: int, images: ImageProcessor | None = None
    ) -> None:
        """With `images`, it takes records that have been through their `prepare`."""
        self._chat, self._images = chat, images
        self._seq_len = seq_len
        self._tokens = SpanTokenizer(tokenizer)
        self._formatter = None if chat.plain_text else ChatFormatter(tokenizer, chat)
        template = self._formatter.template if self._formatter else None
        if template and images:
            template.learn_images(images.token, images.bare_image)
        added = (template.after_reply, template.after_call) if template else ()
        self._added_ends = [self._tokens.encode(end)[0] for end in added if end]
        self._start = start_token(tokenizer)
        self._vocabulary = len(tokenizer)
        self._end = tokenizer.eos_token
        self._boundary_id = tokenizer.eos_token_id if tokenizer.bos_token is None else tokenizer.bos_token_id

    def conversation(self, record: Record) -> Encoded[TokenRow]:
        """The first `seq_len` tokens of the conversation, or no row if they hold no target."""
        return _encode(self._conversation, record)

    def pair(self, record: Record) -> Encoded[PairRow]:
        """Each answer is cut to fit `seq_len` with the prompt; no row if nothing is left of one."""
        return _encode(self._pair, record)

    def prompt(self, record: Record) -> Encoded[PromptRow]:
        """No row if the prompt is longer than `seq_len`: a cut one would ask another question."""
        return _encode(self._prompt, record)

    def sampled(self, row: PromptRow, completion: str | list[Message]) -> NDArray[np.int64]:
        """A prompt and a model's completion of it, as a reward model is served them."""
        names = SETTING_FIELDS if isinstance(row.prompt, str) else ("tools",)
        record = {name: row.columns.get(name) for name in (*names, "chat_template_kwargs")}
        text = self._write_for_sft(record | {"prompt": row.prompt, "completion": completion}).text
        return self.as_served(self._tokens.encode(text)[0])

    def as_served(self, ids: NDArray[np.int64]) -> NDArray[np.int64]:
        """Without the token that ends the last reply in training, if the template itself writes none."""
        for end in self._added_ends:
            if len(ids) > len(end) and np.array_equal(ids[-len(end) :], end):
                return ids[: -len(end)]
        return ids

    def _conversation(self, record: Record, processed: Sequence[RowImage]) -> Encoded[TokenRow]:
        if is_undesirable(record):
            return Encoded(None, {"undesirable": 1})
        if record.get("input_ids") is not None and not has_conversation(record):
            given, mask = read_token_ids(record, self._vocabulary)
            ids, images = given.astype(np.int64), _Text("", []).showing(processed).images
            counts = unused_fields(record, (*TOKEN_FIELDS, "text"), ())
        else:
            written = self._write_for_sft(record).showing(processed)
            ids, mask = self._tokens.encode(written.text, written.targets)
            counts, images = written.counts, written.images
        self._check_image_tokens(ids, images)
        mask[:1] = False
        if len(ids) > self._seq_len:
            counts["truncated"] = 1
            end, images = cut_between_images(ids, images, self._seq_len)
            ids, mask = ids[:end].copy(), mask[:end].copy()
        if not mask.any():
            return Encoded(None, counts | {"no_target": 1})
        return Encoded(single_document(ids, mask, images), counts)

    def _pair(self, record: Record, processed: Sequence[RowImage]) -> Encoded[PairRow]:
        texts, counts = self._write_pair(record)
        texts = [text.showing(processed) for text in texts]
        sides, images = [self._tokenize_answer(text) for text in texts], texts[0].images
        if not all(mask.any() for _, mask in sides):
            return Encoded(None, counts | {"no_target": 1})
        shared = _shared_tokens(*sides)
        prompt = sides[0][0][:shared] if shared else self._stand_in_prompt()
        if images:
            counts["images"] = len(images)
            if not _have_one_prompt(*texts) or any(
                image.token_id in ids[shared:] for ids, _ in sides for image in images[:1]
            ):
                raise BadRecord("a pair's images must all be in the prompt that its answers share")
        for ids, _ in sides:
            self._check_image_tokens(ids, images)
        if _have_one_prompt(*texts):
            # The prompt's last characters may have merged into one answer only; the other scores them too.
            for _, mask in sides:
                mask[shared : mask.argmax()] = True
        end = shared + max(0, self._seq_len - len(prompt))
        if any(len(ids) > end for ids, _ in sides):
            counts["truncated"] = 1
        (chosen, chosen_mask), (rejected, rejected_mask) = ((i[shared:end], m[shared:end]) for i, m in sides)
        if not (chosen_mask.any() and rejected_mask.any()):
            return Encoded(None, counts | {"no_target": 1})
        if np.array_equal(chosen, rejected):
            counts["identical_answers"] = 1
        return Encoded(PairRow(prompt, chosen, rejected, chosen_mask, rejected_mask, images), counts)

    def _prompt(self, record: Record, processed: Sequence[RowImage]) -> Encoded[PromptRow]:
        conversation, columns, drops_reply = read_prompt(record)
        counts = {"reply_dropped": 1} if drops_reply else {}
        read: Collection[str] = ()
        if self._is_plain(record):
            text = self._with_start(record["prompt"])
        else:
            formatted = self._need_formatter().format_prompt(conversation)
            text, read = formatted.text, conversation.fields
            counts |= _events(conversation, formatted)
        # Rewards get the other columns, so only what was meant for the prompt can be missed.
        counts |= unused_fields({name: record.get(name) for name in SETTING_FIELDS}, read, [text])
        written = _Text(text, []).showing(processed)
        ids, _ = self._tokens.encode(written.text)
        self._check_image_tokens(ids, written.images)
        if not len(ids):
            raise BadRecord("the prompt is empty")
        if len(ids) > self._seq_len:
            return Encoded(None, counts | {"prompt_too_long": 1})
        given = record.get("prompt")
        messages = [{key: m[key] for key in m if key not in MARK_KEYS} for m in conversation.messages]
        row = PromptRow(ids, given if isinstance(given, str) else messages, columns, written.images)
        return Encoded(row, counts)

    def _check_image_tokens(self, ids: NDArray[np.int64], images: Sequence[RowImage]) -> None:
        if self._images:
            require_own_tokens(ids, images, self._images.token_id)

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

    def _write_for_sft(self, record: Record) -> _Text:
        conversation, train_on = read_conversation(record), self._chat.train_on
        if self._is_plain(record, "completion"):
            joined = self._join(record["prompt"], record["completion"])
            targets = [(0, len(joined.text))] if train_on == "all" else joined.targets
            return _Text(joined.text, targets, unused_fields(record, ("prompt", "completion"), [joined.text]))
        formatted, messages = self._need_formatter().format(conversation), conversation.messages
        text, turns = formatted.text, formatted.turns
        if train_on == "all":
            flagged = [span for index, span in turns.items() if not messages[index].get("train", True)]
            spans = without([(0, len(text))], flagged)
        elif any(message.get("train") and message["role"] != "assistant" for message in messages):
            raise BadRecord(
                "only the assistant's messages can be flagged for training; or set chat.train_on: all"
            )
        else:
            wanted = [index for index in turns if index >= conversation.prompt_length]
            wanted = wanted[-1:] if train_on == "last" else wanted
            spans = [turns[index] for index in wanted if messages[index].get("train", True)]
        targets = without(spans, _untrained(messages, formatted, trains_on_prompt=train_on == "all"))
        counts = _events(conversation, formatted) | _unused(record, [conversation], [text])
        return _Text(text, targets, counts)

    def _write_pair(self, record: Record) -> tuple[list[_Text], dict[str, int]]:
        answers = [record.get("chosen"), record.get("rejected")]
        if self._is_plain(record, "chosen", "rejected"):
            texts = [self._join(record["prompt"], str(answer)) for answer in answers]
        elif is_pair_of_texts(record):
            prompt = common_prefix(record["chosen"], record["rejected"])
            texts = [self._join(prompt, str(answer)[len(prompt) :]) for answer in answers]
        else:
            sides = read_pair(record)
            texts = [self._write_answer(side) for side in sides]
            return texts, texts[0].counts | texts[1].counts | _unused(record, sides, [t.text for t in texts])
        return texts, unused_fields(record, ("prompt", "chosen", "rejected"), [each.text for each in texts])

    def _write_answer(self, side: Conversation) -> _Text:
        formatted, messages = self._need_formatter().format(side), side.messages
        spans = [span for index, span in formatted.turns.items() if index >= side.prompt_length]
        # The last reply is what the pair is about. A flag on it only says that SFT shouldn't imitate it.
        last = max(formatted.turns)
        messages = [
            m | {"excluded": False, "train": True} if i == last else m for i, m in enumerate(messages)
        ]
        targets = without(spans, _untrained(messages, formatted, trains_on_prompt=False))
        return _Text(formatted.text, targets, _events(side, formatted))

    def _tokenize_answer(self, written: _Text) -> Masked:
        """Up to the last end-of-turn token."""
        ids, mask = self._tokens.encode(written.text, written.targets)
        end = len(mask) - int(mask[::-1].argmax())
        return ids[:end], mask[:end]

    def _stand_in_prompt(self) -> NDArray[np.int64]:
        """A first token can't be scored, so answers that share none follow the start or end token."""
        return np.array([self._boundary_id], dtype=np.int64)


def _encode(encode: Callable[[Record, Sequence[RowImage]], Encoded[Row]], record: Record) -> Encoded[Row]:
    if images := record.get(PROCESSED, ()):
        record = {name: value for name, value in record.items() if name != PROCESSED}
    return encode(with_messages_parsed(record), images)


def _shared_tokens(chosen: Masked, rejected: Masked) -> int:
    """How many tokens both have in common before either's first target."""
    most = int(min(chosen[1].argmax(), rejected[1].argmax()))
    differences = np.flatnonzero(chosen[0][:most] != rejected[0][:most])
    return int(differences[0]) if len(differences) else most


def _have_one_prompt(chosen: _Text, rejected: _Text) -> bool:
    return chosen.text[: chosen.targets[0][0]] == rejected.text[: rejected.targets[0][0]]


def _untrained(messages: list[Message], formatted: Formatted, trains_on_prompt: bool) -> list[Span]:
    """What the record's marks take from the targets."""
    holes: list[Span] = []
    for index, message in enumerate(messages):
        turn = formatted.turns.get(index)
        is_excluded = message.get("excluded") or not message.get("train", True)
        if is_excluded and turn:
            holes.append(turn)
            continue
        content, started = message["content"], None if trains_on_prompt else message.get("started")
        spans = [(0, len(content))] if is_excluded else message.get("untrained", [])
        if not spans and started is None:
            continue
        start, end = turn or (0, 0)
        within = (start, min(formatted.ends.get(index, start), end or len(formatted.text)))
        place = partial(place_of, content, text=formatted.text, within=within)
        holes += [(place(first), place(after)) for first, after in spans]
        if started is not None:
            holes.append((start, place(started)))
    return holes


def _events(conversation: Conversation, formatted: Formatted) -> dict[str, int]:
    return {event: 1 for _, event in formatted.lost}


def _unused(record: Record, sides: Collection[Conversation], texts: list[str]) -> dict[str, int]:
    """The fields of the record, and of its messages, that went nowhere."""
    notes = unused_fields(record, {name for side in sides for name in side.fields}, texts)
    for message in (message for side in sides for message in side.messages):
        if not MESSAGE_KEYS.issuperset(message):
            notes |= unused_fields(message, MESSAGE_KEYS, texts)
    return notes
