"""FlashAttention over the paged KV cache, whose paging has its own tests on the CPU."""

import pytest
import torch

from megatrain.inference.cache_choice import Load, decoding_operation
from megatrain.kernels.trials import Trial
from megatrain.models.hf.flops import AttentionShape

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    "shape", [AttentionShape(8, 2, 128, None, 64), AttentionShape(4, 4, 256, 300, 128)], ids=str
)
@pytest.mark.parametrize("name", ["paged", "matmuls"])
def test_each_cache_agrees_with_plain_attention_across_pages(name, shape):
    device = torch.device("cuda", 0)
    operation = decoding_operation(device, torch.bfloat16, shape, Load(3, 2, 500, 40))
    if not callable(operation.candidates[name]):
        pytest.skip(operation.candidates[name].reason)
    assert Trial(operation, device).check(name).problem is None
