"""What one process with fake tensors can't run or know, and what a traced step has in its place."""

import math
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from megatrain.distributed.agreement import Ranks
from megatrain.optim import muon
from megatrain.optim.whole_matrices import WholeMatrices
from megatrain.parallel import experts

_SCAN = "torch_chunk_gated_delta_rule"


@contextmanager
def standing_in(model: nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(patch.object(muon, "WholeMatrices", _with_imagined_shards))
        stack.enter_context(
            patch.object(experts, "_tokens_by_rank", partial(_waiting, experts._tokens_by_rank))
        )
        for source in {sys.modules[type(each).__module__] for each in model.modules()}:
            if hasattr(source, _SCAN):
                stack.enter_context(patch.object(source, _SCAN, _scan))
        yield


def _waiting(even_loads: Any, counts: Tensor, *args: Any) -> Any:
    counts.tolist()  # The host waits for them, as it does for real ones.
    return even_loads(counts, *args)


def _scan(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **_: Any
) -> tuple[Tensor, None]:
    """A few passes over the inputs, which is less than a fused kernel takes. Plain PyTorch takes far more."""
    return value * ((query * key).sum(-1) * g * beta).to(value.dtype)[..., None], None


def _with_imagined_shards(layouts: Any, sides: Any, world: Ranks, device: torch.device) -> WholeMatrices:
    """Muon asks which rank holds what. Here some distant ranks hold all, which takes about as many bytes."""
    held = sum(box.values.numel() for shard in layouts.values() for box in shard.boxes)
    replicas = round(world.size * held / sum(math.prod(shard.shape) for shard in layouts.values()))

    def gather(own: Any) -> list[Any]:
        places: list[Any] = [own if rank == world.rank else {} for rank in range(world.size)]
        for number in range(min(max(1, replicas), world.size - 1)):
            places[(world.rank + world.size // 2 + number) % world.size] |= {
                name: [number > 0, [[(0,) * len(shard.shape), shard.shape]]]
                for name, shard in layouts.items()
            }
        return places

    members = {name: getattr(world, name) for name in ("rank", "size", "all_reduce", "exchange")}
    imagined: Any = SimpleNamespace(gather=gather, **members)
    return WholeMatrices(layouts, sides, imagined, device)
