"""Models whose parameters have shapes but no memory, and their initial values one at a time."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from megatrain.distributed.seeds import seeded
from megatrain.distributed.shards import Placement
from megatrain.errors import UserError

M = TypeVar("M", bound=nn.Module)
Weights = Callable[[Collection[str]], Iterator[tuple[str, torch.Tensor]]]
"""Gives the whole value of each named parameter or buffer, one at a time, in any order."""


@dataclass(frozen=True)
class ModelSpec:
    """All that an engine needs to build a model straight into shards."""

    module: nn.Module
    """Parameters on the meta device, buffers real."""
    blocks: list[nn.Module]
    """Gathered, compiled and recomputed one by one. Every forward pass must run all of them, in one order."""
    weights: Weights
    shapes_vary: bool = False
    """Whether micro-batches differ in shape, so that a graph compiled for the first would be wasted."""
    shares_prompts: bool = False
    """Its micro-batches have several answers to one prompt."""
    compiled: bool = False
    forward: Any = None
    """What the task's loss is given in place of the module. None for a plain module."""
    placements: Mapping[str, Placement] = field(default_factory=dict)
    """Each parameter's place in the whole of a split model, those of other pipeline stages included."""
    stages: Any = None
    """The pipeline's stages, if there is one. `blocks` are then this rank's."""
    quantized: Collection[str] = ()
    """The frozen parameters that are to be kept in 4 bits."""
    tower_blocks: Collection[nn.Module] = ()
    """Only some micro-batches run them, so they are recomputed like blocks but not gathered like them."""
    tables: Collection[nn.Module] = ()
    """The embeddings and the output layer, if training reads one only before the blocks and one after."""

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The whole model's, before an engine shards it."""
        true_shapes = {name: placement.shape for name, placement in self.placements.items()}
        return true_shapes or {name: tuple(each.shape) for name, each in self.module.named_parameters()}


def build_on_meta(construct: Callable[[], M]) -> M:
    """Run a constructor, dropping each parameter's memory as it appears. Buffers and ties stay as built."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        if parameter.is_meta:
            return None
        meta = nn.Parameter(torch.empty_like(parameter, device="meta"), parameter.requires_grad)
        if parameter.ndim <= 1:
            meta.__dict__["constructed_value"] = parameter.detach()
        return meta

    hook: Callable[..., Any] = (
        to_meta  # PyTorch's annotation leaves out that a hook may replace the parameter.
    )
    with (
        register_module_parameter_registration_hook(hook),
        seeded(torch.device("cpu"), "buffers"),
        _WithoutValues(),
    ):
        return construct()


class _WithoutValues(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # PyTorch traces a draw into a meta tensor in Python, which would be most of a construction's time.
        if getattr(function, "__name__", "") in ("normal_", "uniform_", "kaiming_uniform_", "constant_"):
            target = args[0] if args else kwargs["tensor"]
            if target.is_meta:
                return target
        # A layer's stacked experts may not fit in memory even for a moment. No buffer is that large.
        if function in (torch.empty, torch.zeros):
            blank = function(*args, **(kwargs or {}) | {"device": "meta"})
            if blank.ndim == 3 and blank.numel() > 2**27:
                return blank
        return function(*args, **kwargs or {})


def set_storage(parameter: nn.Parameter, values: torch.Tensor) -> None:
    """Give a parameter other memory, on any device, keeping its identity, ties and gradient hooks."""
    torch.utils.swap_tensors(parameter, nn.Parameter(values, parameter.requires_grad))
    attach_hooks(parameter, gradient_hooks(parameter))  # Autograd's own list left with the old memory.


def gradient_hooks(parameter: torch.Tensor) -> dict[str, Any]:
    """What `register_hook` and `register_post_accumulate_grad_hook` have put on it."""
    kinds = "_backward_hooks", "_post_accumulate_grad_hooks"
    return {kind: hooks for kind in kinds if (hooks := getattr(parameter, kind))}


def attach_hooks(parameter: torch.Tensor, by_kind: dict[str, Any]) -> None:
    for kind, hooks in by_kind.items():
        setattr(parameter, kind, hooks)


def stored_as(parameter: torch.Tensor, dtype: torch.dtype) -> torch.dtype:
    """A quantized parameter keeps its own type in every precision."""
    return dtype if parameter.is_floating_point() else parameter.dtype


def move_buffers(module: nn.Module, device: torch.device) -> None:
    for owner in module.modules():
        for name, buffer in owner.named_buffers(recurse=False, remove_duplicate=False):
            setattr(owner, name, buffer.to(device))


def persistent_buffers(module: nn.Module) -> dict[str, torch.Tensor]:
    return {
        f"{prefix}.{name}".lstrip("."): buffer
        for prefix, owner in module.named_modules()
        for name, buffer in owner.named_buffers(recurse=False)
        if name not in owner._non_persistent_buffers_set
    }


def draw_initial_value(
    meta_model: nn.Module,
    name: str,
    seed: int,
    device: torch.device,
    initialize: Callable[[str], None],
) -> torch.Tensor:
    """A parameter's initial value, from the seed and its name alone.

    `initialize` runs the architecture's own initializer on the submodule of that name. It is called for the
    parameter's owner and then each ancestor, as in a plain build; all other parameters stay meta meanwhile.
    """
    *path, attribute = name.split(".")
    owner: Any = meta_model.get_submodule(".".join(path))
    meta = getattr(owner, attribute)
    value = nn.Parameter(torch.full(meta.shape, torch.nan, device=device), requires_grad=False)
    with torch.no_grad(), seeded(device, seed, "weights", name):
        if hasattr(meta, "constructed_value"):
            value.copy_(meta.constructed_value)
        setattr(owner, attribute, value)
        try:
            if value.ndim <= 1 and hasattr(owner, "reset_parameters"):
                owner.reset_parameters()
            for depth in range(len(path), -1, -1):
                initialize(".".join(path[:depth]))
            if value.sum().isnan() and hasattr(owner, "reset_parameters"):
                owner.reset_parameters()
        finally:
            setattr(owner, attribute, meta)
    if value.sum().isnan():
        raise UserError(
            f"the architecture's initializer leaves {name} unset; start from saved weights instead"
        )
    return value.detach()


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Afterwards each submodule has its own mode again, as a frozen part may have been in `eval` already."""
    modes = [(inner, inner.training) for inner in module.modules()]
    module.eval()
    try:
        yield
    finally:
        for inner, training in modes:
            inner.training = training
