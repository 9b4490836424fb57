"""Attention on documents of one length, and its check at start-up."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from megatrain.data.batch import TokenRow
from megatrain.kernels import even_attention
from megatrain.kernels.attention import attention_layout, packed_attention
from megatrain.kernels.packing import pack_rows

CPU = torch.device("cpu")


def documents_of(*lengths):
    positions = np.concatenate([np.arange(length) for length in lengths])
    return pack_rows([TokenRow(positions * 0, positions, positions > 0)], CPU)


def test_only_equal_round_lengths_count():
    found = [even_attention.even_length(documents_of(*each)) for each in ([512, 512], [512, 1024], [77])]
    assert found == [512, None, None]


@pytest.mark.parametrize("window", [None, 40])
def test_it_is_the_attention_of_each_document_alone(window):
    torch.manual_seed(0)
    inputs = [torch.randn(1, heads, 1024, 16, requires_grad=True) for heads in (4, 2, 2)]
    blocked = attention_layout(documents_of(512, 512), torch.float32, 0, False)
    results = []
    for layout in (blocked, replace(blocked, even_length=512)):
        output, _ = packed_attention(None, *inputs, None, attention_layout=layout, sliding_window=window)
        results.append([output, *torch.autograd.grad(output.square().sum(), inputs)])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_a_kernel_that_is_wrong_is_left_out_with_a_warning(monkeypatch, caplog):
    assert even_attention.passes_check(CPU, torch.bfloat16)
    right = even_attention.even_attention
    monkeypatch.setattr(
        even_attention, "even_attention", lambda q, k, v, length, scale: right(q, k, v, 2 * length, scale)
    )
    assert not even_attention.passes_check(CPU, torch.bfloat16)
    assert "uses flash attention" in caplog.text


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_check_passes_on_this_gpu(dtype):
    assert even_attention.passes_check(torch.device("cuda"), dtype)
