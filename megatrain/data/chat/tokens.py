"""Tokenizes a text once and turns spans of its characters into a mask of its tokens."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from megatrain.data.chat.turns import Extent
from megatrain.errors import UserError

Masked = tuple[NDArray[np.int64], NDArray[np.bool_]]
_SURROGATE = re.compile("[\ud800-\udfff]")


class SpanTokenizer:
    def __init__(self, tokenizer: Any) -> None:
        # A copy, as every call of the original may change its padding and truncation under our threads.
        self._backend = Tokenizer.from_str(backend_of(tokenizer).to_str())
        self._backend.no_padding()
        self._backend.no_truncation()
        self._backend.encode_special_tokens = tokenizer.split_special_tokens

    def encode(self, text: str, spans: Iterable[Extent] = ()) -> Masked:
        """The mask holds every token that has a character in a span."""
        # Unlike `encode`, `encode_batch` lets other threads run.
        (encoding,) = self._backend.encode_batch([_SURROGATE.sub("\ufffd", text)], add_special_tokens=False)
        ids = np.array(encoding.ids, dtype=np.int64)
        mask = np.zeros(len(ids), dtype=np.bool_)
        tokens = range(len(ids))
        characters_of: Any = encoding.token_to_chars
        for start, end in spans:
            first = bisect_right(tokens, start, key=lambda token: characters_of(token)[1])
            after = bisect_left(tokens, end, key=lambda token: characters_of(token)[0])
            mask[first:after] = True
        return ids, mask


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
