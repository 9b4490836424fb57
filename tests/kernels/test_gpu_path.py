"""The CUDA path, without a GPU. Fake tensors hold no values, so any wait on the device would raise."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from megatrain.kernels import attention
from megatrain.kernels.cpu.build import load_native
from megatrain.kernels.packing import Group, pack_groups, pack_rows
from megatrain.models.hf.architecture import build_model
from megatrain.models.language_model import ForwardPath, LanguageModel
from tests.architectures import tiny_config
from tests.kernels import test_attention
from tests.models.test_language_model import CPU, row_of
from tests.ranks import run_on_ranks

CUDA = torch.device("cuda", 0)
GUARD = """
#include <c10/core/impl/DeviceGuardImplInterface.h>
C10_REGISTER_GUARD_IMPL(CUDA, c10::impl::NoOpDeviceGuardImpl<c10::DeviceType::CUDA>);
"""


class CountOperators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.counts[operator.name()] += 1
        if operator is torch.ops.aten._pin_memory.default:  # Fake tensors don't implement it.
            return args[0].clone()
        return operator(*args, **kwargs or {})


def allow_fake_cuda_tensors(folder):
    """Indexing selects the tensor's device, for which a CPU build of PyTorch has no guard."""
    if torch.version.cuda:
        return
    source, installed = folder / "guard.cpp", Path(torch.__file__).parent
    source.write_text(GUARD)
    assert load_native(source, [f"-I{installed}/include", f"-L{installed}/lib", "-lc10"])


def trace_a_step(name, folder):
    allow_fake_cuda_tensors(folder)
    attention.has_flash_attention = lambda _: True
    model = build_model(tiny_config(name, head_dim=64))
    with FakeTensorMode(allow_non_fake_inputs=True):
        for module in model.modules():
            for key, tensor in module.named_parameters(recurse=False):
                setattr(
                    module,
                    key,
                    torch.nn.Parameter(torch.empty(tensor.shape, dtype=torch.bfloat16, device=CUDA)),
                )
            for key, tensor in module.named_buffers(recurse=False):
                setattr(module, key, torch.empty(tensor.shape, device=CUDA))
        with CountOperators() as operators:
            parts = LanguageModel(model, ForwardPath()).next_token_loss(pack_rows([row_of(9, 1, 14)], CUDA))
    return operators.counts, parts["loss"].device


@pytest.mark.parametrize("name", ["llama", "qwen3"])
def test_forward_and_loss_use_flash_attention_and_never_wait_for_the_device(name, tmp_path):
    ((counts, device),) = run_on_ranks(1, trace_a_step, name, tmp_path)
    assert device == CUDA
    assert counts["torch_attn::_varlen_attn"] == 2
    assert not [
        name for name in counts if "_local_scalar_dense" in name or "nonzero" in name or "megatrain" in name
    ]


class FlashByItsFormula(TorchDispatchMode):
    """Stands in for the two CUDA kernels alone, and reads their arguments as PyTorch documents them."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace != "torch_attn":
            return operator(*args, **kwargs or {})
        self.calls.append(operator.name())
        given = dict(zip((each.name for each in operator._schema.arguments), args, strict=False))
        query, key, value = (given[name].transpose(0, 1) for name in ("query", "key", "value"))
        repeats, places = len(query) // len(key), torch.arange(query.shape[1])
        key, value = key.repeat_interleave(repeats, 0), value.repeat_interleave(repeats, 0)
        starts, (left, right) = given["cu_seq_q"], given["window_size"]
        assert starts.dtype == torch.int32 and torch.equal(starts, given["cu_seq_k"])
        assert min(given["max_q"], given["max_k"]) >= starts.diff().max()
        documents, back = torch.bucketize(places, starts, right=True), places[:, None] - places
        in_window = ((back <= left) | (left < 0)) & ((-back <= right) | (right < 0))
        seen = (documents[:, None] == documents) & in_window
        scores = (query @ key.mT * given["scale"]).masked_fill(~seen, -torch.inf)
        weights = scores.softmax(-1)
        if "grad_out" not in given:
            return (weights @ value).transpose(0, 1), scores.logsumexp(-1), torch.zeros(2, dtype=torch.uint64)
        grad, output = given["grad_out"].transpose(0, 1), given["out"].transpose(0, 1)
        by_score = weights * (grad @ value.mT - (grad * output).sum(-1, keepdim=True)) * given["scale"]
        shared = (
            each.unflatten(0, (-1, repeats)).sum(1) for each in (by_score.mT @ query, weights.mT @ grad)
        )
        return tuple(each.transpose(0, 1) for each in (by_score @ key, *shared))


@pytest.mark.parametrize("window", [0, 1, 5])
def test_our_call_to_flash_attention_gives_the_formulas_output_and_gradients(window, monkeypatch):
    def layout_as_on_a_gpu(packed, *options):
        on_gpu = replace(packed, input_ids_T=SimpleNamespace(device=CUDA))
        return attention.attention_layout(on_gpu, *options)

    monkeypatch.setattr(attention, "has_flash_attention", lambda _: True)
    monkeypatch.setattr(attention, "to_device", lambda array, _: torch.from_numpy(array))
    monkeypatch.setattr(test_attention, "attention_layout", layout_as_on_a_gpu)
    with FlashByItsFormula() as kernels:
        test_attention.assert_follows_formula(1, torch.float64, 1e-12, window)
    assert kernels.calls == ["torch_attn::_varlen_attn", "torch_attn::_varlen_attn_backward"]


def test_flex_attention_with_a_shared_prompt_a_window_a_cap_and_sinks_equals_blocked_attention(monkeypatch):
    """The CPU runs FlexAttention's forward pass only, and gives the softmax's sums only uncompiled."""
    monkeypatch.setattr(attention, "_compiled", lambda function: function)
    packed = pack_groups([Group(np.zeros(9), [np.zeros(140), np.zeros(3)])], CPU, share_prompts=True)
    inputs = [torch.randn(1, heads, 152, 16) for heads in (4, 2, 2)]
    blocked = attention.attention_layout(packed, torch.float32, 20, needs_flex=True)
    flex = attention.AttentionLayout(blocked.segments, block_masks={20: attention._block_mask(packed, 20)})
    options = {"sliding_window": 20, "softcap": 2.0, "s_aux": torch.randn(4)}
    expected, actual = (
        attention.packed_attention(None, *inputs, None, attention_layout=layout, **options)[0]
        for layout in (blocked, flex)
    )
    assert torch.allclose(actual, expected, atol=1e-5)
