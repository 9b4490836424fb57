"""However a model is stored, it loads as the model that `transformers` and `peft` make of it."""

import json
import shutil

import peft
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

from megatrain.building.build import language_spec, meta_model
from megatrain.building.carrying import describe
from megatrain.building.source import ModelSource
from megatrain.building.start import StartingModel
from megatrain.checkpoint.export import export_checkpoint
from megatrain.config.schema import Config, ModelConfig
from megatrain.distributed.agreement import Ranks
from megatrain.errors import UserError
from megatrain.models.hf.architecture import is_classifier
from megatrain.models.spec import set_storage
from tests.checkpoint.test_adapters import CASES, trained_adapters
from tests.checkpoint.tiny_models import VOCABULARY, logits_of, tiny_model, tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def start_of(path, chat=False, **settings):
    return StartingModel.of(Config(model={"path": str(path), **settings}, data={"seq_len": 16}), chat)


def loaded(path, **settings):
    start = start_of(path, fast_path=False, **settings)
    spec = language_spec(meta_model(start, is_classifier(start.architecture)), start, torch.device("cpu"))
    parameters = dict(spec.module.named_parameters())
    for name, values in spec.weights(list(parameters)):
        set_storage(parameters[name], values)
    return spec.module


def assert_same_logits(actual, expected):
    torch.testing.assert_close(logits_of(actual), logits_of(expected), rtol=1e-4, atol=2e-5)


STORED = CASES | {
    "the head of a tie": {"targets": ["lm_head"]},
    "both sides of a grown tie": {"targets": ["embed_tokens", "lm_head"], "grow": 2},
    "a reward model": {"targets": ["embed_tokens", "q_proj"], "is_reward": True},
}


@pytest.mark.parametrize("case", STORED)
def test_a_run_folder_its_export_and_its_adapter_are_the_trained_model(tmp_path, case):
    model, checkpoint = trained_adapters(tmp_path, **STORED[case])
    export_checkpoint(checkpoint, tmp_path / "merged")
    export_checkpoint(checkpoint, tmp_path / "adapter", adapter=True)
    for name in ("run", "merged", "adapter"):
        assert_same_logits(loaded(tmp_path / name), model)


def test_tying_what_an_adapter_untied_is_refused(tmp_path):
    trained_adapters(tmp_path, targets=["embed_tokens"])
    with pytest.raises(UserError, match="different values"):
        loaded(tmp_path / "run", overrides={"tie_word_embeddings": True})


def peft_folders(tmp_path, kind="tied", grow=0, config=None, **options):
    """A peft model with random adapters, saved alone and beside its base's weights."""
    for name in ("base", "beside"):
        tiny_model(kind).save_pretrained(tmp_path / name)
        tiny_tokenizer().save_pretrained(tmp_path / name)
    is_reward = options.get("task_type") == "SEQ_CLS"
    auto = tf.AutoModelForSequenceClassification if is_reward else tf.AutoModelForCausalLM
    model = auto.from_pretrained(tmp_path / "base", **({"num_labels": 1} if is_reward else {}))
    if grow:
        model.resize_token_embeddings(VOCABULARY + grow, mean_resizing=False)
    settings = {"r": 2, "lora_alpha": 6, "target_modules": ["v_proj", "down_proj"]} | options
    model = peft.get_peft_model(model, config or peft.LoraConfig(**settings))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.2 * torch.randn_like(parameter)
    for name in ("alone", "beside"):
        model.save_pretrained(tmp_path / name)
    return model


FROM_PEFT = {
    "plain": {},
    "dora": {"use_dora": True},
    "other ranks and scales": {
        "use_rslora": True,
        "rank_pattern": {"v_proj": 3},
        "alpha_pattern": {"down_proj": 1},
    },
    "biases": {"kind": "gpt2", "target_modules": ["c_attn"], "bias": "all"},
    "a renamed head": {"kind": "neox", "target_modules": "all-linear"},
    "experts": {"kind": "mixtral", "target_modules": "all-linear"},
    "one side of a tie": {"target_modules": ["embed_tokens"]},
    "both sides, kept tied": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    "a saved head": {"modules_to_save": ["lm_head", "norm"]},
    "saved embeddings": {"modules_to_save": ["embed_tokens"]},
    "saved and kept tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "grown embeddings": {"grow": 2, "modules_to_save": ["embed_tokens", "lm_head"]},
    "single tokens": {"trainable_token_indices": [3, 7]},
    "a reward model": {"task_type": "SEQ_CLS"},
}


