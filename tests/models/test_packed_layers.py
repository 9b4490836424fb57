"""Recurrent layers on packed documents, where the plain comparison in test_language_model doesn't reach."""

import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

from megatrain.kernels.packing import pack_rows
from megatrain.models.blocks import tune_block
from megatrain.models.hf import packed_layers
from megatrain.models.language_model import ForwardPath, LanguageModel
from tests.architectures import tiny_config
from tests.models.test_language_model import CPU, row_of
from tests.runs import relative_error


def hybrid(name):
    torch.manual_seed(0)
    return LanguageModel(AutoModelForCausalLM.from_config(tiny_config(name)), ForwardPath("hybrid"))


def gradients(model, *batches):
    loss = sum(model.log_probs(pack_rows([row], CPU)).sum() for row in batches)
    named = dict(model.model.named_parameters())
    return dict(zip(named, torch.autograd.grad(loss, list(named.values())), strict=True))


@pytest.mark.parametrize("name", ["bamba", "qwen3_5_text", "jamba"])
def test_no_state_crosses_a_documents_start(name):
    model, row = hybrid(name), row_of(6, 9)
    before = model.log_probs(pack_rows([row], CPU))
    row.input_ids[:6] = 1
    after = model.log_probs(pack_rows([row], CPU))
    assert torch.allclose(before[5:], after[5:], atol=1e-6) and not torch.allclose(before[:5], after[:5])


def test_a_recomputed_block_gets_the_documents_of_its_own_forward_pass():
    model, batches = hybrid("bamba"), (row_of(6, 9), row_of(11, 4))
    expected = gradients(model, *batches)
    for block in model.model.model.layers:
        tune_block(block, "full", compiled=False)
    assert relative_error(gradients(model, *batches), expected) < 1e-6


@pytest.mark.parametrize("name", ["bamba", "qwen3_5_text"])
def test_variable_length_kernels_are_told_where_documents_start(name, monkeypatch):
    """They need a GPU, so each is played by `transformers`' own formula, cut as its argument says."""
    model, row, calls = hybrid(name), row_of(6, 1, 9), []
    expected, source = gradients(model, row), sys.modules[type(model.model).__module__]

    def stand_in(function, axis, by_token):
        formula = getattr(source, function)

        def kernel(*args, seq_idx=None, cu_seqlens=None, **options):
            calls.append(function)
            lengths = (seq_idx[0].bincount() if cu_seqlens is None else cu_seqlens.diff()).tolist()
            given, results = dict(enumerate(args)) | options, []
            for parts in zip(*(given[key].split(lengths, axis) for key in by_token), strict=True):
                own = given | dict(zip(by_token, parts, strict=True))
                positional = [own.pop(index) for index in range(len(args))]
                results.append(formula(*positional, **own))
            if isinstance(results[0], tuple):
                return torch.cat([output for output, _ in results], axis), None
            return torch.cat(results, axis)

        monkeypatch.setattr(source, function, kernel)

    stand_in("causal_conv1d_fn", 2, [0])
    if name == "bamba":
        stand_in("mamba2_chunk_scan", 1, [0, 1, 3, 4])
    else:
        stand_in("torch_chunk_gated_delta_rule", 1, [0, 1, 2, "g", "beta"])
    monkeypatch.setattr(packed_layers, "has_kernels", lambda *_: True)
    model.model.eval()  # In training, Mamba would look for a kernel that joins the two.
    assert relative_error(gradients(model, row), expected) < 1e-5
    assert len(calls) == 2
