"""The tensor split, from the model's own plan. Between layers it splits tokens (sequence parallelism).

A region is a module whose last layer the plan calls rowwise. It takes all tensor ranks' tokens and gives back
this rank's. Parameters stay plain tensors, so either engine shards the slices like whole parameters.
"""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from megatrain.errors import UserError
from megatrain.models.extending import extend
from megatrain.models.hf.packed_layers import Recurrent
from megatrain.parallel.collectives import Peers, all_gather, reduce_scatter
from megatrain.parallel.heads import deal, deal_heads
from megatrain.parallel.regions import exchange_tokens

_ROWWISE = ("rowwise", "rowwise_split_input")
_KEY_VALUE_LAYERS = ("k_proj", "v_proj", "key", "value")
# For plans that leave out attention (gpt-oss) or the MLP (Nemotron-H). The start-up check shows if they fit.
_USUAL_ATTENTION = dict.fromkeys(["q_proj", "k_proj", "v_proj"], "colwise") | {"o_proj": "rowwise"}
_USUAL_MLP = {"gate_proj": "colwise", "up_proj": "colwise", "down_proj": "rowwise"}
_OUTPUTS, _INPUTS = 0, 1


class Cut(NamedTuple):
    """How one parameter is cut into the ranks' slices."""

    dim: int
    shares: tuple[range, ...]
    """Each rank's range. Neighbours may have the same one."""


Cuts = dict[Tensor, Cut]


def split_layers(model: PreTrainedModel, blocks: list[nn.Module], peers: Peers, overlaps: bool) -> Cuts:
    """Put the collectives into a meta model, and say how its parameters are to be cut."""
    cuts: Cuts = {}
    regions = list(_regions(model, blocks))
    if not regions:
        raise UserError("it has no tensor plan in transformers")
    for name, region, styles in regions:
        cuts |= _split_region(name, region, styles, model.config.get_text_config(), peers, overlaps)
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    cuts |= _split_embedding(embedding, peers)
    return cuts | (cut_outputs(head, deal(len(head.weight), peers.size), peers) if head else {})


def _regions(model: PreTrainedModel, blocks: list[nn.Module]) -> Iterator[tuple[str, Any, dict[str, str]]]:
    """Each with its layers' styles. What has none, such as experts, stays whole and works on own tokens."""
    plan, in_blocks = model.tp_plan or {}, {inner for block in blocks for inner in block.modules()}
    branches = {branch for block in blocks for branch in block.children()}
    for name, module in model.named_modules():
        if module not in in_blocks or isinstance(module, Recurrent):  # `recurrent.py` splits those.
            continue
        pattern = re.sub(r"\.\d+\b", ".*", name)
        styles = {child: plan.get(f"{pattern}.{child}", "") for child, _ in module.named_children()}
        if not any(styles.values()) and styles.keys() >= _USUAL_ATTENTION.keys():
            styles |= _USUAL_ATTENTION
        elif not any(styles.values()) and module in branches and _is_usual_mlp(module):
            styles = {child: _USUAL_MLP.get(child, "") for child in styles}
        if any(style in _ROWWISE for style in styles.values()):
            yield name.rpartition(".")[2], module, styles


def _is_usual_mlp(module: nn.Module) -> bool:
    owners = {name.partition(".")[0] for name, _ in module.named_parameters()}
    return owners | {"gate_proj"} == _USUAL_MLP.keys() and all(
        hasattr(getattr(module, name), "in_features") for name in owners
    )


def _split_region(
    name: str, region: Any, styles: dict[str, str], config: Any, peers: Peers, overlaps: bool
) -> Cuts:
    last_name = next(child for child, style in styles.items() if style in _ROWWISE)
    last, cuts = getattr(region, last_name), Cuts()
    width = last.weight.shape[1]
    if styles[last_name] == "rowwise" and re.search("attn|[aA]ttention", name + type(region).__name__):
        shares, key_shares = _share_heads(region, width, config, peers)
        by_head = (each for each in region.parameters(recurse=False) if each.shape == (shares[-1].stop,))
        cuts |= {each: Cut(0, tuple(shares)) for each in by_head}
    else:
        shares = key_shares = deal(width, peers.size)
    for child, style in styles.items():
        layer = getattr(region, child)
        if style == "colwise":
            own = key_shares if child.startswith(_KEY_VALUE_LAYERS) else shares
            cuts |= cut_outputs(layer, _scaled(own, len(layer.weight)), peers)
        elif style == "colwise_gather_output":
            if (outputs := len(layer.weight)) % peers.size:
                degrees = [size for size in range(2, 17) if outputs % size == 0]
                raise UserError(f"its {child} has {outputs} outputs, which need one of the degrees {degrees}")
            cuts |= cut_outputs(layer, deal(outputs, peers.size), peers)
            layer.register_forward_hook(partial(_gather_features, peers))
    features = _scaled(shares, width)
    if styles[last_name] == "rowwise_split_input":
        last.register_forward_pre_hook(
            partial(_own_features, features[peers.rank].start, features[peers.rank].stop)
        )
    return cuts | end_region(region, last, features, peers, overlaps)


