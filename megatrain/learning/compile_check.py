"""The start-up check that compiled blocks give the outputs and gradients of uncompiled ones.

A launch's first micro-batch runs twice more, and both gradients are discarded. In one pass, one block of each
kind runs uncompiled. So the check compiles nothing that training wouldn't, and takes little more memory.
"""

import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from megatrain.building.setup import Setup
from megatrain.engines.engine import Engine
from megatrain.engines.loading import weight_shards
from megatrain.errors import UserError, listed
from megatrain.models.blocks import uncompiled

_SAMPLE = 4096
# The faults to be found lose or miscount a whole term. Rounding to 16 bits explains about 0.01, but far more
# in a trained block whose attention scores are large.
_TOLERANCES = {"fp32": 0.01, "16 bits": 0.4}
_NORM_FACTOR = 1.7

Samples = dict[str, Tensor]
Prepare = Callable[[], Callable[[], Tensor]]
"""Collates the micro-batch, and returns what computes its loss."""


def check_compiled_blocks(
    engine: Engine, blocks: Sequence[nn.Module], prepare: Prepare, setup: Setup
) -> None:
    """Collective. It refuses a run that would train wrongly."""
    config, on_gpu = setup.config, setup.mesh.device.type == "cuda"
    is_exact = setup.precision.working == torch.float32 and not (on_gpu and config.tf32)
    names = {module: name for name, module in engine.module.named_modules()}
    checked = {names[block]: block for block in _one_of_each_kind(blocks)}
    with _without_zeros(engine, checked) if config.optim.base_width else nullcontext():
        compiled, _ = _observe(engine, checked, prepare, "default")
        plain, draws = _observe(engine, checked, prepare, "force_eager")
    # Compiled code draws other dropout masks, and its rounding may send a token to another expert.
    is_noisy = draws or config.model.float8 or (not is_exact and any("expert" in name for name in plain))
    wrong = _differing(compiled, plain, None if is_noisy else _TOLERANCES["fp32" if is_exact else "16 bits"])
    with engine.mesh.world.together():
        if wrong:
            raise UserError(
                f"compile: with PyTorch {torch.__version__}, compiling this model changes "
                f"{listed(wrong, 4)}, so it would train wrongly. Set compile: false, or try another version"
            )


