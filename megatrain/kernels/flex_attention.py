"""FlexAttention on a micro-batch's segments. It serves soft caps where FlashAttention 3 and 4 don't run."""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask, flex_attention

from megatrain.kernels.packing import Packed, to_device

# On first use, since it loads the compiler. Not `dynamic=True`: that would make the soft cap a symbol, which
# FlexAttention's kernels can't take.
_compiled = cache(torch.compile)


def block_mask(packed: Packed, window: int) -> BlockMask:
    length, device = len(packed.input_ids_T), packed.input_ids_T.device
    return _compiled(create_block_mask)(visibility(packed, window), None, None, length, length, device)


def visibility(packed: Packed, window: int) -> Any:
    """FlexAttention's mask function for the segments."""
    device, positions = packed.input_ids_T.device, packed.position_ids_T
    table = np.array(packed.segments)
    by_token = np.repeat(table, table[:, 1] - table[:, 0], axis=0)
    start, prefix_start, prefix_end = (to_device(by_token[:, column], device) for column in (0, 2, 3))
    # As a tensor, so that layers with and without a window share one compiled kernel.
    out_of_reach = positions - (window or len(positions))

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        seen = ((key >= start[query]) & (key <= query)) | (
            (key >= prefix_start[query]) & (key < prefix_end[query])
        )
        return seen & (positions[key] > out_of_reach[query])

    return sees


def _always_compiled(*inputs: Tensor, **options: Any) -> Any:
    """Uncompiled, it would hold every score. So it is compiled even where the blocks are told not to be."""
    with torch.compiler.set_stance("default"):
        return _compiled(flex_attention)(*inputs, **options)


def masked_attention(
    inputs_THD: tuple[Tensor, ...], mask: BlockMask, scale: float, softcap: float, sinks_H: Tensor | None
) -> Tensor:
    def cap(score: Tensor, *_: Tensor) -> Tensor:
        return softcap * torch.tanh(score / softcap) if softcap else score

    attend: Any = flex_attention if torch.compiler.is_compiling() else _always_compiled
    inputs = [each[None].transpose(1, 2) for each in inputs_THD]
    options: dict[str, Any] = {"score_mod": cap, "block_mask": mask, "scale": scale, "enable_gqa": True}
    if sinks_H is None:
        output = attend(*inputs, **options)
    else:
        output, extras = attend(*inputs, return_aux=AuxRequest(lse=True), **options)
        output = (output * (extras.lse - sinks_H[:, None]).sigmoid()[..., None]).to(output.dtype)
    return output.squeeze(0).transpose(0, 1)
