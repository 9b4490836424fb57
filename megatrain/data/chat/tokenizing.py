"""Turns a text with spans of targets into tokens and their mask."""

import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Encoding, Tokenizer

from megatrain.data.chat.markers import BREAK, tag_tokens
from megatrain.data.chat.messages import Span
from megatrain.errors import UserError

Masked = tuple[NDArray[np.int64], NDArray[np.bool_]]

NO_LIMIT = 2**30
"""The `seq_len` that cuts nothing."""
_SPARE_TOKENS = 256
"""Cutting a text changes its last few tokens, so they must lie well past the limit."""
_SURROGATE = re.compile("[\ud800-\udfff]")


class SpanTokenizer:
    def __init__(self, tokenizer: Any) -> None:
        # A copy, as every call of the original may change its padding and truncation under our threads.
        self._backend = Tokenizer.from_str(backend_of(tokenizer).to_str())
        self._backend.no_padding()
        self._backend.no_truncation()
        self._backend.encode_special_tokens = tokenizer.split_special_tokens
        self._tags = {self._backend.token_to_id(tag): tag for tag in tag_tokens(tokenizer)}

    def encode(self, text: str, spans: Iterable[Span] = (), limit: int = NO_LIMIT) -> Masked:
        """The first `limit` tokens, and one more if the text goes on.

        The mask holds every token that has a character in a span, but for the word that follows one.
        """
        encoding = self._encode_start(text, limit + _SPARE_TOKENS)
        ids = np.array(encoding.ids[: limit + 1], dtype=np.int64)
        mask = np.zeros(len(ids), dtype=np.bool_)
        tokens = range(len(ids))
        characters_of: Any = encoding.token_to_chars
        for start, end in spans:
            first = bisect_right(tokens, start, key=lambda token: characters_of(token)[1])
            after = bisect_left(tokens, end, key=lambda token: characters_of(token)[0])
            if after > first:
                begins, ends = characters_of(after - 1)
                if text[begins:end].isspace() and text[end:ends].strip():
                    after -= 1  # The span has only the space that the next word's token starts with.
            mask[first:after] = True
        if BREAK not in text:
            return ids, mask
        pieces = [self._spelled(id_, text[slice(*characters_of(n))]) for n, id_ in enumerate(ids.tolist())]
        mask = mask.repeat([len(piece) for piece in pieces])
        return np.concatenate(pieces, dtype=np.int64)[: limit + 1], mask[: limit + 1]

    def _encode_start(self, text: str, tokens: int) -> Encoding:
        """The text's first `tokens` or more. The library needs over 100 bytes for each character."""
        backend, length = self._mending_backend if BREAK in text else self._backend, 5 * tokens
        while True:
            # Unlike `encode`, `encode_batch` lets other threads run.
            start = _SURROGATE.sub("\ufffd", text[:length])
            (encoding,) = backend.encode_batch([start], add_special_tokens=False)
            if length >= len(text) or len(encoding) >= tokens:
                return encoding
            length *= 2

    @cached_property
    def _mending_backend(self) -> Tokenizer:
        """A tokenizer that looks for its tags first, and only then takes the breaks out."""
        settings = json.loads(self._backend.to_str())
        mend = {"type": "Replace", "pattern": {"String": BREAK}, "content": ""}
        steps = [step for step in (mend, settings["normalizer"]) if step]
        settings["normalizer"] = {"type": "Sequence", "normalizers": steps}
        for token in settings["added_tokens"]:
            token["normalized"] &= token["id"] not in self._tags
        backend = Tokenizer.from_str(json.dumps(settings))
        backend.encode_special_tokens = self._backend.encode_special_tokens
        return backend

    def _spelled(self, token: int, source: str) -> list[int]:
        """Some vocabularies also match a tag's spelling as an ordinary piece, which has the tag's id."""
        if token not in self._tags or BREAK not in source:
            return [token]
        return [each.id for letter in self._tags[token] for each in self._backend.model.tokenize(letter)]


def backend_of(tokenizer: Any) -> Tokenizer:
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise UserError(
            f"{type(tokenizer).__name__} can't say which characters a token covers, so replies can't be told "
            "from prompts; set model.tokenizer to a folder with a tokenizer.json"
        )
    return tokenizer.backend_tokenizer


def start_token(tokenizer: Any) -> str:
    """The start token if the tokenizer puts one before every text, or else an empty string."""
    plain, wrapped = (tokenizer.encode("a", add_special_tokens=special) for special in (False, True))
    return tokenizer.bos_token if wrapped[:1] == [tokenizer.bos_token_id] != plain[:1] else ""
