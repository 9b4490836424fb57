"""Every attention kernel against the formula, with a dense mask, on random arrangements of documents."""

import numpy as np
import pytest
import torch
from torch.nn.attention.flex_attention import create_mask

from megatrain.kernels import flex_attention
from megatrain.kernels.attention import KERNELS, attention_layout, in_chunks, packed_attention
from megatrain.kernels.attention_choice import Layer, Workload, attention_operation
from megatrain.kernels.blocked_attention import blocked_attention
from megatrain.kernels.cpu.native_attention import native_library, native_source
from megatrain.kernels.flex_attention import visibility
from megatrain.kernels.packing import Group, pack_groups
from megatrain.kernels.trials import Trial, Unavailable
from tests.kernels.libraries import gpu_libraries

CPU = torch.device("cpu")


def random_packing(seed, device=CPU):
    generator = np.random.default_rng(seed)

    def ids():
        return np.zeros(generator.choice([1, 2, 17, 63, 64, 65, 129, 300]), np.int64)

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


def documents_of(*lengths):
    return pack_groups([Group(np.zeros(length - 1), [np.zeros(1)]) for length in lengths], CPU, False)


def by_formula(mask, softcap, query, key, value, sinks=None):
    key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], 1) for part in (key, value))
    scores = query @ key.mT * 0.2
    scores = (softcap * torch.tanh(scores / softcap) if softcap else scores).masked_fill(~mask, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:-1], 1)], -1)
    return (scores.softmax(-1)[..., : len(mask)] @ value).transpose(1, 2)


def assert_follows_formula(kernel, packed, dtype=torch.float32, window=0, softcap=None, sinks=False, size=16):
    torch.manual_seed(0)
    length, device = len(packed.input_ids_T), packed.input_ids_T.device
    inputs = [torch.randn(1, length, heads, size, dtype=dtype).transpose(1, 2) for heads in (4, 2, 2)]
    inputs += [torch.randn(4, dtype=dtype)] * sinks
    upstream = torch.randn(1, length, 4, size, dtype=dtype)
    exact = [part.double().requires_grad_() for part in inputs]
    expected = by_formula(dense_mask(packed, window), softcap, *exact)
    ours = [part.to(device).requires_grad_() for part in inputs]
    options = {"scaling": 0.2, "sliding_window": window or None, "softcap": softcap}
    options |= {
        "attention_layout": attention_layout(packed, kernel, window),
        "s_aux": ours[3] if sinks else None,
    }
    actual, _ = packed_attention(None, *ours[:3], None, **options)
    found = [actual, *torch.autograd.grad(actual, ours, upstream.to(device))]
    wanted = [expected, *torch.autograd.grad(expected, exact, upstream.double())]
    tolerance = 1e-5 if dtype == torch.float32 else 1e-2 if kernel == "native" else 2e-2
    for one, other in zip(found, wanted, strict=True):
        assert (one.cpu() - other).abs().max() <= tolerance * other.abs().max().clamp(min=1)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("window", "softcap"), [(0, None), (5, None), (150, 2.0)])
def test_blocked_attention_follows_the_formula(seed, window, softcap):
    assert_follows_formula("plain", random_packing(seed), window=window, softcap=softcap, sinks=seed > 1)


