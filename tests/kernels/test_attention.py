"""Every attention kernel against the formula, with a dense mask, on random arrangements of documents."""

import numpy as np
import pytest
import torch
from torch.nn.attention.flex_attention import create_mask

from megatrain.kernels import attention
from megatrain.kernels.attention import attention_layout, in_chunks, packed_attention, visibility
from megatrain.kernels.blocked_attention import blocked_attention
from megatrain.kernels.cpu.native_attention import native_library
from megatrain.kernels.packing import Group, pack_groups

CPU = torch.device("cpu")


def random_packing(seed, device=CPU):
    generator = np.random.default_rng(seed)

    def ids():
        return np.zeros(generator.choice([1, 2, 17, 63, 64, 65, 129, 200]), np.int64)

    groups = [Group(ids(), [ids() for _ in range(generator.integers(1, 3))]) for _ in range(3)]
    return pack_groups(groups, device, share_prompts=seed % 2 == 0)


def dense_mask(packed, window):
    mask = torch.zeros(len(packed.input_ids_T), len(packed.input_ids_T), dtype=torch.bool)
    for start, end, prefix_start, prefix_end in packed.segments:
        history = list(range(prefix_start, prefix_end))
        for token in range(start, end):
            history.append(token)
            mask[token, history[-window:]] = True
    return mask


def by_formula(query, key, value, mask, softcap):
    key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], 1) for part in (key, value))
    scores = query @ key.mT * 0.2
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    return (scores.masked_fill(~mask, -torch.inf).softmax(-1) @ value).transpose(1, 2)


def assert_follows_formula(seed, dtype, tolerance, window=0, softcap=None, size=16, device=CPU):
    torch.manual_seed(seed)
    packed = random_packing(seed, device)
    length = len(packed.input_ids_T)
    inputs = [torch.randn(1, length, heads, size, dtype=dtype).transpose(1, 2) for heads in (4, 2, 2)]
    upstream = torch.randn(1, length, 4, size, dtype=dtype)
    exact = [part.double().requires_grad_() for part in inputs]
    expected = by_formula(*exact, dense_mask(packed, window), softcap)
    ours = [part.to(device).requires_grad_() for part in inputs]
    layout = attention_layout(packed, dtype, window, bool(softcap))
    options = {
        "attention_layout": layout,
        "scaling": 0.2,
        "sliding_window": window or None,
        "softcap": softcap,
    }
    actual, _ = packed_attention(None, *ours, None, **options)
    found = [actual, *torch.autograd.grad(actual, ours, upstream.to(device))]
    wanted = [expected, *torch.autograd.grad(expected, exact, upstream.double())]
    for one, other in zip(found, wanted, strict=True):
        assert (one.cpu() - other).abs().max() <= tolerance * other.abs().max().clamp(min=1)
    return layout


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("window", "softcap"), [(0, None), (5, None), (150, 2.0)])
def test_blocked_attention_follows_the_formula(seed, window, softcap, monkeypatch):
    monkeypatch.setattr(attention, "native_library", lambda _: None)
    assert_follows_formula(seed, torch.float32, 1e-5, window, softcap)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 1e-2), (torch.float32, 1e-5)])
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("window", "size"), [(0, 64), (1, 16), (70, 48), (128, 80), (0, 256)])
def test_the_native_kernels_follow_the_formula(seed, window, size, dtype, tolerance):
    if native_library(dtype) is None:
        pytest.skip("needs g++, and a CPU with the instructions")
    assert assert_follows_formula(seed, dtype, tolerance, window, size=size).native == dtype


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="the other test has it")
def test_the_kernel_for_narrower_vectors_follows_the_formula(monkeypatch, request):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    native_library.cache_clear()
    request.addfinalizer(native_library.cache_clear)
    for seed, (window, size) in enumerate([(0, 64), (1, 16), (70, 48), (0, 256)]):
        assert assert_follows_formula(seed, torch.float32, 1e-5, window, size=size).native


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("part", range(3))
def test_a_nan_reaches_the_output(dtype, part):
    packed = pack_groups([Group(np.zeros(70, np.int64), [np.zeros(2, np.int64)])], CPU, False)
    inputs = torch.ones(3, 1, 2, len(packed.input_ids_T), 16, dtype=dtype)
    inputs[part, :, :, 66] = torch.nan
    output, _ = packed_attention(
        None, *inputs, None, attention_layout=attention_layout(packed, dtype, 0, False)
    )
    assert output[0, 66].isnan().all()


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(("window", "softcap"), [(0, None), (70, None), (70, 2.0)])
def test_the_gpu_kernels_follow_the_formula(seed, window, softcap):
    assert_follows_formula(seed, torch.bfloat16, 2e-2, window, softcap, 64, torch.device("cuda"))


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("window", [0, 70])
def test_flex_attentions_mask_is_the_dense_one(seed, window):
    packed = random_packing(seed)
    length = len(packed.input_ids_T)
    mask = create_mask(visibility(packed, window), 1, 1, length, length, "cpu")[0, 0]
    assert torch.equal(mask, dense_mask(packed, window))


def test_backward_drops_the_same_weights_as_forward():
    torch.manual_seed(0)
    inputs = [torch.randn(7, heads, 4, requires_grad=True) for heads in (2, 1, 1)]
    segments = torch.tensor([[0, 3, 0, 0], [3, 7, 0, 3]])

    def attend(*parts, dropout=0.5):
        return blocked_attention(*parts, segments, 0.5, 0, 0.0, dropout, torch.tensor(1), None)

    assert not torch.allclose(attend(*inputs), attend(*inputs, dropout=0.0))
    assert torch.autograd.gradcheck(attend, [part.double() for part in inputs], atol=1e-5)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("size", [1, 17, 64])
def test_chunks_hide_all_keys_before_the_querys_own_chunk(seed, size):
    packed = random_packing(seed)
    chunks = packed.position_ids_T // size
    expected = dense_mask(packed, 0) & (chunks[:, None] == chunks)
    assert torch.equal(dense_mask(in_chunks(packed, size), 0), expected)
    # The native kernel reads a prefix as the last segment before it that has none.
    head = None
    for start, end, *prefix in attention_layout(in_chunks(packed, size), torch.float32, 0, False).segments:
        assert not prefix[1] or prefix == head
        head = head if prefix[1] else [start, end]
