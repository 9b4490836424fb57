"""Turns a SentencePiece model into a `transformers` tokenizer that gives the same ids."""

import re
from typing import Any

from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec  # type: ignore[attr-defined]
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import TokenizersBackend
from transformers.convert_slow_tokenizer import SpmConverter

from megatrain.data.tokenizer.chatml import TURN_END, TURN_START, shipped_template

_Piece = ModelProto.SentencePiece


def convert_sentencepiece(model: ModelProto) -> Any:
    """It raises ValueError for a kind of model that has no equivalent."""
    spec = model.trainer_spec
    if spec.model_type not in (TrainerSpec.BPE, TrainerSpec.UNIGRAM):
        raise ValueError("only BPE and unigram SentencePiece models can be used")
    if spec.treat_whitespace_as_suffix:
        raise ValueError("models trained with treat_whitespace_as_suffix can't be used")
    pieces = [piece.piece for piece in model.pieces]
    ids = {"bos_token": spec.bos_id, "eos_token": spec.eos_id, "pad_token": spec.pad_id}
    settings: dict[str, Any] = {name: pieces[index] for name, index in ids.items() if index >= 0}
    if TURN_START in pieces and TURN_END in pieces:
        settings |= {"extra_special_tokens": [TURN_START, TURN_END], "chat_template": shipped_template()}
    if _is_lossless(model):
        backend = _lossless_backend(model)
    else:
        settings["unk_token"] = pieces[spec.unk_id]
        backend = _normalizing_backend(model)
    return TokenizersBackend(tokenizer_object=backend, clean_up_tokenization_spaces=False, **settings)


def _is_lossless(model: ModelProto) -> bool:
    """Whether the model takes text exactly as it is, as those that we train do."""
    spec = model.normalizer_spec
    edits = spec.precompiled_charsmap or spec.add_dummy_prefix or spec.remove_extra_whitespaces
    return model.trainer_spec.byte_fallback and not (edits or spec.escape_whitespaces)


def _normalizing_backend(model: ModelProto) -> Tokenizer:
    vocab: dict[str, int] | list[tuple[str, float]]
    if model.trainer_spec.model_type == TrainerSpec.BPE:
        vocab = {piece.piece: index for index, piece in enumerate(model.pieces)}
    else:
        vocab = [(piece.piece, piece.score) for piece in model.pieces]
    return SpmConverter.build_tokenizer_from_spm_proto(model, vocab)


def _lossless_backend(model: ModelProto) -> Tokenizer:
    """Unlike the library's conversion, this never reads text such as `<0x41>` as the piece of that name."""
    scores = {piece.piece: piece.score for piece in model.pieces if piece.type == _Piece.NORMAL}
    splits: list[pre_tokenizers.PreTokenizer] = []
    if not any(re.search("[^ ] ", piece) for piece in scores):
        # Changes no id, since no piece crosses these cuts, but lets words be cached.
        splits.append(pre_tokenizers.Split(Regex(" *[^ ]+"), "isolated"))
    if model.trainer_spec.model_type == TrainerSpec.BPE:
        vocab = {piece.piece: index for index, piece in enumerate(model.pieces)}
        backend = Tokenizer(models.BPE(vocab, _merges(scores), byte_fallback=True))
    else:
        scored = [(piece.piece, piece.score) for piece in model.pieces]
        backend = Tokenizer(models.Unigram(scored, model.trainer_spec.unk_id, byte_fallback=True))
        splits.append(_split_inside_reserved_pieces(model))
    backend.pre_tokenizer = pre_tokenizers.Sequence(splits)
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    backend.add_special_tokens([piece.piece for piece in model.pieces if piece.type == _Piece.USER_DEFINED])
    return backend


def _merges(scores: dict[str, float]) -> list[tuple[str, str]]:
    return [
        (piece[:cut], piece[cut:])
        for piece in sorted(scores, key=lambda piece: -scores[piece])
        for cut in range(1, len(piece))
        if piece[:cut] in scores and piece[cut:] in scores
    ]


def _split_inside_reserved_pieces(model: ModelProto) -> pre_tokenizers.PreTokenizer:
    """`tokenizers`' unigram model matches any piece by its name, so cut such names before their first letter.

    No learnt piece crosses that cut: SentencePiece keeps letters apart from digits and punctuation.
    """
    patterns = ["<0(?=x[0-9A-F]{2}>)"]
    for piece in model.pieces:
        name = re.fullmatch(r"(\W+)([A-Za-z].*)", piece.piece)
        if name and piece.type not in (_Piece.NORMAL, _Piece.BYTE):
            patterns.append(f"{re.escape(name[1])}(?={re.escape(name[2])})")
    return pre_tokenizers.Split(Regex("|".join(patterns)), "merged_with_previous")
