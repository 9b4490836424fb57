"""FSDP's all-gathers in float8, for weights that the tensorwise recipe would round so anyway.

They move half the bytes, and give the same products as gathering in bf16.
"""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import DeviceMesh

from megatrain.kernels.torchao_internals import gathered_weight, tensorwise_scales

# Some models read other layers' weights themselves, and need them in bf16.
_ONLY_CALLED = tuple(f".{name}_proj" for name in ("q", "k", "v", "o", "qkv", "gate", "up", "gate_up", "down"))
_LARGEST = torch.finfo(torch.float8_e4m3fn).max


def gather_in_float8(root: nn.Module, shards: DeviceMesh) -> None:
    """Give the sharded weights FSDP's two extension methods. They stay plain tensors for all other uses."""
    layers: list[Any] = [
        layer
        for name, layer in root.named_modules()
        if getattr(layer, "recipe", None) == "tensorwise"
        and name.replace(".base_layer", "").endswith(_ONLY_CALLED)
    ]
    # FSDP pads the shards of the others into new tensors.
    weights = [layer.weight._local_tensor for layer in layers if len(layer.weight) % shards.size() == 0]
    scales: list[Tensor] = []

    @torch.no_grad()
    def find_scales(*_: Any) -> None:
        """One all-reduce for each forward pass, so no change to the weights can leave a scale stale."""
        largest = torch.stack([each.bfloat16() for each in torch._foreach_norm(weights, torch.inf)]).float()
        dist.all_reduce(largest, dist.ReduceOp.MAX, shards.get_group())
        scales[:] = tensorwise_scales(largest).unbind()

    def before(index: int, mesh: DeviceMesh) -> tuple[tuple[Tensor], Tensor]:
        scaled = (weights[index].bfloat16().float() * scales[index]).clamp_(-_LARGEST, _LARGEST)
        return (scaled.to(torch.float8_e4m3fn).view(torch.uint8),), scales[index]

    def after(gathered: tuple[Tensor], scale: Tensor, dtype: torch.dtype, *, out: Any = None) -> Any:
        return gathered_weight(gathered[0].view(torch.float8_e4m3fn), scale, dtype, out), gathered

    for index, local in enumerate(weights):
        vars(local).update(fsdp_pre_all_gather=partial(before, index), fsdp_post_all_gather=after)
    if weights:
        root.register_forward_pre_hook(find_scales, prepend=True)
