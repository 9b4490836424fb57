"""The paged KV cache on a CPU, with its one CUDA kernel played by the formula that PyTorch documents."""

import weakref

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from megatrain.errors import UserError
from megatrain.inference import cache_choice, paged_cache
from megatrain.inference.cache_choice import Load, choose_cache, decoding_operation
from megatrain.inference.paged_cache import PagedCache
from megatrain.inference.samplers import sample_plain
from megatrain.inference.shared_cache import SharedCache
from megatrain.kernels.choice import Kernels
from megatrain.kernels.trials import Trial
from megatrain.models.hf.flops import AttentionShape
from tests.inference import test_samplers
from tests.inference.architectures import CPU, models_of
from tests.inference.test_samplers import MANY, RULES, Tape, as_on_a_gpu, assert_as_alone  # noqa: F401


class PagedFlashByItsFormula(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace != "torch_attn":
            return operator(*args, **kwargs or {})
        given = dict(zip((each.name for each in operator._schema.arguments), args, strict=True))
        query, table, used = given["query"], given["block_table"], given["seqused_k"]
        assert {each.dtype for each in (table, used, given["cu_seq_q"], given["cu_seq_k"])} == {torch.int32}
        assert given["cu_seq_q"].tolist() == list(range(len(query) + 1)) and given["num_splits"] == 1
        assert used.max() <= given["max_k"] and table.max() < len(given["key"])
        keys, values = (
            given[name][table].flatten(1, 2).repeat_interleave(query.shape[1] // given[name].shape[2], 2)
            for name in ("key", "value")
        )
        back, reach = used[:, None] - 1 - torch.arange(keys.shape[1]), given["window_size"][0]
        hidden = (back < 0) | ((back > reach) & (reach >= 0))
        scores = torch.einsum("bhd,bshd->bhs", query, keys) * given["scale"]
        weights = scores.masked_fill(hidden[:, None], -torch.inf).softmax(-1)
        return torch.einsum("bhs,bshd->bhd", weights, values), torch.empty(0), torch.empty(0)


@pytest.fixture(autouse=True)
def small_pages(monkeypatch, tmp_path):
    """Of 3 tokens, so that prompts end before, at and after a page's end."""
    monkeypatch.setattr(paged_cache, "PAGE", 3)
    monkeypatch.setenv("MEGATRAIN_CACHE", str(tmp_path))
    with PagedFlashByItsFormula():
        yield


@pytest.mark.parametrize("kind", ["llama", "sliding", "gpt2"])
def test_log_probs_with_refills_and_graphs_are_those_of_each_sequence_alone(kind, as_on_a_gpu):  # noqa: F811
    plain, model = models_of(kind)
    groups = sample_plain(model, MANY, RULES, CPU, 8, cache=PagedCache)
    assert Tape.captures > 3 and test_samplers.graphs.can_capture(model.model, CPU)
    assert_as_alone(plain, MANY, groups)


def test_later_turns_go_on_from_their_pages(monkeypatch):
    monkeypatch.setattr(test_samplers, "sample_plain", lambda *given: sample_plain(*given, cache=PagedCache))
    test_samplers.test_later_turns_have_the_log_probs_of_the_whole_sequence("sliding", 5, monkeypatch)


def test_whole_pages_of_a_prompt_are_held_once_and_freed_with_its_last_sample():
    cache = PagedCache([7, 3], [4, 2], 2, CPU)
    cache.store_prompts(*torch.arange(10.0).expand(2, 1, 10)[..., None])
    sizes = [len(cache._pools_LKD[0]) // 3]
    for kept in ([1, 4, 5], [2]):
        cache.keep(np.array(kept))
        cache.compact()
        sizes.append(len(cache._pools_LKD[0]) // 3)
    assert sizes == [(2 + 4) + (1 + 2), (2 + 1) + (1 + 2), 1 + 1]
    assert cache.past_of(0, 0)[0].flatten().tolist() == [7, 8, 9]


@pytest.mark.parametrize("window", [None, 6])
def test_the_check_passes_both_caches_and_fails_a_kernel_that_leaves_a_row_unwritten(window, monkeypatch):
    monkeypatch.setattr(cache_choice, "_paged_is_missing", lambda *_: None)

    def problem(name):
        return (
            Trial(decoding_operation(CPU, torch.float32, AttentionShape(4, 2, 16, window, 8)), CPU)
            .check(name)
            .problem
        )

    assert problem("paged") is problem("matmuls") is None
    flash = paged_cache.varlen_attn
    monkeypatch.setattr(
        paged_cache, "varlen_attn", lambda *a, **k: flash(*a, **k).index_fill(0, torch.tensor(1), 0)
    )
    assert "differs" in problem("paged")


def test_a_timed_cuda_graph_still_has_the_cache_that_it_reads(monkeypatch):
    monkeypatch.setitem(cache_choice.CAPTURES, "cpu", weakref.proxy)  # Like a graph, it keeps nothing alive.
    trial = Trial(decoding_operation(CPU, torch.float32, AttentionShape(4, 2, 16, None, 8)), CPU)
    assert trial.check("matmuls").problem is None
    assert trial.time(["matmuls"])["matmuls"] > 0


def test_a_cpu_decodes_by_matmuls_and_refuses_the_paged_kernel():
    arguments = torch.float32, Load()
    assert choose_cache(models_of("llama")[1], Kernels("auto", CPU), *arguments) is SharedCache
    with pytest.raises(UserError, match="kernels.decoding: paged needs 16 bits on an Ampere GPU"):
        choose_cache(models_of("llama")[1], Kernels({"decoding": "paged"}, CPU), *arguments)
