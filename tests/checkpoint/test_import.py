import os
import pickle
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers as tf
from safetensors.torch import load_file

from megatrain.checkpoint.importing.foreign import load_pickle, load_torch_file
from megatrain.checkpoint.importing.importer import import_checkpoint
from megatrain.checkpoint.reader import Checkpoint
from megatrain.cli.main import main
from megatrain.errors import UserError
from tests.checkpoint.other_trainers import STEPS, ZERO, new_model, save_all, train
from tests.checkpoint.saving import assert_holds
from tests.checkpoint.tiny_models import TEMPLATE, load_whole, logits_of, tiny_model, tiny_tokenizer
from tests.ranks import run_on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
FSDP = ["dcp_nested", "dcp_flat", "accelerate_sharded", "accelerate_full"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trainers")
    for part in (new_model().config, tiny_tokenizer(), tf.GenerationConfig(eos_token_id=[1, 5])):
        part.save_pretrained(folder / "model")
    run_on_ranks(2, save_all, folder)
    return folder


@pytest.fixture(scope="module")
def reference():
    model = new_model()
    return model, train(model)


@pytest.mark.parametrize("trainer", [*ZERO, *FSDP])
def test_imported_weights_and_moments_equal_plain_training(saved, reference, tmp_path, trainer):
    model, optimizer = reference
    main(["import", str(saved / trainer), str(tmp_path / "in"), "--model.path", str(saved / "model")])
    checkpoint = Checkpoint.open(tmp_path / "in")
    checkpoint.verify()
    expected = {}
    for name, parameter in model.named_parameters():
        expected[f"model/{name}"] = parameter
        for moment in ("exp_avg", "exp_avg_sq"):
            expected[f"optimizer/{moment}/{name}"] = optimizer.state[parameter].get(moment, 0 * parameter)
    torch.testing.assert_close(
        {key: checkpoint.read(key) for key in checkpoint.shapes}, expected, rtol=1e-4, atol=1e-7
    )
    assert checkpoint.state["progress"] == {"step": STEPS}
    assert checkpoint.state["optimizer"] == {"name": "adamw", "scalars": {"step": STEPS}}


@pytest.mark.parametrize("trainer", ["zero2_bf16", "zero3_bf16"])
def test_a_bf16_run_gives_the_fp32_masters_that_deepspeeds_own_script_does(saved, tmp_path, trainer):
    import_checkpoint(saved / trainer, tmp_path / "in", str(saved / "model"))
    checkpoint = Checkpoint.open(tmp_path / "in")
    expected = torch.load(saved / trainer / "consolidated.pt")
    del expected["lm_head.weight"]
    stored = {name: checkpoint.read(f"model/{name}") for name in checkpoint.weight_shapes()}
    torch.testing.assert_close(stored, dict(expected), rtol=0, atol=0, check_dtype=False)
    assert not torch.equal(stored["model.norm.weight"], stored["model.norm.weight"].bfloat16().float())


def test_an_imported_checkpoint_exports_with_the_sources_logits_and_tokenizer(saved, reference, tmp_path):
    import_checkpoint(saved / "zero3" / f"global_step{STEPS}", tmp_path / "in", str(saved / "model"))
    main(["export", str(tmp_path / "in"), str(tmp_path / "out")])
    loaded = load_whole(tmp_path / "out")
    torch.testing.assert_close(logits_of(loaded), logits_of(reference[0]))
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert loaded.generation_config.eos_token_id == [1, 5]
    assert tf.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == TEMPLATE


def test_our_own_store_saves_over_real_gloo(saved):
    assert_holds(Checkpoint.open(saved / "ours"), 2)


@pytest.mark.parametrize(
    ("trainer", "lost", "message"),
    [
        ("zero2", "*/*rank_1*optim_states.pt", "saved by 2 ranks"),
        ("dcp_nested", "__1_0.distcp", "__1_0.distcp"),
    ],
)
def test_a_missing_ranks_file_is_named(saved, tmp_path, trainer, lost, message):
    source = shutil.copytree(saved / trainer, tmp_path / "source")
    next(source.glob(lost)).unlink()
    with pytest.raises(UserError, match=message):
        import_checkpoint(source, tmp_path / "in", str(saved / "model"))
    assert os.listdir(tmp_path) == ["source"]


@pytest.mark.parametrize("trainer", ["zero1", "dcp_flat", "dcp_nested"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_hidden_layers": 1}, "only in the checkpoint: model.layers.1"),
        ({"num_hidden_layers": 3}, "only in the model: model.layers.2"),
        ({"vocab_size": 40}, r"embed_tokens.weight \[37, 15\] and \[40, 15\]"),
    ],
)
def test_the_wrong_model_is_refused_with_the_difference(saved, tmp_path, trainer, change, message):
    tf.AutoConfig.from_pretrained(saved / "model", **change).save_pretrained(tmp_path / "model")
    with pytest.raises(UserError, match=message):
        import_checkpoint(saved / trainer, tmp_path / "in", str(tmp_path / "model"))


def test_compiled_and_unfused_weights_without_an_optimizer_import(tmp_path):
    model = tiny_model("mixtral")
    model.save_pretrained(tmp_path / "model")
    weights = {
        f"_orig_mod.{key}": value for key, value in load_file(tmp_path / "model/model.safetensors").items()
    }
    dcp.save({"model": weights}, checkpoint_id=tmp_path / "source", no_dist=True)
    import_checkpoint(tmp_path / "source", tmp_path / "in", str(tmp_path / "model"))
    checkpoint = Checkpoint.open(tmp_path / "in")
    stored = {name: checkpoint.read(f"model/{name}") for name in checkpoint.weight_shapes()}
    torch.testing.assert_close(stored, dict(model.named_parameters()))
    assert "optimizer" not in checkpoint.state
    assert sorted(checkpoint.model_files()) == ["config.json", "generation_config.json"]


def test_a_folder_of_no_known_trainer_is_refused(tmp_path):
    tiny_model("tied").save_pretrained(tmp_path / "model")
    with pytest.raises(UserError, match="needs no import"):
        import_checkpoint(tmp_path / "model", tmp_path / "in", str(tmp_path / "model"))


def test_functions_named_in_a_pickle_are_never_called(tmp_path):
    class Copies:
        def __reduce__(self):
            return shutil.copyfile, (__file__, str(tmp_path / "called"))

    content = {"settings": Copies(), "step": 3}
    torch.save(content, tmp_path / "torch.pt")
    (tmp_path / "plain").write_bytes(pickle.dumps(content))
    assert load_torch_file(tmp_path / "torch.pt")["step"] == load_pickle(tmp_path / "plain")["step"] == 3
    assert not (tmp_path / "called").exists()