@pytest.mark.parametrize("kernel", ["native", "sdpa"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("window", "size"), [(0, 64), (1, 16), (70, 48), (128, 80), (0, 256)])
def test_the_cpu_kernels_follow_the_formula(kernel, dtype, window, size):
    if kernel == "native" and not native_source(dtype):
        pytest.skip("needs a CPU with the instructions")
    for seed in range(4 if kernel == "native" else 2):
        assert_follows_formula(kernel, random_packing(seed), dtype, window, size=size)


def test_pytorchs_cpu_kernel_takes_sinks_and_equal_documents_on_more_threads_than_key_heads(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    assert_follows_formula("sdpa", documents_of(9, 9, 9, 1, 5, 5), sinks=True)
    assert_follows_formula("sdpa", documents_of(9, 9, 3), window=4, sinks=True)


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="the other test has it")
def test_the_kernel_for_narrower_vectors_follows_the_formula(monkeypatch, request):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    native_library.cache_clear()
    request.addfinalizer(native_library.cache_clear)
    for seed, (window, size) in enumerate([(0, 64), (1, 16), (70, 48), (0, 256)]):
        assert_follows_formula("native", random_packing(seed), window=window, size=size)


@pytest.mark.parametrize(
    ("kernel", "function"),
    [
        ("flash2", "_flash_attention_forward"),
        ("flash3", "_flash_attn_forward"),
        ("flash4", "_flash_attn_fwd"),
    ],
)
def test_our_calls_to_flash_attention_give_the_formula_with_shared_prompts_windows_and_sinks(
    kernel, function
):
    groups = [Group(np.zeros(9), [np.zeros(14), np.zeros(1)]), Group(np.zeros(1), [np.zeros(4)])]
    softcap = 2.0 if KERNELS[kernel].has_softcap else None
    with gpu_libraries() as calls:
        for shares, window in [(False, 0), (False, 1), (True, 0), (True, 11)]:
            assert_follows_formula(kernel, pack_groups(groups, CPU, shares), window=window)
        assert_follows_formula(kernel, pack_groups(groups, CPU, True), window=5, softcap=softcap, sinks=True)
    assert [name for name, _ in calls[::2]] == [function] * 5


def test_cudnn_meets_one_shape_for_like_batches_and_leaves_what_it_cannot_do_to_flash_attention():
    with gpu_libraries() as calls:
        assert_follows_formula("cudnn", documents_of(9, 1, 100), sinks=True)
        assert_follows_formula("cudnn", documents_of(70, 30), window=70)
        assert_follows_formula("cudnn", documents_of(70, 30), window=5)
        assert_follows_formula("cudnn", pack_groups([Group(np.zeros(9), [np.zeros(3)] * 2)], CPU, True))
        assert_follows_formula("cudnn", documents_of(300, *[1] * 16))
    assert [name.split("_")[1] for name, _ in calls] == ["cudnn"] * 4 + ["flash"] * 6
    assert len({(each["query"].shape, each["cum_seq_q"].shape, each["max_q"]) for _, each in calls[:4]}) == 1


def test_only_documents_of_one_round_length_are_a_dense_batch():
    with gpu_libraries() as calls:
        assert_follows_formula("cudnn_dense", documents_of(512, 512))
        assert not calls
        assert_follows_formula("cudnn_dense", documents_of(512), window=40)
        assert_follows_formula("cudnn_dense", documents_of(77, 77))
    assert len(calls) == 4


def test_flex_attention_with_a_shared_prompt_a_window_a_cap_and_sinks_equals_blocked_attention(monkeypatch):
    """The CPU runs FlexAttention's forward pass only, and gives the softmax's sums only uncompiled."""
    monkeypatch.setattr(flex_attention, "_compiled", lambda function: function)
    packed = pack_groups([Group(np.zeros(9), [np.zeros(140), np.zeros(3)])], CPU, share_prompts=True)
    inputs = [torch.randn(1, heads, 152, 16) for heads in (4, 2, 2)]
    options = {"sliding_window": 20, "softcap": 2.0, "s_aux": torch.randn(4)}
    expected, actual = (
        packed_attention(
            None, *inputs, None, attention_layout=attention_layout(packed, kernel, 20), **options
        )[0]
        for kernel in ("plain", "flex")
    )
    assert torch.allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("kernel", ["native", "sdpa", "plain"])
@pytest.mark.parametrize("part", range(3))
def test_a_nan_reaches_the_output(kernel, part):
    packed = documents_of(72)
    for dtype in filter(native_source if kernel == "native" else None, [torch.bfloat16, torch.float32]):
        inputs = torch.ones(3, 1, 2, 72, 16, dtype=dtype)
        inputs[part, :, :, 66] = torch.nan
        output, _ = packed_attention(None, *inputs, None, attention_layout=attention_layout(packed, kernel))
        assert output[0, 66].isnan().all()


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", list(KERNELS))
@pytest.mark.parametrize(
    "traits", [{"whole_rows": True}, {"softcap": 2.0}, {"sinks": True, "shares_prompts": True}]
)
def test_each_gpu_kernel_that_is_installed_follows_the_formula_and_passes_its_check(kernel, traits):
    cuda, work = torch.device("cuda"), Workload([Layer(4, 2, 64), Layer(4, 2, 64, 70)], 512, **traits)
    operation = attention_operation(work, cuda, torch.bfloat16, compiled=True)
    if isinstance(candidate := operation.candidates[kernel], Unavailable):
        pytest.skip(candidate.reason)
    for seed, window in [(0, 0), (1, 0), (0, 70), (1, 70)]:
        packed = random_packing(seed, cuda)
        assert_follows_formula(kernel, packed, torch.bfloat16, window, work.softcap, work.sinks, 64)
    assert Trial(operation, cuda).check(kernel).problem is None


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
    for start, end, *prefix in attention_layout(in_chunks(packed, size), "native").segments:
        assert not prefix[1] or prefix == head
        head = head if prefix[1] else [start, end]
