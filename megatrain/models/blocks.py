"""Activation checkpointing and compilation, block by block."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch._dynamo.config
import torch._functorch.config
import torch._inductor
from torch import fx, nn
from torch.utils._pytree import tree_leaves

from megatrain.kernels.linear import Linears
from megatrain.models.extending import replacing
from megatrain.models.recomputation import recomputed

# Inductor's own order saves memory, and would wait for each collective as soon as it has started.
_OVERLAPPING = {
    "reorder_for_compute_comm_overlap": True,
    "reorder_for_compute_comm_overlap_passes": ["raise_comms", "sink_waits"],
}
_BLOCKS = SimpleNamespace(run_compiled=True)


def uncompiled() -> AbstractContextManager[None]:
    """A context in which blocks run as written. Kernels that are compiled by themselves stay so."""
    return replacing(_BLOCKS, "run_compiled", False)


def tune_block(
    block: nn.Module,
    checkpointing: str,
    compiled: bool,
    shapes_vary: bool = False,
    linears: Linears | None = None,
    has_collectives: bool = False,
) -> None:
    """It replaces `forward`: a wrapper would rename the weights, and `compile()` would trace the engine."""
    forward: Callable[..., Any] = block.forward
    # A graph break within a checkpoint would leave the whole block uncompiled.
    breaking = [each for each in block.children() if compiled and _breaks_graphs(each)]
    if breaking and checkpointing == "selective":  # The compiler's own choice for the rest is much the same.
        for branch in breaking:
            branch.forward = torch.compiler.disable(recomputed(branch.forward, checkpointing))
        checkpointing = "none"

    def checkpointed(function: Callable[..., Any], marks: bool = False) -> Callable[..., Any]:
        return function if checkpointing == "none" else recomputed(function, checkpointing, marks)

    def compile_(function: Callable[..., Any]) -> Callable[..., Any]:
        function = torch.compile(function, backend=Backend(linears or Linears(), has_collectives))
        # The `kernels` package sets and restores a global in attention, which would split the graph.
        function = torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)(function)
        return _for_any_length(function) if shapes_vary else function

    block.forward = checkpointed(forward)
    if compiled:
        if breaking:  # A block's second run must find the graphs of its first, and not later ones that fit.
            torch._C._dynamo.eval_frame._set_lru_cache(False)  # type: ignore[attr-defined]
        fast = (
            checkpointed(compile_(forward)) if breaking else compile_(checkpointed(forward, has_collectives))
        )
        block.forward = partial(_compiled_or_plain, fast, block.forward)


def _breaks_graphs(module: nn.Module) -> bool:
    return any(getattr(inner, "breaks_graphs", False) for inner in module.modules())


def _compiled_or_plain(
    compiled: Callable[..., Any], plain: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    return (compiled if _BLOCKS.run_compiled else plain)(*args, **kwargs)


@dataclass(frozen=True)
class Backend:
    """Inductor, with the chosen kernels in the linear layers. Equal backends share their graphs."""

    linears: Linears
    has_collectives: bool = False

    def __call__(self, traced: fx.GraphModule, inputs: list[Any]) -> Any:
        self.linears.rewrite(traced)
        # Recompute norms and gated activations in backward: a third less memory, for almost no time.
        with torch._functorch.config.patch(ban_recompute_materialized_backward=False):
            options = {"options": _OVERLAPPING} if self.has_collectives else {}
            return torch._inductor.compile(traced, inputs, **options)


def _for_any_length(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Only the token count may vary. With `dynamic=True` the head size would too, and loops run 3x slower."""

    def forward(*args: Any, **kwargs: Any) -> Any:
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf) and leaf.ndim > 1]
        for tensor in tensors:
            if tensor.shape[1] == tensors[0].shape[1]:
                torch._dynamo.maybe_mark_dynamic(tensor, 1)
        return compiled(*args, **kwargs)

    return forward
