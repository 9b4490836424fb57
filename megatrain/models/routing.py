"""What the routers of a mixture of experts do in a forward pass, and the losses on it.

Every loss is a function of sums over a row's tokens, so ranks that share a row or its layers add those up.

Shapes: L layers, R rows, T tokens, X experts, of which a token takes K.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from megatrain.kernels.packing import Packed, to_device
from megatrain.models.hf.experts import Mixture
from megatrain.models.hf.mtp import depth_of, tokens_left
from megatrain.models.recomputation import outside_graphs

Rule = Literal["bias", "batch", "row", "none"]


class _Tap:
    """One layer's choices and logits. It is closed while backward runs the layer again."""

    def __init__(self, mixture: Mixture) -> None:
        assert mixture.router is not None
        self.is_open, self.depth = False, depth_of(f"{mixture.name}.")
        # Zaya's router has one more choice, to skip the experts, and hands it on as expert 0 at weight 0.
        self._skip = getattr(mixture.router, "num_router_classes", 0) - 1
        self.chosen_TK: Tensor | None = None
        self.logits_TX: Tensor | None = None
        mixture.experts.register_forward_pre_hook(partial(outside_graphs, self._see_choices))
        mixture.router.register_forward_hook(partial(outside_graphs, self._see_logits))

    def _see_choices(self, _: Any, inputs: tuple[Tensor, ...]) -> None:
        if self.is_open:
            self.chosen_TK = (
                inputs[1] if self._skip < 0 else inputs[1].masked_fill(inputs[2] == 0, self._skip)
            )

    def _see_logits(self, _: Any, inputs: Any, output: Any) -> None:
        if self.is_open:
            self.logits_TX = output[0] if isinstance(output, tuple) else output

    def take(self) -> tuple[Tensor, Tensor] | None:
        chosen, logits, self.chosen_TK, self.logits_TX = self.chosen_TK, self.logits_TX, None, None
        if chosen is None or logits is None:
            return None
        logits_TX = logits.flatten(0, -2)
        return chosen.reshape(len(logits_TX), -1), logits_TX


class Routing:
    def __init__(
        self, mixtures: Sequence[Mixture], rule: Rule, weight: float, z_weight: float, device: torch.device
    ) -> None:
        self._taps, self._rule = [_Tap(mixture) for mixture in mixtures], rule
        self.weights = {"balancing_loss": weight * (rule in ("batch", "row")), "router_z_loss": z_weight}
        first = mixtures[0]
        # Some routers also choose among experts that have no weights, and those have a bias too.
        self._experts = getattr(*first.bias).numel() if first.bias else first.experts.num_experts
        self.is_counting = False
        """Whether real rows are being trained on."""
        self.loads_LX = torch.zeros(len(mixtures), self._experts, dtype=torch.int64, device=device)
        """The tokens that this rank has sent to each expert."""
        self.earlier_shares_LX = torch.full(self.loads_LX.shape, 1 / self._experts, device=device)
        """Each expert's share of its layer's choices in the last update."""

    @contextmanager
    def watching(self) -> Iterator[None]:
        """It wraps a forward pass, which `sums` must follow."""
        for tap in self._taps:
            tap.is_open = True
        try:
            yield
        finally:
            for tap in self._taps:
                tap.is_open = False

    def no_sums(self, packed: Packed) -> Tensor:
        shape = len(self._taps), len(packed.spans), 2 * self._experts + 1
        return torch.zeros(shape, device=self.loads_LX.device)

    def sums(self, packed: Packed, real_tokens: Tensor | None = None, held: slice = slice(None)) -> Tensor:
        """Count the loads, and give (L, R, 2X + 1): preferences, probabilities and the z-loss, summed.

        The layers saw the tokens `held` and then perhaps padding, or a padded batch with `real_tokens`.
        A layer that didn't run here has zeros, and so have all if no loss needs them.
        """
        device, experts, rows = self.loads_LX.device, self._experts, len(packed.spans)
        by_depth = {
            depth: [to_device(each[held], device) for each in _rows_and_uses(packed, depth)]
            for depth in {tap.depth for tap in self._taps}
        }
        sums = [torch.zeros(rows + 1, 2 * experts + 1, device=device)] * len(self._taps)
        for layer, seen in enumerate(tap.take() for tap in self._taps):
            if seen is None:
                continue
            rows_T, uses_T = by_depth[self._taps[layer].depth]
            chosen_TK, logits_TX = (
                each[: len(rows_T)] if real_tokens is None else each[real_tokens] for each in seen
            )
            if self.is_counting and torch.is_grad_enabled():
                counted_TK = uses_T[:, None] * (chosen_TK < experts)
                self.loads_LX[layer].index_add_(
                    0, chosen_TK.clamp(max=experts - 1).flatten(), counted_TK.flatten()
                )
            if any(self.weights.values()):
                by_token = _terms(logits_TX[:, :experts].float(), chosen_TK.shape[1])
                sums[layer] = sums[layer].index_add(0, rows_T, by_token)
        return torch.stack([each[:rows] for each in sums])

    def losses(self, sums: Tensor, packed: Packed) -> dict[str, Tensor]:
        """Each term that has a weight, from whole `sums`: before weighting, and once for each target."""
        lengths_R = to_device(np.diff(packed.spans)[:, 0].clip(1).astype(np.float32), sums.device)
        targets_R = to_device(np.array(packed.target_counts, np.float32), sums.device)
        preferred_LRX, probabilities_LRX, z_LR1 = (sums / lengths_R[:, None]).split(self._experts, -1)
        by_row = {"router_z_loss": z_LR1.mean((0, 2))}
        if self._rule == "row":  # As `transformers` has it: over all layers at once.
            by_row["balancing_loss"] = self._experts * (
                preferred_LRX.mean(0) * probabilities_LRX.mean(0)
            ).sum(-1)
        else:
            expected_LRX = self.earlier_shares_LX[:, None] * preferred_LRX.sum(-1, keepdim=True)
            by_row["balancing_loss"] = self._experts * (expected_LRX * probabilities_LRX).sum(-1).mean(0)
        return {name: by_row[name] @ targets_R for name, weight in self.weights.items() if weight}


def _terms(logits_TX: Tensor, top: int) -> Tensor:
    preferred_TX = torch.zeros_like(logits_TX).scatter_(1, logits_TX.topk(top).indices, 1.0)
    return torch.cat([preferred_TX, logits_TX.softmax(-1), logits_TX.logsumexp(-1, keepdim=True).square()], 1)


def _rows_and_uses(packed: Packed, depth: int) -> tuple[np.ndarray, np.ndarray]:
    """Each token's row (one past the last for a shared prompt), and how many sequences it is in.

    In a prediction layer, a token counts only if its document goes on for so many tokens as the `depth`.
    """
    tokens = packed.segments[-1].end
    rows, uses = np.full(tokens, len(packed.spans)), np.zeros(tokens, np.int64)
    for row, (start, end) in enumerate(packed.spans):
        rows[start:end], uses[start:end] = row, 1
    for segment in packed.segments:
        uses[segment.prefix_start : segment.prefix_end] += 1
    if depth:
        is_cut_off = tokens_left(packed) < depth
        rows[is_cut_off], uses[is_cut_off] = len(packed.spans), 0
    return rows, uses
