"""The expert split: a rank holds some of each layer's experts, and tokens travel to them and back.

Shapes: T tokens of this rank, K choices of each, S = T·K, X experts, P ranks, E features.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.nn import functional as F

from megatrain.errors import UserError
from megatrain.models.extending import extend
from megatrain.models.hf.experts import find_mixtures
from megatrain.parallel.collectives import Peers, all_to_all
from megatrain.parallel.heads import deal
from megatrain.parallel.tensor import Cut, Cuts


def split_experts(model: Any, peers: Peers) -> Cuts:
    """Put the exchange into a meta model, and say how its experts' weights are to be cut."""
    cuts: Cuts = {}
    for mixture in find_mixtures(model):
        experts, count = mixture.experts, mixture.experts.num_experts
        if not hasattr(experts, "has_gate"):
            raise UserError("its experts' weights aren't stacked expert by expert")
        if count % peers.size:
            degrees = [degree for degree in range(2, count + 1) if count % degree == 0]
            raise UserError(f"its {count} experts need one of the degrees {degrees}")
        shares = tuple(deal(count, peers.size))
        cuts |= {each: Cut(0, shares) for each in experts.parameters() if each.ndim > 1}
        experts.num_experts = len(shares[peers.rank])
        extend(experts, _Exchanging, _all_experts=count, _peers=peers)
        adapter: Any
        for adapter in model.get_submodule(f"{mixture.name}.experts").modules():
            if hasattr(adapter, "get_delta_factors"):
                extend(adapter, _OwnFactors, _own_experts=shares[peers.rank])
    return cuts


class _Exchanging:
    _all_experts: int
    _peers: Peers

    def forward(self, *inputs: Tensor) -> Tensor:
        return _through_all_ranks(super().forward, self._all_experts, self._peers, *inputs)  # type: ignore[misc]


class _OwnFactors:
    """Adapters are small, and stay whole."""

    _own_experts: range

    def get_delta_factors(self, name: str) -> tuple[Tensor, Tensor, float]:
        (left, right, scale), own = super().get_delta_factors(name), self._own_experts  # type: ignore[misc]
        return left[own.start : own.stop], right[own.start : own.stop], scale


def _tokens_by_rank(sent_X: Tensor, received_X: Tensor, ranks: int, sent: int) -> list[list[int]]:
    if is_fake(sent_X):  # The planner's tensors have no values, and it takes the loads to be even.
        return [[len(share) for share in deal(sent, ranks)]] * 2
    return torch.stack([sent_X, received_X]).view(2, ranks, -1).sum(-1).tolist()


@torch.compiler.disable  # Its shapes depend on the routing.
def _through_all_ranks(
    run: Callable[..., Tensor],
    count: int,
    peers: Peers,
    hidden_TE: Tensor,
    chosen_TK: Tensor,
    weights_TK: Tensor,
) -> Tensor:
    """No token is dropped, so the host has to learn how many travel: one wait for the device."""
    chosen_S, top = chosen_TK.flatten(), chosen_TK.shape[1]
    order_S, own = chosen_S.argsort(stable=True), count // peers.size
    sent_X = chosen_S.new_zeros(count).index_add_(0, chosen_S, torch.ones_like(chosen_S))
    received_X = all_to_all(sent_X, [own] * peers.size, [own] * peers.size, peers)
    sent_P, received_P = _tokens_by_rank(sent_X, received_X, peers.size, len(chosen_S))
    inputs = all_to_all(hidden_TE.index_select(0, order_S // top), sent_P, received_P, peers)
    experts = torch.repeat_interleave(received_X, output_size=len(inputs)) % own
    # One blank token more, so that the experts run, and have gradients, even where nothing arrives.
    experts = F.pad(experts, (0, 1))[:, None]
    outputs = run(F.pad(inputs, (0, 0, 0, 1)), experts, torch.ones_like(experts, dtype=inputs.dtype))[:-1]
    returned_SE = all_to_all(outputs, received_P, sent_P, peers)
    outputs_TKE = returned_SE.index_select(0, order_S.argsort()).unflatten(0, (-1, top))
    return (outputs_TKE * weights_TK[..., None]).sum(1).to(hidden_TE.dtype)
