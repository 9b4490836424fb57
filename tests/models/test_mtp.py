import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import megatrain
from megatrain.checkpoint.export import export_checkpoint
from megatrain.checkpoint.reader import Checkpoint
from megatrain.cli.main import main
from megatrain.errors import UserError
from megatrain.models.hf.architecture import build_model
from megatrain.models.hf.flops import training_flops
from megatrain.models.hf.mtp import add_layers
from megatrain.models.hf.roles import find_roles
from megatrain.tasks.scoring import score_model
from tests.architectures import tiny_config
from tests.parallel.splits import EXACTING
from tests.prediction import (
    assert_trained_as_plainly,
    config_of,
    load_both,
    load_for_drafts,
    prediction_loss,
    saved_with_layers,
    trained_plainly,
)
from tests.reference import global_batches, next_token_loss
from tests.released.archive import unpack_runs
from tests.released.runs import RELEASES, STOP
from tests.runs import assert_identical, column, config_for, relative_error, settings_for

_PLAIN = EXACTING | {"train.max_steps": 2, "train.batch_size": 3}
_SLOW = [pytest.param(each, marks=pytest.mark.sweep) for each in ("glm4_moe", "qwen3_next", "qwen3_5_text")]
FAMILIES = ["deepseek_v3", "ernie4_5_moe", "qwen3_5_moe_text", *_SLOW]


def stored(folder):
    return load_file(f"{folder}/model.safetensors")


def shapes(folder):
    return {key: each.shape for key, each in stored(folder).items()}


def run(assets, stage, folder, *changes):
    settings = settings_for(
        assets, stage, folder, _PLAIN | {k: v for each in changes for k, v in each.items()}
    )
    megatrain.train(stage, settings)
    return settings


def assert_drafts(folder):
    model, prompt = load_for_drafts(folder), torch.arange(5, 11)[None]
    options = {"max_new_tokens": 4, "do_sample": False}
    assert torch.equal(model.generate(prompt, use_mtp=True, **options), model.generate(prompt, **options))


@pytest.mark.parametrize("family", FAMILIES)
def test_sft_trains_a_familys_own_layers_and_new_ones_get_the_same_keys(assets, tmp_path, family):
    source = saved_with_layers(assets, tmp_path / "source", family)
    unbalanced = {} if family == "qwen3_5_text" else {"moe.balance": "none"}
    settings = run(assets, "sft", tmp_path / "run", source, unbalanced)
    assert_trained_as_plainly(settings, *trained_plainly("sft", settings))
    assert shapes(tmp_path / "run/final") == shapes(tmp_path / "source")
    assert_drafts(tmp_path / "run/final")

    main(["average", *(str(tmp_path / name) for name in ("source", "run", "mean"))])
    export_checkpoint(Checkpoint.open(tmp_path / "mean"), tmp_path / "blend")
    before, after = stored(tmp_path / "source"), stored(tmp_path / "run/final")
    assert relative_error(stored(tmp_path / "blend"), {k: (before[k] + after[k]) / 2 for k in before}) < 1e-6

    scratch = {"model.from_scratch": True, "mtp.layers": 1, "train.max_steps": 1}
    run(assets, "pretrain", tmp_path / "new", source, scratch)
    assert shapes(tmp_path / "new/final") == shapes(tmp_path / "source")
    key = "mtp_num_hidden_layers" if "qwen3_5" in family else "num_nextn_predict_layers"
    assert json.loads((tmp_path / "new/final/config.json").read_text())[key] == 1


@pytest.mark.parametrize("changes", [{}, {"model.fast_path": False, "mtp.weight": 1.0}], ids=["fast", "own"])
def test_layers_are_added_to_a_llama_and_never_see_past_a_document(assets, tmp_path, changes):
    run(assets, "sft", tmp_path / "added", {"mtp.layers": 2, "optim.lr": 0, "train.max_steps": 1})
    own = {key: each for key, each in stored(tmp_path / "added/final").items() if "mtp" not in key}
    assert_identical(own, stored(assets / "llama"))
    assert_drafts(tmp_path / "added/final")

    added = {"model.path": str(tmp_path / "added/final")}
    settings = run(assets, "pretrain", tmp_path / "run", added, changes)
    assert_trained_as_plainly(settings, *trained_plainly("pretrain", settings))


