"""Checking that ranks call blocks alike. Otherwise an engine would hang, or gather the wrong weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch

from megatrain.distributed.agreement import Ranks
from megatrain.errors import UserError
from megatrain.models.spec import ModelSpec

_END = -1


class BlockCalls:
    def __init__(self, spec: ModelSpec, ranks: Ranks) -> None:
        """Made after the engine, so that its hooks run before the engine's."""
        names = {inner: name for name, inner in spec.module.named_modules()}
        self._names, self._ranks = [names[block] for block in spec.blocks], ranks
        self._is_checking = False
        for index, block in enumerate(spec.blocks):
            block.register_forward_pre_hook(partial(self._agree, index), prepend=True)

    @contextmanager
    def checked(self) -> Iterator[None]:
        """Collective, around one forward pass. It costs an exchange between hosts for each call."""
        self._is_checking = bool(self._names)
        try:
            yield
            self._agree(_END)
        finally:
            self._is_checking = False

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
