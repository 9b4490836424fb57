"""What the splits leave a rank of a model: its pieces, its stages, and its passes' activations."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import product

import torch

from megatrain.config.schema import Config, ParallelConfig
from megatrain.distributed.agreement import Ranks
from megatrain.distributed.mesh import Mesh
from megatrain.errors import UserError
from megatrain.models.hf.flops import costs_by_block
from megatrain.models.hf.mtp import prediction_layers
from megatrain.models.language_model import LanguageModel
from megatrain.parallel.schedule import passes_ahead, share_blocks
from megatrain.parallel.splitting import block_list, require_splittable, split_model
from megatrain.planning.hardware import Hardware
from megatrain.planning.models import PlannedModel
from megatrain.planning.trace import EMBEDDING, Changes, Phase, Tracer, phases_of

UNSPLIT = ParallelConfig()
_VIRTUAL_STAGES = (1, 2, 4)
# A stage's sends that it hasn't waited for yet, and what it has posted receives for.
_MESSAGES_HELD = 6


def every_split(hardware: Hardware, experts: int = 1) -> Iterator[ParallelConfig]:
    """The splits that the ranks divide into. Tensor ranks communicate twice a block, so they share a host."""
    for tensor in divisors(hardware.ranks_per_host):
        for pipeline in divisors(hardware.ranks // tensor):
            for context, expert, virtual in product(
                divisors(hardware.ranks // tensor // pipeline),
                _expert_degrees(math.gcd(experts, hardware.ranks // pipeline), tensor, hardware),
                _VIRTUAL_STAGES if pipeline > 1 else (1,),
            ):
                yield ParallelConfig(
                    context=context, tensor=tensor, expert=expert, pipeline=pipeline, virtual_stages=virtual
                )


def _expert_degrees(most: int, tensor: int, hardware: Hardware) -> list[int]:
    """An all-to-all in a host is as fast among many ranks as among few, so no smaller degree is tried."""
    least = math.gcd(most, hardware.ranks_per_host)
    degrees = {1, *(least * hosts for hosts in divisors(most // least))}
    return sorted(each for each in degrees if max(each, tensor) % min(each, tensor) == 0)


def divisors(number: int) -> list[int]:
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})


class _Imagined(Ranks):
    def raise_any(self, error: Exception | None) -> None:
        if error:
            raise error


def imagined_mesh(ranks: int, rank: int = 0, **degrees: int) -> Mesh:
    """A mesh with no processes behind it. On fake tensors, collectives need only their groups' sizes."""
    return Mesh.data_parallel(_Imagined(rank, ranks), torch.device("cpu"), ranks).split(**degrees)


