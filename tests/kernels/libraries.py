"""Stand-ins for the GPU attention kernels. They read their arguments as each library documents them.

PyTorch's are registered under its own schemas. FlashAttention's have the parameters of its own functions, in
their order, as of flash-attn-3 3.0.0 and flash-attn-4 4.0.0b43, up to the last one that we pass.
"""

import sys
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from inspect import Parameter, Signature
from types import SimpleNamespace

import pytest
import torch

PARAMETERS = {
    "_flash_attn_forward": "q k v k_new v_new qv out_ cu_seqlens_q cu_seqlens_k cu_seqlens_k_new seqused_q "
    "seqused_k max_seqlen_q max_seqlen_k page_table kv_batch_idx leftpad_k rotary_cos rotary_sin "
    "seqlens_rotary q_descale k_descale v_descale softmax_scale causal window_size_left window_size_right "
    "attention_chunk softcap",
    "_flash_attn_backward": "dout q k v out softmax_lse cu_seqlens_q cu_seqlens_k sequed_q sequed_k "
    "max_seqlen_q max_seqlen_k dq dk dv softmax_scale is_causal window_size_left window_size_right softcap",
    "_flash_attn_fwd": "q k v qv cu_seqlens_q cu_seqlens_k seqused_q seqused_k max_seqlen_q max_seqlen_k "
    "min_seqlen_k page_table softmax_scale causal softcap window_size_left window_size_right learnable_sink "
    "tile_mn mma_pv_is_rs intra_wg_overlap num_splits pack_gqa _arch score_mod mask_mod block_sparse_tensors "
    "return_lse",
    "_flash_attn_bwd": "q k v out dout lse softmax_scale causal softcap window_size_left window_size_right "
    "m_block_size n_block_size num_threads pack_gqa num_stages_Q num_stages_dO SdP_swapAB dKV_swapAB "
    "dQ_swapAB AtomLayoutMSdP AtomLayoutNdKV AtomLayoutMdQ V_in_regs cu_seqlens_q cu_seqlens_k seqused_q "
    "seqused_k max_seqlen_q max_seqlen_k",
}
# PyTorch's names for the same things.
RENAMED = {"query": "q", "key": "k", "value": "v", "grad_out": "dout", "logsumexp": "lse"}
RENAMED |= {"softmax_lse": "lse", "is_causal": "causal", "scale": "softmax_scale"}
RENAMED |= {"cum_seq_q": "cu_seqlens_q", "cum_seq_k": "cu_seqlens_k"}
RENAMED |= {"max_q": "max_seqlen_q", "max_k": "max_seqlen_k"}


def by_formula(given, from_the_end=True):
    """The results of a forward pass, or of a backward pass if there is a gradient."""
    a = SimpleNamespace(**{RENAMED.get(name, name): value for name, value in given.items()})
    assert a.cu_seqlens_q.dtype == a.cu_seqlens_k.dtype == torch.int32
    assert all(each.stride(-1) == 1 for each in (a.q, a.k, a.v))
    if not a.q.is_cpu:
        if "dout" in vars(a):
            return [torch.empty_like(each) for each in (a.q, a.k, a.v)]
        return torch.empty_like(a.q), a.q.new_empty(a.q.shape[1::-1], dtype=torch.float32)
    assert a.max_seqlen_q >= a.cu_seqlens_q.diff().max() and a.max_seqlen_k >= a.cu_seqlens_k.diff().max()
    (sequence, query), (other, key) = (
        places(starts, len(each), from_the_end)
        for starts, each in ((a.cu_seqlens_q, a.q), (a.cu_seqlens_k, a.k))
    )
    back, left, right = query[:, None] - key, given.get("window_size_left"), given.get("window_size_right")
    seen = (sequence[:, None] == other) & ((back >= 0) | (not a.causal and right != 0))
    seen &= back <= (torch.inf if left in (None, -1) else left)
    group = a.q.shape[1] // a.k.shape[1]
    q, k, v = a.q.transpose(0, 1), *(each.transpose(0, 1).repeat_interleave(group, 0) for each in (a.k, a.v))
    scores, slope = q @ k.mT * a.softmax_scale, a.softmax_scale
    if cap := given.get("softcap"):
        scores, slope = cap * (scores / cap).tanh(), slope / (scores / cap).cosh().square()
    scores = scores.masked_fill(~seen, -torch.inf)
    if "dout" not in vars(a):
        return (scores.softmax(-1) @ v).transpose(0, 1), scores.logsumexp(-1)
    weights, grad = (scores - a.lse[..., None]).exp(), a.dout.transpose(0, 1)
    by_score = weights * (grad @ v.mT - (grad * a.out.transpose(0, 1)).sum(-1, keepdim=True)) * slope
    shared = (each.unflatten(0, (-1, group)).sum(1) for each in (by_score.mT @ q, weights.mT @ grad))
    return [each.transpose(0, 1) for each in (by_score @ k, *shared)]


def places(starts, count, from_the_end):
    """Each token's sequence, and its place there. Tokens past the end are a sequence of their own."""
    tokens, starts = torch.arange(count), torch.cat([starts, torch.tensor([count])])
    sequences = torch.bucketize(tokens, starts, right=True)
    return sequences, tokens - starts[sequences - int(not from_the_end)]


@contextmanager
def gpu_libraries():
    """Yields the list of the kernels that have been called, with their arguments."""
    calls = []

    def stand_in(name, parameters, finish, from_the_end=True):
        signature = Signature(
            [Parameter(each, Parameter.POSITIONAL_OR_KEYWORD, default=None) for each in parameters]
        )

        def kernel(*args, **kwargs):
            given = signature.bind(*args, **kwargs).arguments
            calls.append((name, given))
            return finish(given, by_formula(given, from_the_end))

        return kernel

    def written(given, gradients):
        for name, gradient in zip(("dq", "dk", "dv"), gradients, strict=True):
            given[name].copy_(gradient)

    def spare(count):
        return lambda given, results: (*results, *(results[0].new_empty(0) for _ in range(count)))

    def as_cudnn(given, results):
        return *spare(2)(given, results), 0, 0, *spare(3)(given, results)[2:]

    def with_log_sums(given, results):
        assert given["return_lse"] and given["window_size_left"] != -1
        return *results, None, None, None

    finishes = zip(PARAMETERS.items(), (spare(2), written, with_log_sums, spare(0)), strict=True)
    module = SimpleNamespace(**{name: stand_in(name, words.split(), end) for (name, words), end in finishes})
    module.__spec__ = ModuleSpec("flash_attn_interface", None)
    operators = {"_flash_attention_forward": spare(3), "_cudnn_attention_forward": as_cudnn}
    operators |= dict.fromkeys(["_flash_attention_backward", "_cudnn_attention_backward"], spare(0))
    with torch.library._scoped_library("aten", "IMPL") as library, pytest.MonkeyPatch.context() as patch:
        for name in ("flash_attn_interface", "flash_attn.cute.interface"):
            patch.setitem(sys.modules, name, module)
        for name, finish in operators.items():
            parameters = [each.name for each in getattr(torch.ops.aten, name).default._schema.arguments]
            for key in (
                ("CPU", "Meta") if "cudnn" in name else ("CPU",)
            ):  # FlashAttention 2 has its own shapes.
                library.impl(name, stand_in(name, parameters, finish, from_the_end="flash" in name), key)
        yield calls
