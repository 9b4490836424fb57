import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

from megatrain.config.schema import LoraConfig
from megatrain.models.hf.architecture import build_model
from megatrain.models.hf.experts import find_mixtures
from megatrain.models.hf.flops import FlopCounter, training_flops
from megatrain.models.lora import add_adapters
from tests.architectures import tiny_config
from tools.shrinking import shrunken_config

LENGTH = 12


def counted_by_pytorch(model):
    """The weights' products, and attention's, which eager attention computes for the whole square."""
    embeddings = torch.randn(1, LENGTH, 32, requires_grad=True)
    with FlopCounterMode(display=False) as counter:
        model(inputs_embeds=embeddings, use_cache=False).logits.sum().backward()
    by_operator = {str(operator): flops for operator, flops in counter.get_flop_counts()["Global"].items()}
    return by_operator["aten.mm"] + by_operator.get("aten.addmm", 0), by_operator["aten.bmm"]


def plain(config):
    return AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    )


@pytest.mark.parametrize("name", ["llama", "qwen3", "gpt2", "gemma2", "mixtral"])
def test_the_count_is_pytorchs_but_for_masked_scores(name):
    config = tiny_config(name)
    weights, attention = counted_by_pytorch(plain(config))
    counter = FlopCounter.of(config)
    assert (counter.per_token + counter.per_target) * LENGTH == weights
    # The rest of PyTorch's batched products is the table of rotary angles.
    assert 0 <= attention - sum(counter.per_pair.values()) * LENGTH**2 <= 16 * LENGTH


def test_frozen_weights_cost_no_gradient_of_their_own():
    config, lora = tiny_config("qwen3"), LoraConfig(rank=2)
    model, meta_model = plain(config), build_model(config)
    add_adapters(model, lora)
    add_adapters(meta_model, lora)
    counter = FlopCounter.of(meta_model)
    assert (counter.per_token + counter.per_target) * LENGTH == counted_by_pytorch(
        model.to_empty(device="cpu")
    )[0]


def test_attention_counts_the_keys_that_each_query_sees_and_the_head_only_targets():
    config, lengths = tiny_config("gemma2"), [3, 5, 11]
    whole = sum(query + 1 for length in lengths for query in range(length))
    windowed = sum(min(query + 1, config.sliding_window) for length in lengths for query in range(length))
    attention = (whole + windowed) * 3 * 2 * 2 * config.num_attention_heads * config.head_dim
    head = 7 * 6 * config.hidden_size * config.vocab_size
    assert training_flops(config, lengths, 7) == FlopCounter.of(config).per_token * 19 + attention + head


@pytest.mark.parametrize(
    ("name", "key", "changes"),
    [
        (
            "gemma4_text",
            "top_k_experts",
            {"enable_moe_block": True, "num_experts": 4, "moe_intermediate_size": 8},
        ),
        ("aria_text", "moe_topk", {}),
        ("dbrx", "moe_top_k", {}),
    ],
)
def test_only_a_tokens_own_experts_count_whatever_the_config_calls_their_number(name, key, changes):
    config, counts = shrunken_config(name), []
    owner = getattr(config, "ffn_config", config)
    for chosen in (1, 2):
        owner.update(changes | {key: chosen})
        counts.append(FlopCounter.of(model := build_model(config)).per_token)
    stacks = [each.experts for each in find_mixtures(model)]
    one_of_each = sum(weight.numel() / each.num_experts for each in stacks for weight in each.parameters())
    assert counts[1] - counts[0] == pytest.approx(6 * one_of_each) and one_of_each
