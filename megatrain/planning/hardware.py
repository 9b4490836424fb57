"""The machines that a plan is for."""

import re
from dataclasses import dataclass

from megatrain.errors import UserError

GIB = 2**30
_UNITS = {"m": 2**20, "g": GIB, "t": 2**40}
# The allocator's fragments grow with the memory; CUDA's context and NCCL's buffers don't.
_USABLE_SHARE, _CUDA_OVERHEAD = 0.9, 1.5 * GIB


@dataclass(frozen=True)
class Hardware:
    ranks: int
    memory: float
    """Bytes of each rank's device."""
    ranks_per_host: int
    device: str = "cuda"
    flops_per_s: float = 400e12
    """What a rank sustains, not its peak."""

    @property
    def usable_memory(self) -> float:
        return max(0, self.memory * _USABLE_SHARE - (_CUDA_OVERHEAD if self.device == "cuda" else 0))


def parse_memory(text: str) -> float:
    """Units are powers of two, as GPUs are sold: an 80GB card has about 80 GiB. A bare number is in GiB."""
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) *(?:([mgt])(?:i?b)?)?", text.strip().lower())
    if not match or not float(match[1]):
        raise UserError(f"--gpu_memory: {text!r} is not a size; write one such as 80GB")
    return float(match[1]) * _UNITS[match[2] or "g"]


def shown_size(size: float) -> str:
    return f"{size / GIB:,.1f} GiB" if size >= GIB else f"{size / 2**20:,.1f} MiB"
