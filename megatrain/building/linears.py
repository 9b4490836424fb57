"""Choosing the kernels that only compiled code runs: those of the linear layers, and the optimizer's."""

import math

from torch import nn

from megatrain.building.setup import Setup
from megatrain.kernels.adamw import update_operation
from megatrain.kernels.linear import Linears, Projections
from megatrain.kernels.trials import Operation
from megatrain.models.spec import ModelSpec, gradient_hooks
from megatrain.optim.optimizers import is_plain_adamw

# The most multiplications in a timed product, which keeps the choice to a few seconds.
_LARGEST_TIMED = {"cpu": 2**31, "cuda": 2**39}
_UNCOMPILED = "needs compile: true"


def choose_linears(spec: ModelSpec, setup: Setup, trains: bool) -> Linears:
    """Collective. Candidates are timed on a block's largest layer, and on its first few of one width."""
    layers = [each for block in spec.blocks[:1] for each in block.modules() if isinstance(each, nn.Linear)]
    sizes = [(each.in_features, each.out_features) for each in layers] or [(1, 1)]
    width, outputs = max(sizes, key=math.prod)
    largest = _example(setup, width, (outputs,))
    first = _example(setup, sizes[0][0], tuple(out for size, out in sizes if size == sizes[0][0])[:3])
    obstacle = None if spec.compiled else _UNCOMPILED
    matmul = _chosen(largest.matmul(obstacle), setup, spec.compiled)
    fused = _chosen(first.fusion(matmul, obstacle), setup, spec.compiled) == "fused"
    if not setup.engine_settings.is_single_device:
        obstacle = "is for one device under engine: fsdp; a sharding engine sums gradients itself"
    elif any(map(gradient_hooks, spec.module.parameters())):
        obstacle = "would pass over the hook on a parameter's gradient"
    summing = largest.weight_gradient(setup.precision.master, matmul, obstacle)
    return Linears(matmul, fused, trains and _chosen(summing, setup, spec.compiled) == "in_matmul")


def updates_in_one_pass(spec: ModelSpec, setup: Setup) -> bool:
    """Collective. Whether the optimizer's own pass over the weights also writes their 16-bit copy."""
    precision, settings, obstacle = setup.precision, setup.engine_settings, None
    if not spec.compiled:
        obstacle = _UNCOMPILED
    elif precision.working == precision.master or not is_plain_adamw(setup.config.optim):
        obstacle = "is for AdamW without options, in mixed precision"
    elif not settings.updates_working_weights:
        obstacle = "is for one device, or ZeRO-3 without offload"
    size = sum(each.numel() for each in spec.module.parameters() if each.requires_grad)
    operation = update_operation(setup.mesh.device, precision.working, size, obstacle)
    return _chosen(operation, setup, spec.compiled) == "one_pass"


def _example(setup: Setup, width: int, outputs: tuple[int, ...]) -> Projections:
    config, device = setup.config, setup.mesh.device
    most = max(256, _LARGEST_TIMED[device.type] // (width * sum(outputs)))
    tokens = min(most, config.train.batch_size * config.data.seq_len)
    return Projections(2 ** int(math.log2(tokens)), width, outputs, setup.precision.working, device)


def _chosen(operation: Operation, setup: Setup, compiled: bool) -> str:
    """An uncompiled run has nothing to choose, but it must refuse a kernel that was asked for by name."""
    is_named = isinstance(setup.config.kernels, dict) and operation.name in setup.config.kernels
    return setup.kernels.choose(operation) if setup.has_values and (compiled or is_named) else operation.plain
