"""The copy of a rank's shards in host memory, from which a save is written while training goes on."""

from collections.abc import Mapping

import torch

from megatrain.checkpoint.tensor_files import boxes_to_save
from megatrain.distributed.shards import Box, Shard


class HostCopy:
    """Buffers are kept between saves: faulting in or pinning fresh pages takes longer than the copy."""

    def __init__(self) -> None:
        self._buffers: dict[tuple[str, int], torch.Tensor] = {}

    def take(self, tensors: Mapping[str, Shard]) -> dict[str, Shard]:
        spare, self._buffers = self._buffers, {}
        copies, devices = {}, set()
        for key, shard in tensors.items():
            boxes = []
            for index, box in enumerate(boxes_to_save(shard)):
                buffer = self._buffers[key, index] = _buffer_for(box.values, spare.pop((key, index), None))
                boxes.append(
                    Box(box.offsets, buffer.copy_(box.values.detach(), non_blocking=box.values.is_cuda))
                )
                devices.add(box.values.device)
            copies[key] = Shard(shard.shape, tuple(boxes))
        for device in devices:
            if device.type == "cuda":
                torch.cuda.synchronize(device)
        return copies


def _buffer_for(values: torch.Tensor, spare: torch.Tensor | None) -> torch.Tensor:
    if spare is not None and (spare.shape, spare.dtype) == (values.shape, values.dtype):
        return spare
    return torch.empty(values.shape, dtype=values.dtype, device="cpu", pin_memory=values.is_cuda)
