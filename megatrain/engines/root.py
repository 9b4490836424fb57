"""The module that an engine wraps, and the gradient that every parameter gets in every backward pass."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import Module

T = TypeVar("T")
Slot = tuple[Module, str]


class Root(Module):
    """Runs the task's code as its forward pass, which is when the weights outside the blocks are whole."""

    def __init__(self, module: Module, blocks: list[Module], in_graph: bool = True) -> None:
        """`in_graph` has autograd finish every gradient, for an engine that hooks each parameter."""
        super().__init__()
        in_blocks = {inner for block in blocks for inner in block.modules()}
        self.slots = _slots([inner for inner in module.modules() if inner not in in_blocks])
        self._trained, self._anchored = _trained(self.slots), _anchored if in_graph else _backed
        for block in blocks:
            _anchor_parameters(block, self._anchored)

    def forward(self, compute: Callable[[], Tensor | None]) -> Tensor | None:
        if not torch.is_grad_enabled() or not self._trained:
            return compute()
        # Made before the loss's graph, so it runs last in backward; and on its device, so nothing waits.
        device = getattr(*self._trained[0]).device
        anchor = self._anchored(torch.zeros((), device=device, requires_grad=True), self._trained)
        loss = compute()
        assert loss is not None
        return loss + anchor


def infer_through(root: Module, compute: Callable[[], T]) -> T:
    """The result goes round the engine's hooks, which would inspect and copy it."""
    results: list[T] = []
    with torch.no_grad():
        root(lambda: results.append(compute()))
    return results[0]


class _Anchor(torch.autograd.Function):
    """Passes a tensor through, and gives each parameter a zero gradient on top of any real one.

    So an unused parameter has a gradient too, and all ranks finish the same gradients in the same order,
    whatever their batches used. The engines' reductions rely on both.
    """

    @staticmethod
    def forward(ctx: Any, carrier: Tensor, *parameters: Tensor) -> Tensor:
        ctx.kinds = [(parameter.shape, parameter.dtype, parameter.device) for parameter in parameters]
        return carrier.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        zero = cache(lambda dtype, device: torch.zeros((), dtype=dtype, device=device))
        passed = grad if ctx.needs_input_grad[0] else None
        return passed, *(zero(dtype, device).expand(shape) for shape, dtype, device in ctx.kinds)


def _anchored(carrier: Tensor, slots: list[Slot]) -> Tensor:
    # Autograd finishes gradients that are ready together in no fixed order. An alias each gives them one.
    return _Anchor.apply(carrier, *(getattr(*slot)[...] for slot in slots))


class _Backstop(torch.autograd.Function):
    """Like an anchor, but a parameter that got a gradient is spared the addition of a zero."""

    @staticmethod
    def forward(ctx: Any, carrier: Tensor, parameters: list[Tensor]) -> Tensor:
        ctx.parameters = parameters
        return carrier.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        for parameter in ctx.parameters:
            if parameter.grad is None:
                # Not `zeros_like`, which a weight that was gathered in float8 lacks.
                parameter.grad = torch.zeros(parameter.shape, dtype=parameter.dtype, device=parameter.device)
        return grad, None


def _backed(carrier: Tensor, slots: list[Slot]) -> Tensor:
    return _Backstop.apply(carrier, [module._parameters[name] for module, name in slots])


def _anchor_parameters(block: Module, anchored: Callable[[Tensor, list[Slot]], Tensor]) -> None:
    """A hook won't do, since DeepSpeed's own gathers the parameters after any that was there before."""
    forward, trained = block.forward, _trained(_slots(list(block.modules())))

    def anchored_forward(*args: Any, **kwargs: Any) -> Any:
        if trained:
            args, kwargs = _with_carrier(lambda carrier: anchored(carrier, trained), args, kwargs)
        return forward(*args, **kwargs)

    block.forward = anchored_forward


def run_backward_through(blocks: list[Module]) -> None:
    """Make each block's input need a gradient. Call this after an engine has hooked the blocks.

    Engines gather and reduce at that gradient. Whether it exists would otherwise differ between ranks, where
    only some of their batches use a trained module before the block.
    """

    def needing_gradient(carrier: Tensor) -> Tensor:
        return carrier if carrier.requires_grad else carrier.detach().requires_grad_()

    for block in blocks:
        block.register_forward_pre_hook(
            lambda _, args, kwargs: _with_carrier(needing_gradient, args, kwargs),
            prepend=True,
            with_kwargs=True,
        )


def _with_carrier(
    change: Callable[[Tensor], Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments with the first floating-point tensor changed, if gradients are being recorded."""
    for key, value in [*enumerate(args), *kwargs.items()] if torch.is_grad_enabled() else []:
        if torch.is_tensor(value) and value.is_floating_point():
            if isinstance(key, int):
                return (*args[:key], change(value), *args[key + 1 :]), kwargs
            return args, kwargs | {str(key): change(value)}
    return args, kwargs


def _slots(modules: list[Module]) -> list[Slot]:
    """Each parameter's module and name, once. FSDP swaps the parameters themselves as it gathers them."""
    found: dict[nn.Parameter, Slot] = {}
    for module in modules:
        for name, parameter in module.named_parameters(recurse=False):
            found.setdefault(parameter, (module, name))
    return list(found.values())


def _trained(slots: list[Slot]) -> list[Slot]:
    return [slot for slot in slots if getattr(*slot).requires_grad]
