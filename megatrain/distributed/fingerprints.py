"""The norms of what a rank computes in a step, in their order, by which two runs of the step are compared.

A wrong value spreads to other ranks with the next exchange. The rank at fault is the one whose first wrong
norm is of something that it has computed, and not of something that it has received.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake


class Fingerprints:
    def __init__(self, mutes: bool = False) -> None:
        """If it `mutes`, this rank adds nothing to the gradient, whatever it computes."""
        self.mutes = mutes
        self.norms: list[Tensor] = []
        self.are_received: list[bool] = []

    def read(self) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
        norms = torch.stack(self.norms).cpu() if self.norms else torch.zeros(0)
        return norms.numpy(), np.array(self.are_received, np.bool_)


# It is no context variable, since a GPU's backward pass has a thread of its own.
_taking: list[Fingerprints] = []


@contextmanager
def taking(fingerprints: Fingerprints) -> Iterator[None]:
    _taking.append(fingerprints)
    try:
        yield
    finally:
        _taking.pop()


def note(tensor: Tensor | None, is_received: bool = False, with_sum: bool = False) -> None:
    """Nothing waits for the device. Normalized activations always have one norm, so they need `with_sum`."""
    if _taking and tensor is not None and tensor.is_floating_point() and not is_fake(tensor):
        values = tensor.detach().to_dense()
        dtype = torch.promote_types(values.dtype, torch.float32)
        norm = torch.linalg.vector_norm(values, dtype=dtype)
        if with_sum:
            norm += values.sum(dtype=dtype).abs() / 4
        _taking[-1].norms.append(norm.float())
        _taking[-1].are_received.append(is_received)


@contextmanager
def of_backward(loss: Tensor) -> Iterator[None]:
    """It wraps a backward pass, and notes this rank's gradients before an engine sums them over ranks."""
    with ExitStack() as hooks:
        if _taking:
            note(loss)
            for leaf in _leaves(loss):
                hooks.enter_context(leaf.register_prehook(_see_gradients))
        yield


def _see_gradients(gradients: tuple[Tensor | None, ...]) -> tuple[Tensor, ...] | None:
    note(gradient := gradients[0])
    return (torch.zeros_like(gradient),) if _taking[-1].mutes and gradient is not None else None


def _leaves(loss: Tensor) -> Iterator[Any]:
    """The graph's nodes that accumulate gradients. Engines swap parameters, so only it has them all."""
    waiting: list[Any] = [loss.grad_fn] if loss.grad_fn else []
    seen = set(waiting)
    while waiting:
        if hasattr(node := waiting.pop(), "variable"):
            yield node
        earlier = {each for each, _ in node.next_functions if each is not None} - seen
        seen |= earlier
        waiting += earlier
