"""The one encoder of conversations, preference pairs and prompts."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from megatrain.config.chat import ChatConfig, Dropped
from megatrain.data.batch import BadRecord, Encoded, Record, Row, RowImage, TokenRow
from megatrain.data.chat.formatter import ChatFormatter, Formatted
from megatrain.data.chat.layout import common_prefix
from megatrain.data.chat.markers import BREAK, Markers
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
from megatrain.data.chat.rows import PairRow, PromptRow, single_document
from megatrain.data.chat.tokenizing import NO_LIMIT, Masked, SpanTokenizer, start_token
from megatrain.data.chat.turns import place_of
from megatrain.data.events import unused_fields
from megatrain.data.images.processor import PROCESSED, ImageProcessor
from megatrain.data.images.tokens import cut_between_images, require_own_tokens, spelled_out
from megatrain.data.records.token_ids import TOKEN_FIELDS, read_token_ids

__all__ = ["NO_LIMIT", "ChatSetup", "ConversationEncoder", "PairRow", "PromptRow", "prepare_chat_tokenizer"]

_MESSAGES_PER_FIELD = 4
"""A further field of the messages is looked for in the row this often, as each look reads all of it."""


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
    """The tokenizer must have been through `prepare_chat_tokenizer`. Several threads may share one."""

    def __init__(
        self, tokenizer: Any, chat: ChatConfig, seq_len: int, images: ImageProcessor | None = None
    ) -> None:
        """Records with images must have been through `images.prepare`."""
        self._chat, self._images, self._seq_len = chat, images, seq_len
        self._tokens = SpanTokenizer(tokenizer)
        self._formatter = (
            None if chat.plain_text else ChatFormatter(tokenizer, chat, images.bare_image if images else "")
        )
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

    def prompt(self, record: Record, allow_dropped: Collection[Dropped] = ()) -> Encoded[PromptRow]:
        """A prompt that is longer than `seq_len` gives no row, since a cut one would ask another question."""
        allowed = {*self._chat.allow_dropped, *allow_dropped}
        return _encode(partial(self._prompt, allowed=allowed), record)

    def sampled(self, row: PromptRow, completion: str | list[Message]) -> NDArray[np.int64]:
        """A prompt and a model's completion of it, as a reward model is served them."""
        names = SETTING_FIELDS if isinstance(row.prompt, str) else ("tools",)
        record = {name: row.columns.get(name) for name in (*names, "chat_template_kwargs")}
        record |= {"prompt": row.prompt, "completion": completion}
        text = self._write_for_sft(record, allowed=get_args(Dropped)).text
        return self.as_served(self._tokens.encode(text)[0])

    def as_served(self, ids: NDArray[np.int64]) -> NDArray[np.int64]:
        """The ids without the token that ends the last reply in training, if the template writes none."""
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
            written = self._write_for_sft(record, self._chat.allow_dropped).showing(processed)
            ids, mask = self._tokens.encode(written.text, written.targets, self._seq_len)
            counts, images = written.counts, written.images
        mask[:1] = False
        if len(ids) > self._seq_len:
            counts["truncated"] = 1
            end, images = cut_between_images(ids, images, self._seq_len)
            ids, mask = ids[:end].copy(), mask[:end].copy()
        self._check_image_tokens(ids, images)
        if not mask.any():
            return Encoded(None, counts | {"no_target": 1})
        return Encoded(single_document(ids, mask, images), counts)

    def _pair(self, record: Record, processed: Sequence[RowImage]) -> Encoded[PairRow]:
        texts, counts = self._write_pair(record)
        texts = [text.showing(processed) for text in texts]
        if not all(text.targets for text in texts):
            return Encoded(None, counts | {"no_target": 1})
        # An answer ends with its last target.
        sides = [self._tokens.encode(t.text[: t.targets[-1][1]], t.targets, self._seq_len) for t in texts]
        images = texts[0].images
        if not all(mask.any() for _, mask in sides):
            return Encoded(None, counts | {"truncated": 1, "no_target": 1})
        shared = _shared_tokens(*sides)
        # A first token can't be scored, so answers that share none follow the start or end token.
        prompt = sides[0][0][:shared] if shared else np.array([self._boundary_id], dtype=np.int64)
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

    def _prompt(
        self, record: Record, processed: Sequence[RowImage], allowed: Collection[str]
    ) -> Encoded[PromptRow]:
        conversation, columns, drops_reply = read_prompt(record)
        counts = {"reply_dropped": 1} if drops_reply else {}
        read: Collection[str] = ()
        if self._is_plain(record):
            text = self._with_start(record["prompt"])
        else:
            formatted = self._need_formatter().format_prompt(conversation)
            text, read = formatted.text, conversation.fields
            counts |= formatted.counted_losses((), allowed)
        # Rewards get the other columns, so only what was meant for the prompt can be missed.
        counts |= _unused({name: record.get(name) for name in SETTING_FIELDS}, read, [text])
        written = _Text(text, []).showing(processed)
        ids, _ = self._tokens.encode(written.text, limit=self._seq_len)
        if not len(ids):
            raise BadRecord("the prompt is empty")
        if len(ids) > self._seq_len:
            return Encoded(None, counts | {"prompt_too_long": 1})
        self._check_image_tokens(ids, written.images)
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
        formatter = self._formatter if self._formatter and self._formatter.is_formatted(prompt) else None
        ends = [end for end in (*(formatter.layout.stops if formatter else ()), self._end) if end]
        if not ends:
            raise BadRecord("the tokenizer has no end token to put after a plain-text answer")
        ending = re.search(rf"(?:(?:{'|'.join(map(re.escape, ends))})\s*){{1,4}}\Z", answer)
        body, end = (answer[: ending.start()], ending[0].rstrip()) if ending else (answer, ends[0])
        prompt = self._with_start(prompt)
        text = prompt + (formatter.markers.as_text(body, "assistant") if formatter else body) + end
        return _Text(text, [(len(prompt), len(text))])

    def _write_for_sft(self, record: Record, allowed: Collection[str]) -> _Text:
        conversation, train_on = read_conversation(record), self._chat.train_on
        if self._is_plain(record, "completion"):
            joined = self._join(record["prompt"], record["completion"])
            targets = [(0, len(joined.text))] if train_on == "all" else joined.targets
            return _Text(joined.text, targets, _unused(record, ("prompt", "completion"), [joined.text]))
        formatter, messages = self._need_formatter(), conversation.messages
        formatted = formatter.format(conversation)
        text, wanted = formatted.text, list(formatted.turns)
        if train_on != "all":
            if any(message.get("train") and message["role"] != "assistant" for message in messages):
                raise BadRecord(
                    "only the assistant's messages can be flagged for training; or set chat.train_on: all"
                )
            wanted = [index for index in wanted if index >= conversation.prompt_length]
            wanted = wanted[-1:] if train_on == "last" else wanted
        spans = [(0, len(text))] if train_on == "all" else [formatted.turns[index] for index in wanted]
        holes = _untrained(messages, formatted, formatter.markers, trains_on_prompt=train_on == "all")
        counts = formatted.counted_losses({i for i in wanted if not _is_excluded(messages[i])}, allowed)
        return _Text(
            text, without(spans, holes), counts | _unused(record, conversation.fields, [text], messages)
        )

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
            read, messages = sides[0].fields | sides[1].fields, sides[0].messages + sides[1].messages
            unused = _unused(record, read, [each.text for each in texts], messages)
            return texts, texts[0].counts | texts[1].counts | unused
        return texts, _unused(record, ("prompt", "chosen", "rejected"), [each.text for each in texts])

    def _write_answer(self, side: Conversation) -> _Text:
        formatter, messages = self._need_formatter(), list(side.messages)
        formatted = formatter.format(side)
        # The last reply is what the pair is about. A flag on it only says that SFT shouldn't imitate it.
        last = max(formatted.turns)
        messages[last] = messages[last] | {"excluded": False, "train": True}
        wanted = {i for i in formatted.turns if i >= side.prompt_length and not _is_excluded(messages[i])}
        holes = _untrained(messages, formatted, formatter.markers, trains_on_prompt=False)
        counts = formatted.counted_losses(wanted, self._chat.allow_dropped)
        return _Text(formatted.text, without([formatted.turns[index] for index in wanted], holes), counts)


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


