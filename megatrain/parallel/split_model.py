"""A language model whose tokens, layers or blocks are split. A task gets its results whole."""

from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from megatrain.distributed.mesh import Mesh
from megatrain.kernels.divergence import Prediction
from megatrain.kernels.fused_loss import Head, Vocabulary
from megatrain.kernels.packing import Packed, to_device
from megatrain.models.hf.mtp import by_depth, ids_ahead
from megatrain.models.language_model import AtTargets, LanguageModel
from megatrain.parallel.collectives import Peers, add_results, all_gather
from megatrain.parallel.context import CONTEXT_ATTENTION, padded_to_divide
from megatrain.parallel.heads import deal
from megatrain.parallel.stages import Stages

_ALONE = Peers(0, 1, "")


@dataclass(frozen=True)
class _OwnTargets(AtTargets):
    places_N: Tensor
    """Their places among all the targets."""
    count: int
    peers: Peers
    stages: Stages | None

    def gathered(self, values_NX: Tensor) -> Tensor:
        blank = values_NX.new_zeros(self.count, *values_NX.shape[1:])
        return self.summed(blank.index_copy(0, self.places_N, values_NX))

    def summed(self, sums: Tensor) -> Tensor:
        sums = add_results(sums, self.peers)
        return self.stages.shared(sums) if self.stages else sums


