import json

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

from megatrain.errors import UserError
from megatrain.models.hf.weight_files import find_weight_files, stored_tensors, under_model_names
from tests.checkpoint.tiny_models import CONFIGS, tiny_model


def read_all(kind, folder, allow_pickle=False, **changes):
    with torch.device("meta"):
        empty = tiny_model(kind, **changes)
    pairs = list(under_model_names(empty, stored_tensors(find_weight_files(str(folder), None, allow_pickle))))
    assert len(pairs) == len(dict(pairs))
    assert all(parameter.is_meta for parameter in empty.parameters())
    return dict(pairs)


def assert_is_model(tensors, model):
    torch.testing.assert_close(tensors, dict(model.named_parameters()), rtol=0, atol=0)


@pytest.mark.parametrize("kind", CONFIGS)
def test_sharded_hub_files_come_back_under_the_models_names(tmp_path, kind):
    model = tiny_model(kind)
    model.save_pretrained(tmp_path, max_shard_size="5KB")
    assert len(find_weight_files(str(tmp_path), None)) > 1
    assert_is_model(read_all(kind, tmp_path), model)


def test_keys_without_the_base_prefix_get_it_and_unknown_keys_are_left(tmp_path):
    model = tiny_model("gpt2")
    save_file(
        {**model.transformer.state_dict(), "h.0.attn.bias": torch.ones(2)}, tmp_path / "model.safetensors"
    )
    assert_is_model(read_all("gpt2", tmp_path), model)


@pytest.mark.parametrize("dropped", [None, "model.embed_tokens.weight", "lm_head.weight"])
def test_a_tied_weight_comes_once_under_whichever_name_it_was_stored(tmp_path, dropped):
    model = tiny_model("tied")
    tensors = {name: value.clone() for name, value in model.state_dict().items() if name != dropped}
    save_file(tensors, tmp_path / "model.safetensors")
    assert_is_model(read_all("tied", tmp_path), model)


def test_a_tie_between_different_weights_is_refused(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path)
    with pytest.raises(UserError, match="tie_word_embeddings"):
        read_all("tied", tmp_path)


def test_a_classifier_gets_the_body_with_the_files_shapes(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path)
    tensors = read_all("llama", tmp_path, auto_class=tf.AutoModelForSequenceClassification, vocab_size=50)
    expected = load_file(tmp_path / "model.safetensors")
    del expected["lm_head.weight"]
    torch.testing.assert_close(tensors, expected)


def test_pickled_weights_are_read_only_when_allowed(tmp_path):
    model = tiny_model("tied")
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(UserError, match=r"model\.allow_pickle"):
        find_weight_files(str(tmp_path), None)
    assert_is_model(read_all("tied", tmp_path, allow_pickle=True), model)


@pytest.mark.parametrize(
    ("name", "message"), [("gone.safetensors", "missing"), ("a.bin", "not a safetensors")]
)
def test_an_index_that_lists_a_missing_file_or_a_pickle_is_refused(tmp_path, name, message):
    (tmp_path / "a.bin").touch()
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"weight": name}}))
    with pytest.raises(UserError, match=message):
        find_weight_files(str(tmp_path), None)


def test_a_truncated_file_is_named(tmp_path):
    tiny_model("tied").save_pretrained(tmp_path)
    path = tmp_path / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(UserError, match=str(path)):
        read_all("tied", tmp_path)


def test_a_hub_model_reads_as_from_pretrained_loads_it():
    name = "distilbert/distilgpt2"
    try:
        model = tf.AutoModelForCausalLM.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"{name} can't be had: {error}")
    assert_is_model(dict(under_model_names(model, stored_tensors(find_weight_files(name, None)))), model)
