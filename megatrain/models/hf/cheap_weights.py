"""Running a meta model of any size on a few tokens, for the checks at start-up."""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from megatrain.models.extending import lending
from megatrain.models.spec import evaluating


def cheap_weights(model: PreTrainedModel, device: torch.device) -> dict[str, Tensor]:
    """All matrices view one pool of random numbers, so the model takes the memory of its largest one."""
    noise = torch.randn(100_003, generator=torch.Generator().manual_seed(0)).to(device)
    width = model.get_input_embeddings().weight.shape[-1]
    # Stacked experts overlap, since a layer of them can take tens of gigabytes.
    strides = [
        (256, p.shape[2], 1) if p.ndim == 3 and p[0].numel() > 256 else p.stride() for p in model.parameters()
    ]
    largest = max(
        1 + sum((size - 1) * step for size, step in zip(parameter.shape, steps, strict=True))
        for parameter, steps in zip(model.parameters(), strides, strict=True)
    )
    pool = (noise / math.sqrt(width)).repeat(largest // len(noise) + 2)
    weights = {}
    for index, (name, parameter) in enumerate(model.named_parameters()):
        values = pool.as_strided(parameter.shape, strides[index], index * 1024 % 98_304)
        weights[name] = values if parameter.ndim > 1 else 1 + values
    return weights


@contextmanager
def running_on(model: nn.Module, weights: Mapping[str, Tensor], device: torch.device) -> Iterator[None]:
    """Lend the model weights, and run it without dropout, in exact fp32."""
    lent = {
        parameter: nn.Parameter(weights[name], parameter.requires_grad)
        for name, parameter in model.named_parameters()
    }
    with ExitStack() as stack:
        for module in model.modules():
            parameters = {name: lent[each] for name, each in module._parameters.items() if each is not None}
            buffers = {name: each.to(device) for name, each in module._buffers.items() if each is not None}
            stack.enter_context(lending(module._parameters, parameters))
            stack.enter_context(lending(module._buffers, buffers))
        stack.enter_context(evaluating(model))
        stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
        yield
