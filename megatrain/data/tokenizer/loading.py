"""Loads a tokenizer, and says what it consists of."""

import hashlib
import json
import tempfile
from pathlib import Path
from typing import Any

import sentencepiece
from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]
from transformers import AutoTokenizer, TokenizersBackend

from megatrain.data.tokenizer.conversion import convert_sentencepiece
from megatrain.data.tokenizer.pinning import pin_tokenizer
from megatrain.data.tokenizer.portable import exact_model, with_portable_model
from megatrain.errors import UserError

_ADVICE = "set model.tokenizer to a tokenizer's folder, a hub id or a SentencePiece .model file"
_CONFIG = "tokenizer_config.json"


def load_tokenizer(source: str, revision: str | None = None, trust_remote_code: bool = False) -> Any:
    """`source` is a folder, a hub id or a bare SentencePiece model."""
    path = Path(source).expanduser()
    try:
        if path.is_file():
            tokenizer = _from_sentencepiece(path)
        elif path.is_dir():
            tokenizer = _from_folder(path, trust_remote_code)
        elif source.startswith(("/", ".", "~")) or source.endswith(".model") or source.count("/") > 1:
            raise FileNotFoundError("there is no such file or folder")
        else:
            tokenizer = AutoTokenizer.from_pretrained(
                source, revision=revision, trust_remote_code=trust_remote_code
            )
    except Exception as error:  # `tokenizers` raises plain Exception for a damaged file.
        cause = " ".join(str(error).split()) or type(error).__name__
        raise UserError(f"can't load a tokenizer from {source!r}: {cause.rstrip('.')}; {_ADVICE}") from None
    # Given only a model's config, transformers builds that model's tokenizer with nothing in it.
    if len(tokenizer) - len(tokenizer.added_tokens_decoder) < 8 and not _knows_text(tokenizer):
        raise UserError(f"{source!r} has no tokenizer files with a vocabulary; {_ADVICE}")
    return tokenizer


def _knows_text(tokenizer: Any) -> bool:
    ordinary = tokenizer.get_vocab().keys() - set(tokenizer.all_special_tokens)
    return any(character.isalnum() for token in ordinary for character in token if token[0] not in "<[")


def _from_sentencepiece(path: Path) -> Any:
    try:
        processor = sentencepiece.SentencePieceProcessor(model_file=str(path))
    except (OSError, RuntimeError, ValueError):
        raise ValueError("the file is not a SentencePiece model") from None
    return convert_sentencepiece(exact_model(ModelProto.FromString(processor.serialized_model_proto())))


def _from_folder(folder: Path, trust_remote_code: bool) -> Any:
    names = {path.name for path in folder.iterdir()}
    if _CONFIG in names:
        declared = json.loads((folder / _CONFIG).read_bytes()).get("tokenizer_class")
        if declared == TokenizersBackend.__name__:
            # Beside some architectures' configs, AutoTokenizer would use their class instead.
            tokenizer = TokenizersBackend.from_pretrained(folder)
            tokenizer.init_kwargs.pop("auto_map", None)  # A pin holds for one model only.
            return tokenizer
    elif not any(name.endswith(".model") or name.startswith(("tok", "vocab", "tekken")) for name in names):
        raise FileNotFoundError("the folder has no tokenizer files")
    elif "tokenizer.model" in names and not names & {"config.json", "tokenizer.json"}:
        return _from_sentencepiece(folder / "tokenizer.model")
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)


def tokenizer_files(tokenizer: Any, model_type: str | None = None) -> dict[str, bytes]:
    """What `save_pretrained` writes, by relative path.

    Give the `model_type` of the config that will lie beside them, so that they load there unchanged.
    """
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tokenizer.save_pretrained(folder)
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
    files = with_portable_model(files, model_type)
    return pin_tokenizer(files, model_type) if model_type else files


def tokenizer_fingerprint(tokenizer: Any) -> str:
    """A digest of what decides token ids. The chat template, padding and truncation are no part of it."""
    facts: dict[str, Any] = {"start": tokenizer.bos_token_id, "end": tokenizer.eos_token_id}
    if hasattr(tokenizer, "backend_tokenizer"):
        backend = tokenizer.backend_tokenizer
        parts = json.loads(backend.to_str())
        facts |= {name: parts[name] for name in ("model", "normalizer", "pre_tokenizer", "added_tokens")}
        facts["wrapping"] = _wrapping(parts["post_processor"])
    else:
        facts |= {"vocab": tokenizer.get_vocab(), "wrapping": tokenizer.encode("")}
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:16]


def _wrapping(processor: dict[str, Any] | None) -> list[Any]:
    """The tokens put around a text. Loading rewrites processors that add none, so those count as absent."""
    if processor is None:
        return []
    if processor["type"] == "Sequence":
        return [item for inner in processor["processors"] for item in _wrapping(inner)]
    if processor["type"] == "TemplateProcessing":
        return processor["single"] if len(processor["single"]) > 1 else []
    return [processor[name] for name in ("cls", "sep") if name in processor]
