import json

import pytest
from transformers import AutoTokenizer

from megatrain.errors import UserError
from tests.architectures import load_plainly
from tests.ranks import run_on_ranks
from tests.runs import ZERO, assert_identical, config_for, settings_for, tensors, train, train_here

PROMPTS = ["the cat", "a red\x1b[0m stone sees"]
WATCHED = {"log.prompts": PROMPTS, "log.sample_every": 2, "log.sample_tokens": 6, "train.max_steps": 3}


def samples(folder):
    return [json.loads(line) for line in (folder / "samples.jsonl").read_text().splitlines()]


def test_answers_are_the_models_own_and_leave_training_as_it_was(assets, tmp_path):
    dropout = {"model.overrides": {"attention_dropout": 0.3}, "train.max_steps": 3} | ZERO[3]
    train(
        2,
        "sft",
        settings_for(assets, "sft", tmp_path / "plain", dropout),
        settings_for(assets, "sft", tmp_path / "watched", dropout | WATCHED),
    )
    assert_identical(tensors(tmp_path / "watched"), tensors(tmp_path / "plain"))
    found = samples(tmp_path / "watched")
    assert [(each["step"], each["prompt"]) for each in found] == [
        (n, text) for n in (2, 3) for text in PROMPTS
    ]
    model, tokenizer = (
        load(tmp_path / "watched/final") for load in (load_plainly, AutoTokenizer.from_pretrained)
    )
    for each in found[2:]:
        turns = [{"role": "user", "content": each["prompt"]}]
        inputs = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=6, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        assert each["completion"] == tokenizer.decode(ids, skip_special_tokens=True) != ""
    assert "\x1b" not in (tmp_path / "watched/train.log").read_text()


def test_a_base_models_samples_have_the_same_randomness_at_every_step(assets, tmp_path):
    train(1, "pretrain", settings_for(assets, "pretrain", tmp_path, WATCHED | {"optim.lr": 0.0}))
    texts = [each["completion"] for each in samples(tmp_path)]
    assert texts[:2] == texts[2:] and all(texts) and texts[0] != texts[1]


def test_prompts_that_cannot_be_answered_are_refused(assets, tmp_path):
    with pytest.raises(UserError, match=r"log\.prompts doesn't apply to reward"):
        config_for("reward", settings_for(assets, "reward", tmp_path, WATCHED))
    changes = WATCHED | {"model.path": str(assets / "gpt2"), "log.sample_tokens": 128}
    with pytest.raises(AssertionError, match=r"UserError: log\.prompts: .* don't fit the model's positions"):
        run_on_ranks(1, train_here, "pretrain", settings_for(assets, "pretrain", tmp_path, changes))
