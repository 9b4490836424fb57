"""A trained tokenizer as the `tokenizer.model` that `sentencepiece` and llama.cpp's converter read.

The pieces in `tokenizer.json` hold real spaces, so that any text decodes exactly. Those two programs write a
space as U+2581, so their file spells the same pieces, under the same ids, their way.
"""

import json
from typing import Any

import sentencepiece
from sentencepiece.sentencepiece_model_pb2 import (  # type: ignore[attr-defined]
    ModelProto,
    NormalizerSpec,
    TrainerSpec,
)

from megatrain.data.tokenizer.chatml import TURN_END, TURN_START

SPACE_MARK = "\u2581"
END_OF_TEXT = "<|endoftext|>"
PADDING = "<|pad|>"
SPECIAL_TOKENS = [END_OF_TEXT, PADDING, TURN_START, TURN_END]

_Piece = ModelProto.SentencePiece
_UNKNOWN = "<unk>"
# Two pieces need names that no text holds: llama.cpp would read a text's `<unk>` as that token, and U+2581
# is taken by the space. An invisible suffix lets both still print as themselves.
_RENAMED = {piece: piece + "\ufe0e\u2060" for piece in (_UNKNOWN, SPACE_MARK)}
_DECODERS = [{"type": "ByteFallback"}, {"type": "Fuse"}]


def with_portable_model(files: dict[str, bytes], model_type: str | None = None) -> dict[str, bytes]:
    """A model folder's files, with what llama.cpp needs if their tokenizer is one that we trained."""
    text = files.get("tokenizer.json", b"")
    if PADDING.encode() not in text or not _is_trained_by_us(tokenizer := json.loads(text)):
        return files
    # For Qwen's architectures the converter can't be told what follows. Without the file it refuses them.
    if (model_type or json.loads(files.get("config.json", "{}")).get("model_type", "")).startswith("qwen"):
        return files
    # Unless it is told, llama.cpp puts a start token and a space before every text.
    config = json.loads(files["tokenizer_config.json"]) | {"add_prefix_space": False}
    if len((tokenizer["post_processor"] or {}).get("single", [])) <= 1:
        config["add_bos_token"] = False
    # Its converter learns only here which pieces are matched whole.
    config["added_tokens_decoder"] = {
        token["id"]: {key: value for key, value in token.items() if key != "id"}
        for token in tokenizer["added_tokens"]
    }
    return files | {
        "tokenizer_config.json": (json.dumps(config, indent=2, ensure_ascii=False) + "\n").encode(),
        "tokenizer.model": _portable_model(tokenizer).SerializeToString(deterministic=True),
    }


def exact_model(model: ModelProto) -> ModelProto:
    """A portable model with the pieces of its `tokenizer.json`. Any other model is returned as it is."""
    if model.trainer_spec.unk_piece != _RENAMED[_UNKNOWN]:
        return model
    exact = ModelProto(pieces=model.pieces, trainer_spec=model.trainer_spec, normalizer_spec=_replacing({}))
    names = {renamed: piece for piece, renamed in _RENAMED.items()}
    for piece in exact.pieces:
        if piece.piece == _RENAMED[SPACE_MARK]:
            piece.type = _Piece.NORMAL
        if piece.piece in names:
            piece.piece = names[piece.piece]
        elif piece.type == _Piece.NORMAL:
            piece.piece = piece.piece.replace(SPACE_MARK, " ")
    return exact


def _is_trained_by_us(tokenizer: dict[str, Any]) -> bool:
    model = tokenizer["model"]
    return (
        model.get("type") == "BPE"
        and tokenizer["normalizer"] is None
        and (tokenizer["decoder"] or {}).get("decoders") == _DECODERS
        and all(model["vocab"].get(name) == index for index, name in enumerate([_UNKNOWN, *SPECIAL_TOKENS]))
    )


def _portable_model(tokenizer: dict[str, Any]) -> ModelProto:
    added = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    ids = tokenizer["model"]["vocab"] | added
    types = {f"<0x{byte:02X}>": _Piece.BYTE for byte in range(256)}
    types |= dict.fromkeys([*added, SPACE_MARK], _Piece.USER_DEFINED) | {_UNKNOWN: _Piece.UNKNOWN}
    model = ModelProto(
        trainer_spec=TrainerSpec(
            model_type=TrainerSpec.BPE,
            vocab_size=len(ids),
            byte_fallback=True,
            unk_piece=_RENAMED[_UNKNOWN],
            bos_id=-1,
            eos_id=ids[END_OF_TEXT],
            eos_piece=END_OF_TEXT,
            pad_id=ids[PADDING],
            pad_piece=PADDING,
        )
    )
    for name in sorted(ids, key=ids.__getitem__):
        kind = types.get(name, _Piece.NORMAL)
        spelling = name.replace(" ", SPACE_MARK) if kind == _Piece.NORMAL else _RENAMED.get(name, name)
        model.pieces.add(piece=spelling, type=kind, score=-ids[name])  # Ids are in the order of the merges.
    mark = _RENAMED[SPACE_MARK]
    model.normalizer_spec.CopyFrom(_replacing({SPACE_MARK: mark} if SPACE_MARK in ids else {}))
    model.normalizer_spec.escape_whitespaces = True
    model.denormalizer_spec.CopyFrom(_replacing({mark.replace(SPACE_MARK, " "): SPACE_MARK}))
    return model


def _replacing(rules: dict[str, str]) -> NormalizerSpec:
    """A normalizer that applies the rules, and changes nothing else in a text."""
    spec = NormalizerSpec(add_dummy_prefix=False, remove_extra_whitespaces=False, escape_whitespaces=False)
    if rules:
        sentencepiece.set_min_log_level(1)  # Or it reports each compilation on the terminal.
        compiled = sentencepiece.SentencePieceNormalizer(norm_map=list(rules.items()))
        spec.precompiled_charsmap = NormalizerSpec.FromString(
            compiled.serialized_normalizer_spec()
        ).precompiled_charsmap
    return spec
