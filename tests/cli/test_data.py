import json

import pytest
from transformers import LlamaConfig

from megatrain.cli.main import main
from tests.data.reading import END, byte_tokenizer, jsonl, write

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A folder without weights: nothing here may need them."""
    folder = tmp_path_factory.mktemp("model")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    LlamaConfig(vocab_size=258, bos_token_id=None, eos_token_id=END, **sizes).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    write(folder / "chat_template.jinja", TEMPLATE)
    return str(folder)


@pytest.fixture
def command(model, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")

    def call(words, content):
        given = ["--model.path", model, "--data.train", write(tmp_path / "a.jsonl", content)]
        main(["data", *words.split(), *given, "--data.shuffle", "false", "--train.batch_size", "1"])
        return capsys.readouterr()

    return call


def test_json_has_one_object_per_row_and_nothing_else(command, tmp_path):
    noisy = write(tmp_path / "f.py", "def f(record):\n    print('noise')\n    return record")
    printed = command(
        f"show pretrain --json --data.seq_len 4 --data.transform {noisy}:f", jsonl(["ab", "cd"])
    )
    assert [json.loads(line) for line in printed.out.splitlines()] == [
        {"input_ids": [97, 98, END, 99], "position_ids": [0, 1, 2, 0], "loss_mask": [0, 1, 1, 0]},
        {"input_ids": [100, END], "position_ids": [0, 1], "loss_mask": [0, 1]},
    ]
    assert "true" not in printed.out


def test_rows_limits_the_output(command):
    assert (
        len(command("show pretrain --json --rows 2 --data.seq_len 4", jsonl(["a" * 99])).out.splitlines())
        == 2
    )


def test_text_marks_targets_and_documents_and_escapes_control_characters(command):
    printed = command("show pretrain", jsonl(["é\x1b[2J", "two"])).out
    assert "--- document 1\n«é\\x1b[2J</s>»\n--- document 2\nt«wo</s>»" in printed
    assert "a.jsonl:1" in printed and "\x1b" not in printed


def test_a_terminal_gets_colours(command, monkeypatch):
    monkeypatch.delenv("NO_COLOR")
    monkeypatch.setenv("FORCE_COLOR", "1")
    printed = command("show sft", jsonl([{"prompt": "Hi", "completion": "Yo"}])).out
    assert "\x1b[32mYo</s>\x1b[0m" in printed


def test_a_pair_shows_both_answers_as_one_row(command):
    content = jsonl([{"prompt": "Hi", "chosen": "Yes", "rejected": "No"}])
    [line] = command("show dpo --json", content).out.splitlines()
    assert json.loads(line)["position_ids"].count(0) == 2
    printed = command("show dpo", content).out
    assert printed.index("--- chosen") < printed.index("«Yes</s>»") < printed.index("--- rejected")


def test_show_keeps_the_limit_on_bad_rows(command, capsys):
    content = b"oops\n" + jsonl(["a"]) + b"oops\n"
    assert "a.jsonl:3: not valid JSON" in command("show pretrain --json --data.max_bad_rows 2", content).err
    for limit in (0, 1):
        with pytest.raises(SystemExit, match="2"):
            command(f"show pretrain --data.max_bad_rows {limit}", content)
        assert f"a.jsonl:{1 + 2 * limit}: not valid JSON" in capsys.readouterr().err.splitlines()[-1]


def test_stats_counts_packed_rows_and_lists_bad_lines(command):
    content = jsonl(["abc", "de"]) + b"oops\n" + jsonl(["f"])
    found = json.loads(command("stats pretrain --json --data.seq_len 4", content).out)
    assert [found[key] for key in ("rows", "tokens", "documents", "targets", "bad_rows")] == [3, 9, 3, 5, 1]
    assert (found["lengths"]["min"], found["lengths"]["median"], found["share_read"]) == (1, 4, 1)
    assert "a.jsonl:3: not valid JSON" in command("stats pretrain", content).out


def test_stats_gives_the_shares_truncated_and_supervised(command):
    turns = [{"role": "user", "content": "q"}]
    rows = [{"messages": [*turns, {"role": "assistant", "content": "a" * n}]} for n in (2, 2, 2, 99)]
    printed = command("stats sft --data.seq_len 40", jsonl(rows)).out
    prompt = len("user:q") + 1 + len("assistant:")
    supervised = (3 * 3 + 40 - prompt) / (3 * (prompt + 3) + 40)
    assert "share truncated      25.0%" in printed and f"share supervised     {supervised:.1%}" in printed


def test_allowed_losses_are_counted_and_unused_fields_are_warned_of_once(command, caplog):
    record = {"instruction": "q", "output": "a", "category": "trivia", "tools": [{"name": "book_room"}]}
    summary = json.loads(command("stats sft --json --chat.allow_dropped [tools]", jsonl([record] * 3)).out)
    assert (summary["events"], summary["unused_fields"]) == ({"tools_dropped": 3}, ["category"])
    (unused,) = caplog.messages
    assert "`category`" in unused and "data.fields" in unused
