"""Activation checkpointing and compilation, block by block."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch._dynamo.config
import torch._functorch.config
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts, noop_context_fn

_MATRIX_PRODUCTS = [
    torch.ops.aten.mm.default,
    torch.ops.aten.addmm.default,
    torch.ops.aten._scaled_mm.default,
]


def tune_block(block: nn.Module, checkpointing: str, compiled: bool, shapes_vary: bool = False) -> None:
    """Replace `forward` in place, so that names stay as they are and an engine's hooks stay outside."""
    forward: Callable[..., Any] = block.forward
    if checkpointing != "none":
        forward = _recomputed(forward, keep_products=checkpointing == "selective")
    if compiled:
        # Recompute norms and gated activations in backward: a third less memory, for almost no time.
        torch._functorch.config.ban_recompute_materialized_backward = False
        # The `kernels` package sets and restores a global in attention, which would split the graph.
        torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
        if shapes_vary:  # Else constants such as a norm's epsilon vary too, and each graph is built twice.
            torch._dynamo.config.specialize_float = True
        forward = torch.compile(forward, dynamic=shapes_vary or None)
    block.forward = forward


def _recomputed(forward: Callable[..., Any], keep_products: bool) -> Callable[..., Any]:
    contexts = (
        partial(create_selective_checkpoint_contexts, _MATRIX_PRODUCTS) if keep_products else noop_context_fn
    )

    def recomputed_forward(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        return checkpoint(forward, *args, use_reentrant=False, context_fn=contexts, **kwargs)

    return recomputed_forward
