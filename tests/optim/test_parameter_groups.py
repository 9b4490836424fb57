"""Which parameters get weight decay, in the architectures that have unusual ones."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from megatrain.optim.parameter_groups import is_decayed


@pytest.mark.parametrize(
    ("kind", "spared", "bare_maps"),
    [
        ("jamba", {"A_log"}, {"gate_up_proj", "down_proj"}),
        ("falcon_mamba", {"A_log"}, set()),
        ("zamba", {"A_log", "D", "dt_proj_bias"}, {"x_proj_weight", "dt_proj_weight"}),
        ("rwkv", {"time_mix_key", "time_mix_value", "time_mix_receptance"}, set()),
        ("gpt_oss", {"gate_up_proj_bias", "down_proj_bias"}, {"gate_up_proj", "down_proj"}),
    ],
)
def test_of_the_tensors_with_several_dimensions_only_linear_maps_are_decayed(kind, spared, bare_maps):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind))
    found = {True: set(), False: set()}
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1:
            found[is_decayed(name, tuple(parameter.shape))].add(name.rpartition(".")[2])
    assert found == {False: spared, True: bare_maps | {"weight"}}


def test_a_head_with_one_output_is_decayed():
    assert is_decayed("score.weight", (1, 64))
