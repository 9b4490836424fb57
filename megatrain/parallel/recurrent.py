"""Recurrent layers under the context and tensor splits: in the scan, a rank has all tokens of some heads.

So no state, and no window of the convolution, ever meets a cut. An input projection fuses queries, keys and
values, and a tensor rank holds consecutive rows of it, whichever heads they belong to. One all-to-all among
the context and tensor ranks sorts those features by head, and one among the context ranks returns the tokens.
The small parameters between the projections stay whole, and each rank computes with its heads' part.

Shapes: T tokens of a context rank, S of all context ranks, F features.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from megatrain.distributed.mesh import Mesh
from megatrain.models.extending import extend
from megatrain.models.hf.packed_layers import Recurrent
from megatrain.models.hf.recurrent_heads import (
    Features,
    features_of,
    head_counts,
    output_projection,
    project,
    run_heads,
)
from megatrain.parallel.collectives import Peers, all_gather, all_to_all
from megatrain.parallel.heads import deal, deal_heads_twice
from megatrain.parallel.tensor import Cuts, cut_outputs, end_region

# The convolution's GPU kernel wants one token's features to start a multiple of this after the last's.
_ALIGNMENT = 8


class _Piece(NamedTuple):
    """Consecutive outputs of one input projection. Two pieces are the same, or have none in common."""

    projection: int
    start: int
    size: int


class _Exchange(NamedTuple):
    own: Features
    sent: list[list[_Piece]]
    """What each of the context and tensor ranks gets from this one."""
    received: list[_Piece]
    """What the tensor ranks of each context rank send here, one rank after another."""
    received_widths: list[int]
    output_widths: list[int]
    """The features that each context rank's heads give."""
    sharers: list[int] | None
    """The ranks with this one's key head. It is None if no key head is on several ranks."""
    context: Peers
    sequence: Peers


def recurrent_layers_of(model: nn.Module) -> list[Recurrent]:
    return [module for module in model.modules() if isinstance(module, Recurrent)]


def split_recurrent_layers(model: nn.Module, mesh: Mesh, overlaps: bool) -> Cuts:
    """Put the exchanges into a meta model, and say how its recurrent layers' projections are to be cut."""
    cuts, tensor = Cuts(), Peers.of(mesh.tensor)
    for layer in recurrent_layers_of(model):
        by_tensor_rank = deal_heads_twice(*head_counts(layer), tensor.size, mesh.context.size)
        shares = [share for same_context in zip(*by_tensor_rank, strict=True) for share in same_context]
        features = [features_of(layer, *share) for share in shares]
        inputs = [getattr(layer, name) for name in features[0].inputs]
        rows = [deal(len(each.weight), tensor.size) for each in inputs]
        extend(layer, _ByHeads, _exchange=_plan(features, [share.keys for share in shares], rows, mesh))
        if tensor.size > 1:
            for projection, own in zip(inputs, rows, strict=True):
                cuts |= cut_outputs(projection, own, tensor)
            ends = zip(features[: tensor.size], features[-tensor.size :], strict=True)
            columns = [range(first.outputs.start, last.outputs.stop) for first, last in ends]
            cuts |= end_region(layer, output_projection(layer), columns, tensor, overlaps)
    return cuts


def _plan(features: list[Features], keys: list[range], rows: list[list[range]], mesh: Mesh) -> _Exchange:
    """`features` and `keys` go by rank, and `rows` by projection and then by tensor rank."""
    tensor, rank = mesh.tensor, mesh.sequence.rank

    def pieces(sender: int, wanted: Features) -> list[_Piece]:
        overlaps = (
            (index, range(max(each.start, held[sender].start), min(each.stop, held[sender].stop)))
            for index, (ranges, held) in enumerate(zip(wanted.inputs.values(), rows, strict=True))
            for each in ranges
        )
        return [_Piece(index, both.start, len(both)) for index, both in overlaps if both]

    received = [pieces(sender, features[rank]) for sender in range(tensor.size)]
    sharers = [other for other, each in enumerate(keys) if each == keys[rank]]
    return _Exchange(
        features[rank],
        [pieces(tensor.rank, each) for each in features],
        [piece for some in received for piece in some],
        [sum(piece.size for piece in some) for some in received],
        [len(each.outputs) for each in features[tensor.rank :: tensor.size]],
        sharers if len(set(keys)) < len(keys) else None,
        Peers.of(mesh.context),
        Peers.of(mesh.sequence),
    )


class _ByHeads(Recurrent):
    _exchange: _Exchange

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        projected = project(self, list(self._exchange.own.inputs), hidden_states)
        return output_projection(self)(self._between_projections(projected, *args, **kwargs))

    @torch.compiler.disable  # The compiler can't trace the module that `run_heads` makes.
    def _between_projections(self, projected: list[Tensor], *args: Any, **kwargs: Any) -> Tensor:
        exchange = self._exchange
        sum_over_group = partial(_sum_over, exchange.sharers, exchange.sequence) if exchange.sharers else None
        run = partial(run_heads, self, exchange.own, sum_over_group)
        return _to_tokens(self.on_documents(run, _to_heads(projected, exchange), *args, **kwargs), exchange)


def _to_heads(projected: list[Tensor], exchange: _Exchange) -> Tensor:
    """All tokens of this rank's heads, from its own tokens' outputs of its rows of the projections."""
    tokens, contexts = projected[0].shape[1], exchange.context.size
    # A `split` has one concatenation as its gradient, where each slice would have a whole tensor of zeros.
    held = sorted({piece for some in exchange.sent for piece in some})
    parts = (
        part
        for index, outputs in enumerate(projected)
        for part in outputs.split([piece.size for piece in held if piece.projection == index], -1)
    )
    by_piece = dict(zip(held, parts, strict=True))
    flat = all_to_all(
        torch.cat([by_piece[piece].flatten() for some in exchange.sent for piece in some]),
        [tokens * sum(piece.size for piece in some) for some in exchange.sent],
        [tokens * width for width in exchange.received_widths] * contexts,
        exchange.sequence,
    )
    arrived = flat.view(contexts, -1).split([tokens * piece.size for piece in exchange.received], 1)
    by_piece = dict(zip(exchange.received, arrived, strict=True))
    ordered = [by_piece[piece].unflatten(1, (tokens, -1)) for piece in sorted(by_piece)]
    padding = flat.new_zeros(contexts, tokens, -sum(exchange.received_widths) % _ALIGNMENT)
    return torch.cat([*ordered, padding], -1).flatten(0, 1)[None]


def _to_tokens(outputs_BSF: Tensor, exchange: _Exchange) -> Tensor:
    context = exchange.context
    if context.size == 1:
        return outputs_BSF
    tokens = outputs_BSF.shape[1] // context.size
    sizes = [tokens * width for width in exchange.output_widths]
    returned = all_to_all(outputs_BSF.flatten(), [sizes[context.rank]] * context.size, sizes, context)
    return torch.cat([part.view(1, tokens, -1) for part in returned.split(sizes)], -1)


def _sum_over(ranks: list[int], peers: Peers, values: Tensor) -> Tensor:
    """It is for one number a token, which is too little to make a process group for."""
    gathered = all_gather(values[None], 0, peers)
    return torch.stack([gathered[rank] for rank in ranks]).sum(0)
