"""The rewritten graph against the model as it is. Inductor has its turn in `tests/engines`."""

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from megatrain.kernels.linear import Linears, Projections, linears, summing_into
from megatrain.kernels.trials import Trial
from megatrain.models.blocks import tune_block
from megatrain.models.hf.architecture import find_blocks
from tests.architectures import tiny_config
from tests.runs import relative_error

CPU = torch.device("cpu")


@pytest.fixture
def groups(monkeypatch):
    """How many layers share each matmul of the graphs that are compiled."""
    sizes = []

    def without_inductor(traced, inputs):
        nodes = [node for each in traced.modules() for node in each.graph.nodes]
        sizes.extend(len(node.args[1]) for node in nodes if node.target is linears)
        return torch._dynamo.lookup_backend("aot_eager")(traced, inputs)

    torch._dynamo.reset()
    monkeypatch.setattr(torch._inductor, "compile", without_inductor)
    return sizes


def with_adapters(model):
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    peft.inject_adapter_in_model(config, model)


def with_hooks(model):
    attention, mlp = model.model.layers[0].self_attn, model.model.layers[0].mlp
    attention.k_proj.register_forward_pre_hook(lambda _, args: args[0].flip(-1))
    mlp.gate_proj.register_forward_hook(lambda _, args, output: output.mul_(2))


def with_input_changed_in_place(model):
    mlp = model.model.layers[0].mlp
    mlp.requires_grad_(False)
    mlp.up_proj.register_forward_pre_hook(lambda _, args: args[0].mul_(3))


def gradients(model, masters=None):
    model.zero_grad()
    with summing_into(masters or {}):
        for ids in torch.arange(24).view(2, 1, 12):
            model(ids, labels=ids, use_cache=False).loss.backward()
    return {name: each.grad for name, each in model.named_parameters() if each.grad is not None}


@pytest.mark.parametrize(
    ("change", "checkpointing", "expected_groups"),
    [
        (None, "none", [3, 1, 2, 1]),
        (None, "selective", [3, 1, 2, 1]),
        (with_adapters, "full", [3, 1, 1, 1, 2, 1, 1, 1]),
        (with_hooks, "none", [2, 1, 1, 2, 1]),
        (with_input_changed_in_place, "none", [3, 1, 1, 1, 1]),
    ],
)
def test_layers_on_one_input_share_a_matmul_and_keep_their_gradients(
    groups, change, checkpointing, expected_groups
):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(tiny_config("llama", attention_bias=True))
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter)
    change and change(model)
    expected = gradients(model)
    tune_block(find_blocks(model)[0], checkpointing, True, linears=Linears(fused=True))
    assert relative_error(gradients(model), expected) < 1e-6
    assert groups == expected_groups


def test_the_matmul_sums_gradients_in_the_masters_but_only_in_the_engines_backward_pass(groups):
    model = AutoModelForCausalLM.from_config(tiny_config("llama"))
    expected = gradients(model)
    tune_block(find_blocks(model)[0], "none", True, linears=Linears(fused=True, sums_gradients=True))
    masters = {name: each.detach() for name, each in model.named_parameters()}
    gradients(model)
    assert all(each.grad is None for each in masters.values())
    rest = gradients(model, {each.data_ptr(): each for each in masters.values()})
    summed = {name: each.grad for name, each in masters.items() if each.grad is not None}
    assert len(summed) == 7 and not summed.keys() & rest.keys()
    assert relative_error(summed | rest, expected) < 1e-6


def test_every_candidate_passes_the_start_up_check():
    example = Projections(1024, 256, (256, 64), torch.float32, CPU)
    for operation in (example.matmul(), example.fusion(), example.weight_gradient()):
        assert [Trial(operation, CPU).check(name).problem for name in operation.candidates] == [None, None]
