"""Running a model and its grown twin on stand-in weights, which shows whether a way to grow fits a family."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from megatrain.growing.stored import CannotGrow, Stored
from megatrain.models.hf.cheap_weights import running_on

CPU = torch.device("cpu")
_WINDOWS = ("sliding_window", "attention_chunk_size", "window_size")
_TOKENS, _WINDOW = 8, 4
_MOST_ERROR = 1e-4


def with_short_windows(stored: Stored) -> Stored:
    """The probe's few tokens then tell a layer with a sliding window from one without."""
    settings = stored.settings
    with suppress(CannotGrow):
        return stored.with_settings({key: _WINDOW for key in _WINDOWS if settings.get(key)})
    return stored


def logits_of(model: Any, weights: Mapping[str, Tensor]) -> Tensor:
    rows = len(model.get_input_embeddings().weight)
    ids = torch.arange(rows // 2, rows)[None, :_TOKENS]
    try:
        with torch.no_grad(), running_on(model, weights, CPU):
            return model(input_ids=ids, use_cache=False).logits
    except Exception as error:  # Each architecture fails in its own way.
        raise CannotGrow(f"it doesn't run then ({' '.join(str(error).split())[:200]})") from error


def are_same(logits: Tensor, expected: Tensor) -> bool:
    return bool((logits - expected).norm() <= _MOST_ERROR * expected.norm())
