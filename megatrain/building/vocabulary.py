"""A model's token ids: whether a tokenizer means the same by them, and growing the tables they index."""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

# Beside `vocab_size`, the config keys that bound a token id: Gemma's per-layer embeddings, Inkling's logits.
_FURTHER_SIZES = ("vocab_size_per_layer_input", "unpadded_vocab_size")


def table_sizes(config: PreTrainedConfig) -> set[int]:
    """The row counts of the model's tables that token ids index."""
    text = config.get_text_config()
    return {size for key in ("vocab_size", *_FURTHER_SIZES) if (size := getattr(text, key, None))}


def grow_further_sizes(config: PreTrainedConfig, tokens: int) -> bool:
    """It makes room for so many tokens in the tables beside the embeddings, and says whether any grew."""
    text = config.get_text_config()
    short = [key for key in _FURTHER_SIZES if 0 < (getattr(text, key, None) or 0) < tokens]
    for key in short:
        setattr(text, key, tokens)
    return bool(short)


def grown_table(table: Tensor, rows: int) -> Tensor:
    """New tokens start at the mean, which leaves the other tokens' probabilities almost as they were.

    Integers, such as each token's experts in DeepSeek-V4, have no mean, so new tokens repeat earlier ones'.
    """
    if not table.is_floating_point():
        return table[torch.arange(rows) % len(table)]
    mean = table.float().mean(0, keepdim=True).to(table.dtype)
    return torch.cat([table, mean.expand(rows - len(table), *table.shape[1:])])


def tokens_read_otherwise(own: Any, other: Any) -> list[str]:
    """The tokens of a model's `own` tokenizer that the `other` moves, or whose ids it gives to other text.

    A special token may be renamed, as reserved ones are meant to be.
    """
    before, now = own.get_vocab(), other.get_vocab()
    now_by_id = {index: token for token, index in now.items()}
    renamable = own.added_tokens_decoder.keys() & other.added_tokens_decoder.keys()
    return [
        token
        for token, index in sorted(before.items(), key=lambda pair: pair[1])
        if now.get(token, index) != index or (now_by_id.get(index, token) != token and index not in renamable)
    ]
