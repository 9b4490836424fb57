"""What megatrain needs of a server. To hold a real one to it, start it as docs/rl-servers.md says, and run

    MEGATRAIN_SERVER=http://HOST:PORT MEGATRAIN_SERVER_MODEL=FOLDER pytest tests/inference/server

It must run the model in fp32 with LoRA enabled, and see pytest's temporary folder. Its weights are changed.
"""

import json
import os
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from megatrain.inference.event_loop import in_background
from megatrain.inference.interface import SamplingRules
from megatrain.inference.server.client import AdapterFormat, Server, Weights
from tests.inference.server.stand_in import StandIn

PROMPT = np.arange(5, 145)  # Longer than a block of the prefix cache.
RULES = SamplingRules(max_new_tokens=6, temperature=1.7)


def run(work):
    return in_background(work).result()


@pytest.fixture(scope="module")
def folder(assets):
    return os.environ.get("MEGATRAIN_SERVER_MODEL") or assets / "llama"


@pytest.fixture(scope="module")
def server(folder):
    url = os.environ.get("MEGATRAIN_SERVER")
    with nullcontext() if url else StandIn(folder) as stand_in:
        yield (server := Server(url or stand_in.url, timeout_s=600))
        run(server.close())


@pytest.fixture
def model(server, folder, tmp_path):
    """Which the server holds."""
    return send(server, AutoModelForCausalLM.from_pretrained(folder).eval(), tmp_path / "first")


def send(server, model, path, in_flight="abort"):
    model.save_pretrained(path)
    index = {
        "metadata": {},
        "weight_map": dict.fromkeys(load_file(path / "model.safetensors"), "model.safetensors"),
    }
    (path / "model.safetensors.index.json").write_text(json.dumps(index))
    run(server.load(Weights(path, path.name), in_flight))
    return model


def logits_of(model, completion):
    with torch.no_grad():
        return model(torch.tensor(np.r_[PROMPT, completion.ids])[None]).logits[0, len(PROMPT) - 1 : -1]


def assert_from(model, server, is_adapter=False):
    completion = run(server.complete(PROMPT, 2**62, RULES, is_adapter))
    expected = (logits_of(model, completion) / 1.7).log_softmax(-1)[range(6), completion.ids]
    np.testing.assert_allclose(completion.log_probs, expected, atol=2e-2 if is_adapter else 1e-3)
    return completion


def test_ids_come_with_their_log_probs_at_our_temperature(server, model):
    assert assert_from(model, server).truncated
    assert server.longest > len(PROMPT)


def test_a_seed_repeats_its_completion(server, model):
    first, again, other = (
        run(server.complete(PROMPT, seed, RULES, False)).ids.tolist() for seed in (1, 1, 2)
    )
    assert first == again != other


def test_our_stop_token_ends_a_completion_and_is_in_it(server, model):
    whole = run(server.complete(PROMPT, 3, RULES, False)).ids.tolist()
    stopped = run(server.complete(PROMPT, 3, replace(RULES, stop_ids=(whole[2],)), False))
    assert (stopped.ids.tolist(), stopped.truncated) == (whole[: whole.index(whole[2]) + 1], False)


@pytest.mark.parametrize("narrowed", [{"temperature": 0}, {"top_k": 1}])
def test_the_likeliest_tokens_can_be_asked_for(server, model, narrowed):
    completion = run(server.complete(PROMPT, 0, replace(RULES, **narrowed), False))
    assert completion.ids.tolist() == logits_of(model, completion).argmax(-1).tolist()


@pytest.mark.parametrize("in_flight", ["abort", "keep"])
def test_new_weights_take_effect_even_on_a_cached_prompt_and_carry_their_label(
    server, model, tmp_path, in_flight
):
    assert_from(model, server)
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))
    assert_from(send(server, model, tmp_path / "second", in_flight), server)
    assert run(server.label()) == "second"


def test_an_adapter_is_loaded_and_replaced(server, model, tmp_path):
    adapted = get_peft_model(model, LoraConfig(r=8, target_modules="all-linear")).eval()
    torch.manual_seed(0)
    for name in ("one", "two"):
        with torch.no_grad():
            for parameter in adapted.parameters():
                parameter.normal_(std=0.1) if parameter.requires_grad else None
        adapted.save_pretrained(tmp_path / name)
        run(server.load(Weights(tmp_path / name, name, AdapterFormat(8))))
        assert_from(adapted, server, is_adapter=True)
