"""Running one stage of a model through its own forward pass, with stand-ins for the other stages' blocks."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from megatrain.distributed.agreement import Ranks
from megatrain.errors import UserError
from megatrain.models.extending import extend, lending, replacing

StageForward = Callable[[bool], list[Tensor]]
"""Runs the model, given whether the stage is the last. After its output come sums that stages add to."""


class BlockOutput(NamedTuple):
    width: int
    further_items: int | None
    """Their number in a block's tuple; None where it returns the hidden states alone."""


@dataclass
class Turn:
    """One call of the task's loss in a training step. The model may run in it more than once."""

    stages: "Stages"
    stage: int | None
    """The stage that runs. It is None in a dry run, which finds what `blanks` a stage receives."""
    received: deque[Tensor] = field(default_factory=deque)
    outputs: list[Tensor] = field(default_factory=list)
    blanks: list[Tensor] = field(default_factory=list)


class Stages:
    turn: ClassVar[Turn | None] = None

    def __init__(
        self,
        layers: nn.ModuleList,
        embedding: Any,
        shares: list[range],
        output: BlockOutput,
        ranks: Ranks,
        further: Sequence[nn.Module] = (),
    ) -> None:
        """The `further` blocks follow the model's own forward pass, and the last share counts them."""
        self._blocks = [*layers, *further]
        self.ranks, self.shares, self.count = ranks, shares, len(shares)
        self.own = range(ranks.rank, self.count, ranks.size)
        self._layers, self._embedding, self._output = layers, embedding, output
        self.dtype = torch.float32
        self.running = 0
        """The stage of the latest forward pass, for hooks."""
        self.rehearses = False
        """Every stage runs on this rank, for the check at start-up."""
        self.shares_results = True
        """Outside training, all ranks get what the last stage computed."""

    def blocks_of(self, stage: int) -> list[nn.Module]:
        return [self._blocks[index] for index in self.shares[stage]]

    def embedding_anew(self) -> AbstractContextManager[None]:
        """Within a later stage's forward pass, it has the embeddings give their rows and not zeros."""
        return replacing(self._embedding, "received", None)

    @property
    def has_loss(self) -> bool:
        """Elsewhere the model's results may be zeros, and the task's loss means nothing."""
        return (self.own[-1] if Stages.turn is None else Stages.turn.stage) == self.count - 1

    def taking(self, turn: Turn) -> AbstractContextManager[None]:
        return replacing(Stages, "turn", turn)

    def run(
        self, tokens: tuple[int, ...], sums: list[Tensor], forward: StageForward, device: torch.device
    ) -> list[Tensor] | None:
        """What `forward` gives on the last stage. `tokens` is the input's shape; `sums` are meta tensors."""
        blanks = [torch.empty(*tokens, self._output.width, dtype=self.dtype, device="meta"), *sums]
        if Stages.turn is not None:
            return self._run_in_turn(Stages.turn, blanks, forward)
        outputs: list[Tensor] = []
        if self.rehearses:
            for stage in range(self.count):
                outputs = self._run_stage(stage, outputs, forward)
            return outputs
        rank, size, group = self.ranks.rank, self.ranks.size, self.ranks.device_group
        for stage in self.own:
            received = [torch.empty_like(blank, device=device) for blank in blanks] if stage else []
            for tensor in received:
                dist.recv(tensor, group=group, group_src=(rank - 1) % size)
            outputs = self._run_stage(stage, received, forward)
            for tensor in outputs if stage < self.count - 1 else []:
                dist.send(tensor, group=group, group_dst=(rank + 1) % size)
        return outputs if self.has_loss else None

    def shared(self, result: Tensor) -> Tensor:
        if Stages.turn is None and self.shares_results and not self.rehearses:
            result = result.contiguous()
            dist.broadcast(result, group=self.ranks.device_group, group_src=self.ranks.size - 1)
        return result

    def _run_in_turn(self, turn: Turn, blanks: list[Tensor], forward: StageForward) -> list[Tensor] | None:
        if turn.stages is not self:
            raise UserError("parallel.pipeline: the task's loss() runs a frozen model; run it in collate()")
        if turn.stage is None:
            turn.blanks += blanks
            return None
        received = [turn.received.popleft() for _ in blanks] if turn.stage else []
        outputs = self._run_stage(turn.stage, received, forward)
        if self.has_loss:
            return outputs
        turn.outputs += outputs
        return None

    def _run_stage(self, stage: int, received: list[Tensor], forward: StageForward) -> list[Tensor]:
        own, is_last = self.shares[stage], stage == self.count - 1
        cut: list[Tensor] = []
        self.running = stage

        def note_cut(_: nn.Module, __: Any, output: Any) -> None:
            cut.append(output if torch.is_tensor(output) else output[0])

        stand_ins = {
            str(index): _StandIn(
                block, Tensor.detach if index >= own.stop else lambda _: received[0], self._output
            )
            for index, block in enumerate(self._layers)
            if index not in own
        }
        with ExitStack() as stack:
            stack.enter_context(lending(self._layers._modules, stand_ins))
            if stage:
                extend(self._embedding, _Skippable)
                stack.enter_context(replacing(self._embedding, "received", received[0]))
            if not is_last:
                stack.enter_context(self._layers[own[-1]].register_forward_hook(note_cut))
            output, *sums = forward(is_last)
        if stage:
            sums = [part + earlier for part, earlier in zip(sums, received[1:], strict=True)]
        return [
            output if is_last else cut[0].to(self.dtype).contiguous(),
            *(part.contiguous() for part in sums),
        ]


def results_on_last_stage(stages: Stages | None) -> AbstractContextManager[Any]:
    """A context for results that only the loss reads. Earlier stages get zeros, and don't wait."""
    return nullcontext() if stages is None else replacing(stages, "shares_results", False)


class _Skippable:
    """An embedding that gives zeros in a later stage, whose hidden states come from the stage before."""

    weight: Tensor
    received: Tensor | None = None

    def forward(self, ids: Tensor) -> Tensor:
        if self.received is None:
            return super().forward(ids)  # type: ignore[misc]
        return self.received.new_zeros(*self.received.shape[:-1], self.weight.shape[1])


class _StandIn(nn.Module):
    """It keeps the block as a child, since models read their blocks' attributes and hook their layers."""

    def __init__(self, block: nn.Module, give: Callable[[Tensor], Tensor], output: BlockOutput) -> None:
        super().__init__()
        self.block, self._give, self._further = block, give, output.further_items

    def __getattr__(self, name: str) -> Any:
        block = self._modules["block"]
        return block if name == "block" else getattr(block, name)

    def forward(self, hidden_states: Tensor, *_: Any, **__: Any) -> Any:
        hidden = self._give(hidden_states)
        return hidden if self._further is None else (hidden, *[None] * self._further)