def test_evaluation_gives_the_two_cross_entropies_apart(assets, tmp_path):
    (tmp_path / "eval.jsonl").write_text(
        "".join(json.dumps({"prompt": "a cat", "completion": "red " * n}) + "\n" for n in range(1, 6))
    )
    settings = run(
        assets, "sft", tmp_path / "run", {"mtp.layers": 1, "data.eval": str(tmp_path / "eval.jsonl")}
    )
    config = config_for("sft", settings | {"data.train": settings["data.eval"], "data.eval": None})
    rows = [row for batch in global_batches("sft", config, 2, epochs=1) for row in batch]
    both, scored = load_both(tmp_path / "run/final"), score_model(None, str(tmp_path / "run"), {})
    for key, loss in (
        ("eval_loss", next_token_loss(both.own, rows)),
        ("eval_mtp_loss", prediction_loss(both, rows)),
    ):
        assert [*column(tmp_path / "run", key), scored[key]] == pytest.approx([loss.item()] * 2, rel=1e-4)


def test_the_guard_takes_a_new_weight_at_a_resume_for_no_spike(assets, tmp_path):
    guarded = {"mtp.layers": 1, "train.max_steps": 5, "guard.start": 2, "guard.spikes": True}
    run(assets, "pretrain", tmp_path, guarded, {"train.stop_after": 3})
    run(assets, "pretrain", tmp_path, guarded, {"mtp.weight": 2.0})
    losses = column(tmp_path, "loss")
    assert losses[3] > 2 * losses[2] and column(tmp_path, "skipped") == [False] * 5


def test_weight_zero_and_other_stages_carry_the_layers_along_and_a_resume_keeps_to_that(assets, tmp_path):
    source = saved_with_layers(assets, tmp_path / "source", "deepseek_v3")
    run(assets, "dpo", tmp_path / "dpo", source, {"train.max_steps": 1})
    run(assets, "sft", tmp_path / "sft", source, {"mtp.weight": 0, "train.stop_after": 1})
    with pytest.raises(UserError, match="trains 0 prediction layer.* ask for 1"):
        run(assets, "sft", tmp_path / "sft", source, {"mtp.layers": 1})
    run(assets, "sft", tmp_path / "sft", source)
    assert "began without training multi-token" in (tmp_path / "sft/train.log").read_text()
    before = {key: each for key, each in stored(tmp_path / "source").items() if "layers.2." in key}
    for name in ("dpo", "sft"):
        assert_identical({key: stored(tmp_path / name / "final")[key] for key in before}, before)
        assert not column(tmp_path / name, "mtp_loss")


def test_a_released_versions_run_carries_its_sources_layers_from_its_resume_on(tmp_path, monkeypatch):
    monkeypatch.chdir(unpack_runs(tmp_path, "ec1fad6"))
    source = stored("models/llama") | (further := {"mtp.fc.weight": torch.randn(3, 2).bfloat16()})
    save_file({key: each.clone() for key, each in source.items()}, "models/llama/model.safetensors")
    settings = RELEASES["ec1fad6"].stopped["mix"].settings | {"output_dir": "runs/mix", "eval.max_batches": 1}
    for steps in (STOP + 1, STOP + 2):
        megatrain.train("pretrain", settings | {"train.max_steps": steps})
        assert shapes("runs/mix/final") == shapes("models/llama")
        assert_identical({key: stored("runs/mix/final")[key] for key in further}, further)


def test_lora_adapts_stored_layers_and_trains_new_ones_and_the_copies_follow_a_grown_vocabulary(
    assets, tmp_path
):
    source = saved_with_layers(assets, tmp_path / "source", "deepseek_v3", vocab_size=340)
    lora = {"lora.rank": 2, "mtp.layers": 2, "model.resize_embeddings": True, "optim.lr": 0.01}
    lora |= {"chat.special_tokens": [f"<extra{index}>" for index in range(60)]}
    settings = run(assets, "sft", tmp_path / "run", source, lora, {"train.stop_after": 1})
    export_checkpoint(Checkpoint.open(tmp_path / "run"), tmp_path / "merged")
    export_checkpoint(Checkpoint.open(tmp_path / "run"), tmp_path / "adapter", adapter=True)
    run(assets, "sft", tmp_path / "run", source, lora)
    rows = global_batches("sft", config_for("sft", settings), 2)[1]
    expected = prediction_loss(load_both(tmp_path / "merged"), rows).item()
    assert column(tmp_path / "run", "mtp_loss")[1] == pytest.approx(expected, rel=1e-4)

    before, after = stored(tmp_path / "source"), stored(tmp_path / "merged")
    assert torch.equal(after["model.layers.2.enorm.weight"], before["model.layers.2.enorm.weight"])
    assert not torch.equal(after["model.layers.2.eh_proj.weight"], before["model.layers.2.eh_proj.weight"])
    assert (after["model.layers.3.enorm.weight"] != 1).all() and len(after["lm_head.weight"]) > 340
    for number in (2, 3):
        assert torch.equal(
            after[f"model.layers.{number}.embed_tokens.weight"], after["model.embed_tokens.weight"]
        )
        assert torch.equal(after[f"model.layers.{number}.shared_head.head.weight"], after["lm_head.weight"])
    assert not [key for key in load_file(tmp_path / "adapter/adapter_model.safetensors") if "mtp" in key]
    unchanged = {"model.path": str(tmp_path / "adapter"), "optim.lr": 0, "train.max_steps": 1}
    run(assets, "sft", tmp_path / "next", unchanged)
    assert_identical(stored(tmp_path / "next/final"), after)


