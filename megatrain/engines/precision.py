"""Which number formats a run computes in and keeps its weights in."""

from dataclasses import dataclass

import torch

from megatrain.errors import UserError


@dataclass(frozen=True)
class Precision:
    name: str
    working: torch.dtype
    """The type of the weights that forward and backward use, and of frozen weights."""
    master: torch.dtype
    """The type of the weights that the optimizer updates, their gradients and its state."""

    @property
    def scales_loss(self) -> bool:
        return self.working == torch.float16


PRECISIONS = {
    "fp32": Precision("fp32", torch.float32, torch.float32),
    "amp_bf16": Precision("amp_bf16", torch.bfloat16, torch.float32),
    "amp_fp16": Precision("amp_fp16", torch.float16, torch.float32),
    "pure_bf16": Precision("pure_bf16", torch.bfloat16, torch.bfloat16),
}


def resolve_precision(name: str, device: torch.device, all_have_bf16: bool) -> Precision:
    if name == "auto":
        return PRECISIONS["amp_bf16" if all_have_bf16 else "fp32"]
    if PRECISIONS[name].working == torch.bfloat16 and device.type == "cuda" and not all_have_bf16:
        raise UserError(
            f"precision: {name} needs a GPU with bf16 (Ampere or later); use amp_fp16 on this one"
        )
    return PRECISIONS[name]


def has_bf16(device: torch.device) -> bool:
    """Whether the hardware has it. Emulated bf16 products are slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def allow_tf32(allowed: bool, device: torch.device) -> None:
    if device.type == "cuda":
        torch.set_float32_matmul_precision("high" if allowed else "highest")
        torch.backends.cudnn.allow_tf32 = allowed
