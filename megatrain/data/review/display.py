"""Rows as JSON, or as text with their targets and documents marked."""

import json
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from megatrain.data.batch import TokenRow
from megatrain.errors import one_line, printable, without_secrets

_TARGET, _CONTEXT, _BOUNDARY, _HEADING, _RESET = "\x1b[32m", "\x1b[2m", "\x1b[1;35m", "\x1b[1;36m", "\x1b[0m"


def as_json(parts: list[TokenRow], **more: Any) -> str:
    """A pair is one object: the chosen sequence, then the rejected one with its positions from 0."""
    names = ("input_ids", "position_ids", "loss_mask")
    joined = [
        (name, np.concatenate([getattr(part, name) for part in parts]).astype(int).tolist())
        for name in (names if parts else ())
    ]
    return json.dumps(more | dict(joined))


def legend(coloured: bool) -> str:
    return f"Targets are {_marked('like this', True, coloured)}; a document starts at each rule."


def as_text(parts: list[TokenRow], number: int, origin: str, tokenizer: Any, coloured: bool) -> str:
    title = heading(f"row {number}: {size_of(parts)}, {origin}", coloured)
    return f"{title}\n{documents_as_text(parts, tokenizer, coloured)}"


def size_of(parts: list[TokenRow]) -> str:
    tokens, targets = sum(len(part.input_ids) for part in parts), sum(part.loss_mask.sum() for part in parts)
    return f"{tokens:,} tokens, {targets:,} targets"


def heading(text: str, coloured: bool) -> str:
    return "\n" + _painted(f"=== {one_line(without_secrets(text))}", _HEADING, coloured)


def documents_as_text(parts: list[TokenRow], tokenizer: Any, coloured: bool, name: str | None = None) -> str:
    """Each document after a rule. A `name` replaces the rules' numbers."""
    documents, lines = [document for part in parts for document in _documents(part)], []
    names = ("chosen", "rejected") if len(parts) == len(documents) == 2 else None
    for index, (ids, mask) in enumerate(documents):
        title = names[index] if names else one_line(without_secrets(name or f"document {index + 1}"))
        lines.append(_painted(f"--- {title}", _BOUNDARY, coloured))
        text = "".join(_marked(text, is_target, coloured) for text, is_target in _runs(ids, mask, tokenizer))
        for image in parts[0].images[:1]:
            text = _with_counted(text, tokenizer.convert_ids_to_tokens(image.token_id))
        lines.append(text)
    return "\n".join(lines)


def _with_counted(text: str, token: str) -> str:
    return re.sub(f"(?:{re.escape(token)})+", lambda run: f"[{len(run[0]) // len(token)} image tokens]", text)


def _documents(row: TokenRow) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    starts = np.flatnonzero(row.position_ids[1:] == 0) + 1
    return zip(np.split(row.input_ids, starts), np.split(row.loss_mask, starts), strict=True)


def _runs(ids: np.ndarray, mask: np.ndarray, tokenizer: Any) -> Iterator[tuple[str, bool]]:
    """It cuts the whole text, since a run decoded alone would lose a leading space or half a character."""

    def decode(end: int) -> str:
        return tokenizer.decode(
            ids[:end].tolist(), skip_special_tokens=False, clean_up_tokenization_spaces=False
        )

    whole = decode(len(ids))
    changes = (np.flatnonzero(mask[1:] != mask[:-1]) + 1).tolist()
    cuts = np.maximum.accumulate([0, *(len(decode(end).rstrip("\ufffd")) for end in changes), len(whole)])
    for first, (start, stop) in zip([0, *changes], pairwise(cuts), strict=True):
        if stop > start:
            yield printable(whole[start:stop]), bool(mask[first])


def _marked(text: str, is_target: bool, coloured: bool) -> str:
    if coloured:
        return _painted(text, _TARGET if is_target else _CONTEXT, coloured)
    return f"«{text}»" if is_target else text


def _painted(text: str, style: str, coloured: bool) -> str:
    return f"{style}{text}{_RESET}" if coloured else text
