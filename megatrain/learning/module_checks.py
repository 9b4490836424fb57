"""Watching a user's module, in a launch's first steps, for what makes the update depend on the layout."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from megatrain.distributed.agreement import Ranks
from megatrain.errors import UserError, listed
from megatrain.models.spec import ModelSpec

logger = logging.getLogger(__name__)

_END = -1
_CHECKED_STEPS = 20


class ModuleChecks:
    def __init__(self, spec: ModelSpec, ranks: Ranks, first_step: int) -> None:
        """It is made after the engine, so that its hooks run before the engine's."""
        names = {inner: name for name, inner in spec.module.named_modules()}
        self._module, self._names, self._ranks = spec.module, [names[block] for block in spec.blocks], ranks
        self._last_step = first_step + _CHECKED_STEPS - 1
        self._is_checking = self._has_seen_buffers = False
        for index, block in enumerate(spec.blocks):
            block.register_forward_pre_hook(partial(self._agree, index), prepend=True)

    @contextmanager
    def same_block_calls(self, step: int) -> Iterator[None]:
        """Collective. It wraps a forward pass. Unequal calls would hang, or gather the wrong weights."""
        self._is_checking = bool(self._names) and step <= self._last_step
        try:
            yield
            self._agree(_END)
        finally:
            self._is_checking = False

    @contextmanager
    def same_buffers(self) -> Iterator[None]:
        """Collective. It wraps a step, and warns of the buffers that the step changes."""
        before = (
            {} if self._has_seen_buffers else {n: each.clone() for n, each in self._module.named_buffers()}
        )
        yield
        if not before:
            return
        self._has_seen_buffers = True
        now = dict(self._module.named_buffers())
        mine = [name for name in before if name not in now or not _is_same(before[name], now[name])]
        if changed := sorted({name for names in self._ranks.gather(mine) for name in names}):
            logger.warning(
                "Training changes the buffers %s. Each rank has its own, and a checkpoint keeps rank 0's, so "
                "the result may depend on the layout and on resuming.",
                listed(changed),
            )

    def _agree(self, index: int, *_: object) -> None:
        if not self._is_checking:
            return
        calls = self._ranks.gather_integers([index, int(torch.is_grad_enabled())])
        if odd := next((rank for rank, call in enumerate(calls) if call != calls[0]), None):
            raise UserError(
                f"rank 0 {self._describe(*calls[0])} while rank {odd} {self._describe(*calls[odd])}. Every "
                "batch of a step must call the blocks in the same way: leave modules that only some batches "
                "use out of the task's blocks()"
            )

    def _describe(self, index: int, with_gradients: int) -> str:
        if index == _END:
            return "has finished its forward pass"
        return f"calls {self._names[index]}" + ("" if with_gradients else " without gradients")


def _is_same(before: Tensor, after: Tensor) -> bool:
    return before.shape == after.shape and bool(((before == after) | (before.isnan() & after.isnan())).all())
