"""Overrides of rotary settings mean what the same keys mean in a config file."""

import copy

import pytest
import torch
import transformers as tf

from megatrain.errors import UserError
from megatrain.models.hf.architecture import with_overrides
from megatrain.models.hf.rotary import raise_position_count
from tests.architectures import tiny_config

LINEAR = {"rope_type": "linear", "factor": 4.0}
OLDER = [
    ("llama", {"rope_scaling": LINEAR}),
    ("llama", {"rope_scaling": {"type": "yarn", "factor": 4.0}, "rope_theta": 5e5}),
    ("qwen2", {"rope_theta": 1e6, "rope_scaling": {"type": "dynamic", "factor": 2.0}}),
    ("gpt_neox", {"rotary_emb_base": 5e5, "rotary_pct": 0.5}),
    ("phi", {"partial_rotary_factor": 0.25}),
    ("gemma3_text", {"rope_scaling": LINEAR, "rope_theta": 2e6, "rope_local_base_freq": 2e4}),
    ("olmo3", {"rope_scaling": LINEAR, "rope_theta": 2e6}),
]


@pytest.mark.parametrize(("kind", "keys"), OLDER)
def test_older_keys_give_the_config_of_a_file_that_has_them(kind, keys):
    expected = tf.AutoConfig.for_model(kind, **copy.deepcopy(keys)).rope_parameters
    expected.pop("type", None)
    assert with_overrides(tf.AutoConfig.for_model(kind), keys).rope_parameters == expected


@pytest.mark.parametrize("key", ["rope_parameters", "rope_scaling"])
def test_scaling_reaches_the_text_model_and_keeps_its_base(key):
    given = {key: {"type": "linear", "factor": 4.0}}
    llama = tiny_config("llama", rope_theta=7e4)
    assert with_overrides(llama, given).rope_parameters == LINEAR | {"rope_theta": 7e4}
    assert with_overrides(with_overrides(llama, given), {key: None}).rope_parameters == llama.rope_parameters
    for overrides in (given, {"text_config": given}):
        by_layer = with_overrides(tf.Gemma3Config(), overrides).text_config.rope_parameters
        assert by_layer["full_attention"] == LINEAR | {"rope_theta": 1e6}
        assert by_layer["sliding_attention"]["rope_type"] == "default"


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"rope_scaling": {"factor": 4.0}}, "does nothing without a rope_type"),
        ({"rope_scaling": {"type": "yam", "factor": 4.0}}, "no rope_type 'yam'"),
        ({"rope_scaling": {"type": "yarn"} | LINEAR}, "differ"),
        ({"rope_scaling": {"type": "linear"}}, "factor"),
        ({"rope_scaling": 4}, "takes a mapping"),
        ({"rope_teta": 4}, "no key rope_teta"),
    ],
)
def test_scaling_that_would_not_apply_is_refused(overrides, cause):
    with pytest.raises(UserError, match=cause):
        with_overrides(tiny_config("llama"), overrides)


@pytest.mark.parametrize(
    "scaling",
    [
        LINEAR,
        {"rope_type": "yarn", "factor": 4.0},
        {"rope_type": "yarn", "factor": None, "original_max_position_embeddings": 8},
        {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0] * 4},
        {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        {"rope_type": "dynamic", "factor": 2.0},
    ],
    ids=lambda scaling: scaling["rope_type"],
)
def test_stating_more_positions_never_changes_the_model(scaling):
    def logits(config):
        torch.manual_seed(0)
        model = tf.AutoModelForCausalLM.from_config(type(config).from_dict(config.to_dict()))
        return model(torch.arange(40)[None]).logits

    config = tiny_config("llama", max_position_embeddings=16, rope_parameters=dict(scaling))
    before = logits(config)
    is_raised = raise_position_count(config, 40)
    assert (is_raised, config.max_position_embeddings) == (
        (False, 16) if scaling["rope_type"] == "dynamic" else (True, 40)
    )
    assert torch.equal(logits(config), before)


@pytest.mark.parametrize("config", [tf.LlamaConfig(max_position_embeddings=128), tf.Gemma3Config()])
def test_the_original_length_is_the_trained_one_also_where_the_new_length_is_stated(config):
    trained = config.get_text_config().max_position_embeddings
    overrides = {"rope_scaling": {"type": "yarn", "factor": 4}, "max_position_embeddings": 4 * trained}
    parameters = with_overrides(config, overrides).get_text_config().rope_parameters
    assert parameters.get("full_attention", parameters)["original_max_position_embeddings"] == trained