class SplitModel:
    """One of a run's models under any split. Its pieces are made by the code that splits a real one."""

    def __init__(
        self, whole: PlannedModel, config: Config, dtype: torch.dtype, device: str, targets_come_last: bool
    ) -> None:
        self.whole, self._config, self._dtype, self._device = whole, config, dtype, device
        self._targets_come_last = targets_come_last
        self._piece, self._tracer = cache(self._make_piece), cache(self._make_tracer)
        self._takes, self._shares = cache(self._takes_degrees), cache(self._share_blocks)
        self.part, self.fullest_rank = cache(self._make_part), cache(self._find_fullest_rank)
        self._costs = cache(lambda: costs_by_block(whole.model, whole.modules, config.data.seq_len))

    def takes(self, parallel: ParallelConfig) -> bool:
        stages = parallel.pipeline * parallel.virtual_stages
        return not self.whole.build or (
            self._takes(parallel.context, parallel.tensor, parallel.expert, 1)
            and self._takes(1, 1, 1, stages)
        )

    def tracer(self, parallel: ParallelConfig = UNSPLIT) -> Tracer:
        """It traces all blocks. A stage's passes are put together from its blocks' parts of that trace."""
        return self._tracer(parallel.context, parallel.tensor, parallel.expert)

    def phases(
        self, parallel: ParallelConfig, rank: int, changes: Changes, micro_batches: int
    ) -> list[Phase]:
        """A pipeline rank's phases, at the places of its `part`."""
        head = len(self.whole.blocks)
        if parallel.pipeline == 1:
            return list(phases_of(changes, range(EMBEDDING, head + 1)))
        shares = self._shares(parallel.pipeline * parallel.virtual_stages)
        stages = [
            range(share.start - (stage == 0), share.stop + (stage == len(shares) - 1))
            for stage, share in list(enumerate(shares))[rank :: parallel.pipeline]
        ]
        own = [place for stage in stages for place in stage if place != EMBEDDING]
        renumbered = {EMBEDDING: EMBEDDING} | {place: index for index, place in enumerate(own)}
        kept = [
            sum(changes["forward", place].net for place in stage if ("forward", place) in changes)
            for stage in stages
        ]
        # The last stage's backward pass follows its forward pass at once, so it is never among the others.
        waiting = kept[:-1] if head in stages[-1] else kept
        others = (passes_held(parallel, rank, micro_batches) - 1) * sum(waiting) / max(1, len(waiting))
        root_gradients = self.part(parallel, rank).root.trained * self._dtype.itemsize
        phases = []
        for stage in reversed(stages):
            for work, place, activations in phases_of(changes, stage):
                if work != "reduce":
                    phases.append(Phase(work, renumbered[place], others + activations))
        phases.append(Phase("backward", EMBEDDING, others + root_gradients))
        for index in reversed(range(len(stages))):  # Only the last micro-batch's gradients are reduced.
            phases += [
                Phase(work, renumbered[place], sum(kept[:index]) + activations)
                for work, place, activations in phases_of(changes, stages[index])
                if work == "reduce" and place != EMBEDDING
            ]
        return [*phases, Phase("reduce", EMBEDDING, root_gradients)]

    def message_bytes(self, parallel: ParallelConfig, tokens: int, micro_batches: int) -> float:
        """The size of a pipeline's messages that a rank holds."""
        size = tokens * self.whole.text_config.hidden_size * self._dtype.itemsize / parallel.context
        held = min(_MESSAGES_HELD, micro_batches * parallel.virtual_stages) if parallel.pipeline > 1 else 0
        return held * size / parallel.tensor

    def _takes_degrees(self, context: int, tensor: int, expert: int, stages: int) -> bool:
        whole = self.whole
        try:
            if expert == 1:
                mesh = imagined_mesh(context * tensor, context=context, tensor=tensor)
                require_splittable(LanguageModel(whole.model, whole.path), mesh)
            elif not self._takes(context, tensor, 1, stages):
                return False
            self._piece(1, tensor, expert)
            if stages > 1:
                block_list(whole.spec, stages)
        except UserError:
            return False
        return True

    def _make_piece(self, context: int, tensor: int, expert: int) -> PlannedModel:
        whole = self.whole
        if context * tensor * expert == 1 or whole.build is None:
            return whole
        piece = whole.rebuilt()
        # The first ranks have the most heads, and the last context rank may have all the targets.
        rank = (context - 1) * tensor if self._targets_come_last else 0
        mesh = imagined_mesh(
            math.lcm(context * tensor, expert), rank, context=context, tensor=tensor, expert=expert
        )
        spec = replace(piece.spec, forward=LanguageModel(piece.model, piece.path))
        return piece.as_split(split_model(spec, mesh, self._config, self._dtype, check=False), mesh)

    def _make_tracer(self, context: int, tensor: int, expert: int) -> Tracer:
        return Tracer(self._piece(context, tensor, expert), self._dtype, self._device)

    def _share_blocks(self, stages: int) -> list[range]:
        block_list(self.whole.spec, stages)
        return share_blocks(*self._costs(), stages, len(prediction_layers(self.whole.model)))

    def _places(self, pipeline: int, virtual_stages: int) -> list[list[int]]:
        """The places of each pipeline rank's blocks."""
        shares = self._shares(pipeline * virtual_stages)
        return [[place for share in shares[rank::pipeline] for place in share] for rank in range(pipeline)]

    def _find_fullest_rank(self, pipeline: int, virtual_stages: int) -> int:
        """The first of those with the most weights in blocks. A mixture's first blocks are often dense."""
        if pipeline == 1:
            return 0
        sizes = [block.size for block in self.whole.blocks]
        totals = [_total(sizes, own) for own in self._places(pipeline, virtual_stages)]
        return totals.index(max(totals))

    def _make_part(self, parallel: ParallelConfig, rank: int) -> PlannedModel:
        """All that a pipeline rank holds."""
        if self.whole.build is None:
            return self.whole
        piece, size = self._piece(1, parallel.tensor, parallel.expert), parallel.pipeline
        if size == 1:
            return piece.as_part(parallel, piece.root, piece.blocks)
        places, (costs, head_cost) = self._places(size, parallel.virtual_stages), self._costs()
        work = [_total(costs, own) + head_cost * (each == size - 1) for each, own in enumerate(places)]
        root = piece.roots["first" if rank == 0 else "last" if rank == size - 1 else "middle"]
        return piece.as_part(
            parallel, root, [piece.blocks[place] for place in places[rank]], max(work) / sum(work)
        )


def _total(costs: Sequence[float], places: Sequence[int]) -> float:
    return sum(costs[place] for place in places)


def passes_held(parallel: ParallelConfig, rank: int, micro_batches: int) -> int:
    """The most forward passes of a pipeline rank whose backward pass isn't over."""
    size, virtual = parallel.pipeline, parallel.virtual_stages
    return min(passes_ahead(rank, size, size * virtual, micro_batches) + 1, micro_batches * virtual)
