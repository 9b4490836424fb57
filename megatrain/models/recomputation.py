"""Activation checkpointing that keeps collectives' results, and if selective, matmuls' and attention's."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from megatrain.models.extending import replacing

T = TypeVar("T")

_MATMULS = {"aten::mm", "aten::addmm", "aten::_scaled_mm", "megatrain::project"}
_ATTENTION = {f"megatrain::{kind}_attention" for kind in ("varlen", "native", "blocked")} | {"flex_attention"}
_WAIT = "_c10d_functional::wait_tensor"


@dataclass
class _Tape:
    """What `once` has given in one call of a block, and how far the block's current run has come."""

    results: list[Any] | None
    """It is None if nothing is to be kept."""
    place: int = 0


# These are no context variables, since a GPU's backward pass has a thread of its own.
_tapes: list[_Tape] = []
_ONCE = SimpleNamespace(is_running=False)


def recomputed(forward: Callable[..., Any], mode: str, marks_collectives: bool = False) -> Callable[..., Any]:
    """Where the compiler traces the result, it keeps a collective only if the checkpoint marks it."""
    selective, keeps = mode == "selective", mode != "full_with_collectives"
    # Left out unless needed: a policy slows each operator, and the compiler refuses PyTorch's own default.
    contexts = partial(create_selective_checkpoint_contexts, partial(_policy, selective))
    options: dict[str, Any] = {"context_fn": contexts} if selective or (marks_collectives and keeps) else {}

    def recomputed_forward(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        taped = partial(_taped, forward, [] if keeps else None)
        return checkpoint(taped, *args, use_reentrant=False, **options, **kwargs)

    return recomputed_forward


def once(compute: Callable[[], T]) -> T:
    """What a recomputed block's second run takes from its first. The result must not be changed in place.

    It takes no part in autograd, so call it within a `Function`, and that through `outside_graphs`.
    """
    if _ONCE.is_running:
        return compute()
    with replacing(_ONCE, "is_running", True):
        if not _tapes or (tape := _tapes[-1]).results is None:
            return compute()
        if tape.place == len(tape.results):
            tape.results.append(compute())
        tape.place += 1
        return tree_map_only(Tensor, Tensor.detach, tape.results[tape.place - 1])


def outside_graphs(function: Callable[..., T], *args: Any) -> T:
    """For a call that differs between a block's two runs, which must both have the same compiled graphs."""
    return _eagerly(function, *args) if _tapes else function(*args)


@torch.compiler.disable
def _eagerly(function: Callable[..., T], *args: Any) -> T:
    return function(*args)


def _taped(forward: Callable[..., Any], results: list[Any] | None, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return forward(*args, **kwargs)
    _tapes.append(_Tape(results))
    try:
        return forward(*args, **kwargs)
    finally:
        _tapes.pop()


def _policy(selective: bool, _: Any, operator: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    name = operator.name()
    if _ONCE.is_running or name == _WAIT:
        keeps = not _tapes
    elif name.startswith("aten::_scaled_dot_product"):  # To skip its dropout would shift every later mask.
        named = dict(zip((each.name for each in operator._schema.arguments), args, strict=False))
        keeps = selective and not (named | kwargs).get("dropout_p")
    else:
        keeps = selective and (name in _MATMULS or name in _ATTENTION)
    return CheckpointPolicy.MUST_SAVE if keeps else CheckpointPolicy.PREFER_RECOMPUTE