class SplitLanguageModel(LanguageModel):
    def __init__(self, whole: LanguageModel, mesh: Mesh, stages: Stages | None, vocabulary: int) -> None:
        super().__init__(whole.model, whole.path)
        self.stages, self._vocabulary = stages, vocabulary
        self._context, self._tensor, self._sequence = map(
            Peers.of, (mesh.context, mesh.tensor, mesh.sequence)
        )
        self._own_ids = deal(vocabulary, mesh.tensor.size)[mesh.tensor.rank]
        self._is_idle = False
        if mesh.context.size > 1:
            self._config._attn_implementation = CONTEXT_ATTENTION

    def logits(self, packed: Packed) -> Tensor:
        at = self._at_targets(packed, self.path.fused_head)
        if not self.path.fused_head:
            return at.gathered(at.output_NX.float())
        hidden_NE, head = self._head(at.output_NX)
        own_NV = head.logits(F.linear(hidden_NE, head.weight_VE, head.bias_V))[0]
        own_NV = F.pad(own_NV, (self._own_ids.start, self._vocabulary - self._own_ids.stop))
        return at.gathered(own_NV if self._is_idle else add_results(own_NV, self._tensor))

    def values(self, packed: Packed, tokens: Tensor) -> Tensor:
        outputs, _ = self._run_split(packed, backbone=True)
        values = torch.zeros(len(tokens), device=tokens.device)
        if outputs:
            own, peers = self.model.score(outputs[0])[:, 0].float(), self._sequence
            own = F.pad(own, (peers.rank * len(own), (peers.size - 1 - peers.rank) * len(own)))
            values = add_results(own.index_select(0, tokens), peers)
        return self.stages.shared(values) if self.stages else values

    def _predict(self, packed: Packed) -> tuple[Prediction, AtTargets]:
        """Tensor ranks gather the output layer's weight for it, and share out the targets."""
        if self._tensor.size == 1:
            return super()._predict(packed)
        at = self._at_targets(packed, backbone=True, by_tensor_rank=True)
        hidden_NE, head = self._head(at.output_NX)
        if not self._is_idle:
            bias_V = None if head.bias_V is None else self._for_all_ids(head.bias_V[:, None])[:, 0]
            head = replace(head, weight_VE=self._for_all_ids(head.weight_VE), bias_V=bias_V, vocabulary=None)
        return Prediction(hidden_NE, head), at

    def _for_all_ids(self, own_VX: Tensor) -> Tensor:
        shares = deal(self._vocabulary, self._tensor.size)
        parts = all_gather(F.pad(own_VX, (0, 0, 0, len(shares[0]) - len(own_VX)))[None], 0, self._tensor)
        return torch.cat([part[: len(share)] for part, share in zip(parts, shares, strict=True)])

    def _at_targets(
        self, packed: Packed, backbone: bool, *, ahead: bool = False, by_tensor_rank: bool = False
    ) -> AtTargets:
        outputs, router_sums = self._run_split(packed, backbone, ahead)
        targets_N, self._is_idle = packed.targets_N, not outputs
        if self._is_idle:  # A stage before the last has no targets of its own.
            none_N = targets_N[:0]
            output_NX = torch.zeros(0, 1 if backbone else self._vocabulary, device=targets_N.device)
            router_sums = self.routing.no_sums(packed) if self.routing else None
            at = _OwnTargets(output_NX, none_N, router_sums, none_N, len(targets_N), _ALONE, self.stages)
            return replace(at, further=[at] * len(self.mtp_scales) * ahead)
        router_sums = None if router_sums is None else add_results(router_sums, self._sequence)
        at, *further = (
            self._own_targets(output_TX, own, by_tensor_rank)
            for output_TX, own in zip(outputs, by_depth(packed), strict=False)
        )
        return replace(at, router_sums=router_sums, further=further)

    def _own_targets(self, output_TX: Tensor, packed: Packed, by_tensor_rank: bool) -> _OwnTargets:
        targets_N, peers = packed.targets_N, self._sequence if by_tensor_rank else self._context
        output_TX = output_TX if by_tensor_rank else all_gather(output_TX, 0, self._tensor)
        sources = packed.host_sources - peers.rank * len(output_TX)
        own = np.flatnonzero((sources >= 0) & (sources < len(output_TX)))
        places_N, sources_N = to_device(np.stack([own, sources[own]]), targets_N.device)
        output_NX, own_targets_N = output_TX.index_select(0, sources_N), targets_N.index_select(0, places_N)
        return _OwnTargets(output_NX, own_targets_N, None, places_N, len(targets_N), peers, self.stages)

    def _run_split(
        self, packed: Packed, backbone: bool, ahead: bool = False
    ) -> tuple[list[Tensor], Tensor | None]:
        """The outputs at this rank's tokens, and the routers' sums over them; none before the last stage."""
        padded, context = padded_to_divide(packed, self._sequence.size), self._context
        tokens = len(padded.input_ids_T) // self._sequence.size
        held = slice(self._sequence.rank * tokens, (self._sequence.rank + 1) * tokens)
        routing = self.routing if self.routing and any(self.routing.weights.values()) else None
        further: list[Tensor] = []

        def forward(is_last: bool) -> list[Tensor]:
            with self.scaling.on_a_part(padded.position_ids_T[None], context.rank, context.size):
                (output_TX, *rest), sums = self._run(padded, backbone or not is_last, held, ahead and is_last)
            further.extend(rest)
            return [output_TX, sums] if routing and sums is not None else [output_TX]

        if self.stages is None:
            outputs: list[Tensor] | None = forward(True)
        else:
            lengths = [segment.end - segment.start for segment in packed.segments]
            shape = (len(lengths), max(lengths)) if self.path.isolation == "padded" else (1, tokens)
            sums = [routing.no_sums(packed).to("meta")] if routing else []
            outputs = self.stages.run(shape, sums, forward, packed.input_ids_T.device)
        return ([outputs[0], *further], outputs[1] if routing else None) if outputs else ([], None)

    def _embed_ahead(self, packed: Packed, depth: int) -> Tensor:
        """Every rank has all the ids, so the token ahead needs no message when it is another rank's."""
        ids_T = ids_ahead(packed, depth).chunk(self._context.size)[self._context.rank]
        with self.stages.embedding_anew() if self.stages else nullcontext():
            return self.model.get_input_embeddings()(self._as_input(ids_T, packed))

    def _inputs(self, packed: Packed) -> tuple[dict[str, Any], Tensor | None]:
        inputs, real_tokens = super()._inputs(packed)
        if self._context.size > 1:
            inputs["context"] = self._context
            for key in ("input_ids", "position_ids"):
                inputs[key] = inputs[key].chunk(self._context.size, 1)[self._context.rank]
        return inputs, real_tokens

    def _head(self, hidden_NE: Tensor, temperature: float = 1.0) -> tuple[Tensor, Head]:
        if self._is_idle:
            return hidden_NE, Head(hidden_NE.new_zeros(1, 1).expand(len(self._own_ids), 1))
        hidden_NE, head = super()._head(hidden_NE, temperature)
        if (peers := self._tensor).size > 1:
            widest = len(deal(self._vocabulary, peers.size)[0])
            vocabulary = Vocabulary(self._own_ids.start, widest, lambda own: all_gather(own[None], 0, peers))
            head = replace(head, vocabulary=vocabulary)
        return hidden_NE, head
