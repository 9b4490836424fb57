"""What a device can do, and how much of its memory a run has used."""

import resource
import sys

import torch

# The makers' figures for dense 16-bit products with fp32 accumulation, in TFLOPS. The first match counts.
_PEAK_TFLOPS = {
    "GB200": 2500,
    "B200": 2250,
    "H200 NVL": 835,
    "H100 NVL": 835,
    "H100 PCIE": 756,
    **dict.fromkeys(["GH200", "H200", "H100"], 989),
    "A100": 312,
    "A40": 150,
    "A10": 125,
    "L40S": 362,
    "L4": 121,
    "RTX 4090": 165,
    "V100 SXM2": 125,
    "V100 PCIE": 112,
    "T4": 65,
    "MI300X": 1307,
}


def peak_tflops_of(device_name: str) -> float | None:
    """The 16-bit peak, or None for a GPU that isn't listed, a slice of one, or a laptop's version."""
    words = f" {device_name.upper().replace('-', ' ')} "
    if " MIG " in words or " LAPTOP " in words:
        return None
    return next((peak for name, peak in _PEAK_TFLOPS.items() if f" {name} " in words), None)


def peak_tflops(device: torch.device, dtype: torch.dtype) -> float | None:
    is_listed_kind = device.type == "cuda" and dtype.itemsize == 2
    return peak_tflops_of(torch.cuda.get_device_name(device)) if is_listed_kind else None


def peak_memory_bytes(device: torch.device) -> int:
    """The process's peak of GPU tensors, or of resident memory on a CPU. It doesn't synchronize."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