def _one_of_each_kind(blocks: Sequence[nn.Module]) -> list[nn.Module]:
    """The middle ones, since a trained model's first block can be very sensitive to rounding."""
    kinds = defaultdict[str, list[nn.Module]](list)
    for block in blocks:
        windows = [getattr(module, "sliding_window", None) for module in block.modules()]
        kinds[repr([block, windows])].append(block)
    return [alike[(len(alike) - 1) // 2] for alike in kinds.values()]


@contextmanager
def _without_zeros(engine: Engine, blocks: Iterable[str]) -> Iterator[None]:
    """µP starts each branch's end at zero, which would hide the gradient of everything before it."""
    generator, prefixes, saved = torch.Generator().manual_seed(0), tuple(f"{name}." for name in blocks), []
    for name, shard in weight_shards(engine).items():
        for values in (box.values for box in shard.boxes if name.startswith(prefixes)):
            # Some norms store their gain less 1.
            if name in engine.shards and any((values == zero).all() for zero in (0, -1)):
                saved.append((values, values.clone()))
                size = max(shard.shape) ** -0.5 if len(shard.shape) > 1 else 0.5
                values.add_(torch.randn(values.shape, generator=generator).to(values), alpha=size)
    engine.refresh()
    yield
    for values, before in saved:
        values.copy_(before)
    engine.refresh()


def _differing(compiled: Samples, plain: Samples, tolerance: float | None) -> list[str]:
    """Without a tolerance, only the norms are compared."""
    sizes = [size for each in plain.values() if 0 < (size := _size(each)) < torch.inf]
    # A gradient that is zero in theory, as a key's bias has, is nothing but rounding.
    floor = statistics.median(sizes) / 4 if sizes else 0.0

    def agrees(name: str, expected: Tensor) -> bool:
        actual = compiled.get(name, torch.zeros_like(expected))
        if actual.shape != expected.shape:
            return tolerance is None
        slack = floor if name.startswith("the gradient") else 0.0
        if tolerance is not None:
            return _size(actual - expected) <= tolerance * (_size(expected) + slack)
        smaller, larger = sorted([_size(actual), _size(expected)])
        return bool(actual.isfinite().all()) and larger <= _NORM_FACTOR * smaller + slack

    return [name for name, each in plain.items() if each.isfinite().all() and not agrees(name, each)]


def _size(values: Tensor) -> float:
    return float(values.square().mean().sqrt())


def _observe(
    engine: Engine, blocks: dict[str, nn.Module], prepare: Prepare, stance: str
) -> tuple[Samples, bool]:
    """Runs a pass that leaves no trace. Returns its samples, and whether it drew random numbers."""
    device, scale, samples = engine.mesh.device, engine.loss_scale(), defaultdict[str, list[Tensor]](list)
    buffers = [(each, each.clone()) for each in engine.module.buffers()]
    gpus = [device] if device.type == "cuda" else []

    def random_state() -> Tensor:
        return torch.cat([torch.get_rng_state(), *map(torch.cuda.get_rng_state, gpus)])

    with torch.random.fork_rng(gpus), ExitStack() as hooks:
        compute, before = prepare(), random_state()
        for name, block in blocks.items():
            _Watch(name, block, stance, samples, hooks)
        engine.accumulate(compute, last=True)
        draws = not torch.equal(before, random_state())
    engine.reduce(torch.zeros(1, dtype=torch.float64, device=device))
    # A kernel may add a weight's gradient to its master's, past autograd and its hooks.
    masters = defaultdict[str, list[Tensor]](list)
    for name, shard in engine.shards.items():
        if name.startswith(tuple(f"{block}." for block in blocks)):
            _sample(masters, _label(name), shard.holder.grad)
    engine.discard()
    if scale:
        engine.set_loss_scale(scale)
    for buffer, saved in buffers:
        buffer.data.copy_(saved)
    return {name: torch.cat(parts).cpu() for name, parts in (samples | masters).items()}, draws


class _Watch:
    """Samples what one block computes. Its hooks run inside the engine's, where the weights are whole."""

    def __init__(
        self, name: str, block: nn.Module, stance: str, samples: dict[str, list[Tensor]], hooks: ExitStack
    ) -> None:
        self._name, self._stance, self._hooks, self._sample = name, stance, hooks, partial(_sample, samples)
        self._inside, self._watched = hooks.enter_context(ExitStack()), set[Tensor]()
        hooks.enter_context(block.register_forward_pre_hook(self._enter))
        hooks.enter_context(block.register_forward_hook(self._leave, prepend=True))

    def _enter(self, block: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        if self._stance != "default":
            self._inside.enter_context(torch.compiler.set_stance(self._stance))
            self._inside.enter_context(uncompiled())  # So that its recomputation isn't compiled either.
        for name, parameter in block.named_parameters():
            if parameter.requires_grad and parameter not in self._watched:
                self._watched.add(parameter)
                sample = partial(self._sample, _label(f"{self._name}.{name}"))
                self._hooks.enter_context(parameter.register_hook(sample))
        if not (args and torch.is_tensor(args[0]) and args[0].requires_grad):
            return args
        hidden = args[0].clone()
        hidden.register_hook(partial(self._sample, f"the gradient that leaves {self._name}"))
        return hidden, *args[1:]

    def _leave(self, block: nn.Module, args: Any, output: Any) -> None:
        self._inside.close()
        for each in tree_leaves(output):
            if torch.is_tensor(each) and each.requires_grad:
                self._sample(f"the output of {self._name}", each)
                each.register_hook(_made_up_gradient)


def _label(parameter: str) -> str:
    """Experts that are modules of their own share one, since each gets few tokens."""
    return "the gradient of " + re.sub(r"(?<=experts\.)\d+", "*", parameter)


def _sample(samples: dict[str, list[Tensor]], label: str, values: Tensor | None) -> None:
    if values is not None and values.numel():
        flat = values.detach().to_dense().flatten()
        samples[label].append(flat[:: len(flat) // _SAMPLE | 1].to(torch.float32, copy=True))


def _made_up_gradient(real: Tensor) -> Tensor:
    """The loss's own may be zero or mere rounding, as it is while a policy still equals its reference."""
    generator = torch.Generator(real.device).manual_seed(0)
    return torch.empty_like(real).normal_(std=2**-6, generator=generator)