@pytest.mark.parametrize("case", FROM_PEFT)
def test_an_adapter_of_pefts_is_applied_alone_and_beside_full_weights(tmp_path, case):
    model = peft_folders(tmp_path, **FROM_PEFT[case])
    assert_same_logits(loaded(tmp_path / "alone"), model)
    shutil.rmtree(tmp_path / "base")
    assert_same_logits(loaded(tmp_path / "beside"), model)


@pytest.mark.parametrize("name", ["alone", "beside"])
def test_a_frozen_copy_of_an_adapted_model_is_what_transformers_loads(tmp_path, name):
    peft_folders(tmp_path, target_modules=["embed_tokens", "q_proj"])
    ModelSource(str(tmp_path / name), ModelConfig()).kept_in(tmp_path / "copy", Ranks())
    assert_same_logits(loaded(tmp_path / "copy"), tf.AutoModelForCausalLM.from_pretrained(tmp_path / name))


def test_an_adapter_for_each_expert_is_read_as_transformers_reads_it(tmp_path):
    peft_folders(tmp_path, kind="mixtral", target_modules=["q_proj"])
    folder, tensors = tmp_path / "beside", {}
    for key, weight in load_file(folder / "model.safetensors").items():
        if ".experts." in key:
            path = "base_model.model." + key.removesuffix(".weight")
            tensors[f"{path}.lora_A.weight"] = 0.2 * torch.randn(2, weight.shape[1])
            tensors[f"{path}.lora_B.weight"] = 0.2 * torch.randn(weight.shape[0], 2)
    save_file(tensors, folder / "adapter_model.safetensors")
    peft.LoraConfig(r=2, lora_alpha=6, target_modules=["w1", "w2", "w3"]).save_pretrained(folder)
    assert_same_logits(loaded(folder), tf.AutoModelForCausalLM.from_pretrained(folder))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"config": peft.IA3Config()}, "type IA3, not LoRA"),
        ({"init_lora_weights": "pissa"}, "also changes its base"),
        ({"kind": "gpt2", "target_modules": ["c_attn"], "lora_bias": True}, "neither plain LoRA nor DoRA"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused(tmp_path, options, cause):
    peft_folders(tmp_path, **options)
    with pytest.raises(UserError, match=cause):
        loaded(tmp_path / "beside")


def test_an_adapter_with_a_part_missing_is_refused(tmp_path):
    peft_folders(tmp_path)
    file = tmp_path / "beside/adapter_model.safetensors"
    tensors = {key: value.clone() for key, value in load_file(file).items()}
    save_file(dict(list(tensors.items())[1:]), file)
    with pytest.raises(UserError, match="don't fit their config"):
        loaded(tmp_path / "beside")
    file.unlink()
    with pytest.raises(UserError, match="no adapter_model.safetensors"):
        loaded(tmp_path / "beside")
    torch.save(tensors, file.with_suffix(".bin"))
    with pytest.raises(UserError, match="allow_pickle"):
        loaded(tmp_path / "beside")
    assert_same_logits(loaded(tmp_path / "beside", allow_pickle=True), loaded(tmp_path / "alone"))
    shutil.rmtree(tmp_path / "base")
    with pytest.raises(UserError, match="base model .* isn't there"):
        loaded(tmp_path / "alone")


def test_stop_ids_come_from_either_config_and_follow_their_tokens_to_another_tokenizer(tmp_path):
    for name, added in (("model", ["<pause>"]), ("other", ["<first>", "<pause>"])):
        tokenizer = tiny_tokenizer(VOCABULARY - 2)
        tokenizer.add_tokens(added, special_tokens=True)
        tokenizer.save_pretrained(tmp_path / name)
    pause = VOCABULARY - 2
    tiny_model("llama", eos_token_id=[pause, 1]).save_pretrained(tmp_path / "model")

    def exported(**settings):
        files = describe(start_of(tmp_path / "model", **settings), scalar_head=False)[1]
        return json.loads(files["generation_config.json"])["eos_token_id"]

    assert exported() == [pause, 1]
    assert exported(tokenizer=str(tmp_path / "other")) == [pause + 1, 1]
    (tmp_path / "model/generation_config.json").unlink()
    assert exported() == [pause, 1]
