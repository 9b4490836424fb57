"""The rows of the chat stages, and the way from a text with spans of targets to masked tokens."""

import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from megatrain.data.batch import RowImage, TokenRow
from megatrain.data.chat.messages import Span
from megatrain.errors import UserError

Masked = tuple[NDArray[np.int64], NDArray[np.bool_]]
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class PairRow:
    """Two answers to one prompt, which has at least one token."""

    prompt: NDArray[np.int64]
    chosen: NDArray[np.int64]
    rejected: NDArray[np.int64]
    chosen_mask: NDArray[np.bool_]
    """True where the token is scored: everywhere, unless the answer spans several turns."""
    rejected_mask: NDArray[np.bool_]
    images: tuple[RowImage, ...] = ()
    """The prompt's."""

    def token_rows(self) -> list[TokenRow]:
        """The two whole sequences, the chosen one first."""
        unscored = np.zeros(len(self.prompt), dtype=np.bool_)
        return [
            single_document(
                np.concatenate([self.prompt, answer]), np.concatenate([unscored, mask]), self.images
            )
            for answer, mask in ((self.chosen, self.chosen_mask), (self.rejected, self.rejected_mask))
        ]


@dataclass(frozen=True)
class PromptRow:
    input_ids: NDArray[np.int64]
    """Ends with the generation prompt, or in the reply that the record started."""
    prompt: str | list[dict[str, Any]]
    """For reward functions: a string if the record's `prompt` is one, and otherwise messages."""
    columns: dict[str, Any]
    """The record's other fields."""
    images: tuple[RowImage, ...] = ()

    @property
    def last_text(self) -> str:
        return self.prompt if isinstance(self.prompt, str) else str(self.prompt[-1].get("content", ""))


def single_document(
    input_ids: NDArray[np.int64], loss_mask: NDArray[np.bool_], images: tuple[RowImage, ...] = ()
) -> TokenRow:
    return TokenRow(input_ids, np.arange(len(input_ids), dtype=np.int64), loss_mask, images=images)


class SpanTokenizer:
    def __init__(self, tokenizer: Any, added_tokens: bool = True) -> None:
        """Without `added_tokens`, their spellings are text like any other."""
        # A copy, as every call of the original may change its padding and truncation under our threads.
        text = backend_of(tokenizer).to_str()
        self._backend = Tokenizer.from_str(
            text if added_tokens else json.dumps(json.loads(text) | {"added_tokens": []})
        )
        self._backend.no_padding()
        self._backend.no_truncation()
        self._backend.encode_special_tokens = tokenizer.split_special_tokens

    def encode(self, text: str, spans: Iterable[Span] = ()) -> Masked:
        """The mask holds every token that has a character in a span, but for the word that follows one."""
        # Unlike `encode`, `encode_batch` lets other threads run.
        (encoding,) = self._backend.encode_batch([_SURROGATE.sub("\ufffd", text)], add_special_tokens=False)
        ids = np.array(encoding.ids, dtype=np.int64)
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
