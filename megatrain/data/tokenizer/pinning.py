"""Keeps `AutoTokenizer` from replacing a saved tokenizer with the model's usual one.

Beside the config of a few architectures, such as Qwen2, it ignores the saved class and rebuilds the
tokenizer with that architecture's rules, silently changing the ids. It doesn't where there is an `auto_map`.
"""

import json

from transformers.models.auto.tokenization_auto import (
    MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS,
    TOKENIZER_MAPPING_NAMES,
)

_GENERIC = "TokenizersBackend"
# Read only by someone who passes trust_remote_code=True; without it the generic class is used directly.
_MODULE = b"""from transformers import TokenizersBackend


class SavedTokenizer(TokenizersBackend):
    pass
"""


def pin_tokenizer(files: dict[str, bytes], model_type: str) -> dict[str, bytes]:
    """The tokenizer's files, changed if they need it to load as they are beside that type of model."""
    if model_type not in MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS or "tokenizer.json" not in files:
        return files
    config = json.loads(files["tokenizer_config.json"])
    if "auto_map" in config or TOKENIZER_MAPPING_NAMES[model_type] in (_GENERIC, config["tokenizer_class"]):
        return files
    config["tokenizer_class"] = _GENERIC
    config["auto_map"] = {"AutoTokenizer": [None, "tokenization_saved.SavedTokenizer"]}
    text = json.dumps(config, indent=2, ensure_ascii=False) + "\n"
    return files | {"tokenizer_config.json": text.encode(), "tokenization_saved.py": _MODULE}
