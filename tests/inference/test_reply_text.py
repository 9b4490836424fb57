import json
import shutil
from itertools import pairwise

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from megatrain.cli.main import main
from megatrain.inference.interface import Completion
from megatrain.inference.reply_text import opened_block, reply_text
from tests.runs import column, settings_for, train

OPENS_THOUGHT = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>{% endif %}"
)


@pytest.fixture(scope="module")
def tokenizer(assets):
    tokenizer = AutoTokenizer.from_pretrained(assets / "llama")
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=True)
    return tokenizer


@pytest.mark.parametrize(("truncated", "end"), [(False, ""), (True, "<|im_end|>")])
def test_only_the_stop_token_and_padding_are_dropped(tokenizer, truncated, end):
    ids = np.array(tokenizer.encode("<think>a<|pad|></think> cat<|im_end|>"))
    assert (
        reply_text(tokenizer, Completion(ids, np.zeros(len(ids)), truncated)) == f"<think>a</think> cat{end}"
    )


def test_a_reasoning_tag_that_the_template_left_open_is_found(tokenizer):
    def opened(end, written="a cat"):
        return opened_block(tokenizer, np.array(tokenizer.encode(f"{written}{end}")), written)

    tags = ["<think>", "<think>\n", "<seed:think>", "[THINK]", "<|START_THINKING|>", "◁think▷", "<reasoning>"]
    assert [opened(f"<|im_start|>assistant\n{tag}") for tag in tags] == tags
    others = [
        "<think>\n\n</think>\n\n",
        "[/THINK]",
        "<|END_THINKING|>",
        "<｜Assistant｜>",
        "<AI>",
        "<think>a",
    ]
    assert [end for end in others if opened(end)] == []
    assert opened("", written="a cat\n<think>\n") == ""


def model_that_says(assets, folder, tokenizer, tokens):
    """Its blocks add nothing, and its head turns each of the tokens into the next."""
    model = AutoModelForCausalLM.from_pretrained(assets / "llama", tie_word_embeddings=False)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.fill_("norm" in name)
        for place, (token, following) in enumerate(pairwise(tokens)):
            model.get_input_embeddings().weight[tokenizer.convert_tokens_to_ids(token), place] = 1
            model.lm_head.weight[tokenizer.convert_tokens_to_ids(following), place] = 10
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def test_rewards_samples_and_generate_see_tags_whoever_opened_them(assets, tokenizer, tmp_path, capsys):
    reply = ["<think>", "a", "<|pad|>", "</think>", "t", "<|im_end|>"]
    model_that_says(assets, tmp_path / "writes", tokenizer, [*tokenizer.tokenize("\n"), *reply])
    (shutil.copytree(tmp_path / "writes", tmp_path / "opens") / "chat_template.jinja").write_text(
        OPENS_THOUGHT
    )
    reward = {"function": "format", "options": {"pattern": "^<think>a</think>t$"}}
    by_stage = {"rl": {"rl.reward": reward, "rl.group_size": 2}, "sft": {"log.prompts": ["a cat"]}}
    for stage, changes in by_stage.items():
        runs = [
            settings_for(assets, stage, tmp_path / f"{name}-{stage}", changes)
            | {"model.path": str(tmp_path / name), "train.max_steps": 1, "optim.lr": 0.0}
            for name in ("writes", "opens")
        ]
        train(1, stage, *runs)
    for name in ("writes", "opens"):
        assert column(tmp_path / f"{name}-rl", "reward") == [1]
        sample = json.loads((tmp_path / f"{name}-sft" / "samples.jsonl").read_text())
        assert sample["completion"] == "<think>a</think>t"
        main(["generate", str(tmp_path / name), "--prompt", "a cat", "--device", "cpu"])
        assert capsys.readouterr().out == "<think>a</think>t\n"
