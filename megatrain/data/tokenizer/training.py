"""Trains a SentencePiece tokenizer and writes it as a folder that `AutoTokenizer` loads."""

import io
import logging
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import sentencepiece
from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

from megatrain.data.tokenizer.conversion import convert_sentencepiece
from megatrain.data.tokenizer.loading import tokenizer_files
from megatrain.data.tokenizer.portable import END_OF_TEXT, PADDING, SPACE_MARK, SPECIAL_TOKENS
from megatrain.data.tokenizer.sampling import PASSAGE_CHARS, SAMPLE_CHARS, sample_passages
from megatrain.errors import UserError
from megatrain.io.owned import written_aside

logger = logging.getLogger(__name__)

_RESERVED_PIECES = 1 + len(SPECIAL_TOKENS) + 256
# Unigram scores depend on how the sums are divided, so this must not follow the machine.
_THREADS = 8
_SCORE_STEP = 1 / 64


def train_tokenizer(
    texts: Iterable[str],
    out: Path,
    vocab_size: int,
    model_type: Literal["bpe", "unigram"] = "bpe",
    sample_chars: int = SAMPLE_CHARS,
    seed: int = 0,
) -> None:
    """Learns from a sample of about `sample_chars` characters at most. `out` appears whole or not at all."""
    if vocab_size <= _RESERVED_PIECES:
        raise UserError(
            f"vocab_size {vocab_size} is too small: bytes and special tokens alone take {_RESERVED_PIECES}"
        )
    if sample_chars < PASSAGE_CHARS:
        raise UserError(f"sample_chars {sample_chars} is too small; use at least {PASSAGE_CHARS}")
    with written_aside(out) as aside:
        model = _learn(sample_passages(texts, sample_chars, seed), vocab_size, model_type)
        _make_exact(model)
        if model_type == "bpe":
            _add_space_mark(model)
        else:
            logger.warning("llama.cpp can't run a unigram tokenizer. For a model in GGUF, train a bpe one.")
        # A BPE tokenizer brings its own `tokenizer.model`, in the spelling that llama.cpp reads.
        files = {"tokenizer.model": model.SerializeToString(deterministic=True)}
        for name, content in (files | tokenizer_files(convert_sentencepiece(model))).items():
            (aside / name).write_bytes(content)


def _learn(passages: list[str], vocab_size: int, model_type: str) -> ModelProto:
    if not any(passage.strip() for passage in passages):
        raise UserError("there is no text to train the tokenizer on")
    written = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(passages),
            model_writer=written,
            model_type=model_type,
            vocab_size=vocab_size,
            byte_fallback=True,
            normalization_rule_name="identity",
            add_dummy_prefix=False,
            remove_extra_whitespaces=False,
            allow_whitespace_only_pieces=True,
            split_digits=True,
            # Unlike control symbols, these are matched in text, as `transformers` matches them.
            user_defined_symbols=SPECIAL_TOKENS,
            bos_id=-1,
            eos_id=-1,
            max_sentence_length=4 * PASSAGE_CHARS,
            num_threads=_THREADS,
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        raise UserError(_explain(str(error), vocab_size)) from None
    return ModelProto.FromString(written.getvalue())


def _explain(failure: str, vocab_size: int) -> str:
    if most := re.search(r"too high.*<= (\d+)", failure):
        return f"vocab_size {vocab_size} is more than this text can fill; use at most {most[1]}, or more text"
    if least := re.search(r"smaller than required_chars\. \d+ vs (\d+)", failure):
        return f"vocab_size {vocab_size} is too small for this text's characters; use at least {least[1]}"
    return f"SentencePiece could not train on this text: {failure}"


def _make_exact(model: ModelProto) -> None:
    # SentencePiece writes a space as U+2581 and so can't tell the two apart. With real spaces in the
    # pieces, U+2581 is a character like any other.
    model.normalizer_spec.escape_whitespaces = False
    for piece in model.pieces:
        piece.piece = piece.piece.replace(SPACE_MARK, " ")
        # Sums of these are exact in 32 and in 64 bits, so both libraries break ties the same way.
        piece.score = round(piece.score / _SCORE_STEP) * _SCORE_STEP
    pieces = [piece.piece for piece in model.pieces]
    spec = model.trainer_spec
    spec.eos_id, spec.eos_piece = pieces.index(END_OF_TEXT), END_OF_TEXT
    spec.pad_id, spec.pad_piece = pieces.index(PADDING), PADDING


def _add_space_mark(model: ModelProto) -> None:
    """`sentencepiece` can't spell U+2581 in bytes where it stands for a space, so it needs a piece.

    It takes the place of the last merge or, without any, of the rarest character.
    """
    learnt = [piece for piece in reversed(model.pieces) if piece.type == piece.NORMAL]
    max(learnt, key=lambda piece: (len(piece.piece) > 1, piece.piece != " ")).piece = SPACE_MARK
