"""A run doesn't begin from a model other than the one that its settings seem to name."""

import shutil

import pytest
from tokenizers import Tokenizer
from transformers import AutoConfig, PreTrainedTokenizerFast

from megatrain.building.checks import require_fitting_settings, require_weights
from megatrain.building.start import StartingModel
from megatrain.config.schema import Config
from megatrain.config.stages import STAGES
from megatrain.data.tokenizer.training import train_tokenizer
from megatrain.errors import UserError
from tests.architectures import tiny_config
from tests.ranks import run_on_ranks
from tests.runs import errors_of, settings_for, status, train_stages


def start_of(path, **settings):
    return StartingModel.of(Config(model={"path": str(path), **settings}, data={"seq_len": 16}), chat=False)


@pytest.fixture
def weightless(assets, tmp_path):
    return shutil.copytree(
        assets / "llama", tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors")
    )


def refuse_and_train(refused, trained):
    train_stages(trained)
    return errors_of(refused)


def test_only_pretraining_takes_a_folder_without_weights_for_random_ones(assets, tmp_path, weightless):
    def run(stage, name, changes):
        return stage, settings_for(assets, stage, tmp_path / name, changes | {"train.max_steps": 1})

    bare, prompts = {"model.path": str(weightless)}, tmp_path / "prompts.jsonl"
    prompts.write_text('{"prompt": "the cat", "answer": "a"}\n' * 5)
    (tmp_path / "score.py").write_text("def score(completions, **_):\n    return [0.0] * len(completions)")
    rl = {"data.train": str(prompts), "rl.reward": f"{tmp_path}/score.py:score"}
    keys = [*["model.path"] * 5, "distill.teacher", "rl.ppo.value_model"]
    refused = [
        *(run(stage, stage, bare) for stage in ("sft", "dpo", "reward")),
        run("rl", "rl", bare | rl),
        run("distill", "student", bare | {"distill.teacher": str(assets / "llama")}),
        run("distill", "teacher", {"distill.teacher": str(weightless)}),
        run("rl", "value", rl | {"rl.algorithm": "ppo", "rl.ppo.value_model": str(weightless)}),
    ]
    trained = [run("pretrain", "text", bare), run("sft", "scratch", bare | {"model.from_scratch": True})]
    # A run that began from random weights goes on without the key, as older ones never had it.
    trained.append(("sft", trained[1][1] | {"model.from_scratch": False, "train.max_steps": 2}))
    (errors,) = run_on_ranks(1, refuse_and_train, refused, trained)
    for key, error in zip(keys, errors, strict=True):
        assert error.startswith(f"{key}: {weightless} has no weights"), error
    assert [status(tmp_path / name)["step"] for name in ("text", "scratch")] == [1, 2]


@pytest.mark.parametrize(
    "name",
    [
        "model.gguf",
        "model.safetensors.part",
        "model.onnx",
        "weights.npz",
        "model.bin",
        "model-00001-of-00002.safetensors",
        "original/00.pth",
    ],
)
def test_pretraining_refuses_a_folder_that_may_hold_weights_it_cannot_read(weightless, name):
    (weightless / "README.md").touch()
    require_weights(start_of(weightless), STAGES["pretrain"])
    (weightless / name).parent.mkdir(exist_ok=True)
    (weightless / name).touch()
    with pytest.raises(UserError, match=name):
        require_weights(start_of(weightless), STAGES["pretrain"])
    require_weights(start_of(weightless, from_scratch=True), STAGES["sft"])


def edited_tokenizer(assets, folder, renamed):
    """The model's own tokenizer, with tokens spelled otherwise."""
    text = (assets / "llama/tokenizer.json").read_text()
    for index, old in enumerate(renamed):
        assert f'"{old}"' in text
        text = text.replace(f'"{old}"', f'"@{index}@"')
    for index, new in enumerate(renamed.values()):
        text = text.replace(f'"@{index}@"', f'"{new}"')
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(text))
    tokenizer.add_tokens(["<more>"])
    tokenizer.save_pretrained(folder)
    return str(folder)