def test_a_config_that_states_layers_which_its_files_lack_trains_none_and_says_so(assets, tmp_path):
    shutil.copytree(assets / "llama", tmp_path / "source")
    AutoModelForCausalLM.from_config(config_of("glm4_moe")).save_pretrained(tmp_path / "source")
    run(assets, "sft", tmp_path / "run", {"model.path": str(tmp_path / "source"), "train.max_steps": 1})
    assert "its files have none, so none train" in (tmp_path / "run/train.log").read_text()
    assert shapes(tmp_path / "run/final") == shapes(tmp_path / "source")


def test_layers_that_cannot_train_are_refused_with_the_cause(assets, tmp_path):
    ernie, glm = (saved_with_layers(assets, tmp_path / each, each) for each in ("ernie4_5_moe", "glm4_moe"))
    for stage, changes, cause in [
        ("sft", {"model.path": str(assets / "gpt2"), "mtp.layers": 1}, "these can: DeepSeek-V3"),
        ("sft", ernie | {"mtp.layers": 2}, "a place for 1 such layer"),
        ("sft", glm | {"mtp.layers": 1, "model.overrides": {"num_hidden_layers": 1}}, "num_hidden_layers"),
        ("sft", {"mtp.weight": 0.1}, "set mtp.layers: 1"),
        ("dpo", {"mtp.layers": 1}, "would do nothing in dpo"),
    ]:
        with pytest.raises(UserError, match=cause):
            run(assets, stage, tmp_path / "run", changes)


def test_a_layer_costs_a_block_a_projection_and_the_output_layer():
    model, deeper = (
        add_layers(build_model(tiny_config("llama")), 1),
        tiny_config("llama", num_hidden_layers=3),
    )
    more = 6 * (64 * 32 * 30 + 384 * 32 * 25)
    assert training_flops(model, [10, 20], 25) == training_flops(deeper, [10, 20], 25) + more


@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe_text"])
def test_a_layers_parameters_have_the_roles_of_the_models_own(family):
    plain, roles = (
        find_roles(add_layers(build_model(config_of(family)), n), torch.device("cpu")) for n in (0, 1)
    )
    expected = {key.replace("model.layers.1", "mtp.layers.0.mtp_block"): each for key, each in plain.items()}
    expected["mtp.layers.0.post_norm.weight"] = plain["model.norm.weight"]
    assert (plain | expected).items() <= roles.items()
    kinds = [roles[f"mtp.layers.0.{part}.weight"].kind for part in ("enorm", "hnorm", "eh_proj")]
    assert kinds == ["vector", "vector", "matrix"]


@pytest.mark.parametrize("family", ["qwen3_5_moe", pytest.param("qwen3_5", marks=pytest.mark.sweep)])
def test_a_model_that_takes_images_gets_a_layer_under_the_keys_of_its_text_half(assets, tmp_path, family):
    text = saved_with_layers(assets, tmp_path / "text", f"{family}_text")["model.path"]
    tower = {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 16, "out_hidden_size": 32}
    config = AutoConfig.for_model(
        family, text_config=config_of(f"{family}_text").to_dict(), vision_config=tower
    )
    shutil.copytree(text, tmp_path / "whole")
    AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path / "whole")
    run(assets, "sft", tmp_path / "added", {"model.path": str(tmp_path / "whole"), "mtp.layers": 1})
    run(assets, "sft", tmp_path / "next", {"model.path": str(tmp_path / "added/final")})
    added, trained = stored(tmp_path / "added/final"), stored(tmp_path / "next/final")
    further = {key: shape for key, shape in shapes(text).items() if key.startswith("mtp.")}
    assert shapes(tmp_path / "next/final") == shapes(tmp_path / "whole") | further
    assert not [key for key in further if torch.equal(added[key], trained[key]) and ".experts." not in key]
    assert AutoConfig.from_pretrained(tmp_path / "next/final").text_config.mtp_num_hidden_layers == 1


@pytest.mark.sweep
def test_compiled_and_recomputed_layers_give_the_same_update(assets, tmp_path):
    source = saved_with_layers(assets, tmp_path / "source", "ernie4_5_moe", moe_layer_start_index=2)
    settings = run(
        assets, "sft", tmp_path / "run", source, {"compile": True, "model.activation_checkpointing": "full"}
    )
    assert_trained_as_plainly(settings, *trained_plainly("sft", settings))