def end_region(
    region: nn.Module, last: nn.Module, features: list[range], peers: Peers, overlaps: bool
) -> Cuts:
    """The region gathers the tokens. Its last layer takes this rank's features, and scatters the tokens."""
    cuts = _cut_linear(last, _INPUTS, features, peers)
    exchange_tokens(region, last, peers, overlaps)
    return cuts


def cut_outputs(layer: nn.Module, shares: list[range], peers: Peers) -> Cuts:
    return _cut_linear(layer, _OUTPUTS, shares, peers)


def _share_heads(attention: Any, width: int, config: Any, peers: Peers) -> tuple[list[range], list[range]]:
    """Each rank's query heads and key-value heads. Layers of one model may differ in their numbers."""
    size = getattr(attention, "v_head_dim", None) or getattr(attention, "head_dim", None)
    heads = width // size if size else config.num_attention_heads
    key_heads = heads // getattr(attention, "num_key_value_groups", 1)
    by_rank = deal_heads(heads, key_heads, peers.size)
    queries, keys = map(len, by_rank[peers.rank])
    counts = {"num_heads": queries, "num_attention_heads": queries, "num_key_value_heads": keys}
    vars(attention).update({key: count for key, count in counts.items() if key in vars(attention)})
    return [share.queries for share in by_rank], [share.keys for share in by_rank]


def _scaled(shares: list[range], total: int) -> list[range]:
    size = total // shares[-1].stop
    return [range(share.start * size, share.stop * size) for share in shares]


def _cut_linear(layer: Any, dim: int, shares: list[range], peers: Peers) -> Cuts:
    """An adapter's factor on that side is cut with the layer."""
    factors = getattr(layer, "lora_B" if dim == _OUTPUTS else "lora_A", {})
    cuts = {}
    for linear in (getattr(layer, "base_layer", layer), *factors.values()):
        if not isinstance(linear, nn.Linear):
            raise UserError(f"its plan names a {type(linear).__name__}, which is no linear layer")
        setattr(linear, "out_features" if dim == _OUTPUTS else "in_features", len(shares[peers.rank]))
        cuts[linear.weight] = Cut(dim, tuple(shares))
        if dim == _OUTPUTS and linear.bias is not None:
            cuts[linear.bias] = Cut(0, tuple(shares))
    return cuts


def _split_embedding(layer: Any, peers: Peers) -> Cuts:
    table = getattr(layer, "base_layer", layer)
    shares = tuple(deal(len(table.weight), peers.size))
    own = shares[peers.rank]
    table.num_embeddings = len(own)
    table.padding_idx = table.padding_idx - own.start if table.padding_idx in own else None
    extend(layer, _OwnRows, _own_ids=(own.start, own.stop), _peers=peers)
    factors = getattr(layer, "lora_embedding_A", {})
    return {table.weight: Cut(0, shares)} | {factor: Cut(1, shares) for factor in factors.values()}


class _OwnRows:
    """An embedding table of which this rank holds some rows. The ranks' sum has every token's."""

    _own_ids: tuple[int, int]
    _peers: Peers

    def forward(self, ids: Tensor) -> Tensor:
        start, stop = self._own_ids
        is_own = (ids >= start) & (ids < stop)
        rows = super().forward(torch.where(is_own, ids - start, 0))  # type: ignore[misc]
        return reduce_scatter(rows * is_own[..., None], -2, self._peers)


def _gather_features(peers: Peers, _: nn.Module, __: Any, output: Tensor) -> Tensor:
    return all_gather(output, -1, peers)


def _own_features(start: int, stop: int, _: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return (args[0][..., start:stop], *args[1:])
