import json
import os
import weakref

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file

from megatrain.checkpoint.export import export_checkpoint
from megatrain.cli.main import main
from megatrain.errors import UserError
from tests.checkpoint.tiny_models import (
    CONFIGS,
    TEMPLATE,
    files_of,
    load_whole,
    logits_of,
    save_model,
    save_tensors,
    tiny_model,
    tiny_tokenizer,
)


def stored_in(folder):
    return {key: value for path in folder.glob("*.safetensors") for key, value in load_file(path).items()}


@pytest.mark.parametrize("kind", CONFIGS)
def test_export_holds_what_save_pretrained_writes_and_gives_the_same_logits(tmp_path, kind):
    model = tiny_model(kind)
    model.save_pretrained(tmp_path / "reference")
    export_checkpoint(save_model(tmp_path / "run", model), tmp_path / "out", shard_bytes=4000)
    torch.testing.assert_close(stored_in(tmp_path / "out"), stored_in(tmp_path / "reference"), rtol=0, atol=0)
    torch.testing.assert_close(logits_of(load_whole(tmp_path / "out")), logits_of(model))


def test_tie_and_rotary_base_survive_on_a_long_input(tmp_path):
    model = tiny_model("tied", rope_parameters={"rope_type": "default", "rope_theta": 1e6})
    export_checkpoint(save_model(tmp_path / "run", model), tmp_path / "out")
    loaded = load_whole(tmp_path / "out")
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    torch.testing.assert_close(logits_of(loaded, 1500), logits_of(model, 1500))
    assert not torch.allclose(logits_of(tiny_model("tied"), 1500), logits_of(model, 1500), atol=1e-2)


def test_reward_model_loads_as_a_classifier(tmp_path):
    model = tiny_model("tied", auto_class=tf.AutoModelForSequenceClassification, num_labels=1)
    export_checkpoint(save_model(tmp_path / "run", model), tmp_path / "out")
    loaded = load_whole(tmp_path / "out", tf.AutoModelForSequenceClassification)
    torch.testing.assert_close(logits_of(loaded), logits_of(model))


def test_command_exports_a_runs_latest_with_tokenizer_template_and_stop_tokens(tmp_path):
    save_model(tmp_path / "run", tiny_model("tied", seed=1), step=1)
    model = tiny_model("tied", seed=2)
    save_model(tmp_path / "run", model, tiny_tokenizer(), tf.GenerationConfig(eos_token_id=[1, 5]), step=2)
    main(["export", str(tmp_path / "run"), str(tmp_path / "out"), "--dtype", "bf16", "--shard_size", "3KB"])
    loaded = load_whole(tmp_path / "out")
    assert loaded.dtype == torch.bfloat16
    torch.testing.assert_close(loaded.state_dict(), model.bfloat16().state_dict(), rtol=0, atol=0)
    assert loaded.generation_config.eos_token_id == [1, 5]
    assert tf.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == TEMPLATE
    assert len(list((tmp_path / "out").glob("model-*.safetensors"))) > 1


def test_export_holds_about_one_shard_at_a_time(tmp_path):
    checkpoint = save_model(tmp_path / "run", tiny_model("llama", num_hidden_layers=12))
    read, alive, peaks = checkpoint.read, [], []

    def watched(key):
        tensor = read(key)
        alive.append(weakref.ref(tensor))
        peaks.append(sum(reference().nbytes for reference in alive if reference() is not None))
        return tensor

    checkpoint.read = watched
    export_checkpoint(checkpoint, tmp_path / "out", shard_bytes=8000)
    sizes = [tensor.nbytes for tensor in stored_in(tmp_path / "out").values()]
    assert max(peaks) <= 8000 + 2 * max(sizes) < sum(sizes) / 5


@pytest.mark.parametrize("config", [None, {"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}])
def test_a_users_own_module_exports_under_its_own_names(tmp_path, config):
    tensors = torch.nn.BatchNorm1d(3).state_dict()
    files = {"config.json": json.dumps(config).encode()} if config else {}
    export_checkpoint(save_tensors(tmp_path / "run", tensors, files), tmp_path / "out")
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors"), dict(tensors))


def test_an_occupied_folder_is_refused(tmp_path):
    checkpoint = save_model(tmp_path / "run", tiny_model("tied"))
    (out := tmp_path / "out").mkdir()
    (out / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match="already exists"):
        export_checkpoint(checkpoint, out)
    assert (out / "notes.txt").read_text() == "mine"
    (tmp_path / ".out.0123abcd.writing").mkdir()
    (out / "notes.txt").unlink()
    export_checkpoint(checkpoint, out)
    assert sorted(path.name for path in out.iterdir()) == ["config.json", "model.safetensors"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "run"]


def test_export_into_the_working_folder_keeps_that_folder(tmp_path, monkeypatch):
    checkpoint = save_model(tmp_path / "run", tiny_model("tied"))
    (tmp_path / "out").mkdir()
    monkeypatch.chdir(tmp_path / "out")
    main(["export", checkpoint.path, "."])
    assert sorted(os.listdir()) == ["config.json", "model.safetensors"]


def test_a_failed_export_leaves_nothing(tmp_path):
    model = tiny_model("tied")
    model.model.norm.weight.data[0] = 1e6
    with pytest.raises(UserError, match=r"model\.norm\.weight has values too large for fp16"):
        export_checkpoint(save_model(tmp_path / "run", model), tmp_path / "out", "fp16")
    assert os.listdir(tmp_path) == ["run"]


def test_weights_that_dont_fit_the_config_are_listed(tmp_path):
    model = tiny_model("llama")
    tensors = {name: value for name, value in model.state_dict().items() if name != "lm_head.weight"}
    with pytest.raises(UserError, match=r"only in the architecture: lm_head\.weight"):
        export_checkpoint(save_tensors(tmp_path / "run", tensors, files_of(model.config)), tmp_path / "out")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--dtype", "int4"], "fp32, bf16 or fp16"),
        (["--adapter"], "no adapter"),
        (["--shard_size", "x"], "2GB"),
    ],
)
def test_bad_options_are_refused_with_what_to_do(tmp_path, capsys, options, message):
    checkpoint = save_model(tmp_path / "run", tiny_model("tied"))
    with pytest.raises(SystemExit, match="2"):
        main(["export", checkpoint.path, str(tmp_path / "out"), *options])
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