def test_a_tokenizer_may_add_tokens_and_rename_special_ones_but_not_move_or_replace_any(assets, tmp_path):
    first, second = map(str, list(start_of(assets / "llama").tokenizer.added_tokens_decoder.values())[-2:])
    for name, renamed in {"more": {}, "renamed": {second: "<|tool|>"}}.items():
        tokenizer = edited_tokenizer(assets, tmp_path / name, renamed)
        require_fitting_settings(start_of(assets / "llama", tokenizer=tokenizer))
    train_tokenizer(["uno dos tres cuatro cinco seis siete"] * 20, tmp_path / "foreign", 280)
    swapped = edited_tokenizer(assets, tmp_path / "swapped", {first: second, second: first})
    for tokenizer in (str(tmp_path / "foreign"), swapped):
        with pytest.raises(UserError, match="other ids than the model was trained with"):
            require_fitting_settings(start_of(assets / "llama", tokenizer=tokenizer))
        require_fitting_settings(start_of(assets / "llama", tokenizer=tokenizer, from_scratch=True))


def check_overrides(assets, folder, config, overrides):
    config.save_pretrained(folder)
    require_fitting_settings(start_of(folder, tokenizer=str(assets / "tokenizer"), overrides=overrides))


WINDOWED = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}


@pytest.mark.parametrize(
    ("family", "stored", "overrides", "advice"),
    [
        ("llama", {}, {"model_type": "mixtral"}, "name a model of that type"),
        ("llama", {}, {"architectures": ["MistralForCausalLM"]}, "the stage decides"),
        ("llama", {}, {"dtype": "bfloat16"}, "set precision"),
        ("llama", {}, {"eos_token_id": 77}, "model.tokenizer decides"),
        ("llama", {"num_moons": 1}, {"num_moons": 2}, "doesn't read that key"),
        ("qwen3", {}, {"sliding_window": 8}, "sets that to null again"),
        ("qwen3", WINDOWED, {"max_window_layers": 0}, "lists layer_types"),
    ],
)
def test_an_override_without_effect_is_refused(assets, tmp_path, family, stored, overrides, advice):
    with pytest.raises(UserError, match=f"{next(iter(overrides))} has no effect.*{advice}"):
        check_overrides(assets, tmp_path, tiny_config(family, **stored), overrides)


def test_overrides_that_change_the_model_or_repeat_its_values_pass(assets, tmp_path):
    cases = [
        ("llama", {"model_type": "llama", "hidden_size": 64, "num_hidden_layers": 3, "rope_theta": 5.0}),
        ("llama", {"vocab_size": 512, "tie_word_embeddings": False, "head_dim": None}),
        ("gpt2", {"hidden_size": 64, "num_hidden_layers": 1}),
        ("qwen3", WINDOWED | {"layer_types": None}),
        ("gemma3_text", {"sliding_window": 7, "num_hidden_layers": 4}),
    ]
    for family, overrides in cases:
        check_overrides(assets, tmp_path, tiny_config(family), overrides)
    check_overrides(assets, tmp_path, tiny_config("qwen3"), WINDOWED | {"layer_types": None})
    changed = start_of(tmp_path, tokenizer=str(assets / "tokenizer"), overrides=cases[3][1]).architecture
    assert changed.layer_types == ["full_attention", "sliding_attention"]


def test_a_size_given_beside_a_vision_models_text_config_is_refused(assets, tmp_path):
    vision = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1, "intermediate_size": 8}
    config = AutoConfig.for_model(
        "llava", text_config=tiny_config("llama").to_dict(), vision_config=vision, hidden_size=32
    )
    with pytest.raises(UserError, match=r"set text_config\.hidden_size"):
        check_overrides(assets, tmp_path, config, {"hidden_size": 64})
    with pytest.raises(UserError, match=r"vision_config\.layers_count has no effect"):
        check_overrides(assets, tmp_path, config, {"vision_config": {"layers_count": 2}})
    check_overrides(assets, tmp_path, config, {"text_config": {"hidden_size": 64}})
