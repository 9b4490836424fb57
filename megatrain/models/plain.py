"""Any PyTorch module as a model spec, with the weights that its own constructor gave it."""

import mmap
import os
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from megatrain.distributed.seeds import seed_generators
from megatrain.errors import UserError, listed
from megatrain.models.spec import ModelSpec, attach_hooks, gradient_hooks, persistent_buffers

MOST_BYTES_IN_MEMORY = 2**30
"""A model's further parameters are built in temporary files, which the system pages out as it needs."""
LEAST_BYTES_IN_A_FILE = 2**20
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_NORMS = (nn.LayerNorm, nn.GroupNorm, nn.RMSNorm, *_BATCH_NORMS)


def construct_spec(
    construct: Callable[[], nn.Module],
    blocks_of: Callable[[Any], Sequence[nn.Module]],
    seed: int,
    dtype: torch.dtype,
) -> ModelSpec:
    """Every rank runs the whole constructor from one seed, so any way of initializing gives one result."""
    seed_generators(seed, "model")
    with register_module_parameter_registration_hook(_spilling_hook()):
        module = construct()
    _check(module)
    values = {name: p.detach() for name, p in module.named_parameters()} | persistent_buffers(module)

    def weights(names: Collection[str]) -> Iterator[tuple[str, Tensor]]:
        yield from ((name, values.pop(name)) for name in names)
        values.clear()  # They are read once, and the rest are other ranks' or a checkpoint's to give.

    _move_to_meta(module)
    _fit_norms(module, dtype)
    return ModelSpec(module, _separable(module, blocks_of(module)), weights)


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    # A cast that was cached under no_grad would cut the gradient of a later call.
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False)


def _fit_norms(module: nn.Module, dtype: torch.dtype) -> None:
    """Autocast leaves norms alone on the CPU, and with 16-bit weights they refuse anything in fp32."""
    if dtype == torch.float32:
        return

    def cast(norm: nn.Module, inputs: tuple[Tensor, ...]) -> Any:
        return tuple(each.to(dtype) for each in inputs)

    for inner in module.modules():
        if isinstance(inner, _NORMS):
            inner.register_forward_pre_hook(cast)
        if isinstance(inner, _BATCH_NORMS):  # `_check` has seen that it tracks its statistics.
            for name in ("running_mean", "running_var"):
                setattr(inner, name, getattr(inner, name).to(dtype))


def _spilling_hook() -> Callable[[nn.Module, str, nn.Parameter], None]:
    total_bytes = 0

    def spill(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        nonlocal total_bytes
        if nn.parameter.is_lazy(parameter) or not parameter.is_cpu:
            return
        total_bytes += parameter.nbytes
        if total_bytes > MOST_BYTES_IN_MEMORY and parameter.nbytes >= LEAST_BYTES_IN_A_FILE:
            with suppress(OSError):  # Without room on the disk, it stays in memory.
                parameter.data = _in_file(parameter.detach())

    return spill


def _in_file(values: Tensor) -> Tensor:
    with tempfile.TemporaryFile() as file:
        # Written and not just sized: a full disk is then an error here, and not a SIGBUS later.
        file.write(values.flatten().contiguous().view(torch.uint8).numpy().data)
        file.flush()
        mapped = mmap.mmap(file.fileno(), os.fstat(file.fileno()).st_size)
    return torch.frombuffer(mapped, dtype=values.dtype).view(values.shape)


def _check(module: object) -> None:
    if not isinstance(module, nn.Module):
        raise UserError(f"the task's model() must return a torch.nn.Module, not {type(module).__name__}")
    parameters = dict(module.named_parameters())
    if unset := [name for name, each in parameters.items() if nn.parameter.is_lazy(each) or each.is_meta]:
        raise UserError(f"the task's model() gives no values to {listed(unset)}; build it fully, on the CPU")
    if other := [name for name, each in parameters.items() if not each.is_floating_point()]:
        raise UserError(f"the engines shard only real floating-point parameters, unlike {listed(other)}")
    norms = [
        name
        for name, inner in module.named_modules()
        if isinstance(inner, _BATCH_NORMS) and (inner.training or not inner.track_running_stats)
    ]
    if norms:
        raise UserError(
            f"BatchNorm ({listed(norms)}) mixes the rows of a micro-batch, so the update would depend on the "
            "layout; use GroupNorm or LayerNorm, or fix its statistics with .eval() in model()"
        )


def _move_to_meta(module: nn.Module) -> None:
    meta = {
        parameter: nn.Parameter(torch.empty(parameter.shape, device="meta"), parameter.requires_grad)
        for parameter in module.parameters()
    }
    for parameter, replacement in meta.items():
        attach_hooks(replacement, gradient_hooks(parameter))
    for owner in module.modules():
        for name, parameter in list(owner.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(owner, name, meta[parameter])


def _separable(module: nn.Module, blocks: Sequence[nn.Module]) -> list[nn.Module]:
    """The blocks that have parameters and share none. The others are gathered with the root."""
    paths = list(module.named_modules(remove_duplicate=False))
    names: dict[nn.Parameter, list[str]] = {}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    kept, taken = [], set[nn.Parameter]()
    for block in blocks:
        prefixes = tuple(f"{path}." for path, inner in paths if inner is block and path)
        if not prefixes or isinstance(block, nn.ModuleList | nn.ModuleDict):
            raise UserError(
                f"the task's blocks() gave a {type(block).__name__}; each block must be a submodule "
                "that the model calls"
            )
        own = set(block.parameters())
        if own and not own & taken and all(name.startswith(prefixes) for each in own for name in names[each]):
            kept.append(block)
            taken |= own
    return kept
