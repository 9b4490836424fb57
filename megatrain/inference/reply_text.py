"""A reply's text as rewards and people see it: with its tags, even those that are special tokens."""

import re
from functools import partial
from typing import Any

from megatrain.inference.interface import Completion
from megatrain.kernels.packing import Ids

_OPENING_TAG = re.compile(
    r"(?P<tag>[<\[◁](?![^<\[◁]*(?:/|end|close|no_?think))[\w|｜:]*(?:think|thought|reason)[\w|｜]*[>\]▷])\s*\Z",
    re.IGNORECASE,
)
_TAG_TOKENS = 32


def opened_block(tokenizer: Any, prompt: Ids, written: str) -> str:
    """The reasoning tag that ends the prompt, if the template put it there after the `written` text."""
    found = _OPENING_TAG.search(tokenizer.decode(prompt[-_TAG_TOKENS:].tolist()))
    return found[0] if found and not written.rstrip().endswith(found["tag"]) else ""


def reply_text(tokenizer: Any, completion: Completion, after: Ids | None = None) -> str:
    """The text has no stop token or padding. Decoded `after` its prompt, a first word keeps its space."""
    ids = completion.ids if completion.truncated else completion.ids[:-1]
    lead = [] if after is None else after[-1:].tolist()
    decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
    return str(decode(lead + ids[ids != tokenizer.pad_token_id].tolist()).removeprefix(decode(lead)))
