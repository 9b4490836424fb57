"""The two ends of a tensor-parallel region, where it gathers all ranks' tokens and scatters them again."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from megatrain.models.extending import extend
from megatrain.parallel.collectives import Peers, all_gather, reduce_scatter
from megatrain.parallel.ring import gather_and_project, project_and_scatter


def exchange_tokens(region: nn.Module, last: Any, peers: Peers, overlaps: bool) -> None:
    """If it `overlaps`, the plain linear layers at either end compute while their tokens travel."""
    first = [
        name
        for name, child in region.named_children()
        if overlaps and child is not last and _reads(_base(child), last.weight.shape[0])
        if not hasattr(region, "ssm_in_multiplier")  # Falcon-H1 scales the tokens first.
    ]
    for name in first:
        extend(_base(getattr(region, name)), _ComputedAhead, _ahead=[None])
    region.register_forward_pre_hook(partial(_gather_tokens, peers, tuple(first)), with_kwargs=True)
    if overlaps and type(last) is nn.Linear:
        extend(last, _Scattering, _peers=peers)
    else:
        last.register_forward_hook(partial(_scatter_tokens, peers))


class _ComputedAhead:
    """A linear layer whose product with the gathered tokens is ready by the time that the model asks."""

    _ahead: list[tuple[Tensor, Tensor] | None]

    def forward(self, inputs: Tensor) -> Tensor:
        ahead, self._ahead[0] = self._ahead[0], None
        if ahead is None or ahead[0] is not inputs:
            return super().forward(inputs)  # type: ignore[misc]
        return _with_bias(self, ahead[1])


class _Scattering:
    weight: Tensor
    _peers: Peers

    def forward(self, inputs: Tensor) -> Tensor:
        return _with_bias(self, project_and_scatter(inputs, self.weight, self._peers))


def _gather_tokens(
    peers: Peers, first: tuple[str, ...], region: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    own = args[0] if args else kwargs["hidden_states"]
    layers = [_base(getattr(region, name)) for name in first]
    if layers := [each for each in layers if each.weight.dtype == own.dtype]:
        whole, *products = gather_and_project(own, [each.weight for each in layers], peers)
        for layer, product in zip(layers, products, strict=True):
            layer._ahead[0] = whole, product
    else:
        whole = all_gather(own, -2, peers)
    return ((whole, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": whole})


def _scatter_tokens(peers: Peers, layer: Any, _: Any, output: Tensor) -> Tensor:
    if layer.bias is not None and peers.rank:  # The sum must have it once.
        output = output - layer.bias
    return reduce_scatter(output, -2, peers)


def _with_bias(layer: Any, product: Tensor) -> Tensor:
    return product if layer.bias is None else product + layer.bias


def _base(layer: Any) -> Any:
    return getattr(layer, "base_layer", layer)


def _reads(layer: nn.Module, width: int) -> bool:
    return type(layer) is nn.Linear and layer.in_features == width