def _is_excluded(message: Message) -> bool:
    return message.get("excluded") or not message.get("train", True)


def _untrained(
    messages: list[Message], formatted: Formatted, markers: Markers, trains_on_prompt: bool
) -> list[Span]:
    """What the record's marks take from the targets."""

    def place(index: int, offset: int) -> int:
        start, end = formatted.turns.get(index, (0, len(formatted.text)))
        rest = markers.as_text(messages[index]["content"][offset:], messages[index]["role"])
        return place_of(rest, formatted.text, (start, min(formatted.ends.get(index, start), end)))

    holes: list[Span] = []
    for index, message in enumerate(messages):
        turn = formatted.turns.get(index)
        if turn and _is_excluded(message):
            holes.append(turn)
            continue
        spans = [(0, len(message["content"]))] if _is_excluded(message) else message.get("untrained", [])
        holes += [(place(index, first), place(index, after)) for first, after in spans]
        if turn and not trains_on_prompt and message.get("started") is not None:
            holes.append((turn[0], place(index, message["started"])))
    return holes


def _unused(
    record: Record, read: Collection[str], texts: list[str], messages: Sequence[Message] = ()
) -> dict[str, int]:
    """The fields of the record, and of its messages, that went nowhere."""
    texts, seen = [text.replace(BREAK, "") for text in texts], Counter[str]()
    notes = unused_fields(record, read, texts)
    for message in messages:
        further = {
            key: message[key] for key in message.keys() - MESSAGE_KEYS if seen[key] < _MESSAGES_PER_FIELD
        }
        seen.update(further.keys())
        notes |= unused_fields(further, (), texts)
    return notes
