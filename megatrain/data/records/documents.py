"""Records as the token ids of pretraining documents."""

import copy
import functools
import re
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from megatrain.data.batch import BadRecord, Record
from megatrain.data.events import has_items, no_media, unused_fields
from megatrain.data.formats.decoding import without_surrogates
from megatrain.data.formats.part import Item
from megatrain.data.records.shaping import find_key, missing_field
from megatrain.data.records.token_ids import TOKEN_FIELDS, read_token_ids
from megatrain.errors import UserError

Ids = NDArray[np.int32]

_SHORT_TEXT = 256
# Where to cut, best first. Tokenizers merge runs of white space, but nothing across a lone line end.
_CUTS = [re.compile(pattern) for pattern in (r"\S\r?\n(?=\S)", r"\n(?=\S)", r"\S(?= \S)", r"")]

_private_backends: "weakref.WeakKeyDictionary[Any, tuple[int, Any]]" = weakref.WeakKeyDictionary()


class Document(NamedTuple):
    ids: Ids
    holds_several: bool = False
    """It is a piece of a flat array, in which each end token closes a document."""
    targets: NDArray[np.bool_] | None = None
    """Which tokens are, if not all."""


Content = str | Document


def text_of(record: Record) -> str:
    key = find_key(record, "text")
    if key is None:
        advice = "Name yours with data.fields, as in {text: content}, or set data.template."
        raise missing_field(record, "text", advice)
    if not isinstance(text := record[key], str):
        raise BadRecord(
            f"the field 'text' is {'null' if text is None else type(text).__name__}, not a string"
        )
    return text


