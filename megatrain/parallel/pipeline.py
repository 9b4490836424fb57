"""One training step of a pipeline: this rank's passes, and its messages to the ranks before and after."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatrain.distributed import fingerprints
from megatrain.parallel.schedule import Pass, timetable
from megatrain.parallel.stages import Stages, Turn

Compute = Callable[[], Tensor]

# Older sends are waited for, which frees their memory.
_SENDS_IN_FLIGHT = 4


class PipelineStep:
    def __init__(self, stages: Stages, computes: Sequence[Compute], device: torch.device) -> None:
        """Each of `computes` gives a micro-batch's loss."""
        self._stages, self._computes, self._device = stages, computes, device
        self._blanks = [self._dry_run(compute) for compute in computes]
        self._inbox: dict[Pass, list[tuple[Tensor, Any]]] = {}
        self._sends: deque[list[tuple[Tensor, Any]]] = deque()
        self._in_flight: dict[Pass, tuple[Tensor, list[Tensor], list[Tensor]]] = {}

    def run(self, forward: Callable[[Compute], Tensor], backward: Callable[[Tensor, Pass], None]) -> None:
        """`forward` and `backward` are the engine's."""
        stages = self._stages
        for tick in timetable(stages.ranks.size, stages.count, len(self._computes)):
            outputs: list[Tensor] = []
            for own in (each for each in tick if each.stage in stages.own):
                outputs = self._backward(own, backward) if own.is_backward else self._forward(own, forward)
            for done in (each for each in tick if 0 <= each.following.stage < stages.count):
                if done.stage in stages.own:
                    self._send(outputs, done.following)
                elif done.following.stage in stages.own:
                    self._receive(done)
        while self._sends:
            _arrived(self._sends.popleft())

    def _dry_run(self, compute: Compute) -> list[Tensor]:
        turn = Turn(self._stages, None)
        with self._stages.taking(turn):
            compute()
        return turn.blanks

    def _forward(self, own: Pass, forward: Callable[[Compute], Tensor]) -> list[Tensor]:
        received = [tensor.requires_grad_() for tensor in self._take(own)]
        turn, gradients = Turn(self._stages, own.stage, deque(received)), list[Tensor]()
        with self._stages.taking(turn):
            loss = forward(partial(self._stage_loss, self._computes[own.micro_batch], turn, gradients))
        self._in_flight[own] = loss, received, gradients
        return [output.detach() for output in turn.outputs]

    def _stage_loss(self, compute: Compute, turn: Turn, gradients: list[Tensor]) -> Tensor:
        loss = compute()
        return loss if self._stages.has_loss else _Outlet.apply(gradients, *turn.outputs)

    def _backward(self, own: Pass, backward: Callable[[Tensor, Pass], None]) -> list[Tensor]:
        loss, received, gradients = self._in_flight.pop(own._replace(is_backward=False))
        gradients += self._take(own)
        backward(loss, own)
        return [torch.zeros_like(each) if each.grad is None else each.grad.contiguous() for each in received]

    def _take(self, own: Pass) -> list[Tensor]:
        for tensor in (tensors := _arrived(self._inbox.pop(own, []))):
            fingerprints.note(tensor, is_received=True)
        return tensors

    def _send(self, tensors: list[Tensor], to: Pass) -> None:
        ranks = self._stages.ranks
        for tensor in tensors:
            fingerprints.note(tensor)
        if len(self._sends) == _SENDS_IN_FLIGHT:
            _arrived(self._sends.popleft())
        peer = to.stage % ranks.size
        self._sends.append(
            [(each, dist.isend(each, group=ranks.device_group, group_dst=peer)) for each in tensors]
        )

    def _receive(self, done: Pass) -> None:
        ranks = self._stages.ranks
        tensors = [torch.empty_like(blank, device=self._device) for blank in self._blanks[done.micro_batch]]
        peer = done.stage % ranks.size
        self._inbox[done.following] = [
            (each, dist.irecv(each, group=ranks.device_group, group_src=peer)) for each in tensors
        ]


def _arrived(message: list[tuple[Tensor, Any]]) -> list[Tensor]:
    for _, work in message:
        work.wait()
    return [tensor for tensor, _ in message]


class _Outlet(torch.autograd.Function):
    """Stands for the loss on a stage before the last. Its gradients are those that the next stage sent."""

    @staticmethod
    def forward(ctx: Any, gradients: list[Tensor], *outputs: Tensor) -> Tensor:
        ctx.gradients = gradients
        return outputs[0].new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.gradients
