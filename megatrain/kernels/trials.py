"""An operation's candidate kernels, and how each is checked against plain fp32 and timed."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

Kernel = Callable[..., Any]

# Twice the spacing of each type's numbers near 1; for fp32, what sums in another order may add up to.
_TOLERANCES = {torch.bfloat16: 2**-6, torch.float16: 2**-9, torch.float32: 2**-15}
_ROUNDS = 5
_SHORTEST_ROUND_S = 0.01


@dataclass(frozen=True)
class Unavailable:
    """Stands in for a kernel that can't run here."""

    reason: str
    install: str | None = None
    """The command that would make it available on this device, if there is one."""


@dataclass(frozen=True)
class Operation:
    """A computation that several kernels can do. All take the same arguments, and return tensors."""

    name: str
    """Its key under `kernels`."""
    candidates: Mapping[str, Kernel | Unavailable]
    """They come in order of preference, which decides near ties."""
    reference: Kernel
    """Plain PyTorch. It gets the example's floating-point tensors in fp32."""
    example: Callable[[], Sequence[Any]]
    """Makes arguments of the run's shapes, on its device. Gradients are checked for those that need one."""
    shapes: str
    """Everything but the device that the choice depends on, in a few words."""
    dtype: torch.dtype
    is_small: bool = False
    """The work is too little to time reliably, so the first candidate that agrees is taken."""
    compiled: bool = False
    """The kernel will run inside compiled code, so it is checked and timed there."""
    tolerance: float | None = None
    """The largest error of a result, relative to its norm; by default, what rounding to `dtype` explains."""
    plain: str = "plain"
    """The candidate that `kernels: plain` means."""
    libraries: Sequence[str] = ()
    """The packages that candidates come from. The choice is made anew when one's version changes."""


@dataclass(frozen=True)
class Verdict:
    problem: str | None = None
    """Why the candidate can't be used, as a phrase that follows its name."""
    error: float | None = None
    """The relative error against plain fp32, if the candidate ran."""


class Trial:
    """Runs an operation's candidates on one example. The run's random generators are left as they were."""

    def __init__(self, operation: Operation, device: torch.device) -> None:
        self._operation, self._device = operation, device
        self._example: Sequence[Any] = ()
        self._expected: list[Tensor] = []
        self._kernels: dict[str, Kernel] = {}

    def check(self, name: str) -> Verdict:
        operation, candidate = self._operation, self._operation.candidates[name]
        if isinstance(candidate, Unavailable):
            return Verdict(candidate.reason)
        with _isolated(self._device):
            self._expected = self._expected or self._results(operation.reference, in_fp32=True)
            try:
                # A compiled run also calls it uncompiled, as when it samples.
                forms = dict.fromkeys([candidate, self._kernel(name)])
                pairs = [
                    pair for form in forms for pair in zip(self._results(form), self._expected, strict=True)
                ]
                # A maximum of tensors, since Python's own would pass over a NaN.
                error = float(torch.stack([relative_error(*pair) for pair in pairs]).max())
            except Exception as failure:  # A library may fail in any way on a device that it doesn't know.
                return Verdict(
                    f"raises {type(failure).__name__}: {next(iter(str(failure).splitlines()), '')}"
                )
        # TensorFloat-32 rounds as fp16 does.
        rounding = torch.float16 if operation.dtype == torch.float32 and self._device.type == "cuda" else None
        agrees = error <= (operation.tolerance or _TOLERANCES[rounding or operation.dtype])
        return Verdict(None if agrees else f"differs from plain fp32 by {error:.1e}", error)

    def time(self, names: Sequence[str]) -> dict[str, float]:
        """Each one's best seconds for forward and backward. They take turns, so that noise hits all alike."""
        with _isolated(self._device):
            arguments = self._arguments()
            kernels = {name: self._kernel(name) for name in names}
            for name in names:  # What a candidate sets up on its first call stays out of the compiled graph.
                gradients = _gradients_for(_outputs(self._candidate(name), arguments))

            def seconds(name: str, calls: int) -> float:
                began = self._now()
                for _ in range(calls):
                    _backward(_outputs(kernels[name], arguments), arguments, gradients)
                return (self._now() - began) / calls

            calls = {name: 1 + int(_SHORTEST_ROUND_S / min(seconds(name, 1) for _ in "12")) for name in names}
            rounds = [{name: seconds(name, calls[name]) for name in names} for _ in range(_ROUNDS)]
        return {name: min(each[name] for each in rounds) for name in names}

    def _candidate(self, name: str) -> Kernel:
        candidate = self._operation.candidates[name]
        assert not isinstance(candidate, Unavailable)
        return candidate

    def _kernel(self, name: str) -> Kernel:
        if name not in self._kernels:
            kernel = self._candidate(name)
            self._kernels[name] = _compiled(kernel) if self._operation.compiled else kernel
        return self._kernels[name]

    def _arguments(self, in_fp32: bool = False) -> Sequence[Any]:
        """Copies of the example, since a kernel may write into its arguments."""

        def copy(tensor: Tensor) -> Tensor:
            dtype = torch.float32 if in_fp32 and tensor.is_floating_point() else tensor.dtype
            return tensor.detach().to(dtype, copy=True).requires_grad_(tensor.requires_grad)

        self._example = self._example or self._operation.example()
        return tree_map_only(Tensor, copy, self._example)

    def _results(self, kernel: Kernel, in_fp32: bool = False) -> list[Tensor]:
        arguments = self._arguments(in_fp32)
        outputs = _outputs(kernel, arguments)
        gradients = _backward(outputs, arguments, _gradients_for(outputs))
        return [each.detach() for each in (*outputs, *gradients)]

    def _now(self) -> float:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return time.perf_counter()


