"""`megatrain doctor --kernels`: each candidate's error and time on this device, at typical shapes."""

from collections.abc import Iterator

import torch

from megatrain.distributed.mesh import Mesh
from megatrain.engines.precision import has_bf16
from megatrain.inference.cache_choice import decoding_operation
from megatrain.kernels.adamw import update_operation
from megatrain.kernels.attention_choice import Layer, Workload, attention_operation
from megatrain.kernels.choice import Findings, device_name, fastest
from megatrain.kernels.linear import Projections
from megatrain.kernels.trials import Operation
from megatrain.models import float8

# A layer and its tokens: those of a model of 8B parameters on a GPU, and of 135M on a CPU.
_TYPICAL = {"cuda": (Layer(32, 8, 128), 4096), "cpu": (Layer(9, 3, 64), 1024)}


def _typical_operations(device: torch.device, dtype: torch.dtype) -> Iterator[Operation]:
    layer, tokens = _TYPICAL[device.type]
    width, key_width = layer.heads * layer.head_size, layer.key_heads * layer.head_size
    yield attention_operation(Workload([layer], tokens), device, dtype, compiled=False)
    projections = Projections(tokens, width, (width, key_width, key_width), dtype, device)
    yield from (projections.matmul(), projections.fusion(), projections.weight_gradient())
    yield update_operation(device, dtype, 2**30, "is for mixed precision" if dtype == torch.float32 else None)
    yield decoding_operation(device, dtype)
    yield float8.linear_operation(device, torch.bfloat16, (4 * width, width))


def kernel_table(mesh: Mesh) -> Iterator[str]:
    """Collective. Its lines, measured afresh. A star marks the kernel that `kernels: auto` would take."""
    device = mesh.device
    dtype = torch.bfloat16 if all(mesh.world.gather(has_bf16(device))) else torch.float32
    yield f"Kernels on {device_name(device)}. The error is against plain fp32, and * marks the choice."
    for operation in _typical_operations(device, dtype):
        findings = Findings(operation, device, mesh.world, cached=False)
        verdicts = {name: findings.verdict(name) for name in operation.candidates}
        agreeing = [name for name, verdict in verdicts.items() if not verdict.problem]
        times = findings.times(agreeing) if agreeing else {}
        choice = agreeing and (agreeing[0] if operation.is_small else fastest(times))
        yield f"\n{operation.name}: {operation.shapes}\n  {'kernel':<14}{'error':>9}{'ms':>10}"
        for name, verdict in verdicts.items():
            error = "-" if verdict.error is None else f"{verdict.error:.1e}"
            took = f"{1e3 * times[name]:.2f}" if name in times else "-"
            command = getattr(operation.candidates[name], "install", None)
            note = (verdict.problem or "") + (f"; run {command}" if command else "")
            yield f"{'*' if name == choice else ' '} {name:<14}{error:>9}{took:>10}  {note}".rstrip()
