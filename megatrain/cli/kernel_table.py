"""`megatrain doctor --kernels`: each candidate's error and time on this device, at typical shapes."""

from collections.abc import Callable, Iterator

import torch

from megatrain.distributed.mesh import Mesh
from megatrain.engines.precision import has_bf16
from megatrain.kernels.attention_choice import Layer, Workload, attention_operation
from megatrain.kernels.choice import Findings, device_name, fastest
from megatrain.kernels.trials import Operation


def _attention(device: torch.device, dtype: torch.dtype) -> Operation:
    work = Workload([Layer(32, 8, 128)], 4096) if device.type == "cuda" else Workload([Layer(9, 3, 64)], 1024)
    return attention_operation(work, device, dtype, compiled=False)


TYPICAL_OPERATIONS: list[Callable[[torch.device, torch.dtype], Operation]] = [_attention]


def kernel_table(mesh: Mesh) -> Iterator[str]:
    """Collective. Its lines, measured afresh. A star marks the kernel that `kernels: auto` would take."""
    device = mesh.device
    dtype = torch.bfloat16 if all(mesh.world.gather(has_bf16(device))) else torch.float32
    yield f"Kernels on {device_name(device)}. The error is against plain fp32, and * marks the choice."
    for operation in (make(device, dtype) for make in TYPICAL_OPERATIONS):
        findings = Findings(operation, device, mesh.world, cached=False)
        verdicts = {name: findings.verdict(name) for name in operation.candidates}
        agreeing = [name for name, verdict in verdicts.items() if not verdict.problem]
        times = findings.times(agreeing) if agreeing else {}
        yield f"\n{operation.name}: {operation.shapes}\n  {'kernel':<14}{'error':>9}{'ms':>10}"
        for name, verdict in verdicts.items():
            error = "-" if verdict.error is None else f"{verdict.error:.1e}"
            took = f"{1e3 * times[name]:.2f}" if name in times else "-"
            command = getattr(operation.candidates[name], "install", None)
            note = (verdict.problem or "") + (f"; run {command}" if command else "")
            mark = "*" if times and name == fastest(times) else " "
            yield f"{mark} {name:<14}{error:>9}{took:>10}  {note}".rstrip()
