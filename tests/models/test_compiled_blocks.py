"""Compiled blocks: one graph for all of them, whatever the documents' lengths."""

from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from transformers import AutoModelForCausalLM

from megatrain.kernels.linear import Linears
from megatrain.kernels.packing import pack_rows
from megatrain.models.blocks import tune_block
from megatrain.models.hf.architecture import find_blocks
from megatrain.models.language_model import ForwardPath, LanguageModel
from tests.architectures import tiny_config
from tests.models.test_language_model import CPU, row_of
from tests.runs import relative_error


def gradients(model, lengths):
    model.zero_grad()
    LanguageModel(model, ForwardPath()).next_token_loss(pack_rows([row_of(*lengths)], CPU))["loss"].backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize(
    ("dtype", "checkpointing", "shapes_vary", "batches"),
    [
        (torch.float32, "none", False, [(24,), (9, 1, 14), (12, 12)]),
        (torch.float32, "full", False, [(24,), (9, 1, 14)]),
        (torch.bfloat16, "selective", True, [(24,), (9, 1, 20), (3,), (70, 7)]),
    ],
)
def test_no_graph_breaks_and_no_recompilation(monkeypatch, dtype, checkpointing, shapes_vary, batches):
    torch._dynamo.reset()
    counter = CompileCounterWithBackend("aot_eager")
    monkeypatch.setattr(torch, "compile", partial(torch.compile, fullgraph=True))
    monkeypatch.setattr(torch._inductor, "compile", counter)
    model = AutoModelForCausalLM.from_config(tiny_config("qwen3"), dtype=dtype)
    expected = [gradients(model, lengths) for lengths in batches]
    for block in find_blocks(model):
        tune_block(block, checkpointing, compiled=True, shapes_vary=shapes_vary, linears=Linears(fused=True))
    for lengths, wanted in zip(batches, expected, strict=True):
        assert relative_error(gradients(model, lengths), wanted) < (1e-6 if dtype == torch.float32 else 2e-2)
    assert counter.frame_count == 1
