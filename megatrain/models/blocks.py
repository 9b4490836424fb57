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
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from megatrain.kernels.linear import Linears
from megatrain.models.extending import replacing

_MATMULS = [
    torch.ops.aten.mm.default,
    torch.ops.aten.addmm.default,
    torch.ops.aten._scaled_mm.default,
    torch.ops.megatrain.project.default,
]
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
) -> None:
    """It replaces `forward`: a wrapper would rename the weights, and `compile()` would trace the engine."""
    forward: Callable[..., Any] = block.forward
    if checkpointing != "none":
        forward = _recomputed(forward, keep_matmuls=checkpointing == "selective")
    if compiled:
        plain = forward
        forward = torch.compile(forward, backend=Backend(linears or Linears()))
        # The `kernels` package sets and restores a global in attention, which would split the graph.
        forward = torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)(forward)
        forward = _for_any_length(forward) if shapes_vary else forward
        forward = partial(_compiled_or_plain, forward, plain)
    block.forward = forward


def _compiled_or_plain(
    compiled: Callable[..., Any], plain: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    return (compiled if _BLOCKS.run_compiled else plain)(*args, **kwargs)


@dataclass(frozen=True)
class Backend:
    """Inductor, with the chosen kernels in the linear layers. Equal backends share their graphs."""

    linears: Linears

    def __call__(self, traced: fx.GraphModule, inputs: list[Any]) -> Any:
        self.linears.rewrite(traced)
        # Recompute norms and gated activations in backward: a third less memory, for almost no time.
        with torch._functorch.config.patch(ban_recompute_materialized_backward=False):
            return torch._inductor.compile(traced, inputs)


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
