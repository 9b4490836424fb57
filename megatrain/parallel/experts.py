"""The expert split: a rank holds some of each layer's experts, and tokens travel to them and back.

Shapes: T tokens of this rank, K choices of each, S = T·K, X experts, P ranks, G groups, E features.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.nn import functional as F

from megatrain.errors import UserError
from megatrain.models.extending import extend
from megatrain.models.hf.experts import find_mixtures
from megatrain.models.recomputation import once
from megatrain.parallel.collectives import (
    MOST_PARTS,
    Arriving,
    Peers,
    all_to_all,
    overlapped,
    start_all_to_all,
)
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
        stacks = [name for name, each in experts.named_parameters() if each.ndim > 1]
        most = 1 if any("." in name for name in stacks) else MOST_PARTS
        groups = max(each for each in range(1, most + 1) if experts.num_experts % each == 0)
        extend(experts, _Exchanging, _peers=peers, _groups=groups, _stacks=stacks, _kind=type(experts))
        adapter: Any
        for adapter in model.get_submodule(f"{mixture.name}.experts").modules():
            if hasattr(adapter, "get_delta_factors"):
                extend(adapter, _OwnFactors, _own_experts=shares[peers.rank])
    return cuts


class _Exchanging:
    """A rank's experts work in groups, each while the next one's tokens arrive and the last one's return."""

    breaks_graphs = True
    num_experts: int
    _peers: Peers
    _groups: int
    _stacks: list[str]
    _kind: Any

    @torch.compiler.disable  # Its shapes depend on the routing.
    def forward(self, hidden_TE: Tensor, chosen_TK: Tensor, weights_TK: Tensor) -> Tensor:
        peers, top = self._peers, chosen_TK.shape[1]
        routes, places_S = once(partial(_plan, chosen_TK.flatten(), self.num_experts, self._groups, peers))
        # To keep what travels for a recomputation would take 2K times the memory of the block's input.
        exchange = partial(start_all_to_all, peers=peers, is_kept=False)
        runs = self._by_group()

        def dispatch(group: int) -> Arriving:
            route = routes[group]
            return exchange(hidden_TE.index_select(0, route.choices // top), route.sent_P, route.received_P)

        returned = overlapped(
            self._groups,
            dispatch,
            lambda group, inputs: _through(runs[group], inputs, routes[group].experts),
            lambda group, outputs: exchange(outputs, routes[group].received_P, routes[group].sent_P),
        )
        outputs_SE = torch.cat(returned).index_select(0, places_S)
        return (outputs_SE.unflatten(0, (-1, top)) * weights_TK[..., None]).sum(1).to(hidden_TE.dtype)

    def _by_group(self) -> list[Callable[..., Tensor]]:
        """The forward pass of each group, as a layer with those experts alone."""
        if self._groups == 1:
            return [super().forward]  # type: ignore[misc]
        size = self.num_experts // self._groups
        stacks = {name: getattr(self, name).split(size) for name in self._stacks}
        layers: list[Any] = [object.__new__(self._kind) for _ in range(self._groups)]
        for index, layer in enumerate(layers):
            vars(layer).update(vars(self), num_experts=size, **{name: stacks[name][index] for name in stacks})
        # By the class, since the copied attributes include any `forward` that was put around this one.
        return [partial(self._kind.forward, layer) for layer in layers]


def _through(run: Callable[..., Tensor], inputs: Tensor, experts: Tensor) -> Tensor:
    """Where nothing arrives, a blank token makes the experts run and have gradients."""
    if not len(inputs):
        return _through(run, F.pad(inputs, (0, 0, 0, 1)), experts.new_zeros(1, 1))[:0]
    return run(inputs, experts, torch.ones_like(experts, dtype=inputs.dtype))


class _OwnFactors:
    """Adapters are small, and stay whole."""

    _own_experts: range

    def get_delta_factors(self, name: str) -> tuple[Tensor, Tensor, float]:
        (left, right, scale), own = super().get_delta_factors(name), self._own_experts  # type: ignore[misc]
        return left[own.start : own.stop], right[own.start : own.stop], scale


class _Route(NamedTuple):
    """The way to one group of every rank's experts."""

    choices: Tensor
    """Those of this rank's S that go there, in the order in which they are sent."""
    sent_P: list[int]
    received_P: list[int]
    experts: Tensor
    """The expert in the group for each token that arrives, as a column."""


def _plan(chosen_S: Tensor, own: int, groups: int, peers: Peers) -> tuple[list[_Route], Tensor]:
    """The routes, and each choice's place among what returns. No token is dropped, so the host must wait."""
    ranks, size = peers.size, own // groups
    sent_X = chosen_S.new_zeros(own * ranks).index_add_(0, chosen_S, torch.ones_like(chosen_S))
    received_X = all_to_all(sent_X, [own] * ranks, [own] * ranks, peers)
    order_S = (chosen_S % own // size * len(sent_X) + chosen_S).argsort(stable=True)
    places_S = order_S.argsort()
    counts = torch.stack([sent_X, received_X]).view(2, ranks, groups, -1).sum(-1).mT
    sent_GP, received_GP = _tokens_by_rank(counts, len(chosen_S))
    routes = []
    for group, choices in enumerate(order_S.split(list(map(sum, sent_GP)))):
        by_expert = received_X.view(ranks, groups, -1)[:, group].flatten()
        experts = torch.repeat_interleave(by_expert, output_size=sum(received_GP[group])) % size
        routes.append(_Route(choices, sent_GP[group], received_GP[group], experts[:, None]))
    return routes, places_S


def _tokens_by_rank(counts_2GP: Tensor, choices: int) -> list[list[list[int]]]:
    if not is_fake(counts_2GP):
        return counts_2GP.tolist()
    _, groups, ranks = counts_2GP.shape  # The planner's tensors have no values, and it takes even loads.
    return [[[len(part) for part in deal(len(share), ranks)] for share in deal(choices, groups)]] * 2
