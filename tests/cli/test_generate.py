import io
import shutil

import pytest
import torch
from transformers import AutoTokenizer, GenerationConfig

from megatrain.cli.main import main
from megatrain.errors import printable
from tests.architectures import load_plainly
from tests.runs import settings_for, train


@pytest.fixture(scope="module")
def run(assets, tmp_path_factory):
    """An SFT run with LoRA that is long enough to end its turns."""
    folder = tmp_path_factory.mktemp("generate") / "run"
    train(
        1,
        "sft",
        settings_for(assets, "sft", folder, {"train.max_steps": 30, "optim.lr": 1e-2, "lora.rank": 4}),
    )
    return folder


def output_of(capsys, *arguments):
    main(
        ["generate", *map(str, arguments), "--precision", "fp32", "--device", "cpu", "--max_new_tokens", "20"]
    )
    return capsys.readouterr().out


def reply_of_transformers(folder, messages):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    ids = load_plainly(folder).generate(**inputs, max_new_tokens=20, do_sample=False)
    return tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


@pytest.mark.parametrize("place", [".", "checkpoints/step_000030", "final"])
def test_one_reply_is_that_of_transformers(run, place, capsys):
    expected = reply_of_transformers(run / "final", [{"role": "user", "content": "the cat"}])
    assert expected.strip()
    assert output_of(capsys, run / place, "--prompt", "the cat") == printable(expected) + "\n"


def test_a_chat_remembers_its_turns(run, capsys, monkeypatch):
    messages, replies = [{"role": "system", "content": "a stone"}], ""
    for line in ("the cat", "a red bird"):
        messages.append({"role": "user", "content": line})
        messages.append({"role": "assistant", "content": reply_of_transformers(run / "final", messages)})
        replies += printable(messages[-1]["content"]) + "\n"
    monkeypatch.setattr("sys.stdin", io.StringIO("the cat\n\na red bird\n"))
    assert output_of(capsys, "--model.path", run / "final", "--system", "a stone") == replies


def test_plain_text_is_continued_without_the_folders_sampling_defaults(assets, tmp_path, capsys):
    folder = shutil.copytree(assets / "gpt2", tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer("the cat", return_tensors="pt")
    whole = load_plainly(folder).generate(**prompt, max_new_tokens=20, eos_token_id=tokenizer.eos_token_id)
    GenerationConfig(do_sample=True, temperature=5.0, repetition_penalty=9.0).save_pretrained(folder)
    printed = output_of(capsys, folder, "--prompt", "the cat", "--plain")
    assert "the cat" + printed == printable(tokenizer.decode(whole[0], skip_special_tokens=True)) + "\n"


def test_sampling_follows_the_seed(assets, capsys):
    texts = [
        output_of(capsys, assets / "llama", "--prompt", "a", "--temperature", 3, "--seed", seed)
        for seed in (1, 1, 2)
    ]
    assert texts[0] == texts[1] != texts[2]


def test_a_model_cannot_drive_the_terminal(assets, tmp_path, capsys):
    folder = shutil.copytree(assets / "gpt2", tmp_path / "model")
    model, escape = load_plainly(assets / "gpt2"), AutoTokenizer.from_pretrained(folder).encode("\x1b")[-1]
    model.transformer.ln_f.weight.data.zero_()
    model.transformer.ln_f.bias.data = model.lm_head.weight.data[escape].mul_(100).clone()
    model.save_pretrained(folder)
    assert output_of(capsys, folder, "--prompt", "a") == "\\x1b" * 20 + "\n"


def test_a_diverged_model_is_reported(assets, tmp_path, capsys):
    folder = shutil.copytree(assets / "llama", tmp_path / "model")
    model = load_plainly(assets / "llama")
    torch.nn.init.constant_(model.model.norm.weight, torch.nan)
    model.save_pretrained(folder)
    with pytest.raises(SystemExit, match="2"):
        output_of(capsys, folder, "--prompt", "a", "--temperature", 1)
    assert "logits are not numbers" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--prompt", "a"], "name the model"),
        (["./absent", "--prompt", "a"], "there is no folder"),
        (["gpt2", "--prompt", "a", "--top_k", "3"], "set --temperature"),
        (["gpt2", "--prompt", "a", "--temperature", "-1"], "must be from 0"),
        (["gpt2", "--prompt", "a", "--plain", "--system", "b"], "--system needs a chat template"),
        (["gpt2", "--prompt", "a cat " * 200], "fill the model's positions"),
    ],
)
def test_mistakes_end_with_status_2_and_a_message(assets, arguments, message, capsys, monkeypatch):
    monkeypatch.chdir(assets)
    with pytest.raises(SystemExit, match="2"):
        output_of(capsys, *arguments)
    assert message in capsys.readouterr().err
