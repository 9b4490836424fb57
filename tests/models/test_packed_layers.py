"""Recurrent layers on packed documents, where the plain comparison in test_language_model doesn't reach."""

import sys

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from transformers import AutoModelForCausalLM

from megatrain.kernels.choice import Kernels
from megatrain.kernels.packing import pack_rows
from megatrain.models import float8
from megatrain.models.blocks import tune_block
from megatrain.models.hf import packed_layers, recurrent_layers
from megatrain.models.language_model import ForwardPath, LanguageModel
from tests.architectures import tiny_config
from tests.models.test_language_model import CPU, row_of
from tests.runs import relative_error
from tools.shrinking import shrunken_config


def hybrid(name):
    torch.manual_seed(0)
    config = shrunken_config(name) if name == "kimi_linear" else tiny_config(name)
    return LanguageModel(AutoModelForCausalLM.from_config(config), ForwardPath("hybrid"))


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


def with_kernels(monkeypatch, tmp_path, model, **scans):
    """They need a GPU, so each is played by `transformers`' own formula, cut as its library's argument says.

    `scans` gives, for each function, that argument's name and the inputs that go by token.
    """
    source, calls = sys.modules[type(model).__module__], []

    def stand_in(function, axis, argument, by_token):
        formula = getattr(source, function)

        def kernel(*args, **options):
            bounds = {key: options.pop(key, None) for key in ("seq_idx", "cu_seqlens")}.get(argument)
            if bounds is None:
                return formula(*args, **options)
            calls.append(function)
            lengths = (bounds[0].bincount() if argument == "seq_idx" else bounds.diff()).tolist()
            given, results = dict(enumerate(args)) | options, []
            for parts in zip(*(given[key].split(lengths, axis) for key in by_token), strict=True):
                own = given | dict(zip(by_token, parts, strict=True))
                positional = [own.pop(index) for index in range(len(args))]
                results.append(formula(*positional, **own))
            if isinstance(results[0], tuple):
                return torch.cat([output for output, _ in results], axis), None
            return torch.cat(results, axis)

        monkeypatch.setattr(source, function, kernel)

    stand_in("causal_conv1d_fn", 2, "seq_idx", [0])
    for function, (argument, by_token) in scans.items():
        stand_in(function, 1, argument, by_token)
    if hasattr(source, "mamba2_split_conv1d_scan_combined"):
        monkeypatch.setattr(source, "mamba2_split_conv1d_scan_combined", lambda *_, **__: None)
    monkeypatch.setattr(recurrent_layers, "_missing", lambda *_: None)
    monkeypatch.setenv("MEGATRAIN_CACHE", str(tmp_path))
    return calls


DELTA_RULE = "cu_seqlens", [0, 1, 2, "g", "beta"]


@pytest.mark.parametrize(
    ("name", "scans", "argument"),
    [
        ("bamba", {"mamba2_chunk_scan": ("seq_idx", [0, 1, 3, 4])}, "cu_seq_lens_q"),
        ("qwen3_5_text", {"torch_chunk_gated_delta_rule": DELTA_RULE}, "cu_seq_lens_q"),
        ("kimi_linear", {"chunk_kimi_delta_attention": DELTA_RULE}, "cu_seqlens"),
        ("jamba", {"mamba_selective_scan": (None, [])}, None),  # The first Mamba's scan takes no bounds.
        ("bamba", {"mamba2_chunk_scan": (None, [])}, None),
        ("qwen3_5_text", {"torch_chunk_gated_delta_rule": (None, [])}, None),
    ],
)
def test_kernels_take_packed_documents_only_where_they_keep_them_apart(
    name, scans, argument, monkeypatch, tmp_path
):
    model, row = hybrid(name), row_of(6, 1, 9)
    expected, calls = gradients(model, row), with_kernels(monkeypatch, tmp_path, model.model, **scans)
    recurrent_layers.choose_recurrence(model, Kernels("auto", CPU), torch.bfloat16)
    layers = packed_layers.recurrent_layers(model.model)
    assert {layer.bounds_argument for layer in layers} == {argument}
    calls.clear()
    assert relative_error(gradients(model, row), expected) < 1e-5
    assert len(calls) == (2 * len(layers) if argument else 0)


def with_adapter(mixer):
    inject_adapter_in_model(LoraConfig(r=2, target_modules=["out_proj"]), mixer)


@pytest.mark.parametrize(
    "change",
    [
        with_adapter,
        lambda mixer: mixer.out_proj.register_forward_hook(lambda *_: None),
        lambda mixer: mixer.norm.register_forward_hook(lambda *_: None),
        lambda mixer: float8.use_float8([mixer], "rowwise", False, emulated=True),
    ],
    ids=["adapter", "hook", "norm", "float8"],
)
def test_mambas_one_kernel_serves_only_a_mixer_whose_layers_are_unchanged(change, monkeypatch):
    model, calls = hybrid("bamba"), []
    source, (mixer,) = sys.modules[type(model.model).__module__], packed_layers.recurrent_layers(model.model)
    monkeypatch.setattr(source, "mamba2_split_conv1d_scan_combined", lambda *_, **__: calls.append(1))
    model.log_probs(pack_rows([row_of(6)], CPU))
    assert len(calls) == 1
    change(mixer)
    model.model.train()
    model.log_probs(pack_rows([row_of(6)], CPU))
    assert len(calls) == 1 and mixer.out_proj.training


def test_a_compiled_and_recomputed_block_hands_its_kernels_the_documents(monkeypatch, tmp_path):
    model, batches = hybrid("bamba"), (row_of(6, 9), row_of(11, 4))
    expected, block = gradients(model, *batches), model.model.model.layers[0]
    with_kernels(monkeypatch, tmp_path, model.model, mamba2_chunk_scan=("seq_idx", [0, 1, 3, 4]))
    block.mamba.bounds_argument = "cu_seq_lens_q"
    tune_block(block, "full", compiled=True)
    with torch.compiler.set_stance(force_backend="aot_eager"):
        assert relative_error(gradients(model, *batches), expected) < 1e-5
