"""Activation checkpointing and compilation, block by block."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch._dynamo.config
import torch._functorch.config
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from megatrain.kernels.cpu.onednn import use_in_compiled_code

_MATMULS = [
    torch.ops.aten.mm.default,
    torch.ops.aten.addmm.default,
    torch.ops.aten._scaled_mm.default,
]


def tune_block(block: nn.Module, checkpointing: str, compiled: bool, shapes_vary: bool = False) -> None:
    """Replace `forward` in place, so that names stay as they are and an engine's hooks stay outside."""
    forward: Callable[..., Any] = block.forward
    if checkpointing != "none":
        forward = _recomputed(forward, keep_matmuls=checkpointing == "selective")
    if compiled:
        # Recompute norms and gated activations in backward: a third less memory, for almost no time.
        torch._functorch.config.ban_recompute_materialized_backward = False
        # The `kernels` package sets and restores a global in attention, which would split the graph.
        torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
        if not torch.cuda.is_initialized():
            use_in_compiled_code()
        forward = _for_any_length(torch.compile(forward)) if shapes_vary else torch.compile(forward)
    block.forward = forward


def _for_any_length(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Only the token count may vary. With `dynamic=True` the head size would too, and loops run 3x slower."""

    def forward(*args: Any, **kwargs: Any) -> Any:
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf) and leaf.ndim > 1]
        for tensor in tensors:
            if tensor.shape[1] == tensors[0].shape[1]:
                torch._dynamo.maybe_mark_dynamic(tensor, 1)
        return compiled(*args, **kwargs)

    return forward


def _recomputed(forward: Callable[..., Any], keep_matmuls: bool) -> Callable[..., Any]:
    # Left out unless needed: the compiler refuses PyTorch's own default when it is passed.
    contexts = partial(create_selective_checkpoint_contexts, _MATMULS)
    options: dict[str, Any] = {"context_fn": contexts} if keep_matmuls else {}

    def recomputed_forward(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        return checkpoint(forward, *args, use_reentrant=False, **options, **kwargs)

    return recomputed_forward
