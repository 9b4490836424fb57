"""`dynamic` and `longrope` rotary scaling, which depend on a sequence's length: each document gets its own.

`transformers` takes the largest position in the batch for all of it. A hook on each rotary module runs it
again for each length that scales differently.

Shapes: B rows, T tokens.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class LengthScaling:
    """The rotary modules of a model whose scaling depends on the length. Most models have none."""

    def __init__(self, model: nn.Module) -> None:
        self._modules: list[Any] = [module for module in model.modules() if _limits(module)]
        limits = [each for module in self._modules for each in _limits(module).values()]
        self.limit: int | None = min((limit for _, limit in limits), default=None)
        """Sequences up to this length are all scaled alike."""
        self.switches = sorted({limit for kind, limit in limits if kind == "longrope"})
        """The lengths past which all of a sequence's positions take other frequencies at once."""
        for module in self._modules:
            if not hasattr(module, "given_lengths_BT"):
                module.given_lengths_BT = None
                module.register_forward_hook(_scale_by_document, with_kwargs=True)

    def affects(self, length: int) -> bool:
        return self.limit is not None and length > self.limit

    @contextmanager
    def on_a_part(self, positions_BT: Tensor, part: int, parts: int) -> Iterator[None]:
        """It wraps a forward pass on one of the equal parts of these tokens, as under a context split."""
        for module in self._modules if parts > 1 else ():
            module.given_lengths_BT = _document_lengths(positions_BT).chunk(parts, -1)[part]
        try:
            yield
        finally:
            for module in self._modules:
                module.given_lengths_BT = None


def positions_before_padding(lengths_B: Tensor, width: int) -> Tensor:
    """The positions of rows padded on the right. Padding is at 0, so it adds to no row's length."""
    positions_T = torch.arange(width, device=lengths_B.device)
    return positions_T * (positions_T < lengths_B[:, None])


def _limits(module: Any) -> dict[str | None, tuple[str, int]]:
    """The scaling and the length past which it changes, by kind of layer where that matters."""
    kinds = getattr(module, "rope_type", None)
    limits: dict[str | None, tuple[str, int]] = {}
    for layer, kind in (kinds if isinstance(kinds, dict) else {None: kinds}).items():
        if kind == "dynamic" and hasattr(module, "original_max_seq_len"):
            limits[layer] = kind, module.original_max_seq_len
        elif kind == "longrope" and hasattr(module, "original_max_seq_len"):
            parameters = module.config.rope_parameters
            limits[layer] = kind, parameters.get(layer, parameters)["original_max_position_embeddings"]
    return limits


def _document_lengths(positions: Tensor) -> Tensor:
    """Each token's document's largest position, plus one. A document starts at position 0."""
    positions_BT = positions.amax(0) if positions.ndim == 3 else positions  # Images have several axes.
    documents_BT = (positions_BT == 0).cumsum(-1)
    largest = positions_BT.new_zeros(len(positions_BT), positions_BT.shape[-1] + 1)
    return largest.scatter_reduce(-1, documents_BT, positions_BT, "amax").gather(-1, documents_BT) + 1


def _scale_by_document(module: Any, args: Sequence[Any], kwargs: dict[str, Any], output: Any) -> Any:
    given = dict(zip(("x", "position_ids", "layer_type"), args, strict=False)) | kwargs
    hidden, positions = given.pop("x"), given.pop("position_ids")
    if (found := _limits(module).get(given.get("layer_type"))) is None:
        return output
    kind, limit = found
    lengths_BT = _document_lengths(positions) if module.given_lengths_BT is None else module.given_lengths_BT
    lengths_BT = lengths_BT.clamp(limit, limit + 1 if kind == "longrope" else None)
    parts = [output] if isinstance(output, Tensor) else list(output)
    # `longrope` has two cases, and running both spares a host synchronization.
    for length in (limit, limit + 1) if kind == "longrope" else lengths_BT.unique().tolist():
        if kind == "dynamic":  # It keeps the longest length that it has seen, until it sees a short one.
            module.forward(hidden, torch.zeros_like(positions[..., :1]), **given)
        within = positions if kind == "longrope" and length > limit else positions.clamp(max=length - 1)
        # One more position, the last of that length, tells the module how to scale.
        angles = module.forward(hidden, F.pad(within, (0, 1), value=length - 1), **given)
        is_own_BT1 = (lengths_BT == length)[..., None]
        parts = [
            torch.where(is_own_BT1, new[..., :-1, :], old)
            for new, old in zip([angles] if isinstance(angles, Tensor) else angles, parts, strict=True)
        ]
    return parts[0] if isinstance(output, Tensor) else tuple(parts)
