"""Reward models in a run, against `transformers` scoring one conversation at a time."""

import json

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, BertConfig

from tests.ranks import run_on_ranks
from tests.runs import FSDP, ZERO, settings_for, tensors, train_here

PROMPTS = ["the cat", "a red bird sees the small house", "dog"]


def train_all(assets, folder):
    train_here("reward", settings_for(assets, "reward", folder / "ours", {"train.max_steps": 1}))
    rewards = [{"model": str(folder / "ours")}, {"model": str(folder / "encoder")}]
    shared = {
        "data.train": str(folder / "prompts.jsonl"),
        "train.batch_size": 3,
        "train.max_steps": 1,
        "train.micro_batch_size": 2,
        "rl": {"reward": rewards, "group_size": 2, "max_new_tokens": 5, "log_completions": 6},
    }
    ppo = {"rl.algorithm": "ppo", "rl.ppo.value_model": str(folder / "ours"), "optim.lr": 0}
    for name, changes in {"fsdp": FSDP, "zero3": ZERO[3] | ppo}.items():
        train_here("rl", settings_for(assets, "rl", folder / name, shared | changes))


@pytest.fixture(scope="module")
def runs(assets, toy, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reward_models")
    (folder / "prompts.jsonl").write_text(
        "".join(json.dumps({"prompt": prompt}) + "\n" for prompt in PROMPTS)
    )
    # An encoder, with another tokenizer and no chat template.
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    torch.manual_seed(0)
    config = BertConfig(vocab_size=8, num_labels=1, initializer_range=0.5, **sizes)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(folder / "encoder")
    AutoTokenizer.from_pretrained(toy / "llama").save_pretrained(folder / "encoder")
    run_on_ranks(2, train_all, assets, folder)
    return folder


@pytest.mark.parametrize("engine", ["fsdp", "zero3"])
@pytest.mark.parametrize(("name", "path"), [("ours", "ours/final"), ("encoder", "encoder")])
def test_scores_are_those_of_transformers(runs, engine, name, path):
    model, tokenizer = (
        kind.from_pretrained(runs / path) for kind in (AutoModelForSequenceClassification, AutoTokenizer)
    )
    samples = [json.loads(line) for line in (runs / engine / "samples.jsonl").read_text().splitlines()]
    assert len(samples) == 6
    for sample in samples:
        prompt, completion = sample["prompt"], sample["completion"]
        if name == "ours":
            turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": completion}]
            inputs = tokenizer.apply_chat_template(turns, return_tensors="pt")
        else:
            inputs = tokenizer(prompt, completion, return_tensors="pt")
        assert sample[f"reward/{name}"] == pytest.approx(model(**inputs).logits.item(), abs=1e-5)


def test_the_value_model_can_start_from_a_reward_model(runs):
    value, reward = tensors(runs / "zero3", "value/model/"), tensors(runs / "ours")
    assert value.keys() == reward.keys()
    assert all(value[name].equal(reward[name]) for name in reward)