def relative_error(actual: Tensor, expected: Tensor) -> Tensor:
    if actual.shape != expected.shape:
        raise ValueError(f"a result of shape {tuple(actual.shape)}, not {tuple(expected.shape)}")
    return (actual.float() - expected).norm() / expected.float().norm().clamp(min=1e-30)


def _compiled(kernel: Kernel) -> Kernel:
    def run(*arguments: Any) -> Any:
        return kernel(*arguments)

    # The compiler keeps only a few graphs for one code object, and would then run the rest uncompiled.
    run.__code__ = run.__code__.replace()
    return torch.compile(run, dynamic=False)


def _outputs(kernel: Kernel, arguments: Sequence[Any]) -> list[Tensor]:
    return [each for each in tree_leaves(kernel(*arguments)) if isinstance(each, Tensor)]


def _gradients_for(outputs: list[Tensor]) -> list[Tensor]:
    """Random, the same on each call, and exact in every type."""
    generator = torch.Generator(outputs[0].device).manual_seed(0)
    return [
        torch.randint(-32, 33, each.shape, generator=generator, device=each.device).to(each.dtype) / 32
        for each in outputs
    ]


def _backward(outputs: list[Tensor], arguments: Sequence[Any], gradients: list[Tensor]) -> Sequence[Tensor]:
    leaves = [each for each in tree_leaves(arguments) if isinstance(each, Tensor) and each.requires_grad]
    if not leaves:
        return []
    pairs = [pair for pair in zip(outputs, gradients, strict=True) if pair[0].requires_grad]
    return torch.autograd.grad([a for a, _ in pairs], leaves, [b for _, b in pairs], materialize_grads=True)


@contextmanager
def _isolated(device: torch.device) -> Iterator[None]:
    gpus = [device] if device.type == "cuda" else []
    # An engine's hooks on saved tensors may be active, and are not meant for these graphs.
    own_hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)
    with torch.random.fork_rng(gpus), torch.enable_grad(), own_hooks:
        torch.default_generator.manual_seed(0)
        if gpus:
            torch.cuda.manual_seed(0)
        yield
