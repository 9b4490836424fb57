"""Gives a tokenizer the chat template and the tokens that a run needs."""

import datetime
import hashlib
import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import AddedToken

from megatrain.config.chat import ChatConfig
from megatrain.data.chat.formatter import ChatFormatter
from megatrain.data.chat.tokenizing import backend_of, start_token
from megatrain.data.tokenizer.chatml import TURN_END, TURN_START, shipped_template
from megatrain.errors import UserError

logger = logging.getLogger(__name__)
_SHIPPED = "chatml"


@dataclass(frozen=True)
class ChatSetup:
    stop_token_ids: list[int]
    """The end-of-turn tokens, then the end token."""
    new_token_ids: list[int]
    """Tokens that the model hasn't been trained on, as it has only now been given the template."""
    fingerprint: dict[str, Any]
    """What decides the rows, besides the data and the tokenizer, as JSON."""
    date: datetime.date | None = None
    """The day that the template prints, if any. As `chat.date`, it gives the same rows on a later day."""


def prepare_chat_tokenizer(tokenizer: Any, chat: ChatConfig) -> ChatSetup:
    """It changes `tokenizer`. A second call with the same settings changes nothing more."""
    backend_of(tokenizer)
    known = tokenizer.get_vocab()
    untrained = _apply_template(tokenizer, chat)
    _add_special_tokens(tokenizer, [*untrained, *chat.special_tokens])
    untrained += [token for token in chat.special_tokens if token not in known]
    if chat.plain_text and tokenizer.eos_token is None:
        raise UserError("chat.plain_text needs a tokenizer with an end token, and this one has none")
    formatter = None if chat.plain_text else ChatFormatter(tokenizer, chat)
    return ChatSetup(
        stop_token_ids=_stop_token_ids(tokenizer, formatter),
        new_token_ids=sorted(set(tokenizer.convert_tokens_to_ids(untrained))),
        fingerprint=_fingerprint(tokenizer, chat),
        date=formatter.template.date if formatter else None,
    )


def _apply_template(tokenizer: Any, chat: ChatConfig) -> list[str]:
    """It returns the template's tokens that are new to the model."""
    previous = tokenizer.chat_template
    if chat.template not in (None, _SHIPPED):
        tokenizer.chat_template = _read_template(str(chat.template))
    elif chat.template == _SHIPPED or not (previous or chat.plain_text):
        # Conversations are tokenized without the tokenizer's own start token.
        start = "{{- bos_token -}}\n" if start_token(tokenizer) else ""
        tokenizer.chat_template = start + shipped_template()
    else:
        return []
    added = tokenizer.get_added_vocab()
    return [
        token
        for token in (TURN_START, TURN_END)
        if token in tokenizer.chat_template and (token not in str(previous) or token not in added)
    ]


def _read_template(path: str) -> str:
    try:
        text = Path(path).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(
            f"chat.template: can't read {path[:200]!r}: {cause}; give a Jinja file's path, or {_SHIPPED}"
        ) from None
    if not text.strip():
        raise UserError(f"chat.template: {path!r} is empty")
    return text


def _add_special_tokens(tokenizer: Any, tokens: list[str]) -> None:
    if not all(token.strip() for token in tokens):
        raise UserError("chat.special_tokens holds a blank token; remove it")
    added = tokenizer.get_added_vocab()
    missing = [AddedToken(token, special=True, normalized=False) for token in tokens if token not in added]
    tokenizer.add_tokens(missing, special_tokens=True)


def _stop_token_ids(tokenizer: Any, formatter: ChatFormatter | None) -> list[int]:
    added = tokenizer.get_added_vocab()
    stops = formatter.layout.stops if formatter else ()
    for stop in stops:
        if stop not in added:
            logger.warning(
                "The chat template ends a turn with %r, which is not one token, so generation won't stop "
                "there; list it in chat.special_tokens.",
                stop,
            )
    ids = [*(added.get(stop) for stop in stops), tokenizer.eos_token_id]
    return list(dict.fromkeys(index for index in ids if index is not None))


def _fingerprint(tokenizer: Any, chat: ChatConfig) -> dict[str, Any]:
    # The last three may change a few tokens, but not which records come next.
    settings = chat.model_dump(mode="json", exclude={"special_tokens", "allow_dropped", "markers", "date"})
    source = json.dumps(tokenizer.chat_template, sort_keys=True)
    settings["template"] = hashlib.sha256(source.encode()).hexdigest()[:16]
    settings["template_kwargs"] = json.dumps(chat.template_kwargs, sort_keys=True)
    return {f"chat.{name}": value for name, value in settings.items()}