class DocumentEncoder:
    """It tokenizes documents, and several threads may call it."""

    def __init__(self, tokenizer: Any, seq_len: int = 0) -> None:
        self._seq_len = seq_len
        if tokenizer.eos_token_id is None:
            raise UserError("the tokenizer has no end token to close documents with; set its eos_token")
        self.end_id: int = tokenizer.eos_token_id
        self._vocabulary = len(tokenizer)
        self._encode = _plain_text_encoder(tokenizer)
        self._start = _start_ids(tokenizer)
        self._line_end = self._encode(["\n"])[0]
        added = {
            index: token.content for index, token in tokenizer.added_tokens_decoder.items() if token.special
        }
        added.pop(tokenizer.unk_token_id if tokenizer.unk_token_id != self.end_id else None, None)
        self._special_spellings = added

    def content(self, record: Record) -> tuple[Content | None, tuple[str, ...]]:
        """The record's text or ids, or None if it has nothing to train on; and the events to count."""
        if has_items(record.get("images")):
            raise no_media("images")
        if "input_ids" not in record or isinstance(record.get("text"), str):
            if not (text := text_of(record)):
                return None, ("empty",)
            return text, tuple(unused_fields(record, ("text",), [text])) if len(record) > 1 else ()
        ids, targets = read_token_ids(record, self._vocabulary)
        events = tuple(unused_fields(record, TOKEN_FIELDS, ()))
        if not targets.any():
            return None, (*events, "no_target" if ids.size else "empty")
        return Document(ids.astype(np.int32), targets=None if targets.all() else targets), events

    def documents(self, contents: list[Content], items: list[Item]) -> list[Document | None]:
        pieces = [self._cut(content, item) for content, item in zip(contents, items, strict=True)]
        encoded = iter(self._documents([piece for piece in pieces if piece is not None]))
        return [piece and next(encoded) for piece in pieces]

    def _cut(self, content: Content, item: Item) -> tuple[Content, Item] | None:
        """A record may be long for its other fields. Its first piece then has all of the content."""
        if item.cut is None:
            return content, item
        first, end, count = item.cut
        length = len(content) if isinstance(content, str) else len(content.ids)
        if length < 2 * self._seq_len:
            return (content, item._replace(cut=None)) if first == 0 else None
        if not isinstance(content, str):
            return content, item

        def bound(index: int) -> int:
            low, high = length * index // count, length * (index + 1) // count
            if index in (0, count):
                return low
            return next(found for cut in _CUTS if (found := cut.search(content, low, high))).end()

        ends = {"opens": item.opens and first == 0, "closes": item.closes and end == count}
        return content[bound(first) : bound(end)], item._replace(**ends)  # type: ignore[arg-type]

    def _documents(self, pieces: list[tuple[Content, Item]]) -> list[Document | None]:
        # A later piece of a text follows a line end, so that it gets no leading space of its own.
        texts = [
            content if item.opens else "\n" + content for content, item in pieces if isinstance(content, str)
        ]
        encoded = iter(self._encode_texts(texts))
        return [
            self._from_text(content, next(encoded), item)
            if isinstance(content, str)
            else self._from_ids(content, item)
            for content, item in pieces
        ]

    def _encode_texts(self, texts: list[str]) -> list[list[int]]:
        try:
            return self._encode(texts) if texts else []
        except (TypeError, UnicodeError):  # a transform may have made a lone surrogate
            return self._encode([without_surrogates(text) for text in texts])

    def _from_text(self, text: str, ids: list[int], item: Item) -> Document | None:
        if not item.opens:
            ids = self._without_line_end(text, ids)
        if not self._special_spellings.keys().isdisjoint(ids):
            ids = [spelled for token in ids for spelled in self._spelled_out(token, text)]
        ids = (self._start if item.opens else []) + ids + ([self.end_id] if item.closes else [])
        return Document(np.array(ids, np.int32)) if ids else None

    def _without_line_end(self, text: str, ids: list[int]) -> list[int]:
        count = len(self._line_end)
        return ids[count:] if ids[:count] == self._line_end else self._encode_texts([text])[0]

    def _spelled_out(self, token: int, text: str) -> list[int]:
        """Some vocabularies match a special token's spelling as an ordinary piece."""
        spelling = self._special_spellings.get(token)
        if spelling is None or spelling not in text:
            return [token]
        encoded = zip(spelling, self._encode(["\n" + letter for letter in spelling]), strict=True)
        return [each for letter, ids in encoded for each in self._without_line_end(letter, ids)]

    def _from_ids(self, given: Document, item: Item) -> Document | None:
        ids, targets = given.ids, given.targets
        start = self._start if item.opens and ids[:1].tolist() != self._start else []
        end = [self.end_id] if item.closes and ids[-1] != self.end_id else []
        whole = np.concatenate([np.array(start, np.int32), ids, np.array(end, np.int32)])
        if targets is not None:  # An added token is a target if its neighbour is.
            targets = np.pad(targets, (len(start), len(end)), mode="edge")
        first, stop, count = item.cut or (0, 1, 1)
        kept = slice(len(whole) * first // count, len(whole) * stop // count)
        if kept.start == kept.stop:
            return None
        return Document(whole[kept].copy(), not item.opens, None if targets is None else targets[kept].copy())


def _start_ids(tokenizer: Any) -> list[int]:
    plain, full = (tokenizer("a", add_special_tokens=add)["input_ids"] for add in (False, True))
    return full[:1] if plain and full[:1] != plain[:1] else []


def _plain_text_encoder(tokenizer: Any) -> Callable[[list[str]], list[list[int]]]:
    """Encodes without adding or recognising special tokens, and without changing the shared tokenizer."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
        return lambda texts: tokenizer(texts, **options)["input_ids"]
    size, backend = _private_backends.get(tokenizer, (0, None))
    if backend is None or size != len(tokenizer):
        backend = copy.deepcopy(tokenizer.backend_tokenizer)
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = True
        _private_backends[tokenizer] = (len(tokenizer), backend)
    return functools.partial(_encode_with, backend)


def _encode_with(backend: Any, texts: list[str]) -> list[list[int]]:
    # A batch of one stays on this thread, without the GIL; handing a few texts to the library's own pool
    # costs a quarter more. Short texts go together all the same, since each call waits to get the GIL back.
    are_short = sum(map(len, texts)) < _SHORT_TEXT * len(texts)
    batches = [texts] if are_short else [[text] for text in texts]
    return [
        each.ids for batch in batches for each in backend.encode_batch_fast(batch, add_special_tokens=False)
    ]
