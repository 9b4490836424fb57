import shutil

import peft
import pytest
import torch
import transformers as tf

from megatrain.building.source import ModelSource
from megatrain.checkpoint.average import average_checkpoints
from megatrain.checkpoint.export import export_checkpoint
from megatrain.checkpoint.reader import Checkpoint
from megatrain.config.schema import ModelConfig
from megatrain.errors import UserError
from megatrain.models.hf.weight_files import fingerprint_weights
from tests.checkpoint.tiny_models import (
    VOCABULARY,
    load_whole,
    logits_of,
    save_model,
    tiny_model,
    tiny_tokenizer,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def trained_adapters(tmp_path, kind="tied", targets="all-linear", step=1, grow=0, is_reward=False):
    """A LoRA model with random adapters, and its checkpoint."""
    base = tmp_path / "base"
    tiny_model(kind).save_pretrained(base)
    if is_reward:
        model = tf.AutoModelForSequenceClassification.from_pretrained(base, num_labels=1)
        model.config.architectures = [type(model).__name__]
    else:
        model = tf.AutoModelForCausalLM.from_pretrained(base)
    if grow:
        model.resize_token_embeddings(VOCABULARY + grow, mean_resizing=False)
    config = peft.LoraConfig(r=2, lora_alpha=6, target_modules=targets)
    peft.inject_adapter_in_model(config, model)
    model.get_input_embeddings().weight.requires_grad_(bool(grow))
    if is_reward:
        model.score.weight.requires_grad_(True)
    torch.manual_seed(step)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(std=0.2)
    fingerprint = fingerprint_weights([base / "model.safetensors"])
    source = {"source": str(base), "revision": None, "fingerprint": fingerprint}
    tokenizer = tiny_tokenizer(VOCABULARY + grow)
    return model, save_model(tmp_path / "run", model, config, tokenizer, step=step, base=source)


CASES = {
    "llama": {},
    "transposed weights": {"kind": "gpt2"},
    "fused experts": {"kind": "mixtral"},
    "grown embeddings": {"grow": 3},
    "one side of a tie": {"targets": ["embed_tokens", "q_proj"]},
    "the head": {"kind": "llama", "targets": ["lm_head"]},
}


@pytest.mark.parametrize("case", CASES)
def test_merged_model_and_adapter_folder_give_the_trained_logits(tmp_path, case):
    model, checkpoint = trained_adapters(tmp_path, **CASES[case])
    expected = logits_of(model)
    export_checkpoint(checkpoint, tmp_path / "merged")
    assert not (tmp_path / "merged/adapter_config.json").exists()
    torch.testing.assert_close(logits_of(load_whole(tmp_path / "merged")), expected, rtol=1e-4, atol=1e-5)
    export_checkpoint(checkpoint, tmp_path / "adapter", adapter=True)
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    torch.testing.assert_close(logits_of(loaded), expected)


def test_reward_head_travels_with_the_adapters(tmp_path):
    model, checkpoint = trained_adapters(tmp_path, targets=["q_proj", "down_proj"], is_reward=True)
    export_checkpoint(checkpoint, tmp_path / "merged")
    merged = load_whole(tmp_path / "merged", tf.AutoModelForSequenceClassification)
    torch.testing.assert_close(logits_of(merged), logits_of(model))
    export_checkpoint(checkpoint, tmp_path / "adapter", adapter=True)
    loaded = peft.AutoPeftModelForSequenceClassification.from_pretrained(tmp_path / "adapter", num_labels=1)
    torch.testing.assert_close(logits_of(loaded), logits_of(model))


def test_adapters_are_merged_before_they_are_averaged(tmp_path):
    models, checkpoints = zip(*(trained_adapters(tmp_path, step=step) for step in (1, 2)), strict=True)
    average_checkpoints(checkpoints, tmp_path / "mean")
    layers = [model.model.layers[1].mlp.up_proj for model in models]
    products = [3 * layer.lora_B.default.weight @ layer.lora_A.default.weight for layer in layers]
    mean = Checkpoint.open(tmp_path / "mean").read("model/model.layers.1.mlp.up_proj.weight")
    torch.testing.assert_close(mean, layers[0].base_layer.weight + sum(products) / 2)


def test_an_adapter_that_fits_its_base_in_part_is_refused(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path / "base")
    deeper = tiny_model("llama", num_hidden_layers=4)
    deeper.name_or_path = str(tmp_path / "base")
    peft.get_peft_model(deeper, peft.LoraConfig(r=2, target_modules=["q_proj"])).save_pretrained(
        tmp_path / "adapter"
    )
    with pytest.raises(UserError, match=r"only in part.*layers\.2\.self_attn"):
        ModelSource(str(tmp_path / "adapter"), ModelConfig()).tensors()


def test_merging_names_a_base_that_is_gone(tmp_path):
    _, checkpoint = trained_adapters(tmp_path)
    shutil.rmtree(tmp_path / "base")
    with pytest.raises(UserError, match=f"need their base model.*{tmp_path / 'base'}"):
        export_checkpoint(checkpoint, tmp_path / "merged")


def test_merging_refuses_a_base_that_has_changed_but_not_one_that_was_resharded(tmp_path):
    model, checkpoint = trained_adapters(tmp_path)
    shutil.rmtree(tmp_path / "base")
    tiny_model("tied").save_pretrained(tmp_path / "base", max_shard_size="5KB")
    export_checkpoint(checkpoint, tmp_path / "merged")
    torch.testing.assert_close(
        logits_of(load_whole(tmp_path / "merged")), logits_of(model), rtol=1e-4, atol=1e-5
    )
    tiny_model("tied", seed=1).save_pretrained(tmp_path / "base")
    with pytest.raises(UserError, match="no longer those"):
        export_checkpoint(checkpoint, tmp_path / "other")
