"""float8 and the paged KV cache on fake CUDA tensors, through their libraries' real operators."""

import numpy as np
import pytest
import torch

from megatrain.inference.decoders import choose_decoder
from megatrain.inference.graphs import CAPTURES
from megatrain.inference.paged_cache import PagedCache
from megatrain.models.hf.architecture import build_model
from megatrain.models.language_model import ForwardPath, LanguageModel
from tests.architectures import tiny_config
from tests.ranks import run_on_ranks
from tests.runs import config_for, settings_for
from tools.fake_cuda import CUDA, fake_cluster, onto_fake_device
from tools.trace_step import trace_step


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_a_float8_step_waits_for_the_device_once(assets, recipe):
    pytest.importorskip("torchao")
    sizes = {"head_dim": 16, "intermediate_size": 48, "num_hidden_layers": 1}
    changes = {
        "precision": "amp_bf16",
        "model.overrides": sizes,
        "train.batch_size": 4,
        "model.float8": recipe,
    }
    config = config_for("pretrain", settings_for(assets, "pretrain", "unused", changes))
    (traced,) = run_on_ranks(1, trace_step, config, 0, 4)
    assert traced.waits == ["FsdpEngine.reduce"]
    assert traced.operators["aten::_scaled_mm"] == 7 * 3
    # The weights' scales take one more than the loss, where they are gathered in float8.
    assert traced.operators["c10d::allreduce_"] == 1 + (recipe == "tensorwise")


def trace_decoding():
    CAPTURES.clear()
    model = build_model(tiny_config("gemma3_text", head_dim=64))
    with fake_cluster(0, 1, 1) as (_, device), torch.no_grad():
        onto_fake_device(model, torch.bfloat16)
        decoder = choose_decoder(LanguageModel(model, ForwardPath()), CUDA, cache=PagedCache)
        device.waits.clear()
        decoder.start([np.zeros(300, np.int64), np.zeros(5, np.int64)], [2, 1], 400)
        decoder.keep(np.array([0, 2]))
        decoder.start([np.zeros(9, np.int64)], [2], 400)
        device.operators.clear()
        logits = decoder.advance(torch.zeros(4, dtype=torch.int64, device=CUDA))
    return logits.shape[0], device.operators, device.waits


def test_a_token_takes_one_attention_kernel_for_each_layer_and_cache_and_never_waits():
    ((rows, operators, waits),) = run_on_ranks(1, trace_decoding)
    assert (rows, operators["torch_attn::_varlen_attn"], waits) == (4, 2 * 2, [])
