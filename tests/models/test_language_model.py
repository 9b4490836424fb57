"""The packed forward pass and fused loss against each model's own."""

import logging
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from transformers import AutoModelForCausalLM

from megatrain.data.batch import TokenRow
from megatrain.errors import UserError
from megatrain.kernels import fused_loss
from megatrain.kernels.fused_loss import Head, score_targets, summed_cross_entropy
from megatrain.kernels.packing import pack_rows
from megatrain.models.hf.architecture import build_model, with_overrides
from megatrain.models.hf.path_check import choose_path
from megatrain.models.language_model import ForwardPath, LanguageModel
from tests.architectures import VOCABULARY, tiny_config
from tests.reference import next_token_loss
from tests.runs import relative_error

CPU = torch.device("cpu")
PATHS = {
    **dict.fromkeys(["llama", "qwen3", "gpt2", "gemma2", "granite", "gpt_oss", "llama4_text"], ForwardPath()),
    **dict.fromkeys(["falcon_h1", "qwen3_5_text", "jamba"], ForwardPath("hybrid")),
    "bloom": ForwardPath("padded"),
    "mamba": ForwardPath("padded"),
}


def row_of(*lengths):
    positions = np.concatenate([np.arange(length) for length in lengths])
    return TokenRow(
        np.random.default_rng(sum(lengths)).integers(VOCABULARY, size=len(positions)),
        positions,
        positions > 0,
    )


@pytest.mark.parametrize("name", PATHS)
def test_the_chosen_path_gives_each_document_the_gradient_that_it_gets_alone(name, caplog):
    with caplog.at_level(logging.WARNING, "megatrain"):
        path = choose_path(tiny_config(name), build_model, CPU)
    assert path == PATHS[name]
    assert ("falls back" in caplog.text) == (not path.is_fast)

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(tiny_config(name), attn_implementation="eager")
    rows, parameters = [row_of(9, 1, 14), row_of(3, 70, 8)], dict(model.named_parameters())
    expected = next_token_loss(model, rows)
    actual = LanguageModel(model, path).next_token_loss(pack_rows(rows, CPU))["loss"] / sum(
        r.loss_mask.sum() for r in rows
    )
    found, wanted = (
        dict(zip(parameters, torch.autograd.grad(loss, list(parameters.values())), strict=True))
        for loss in (actual, expected)
    )
    assert actual.item() == pytest.approx(expected.item(), rel=1e-6)
    assert relative_error(found, wanted) < 1e-5


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize("options", [{}, {"scale": 0.5, "softcap": 2.0, "temperature": 0.7}])
def test_the_fused_head_in_many_chunks_equals_full_logits(monkeypatch, dtype, tolerance, options):
    monkeypatch.setitem(fused_loss._CHUNK_LOGITS, "cpu", 150)
    torch.manual_seed(0)
    inputs = [
        torch.randn(shape, dtype=dtype).mul(0.5).requires_grad_() for shape in ((61, 8), (50, 8), (50,))
    ]
    (hidden, weight, bias), targets, upstream = inputs, torch.randint(50, (61,)), torch.randn(61)
    logits = F.linear(hidden.float(), weight.float(), bias.float())
    logits = 2 * torch.tanh(0.5 * logits / 2) / 0.7 if options else logits
    losses = F.cross_entropy(logits, targets, reduction="none")
    head = Head(weight, bias, **options)
    scores = score_targets(hidden, targets, head, entropy=True)
    gradients = partial(torch.autograd.grad, inputs=inputs, retain_graph=True)
    for actual, expected in [
        (
            summed_cross_entropy(hidden, targets, head, 0.1)[0] * 3,
            (losses + 0.1 * logits.logsumexp(-1) ** 2).sum() * 3,
        ),
        (scores.log_probs_N @ upstream, -losses @ upstream),
    ]:
        assert actual.item() == pytest.approx(expected.item(), rel=tolerance)
        for found, wanted in zip(gradients(actual), gradients(expected), strict=True):
            assert (found - wanted).norm() < tolerance * wanted.norm()
    entropies = torch.distributions.Categorical(logits=logits).entropy()
    assert torch.allclose(scores.entropies_N, entropies, rtol=tolerance, atol=tolerance)


def test_overrides_reach_derived_values_and_unknown_ones_are_refused():
    config = with_overrides(tiny_config("gemma2"), {"num_hidden_layers": 3, "rope_theta": 5e5})
    assert (len(config.layer_types), config.rope_parameters["rope_theta"]) == (3, 5e5)
    assert with_overrides(tiny_config("gpt2"), {"num_hidden_layers": 1}).n_layer == 1
    with pytest.raises(UserError, match="no key hiden_size; did you mean hidden_size"):
        with_overrides(tiny_config("llama"), {"hiden_size": 8})
