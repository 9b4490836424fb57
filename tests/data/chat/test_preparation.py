import datetime
import json

import pytest
from transformers import AutoTokenizer, ByT5Tokenizer

from megatrain.data.batch import BadRecord
from megatrain.data.tokenizer.loading import tokenizer_fingerprint
from megatrain.errors import UserError
from tests.data.chat.templates import CHATML, GEMMA, LLAMA3, MISTRAL, Viewer, assistant, make_tokenizer, user

CHAT = [user("q"), assistant("a")]


def test_a_base_model_gets_the_shipped_template_and_its_tokens(tmp_path):
    tokenizer = make_tokenizer(control_tokens=[])
    size = len(tokenizer)
    viewer = Viewer(tokenizer)
    assert viewer.setup.new_token_ids == [size, size + 1]
    assert viewer.setup.stop_token_ids == [size + 1, tokenizer.eos_token_id]
    tokenizer.save_pretrained(tmp_path)
    saved = Viewer(AutoTokenizer.from_pretrained(tmp_path))
    assert saved.conversation(CHAT) == viewer.conversation(CHAT)
    assert saved.setup.new_token_ids == []
    assert saved.setup.stop_token_ids == viewer.setup.stop_token_ids
    assert saved.setup.fingerprint == viewer.setup.fingerprint
    assert tokenizer_fingerprint(saved.tokenizer) == tokenizer_fingerprint(tokenizer)
    assert saved.tokenizer.decode([size, size + 1], skip_special_tokens=True) == ""


@pytest.mark.parametrize(
    ("template", "stops"),
    [(LLAMA3, ["<|eot_id|>", "</s>"]), (GEMMA, ["<end_of_turn>", "</s>"]), (MISTRAL, ["</s>"])],
    ids=["llama3", "gemma", "mistral"],
)
def test_a_chat_model_keeps_its_template_and_stops_at_its_end_of_turn(template, stops):
    viewer = Viewer(template)
    assert viewer.tokenizer.chat_template == template
    assert viewer.tokenizer.convert_ids_to_tokens(viewer.setup.stop_token_ids) == stops
    assert viewer.setup.new_token_ids == []


def test_a_template_file_replaces_the_tokenizers(tmp_path, caplog):
    (tmp_path / "gemma.jinja").write_text(GEMMA)
    path = str(tmp_path / "gemma.jinja")
    without = Viewer(make_tokenizer(CHATML, control_tokens=[]), template=path)
    assert without.targets(CHAT) == ["a<end_of_turn>"]
    assert "list it in chat.special_tokens" in caplog.text
    viewer = Viewer(
        make_tokenizer(CHATML, control_tokens=[]), template=path, special_tokens=["<end_of_turn>"]
    )
    assert viewer.targets(CHAT) == ["a<end_of_turn>"]
    assert viewer.setup.new_token_ids == viewer.setup.stop_token_ids[:1] == [len(without.tokenizer)]


def test_the_shipped_template_can_be_asked_for():
    assert Viewer(GEMMA, template="chatml").targets(CHAT) == ["a<|im_end|>"]


def test_plain_text_leaves_a_base_model_as_it_is():
    viewer = Viewer(make_tokenizer(control_tokens=[]), plain_text=True)
    assert (viewer.tokenizer.chat_template, viewer.setup.new_token_ids) == (None, [])
    assert viewer.setup.stop_token_ids == [viewer.tokenizer.eos_token_id]
    with pytest.raises(BadRecord, match="turn it off"):
        viewer.conversation(CHAT)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}", "never learn to stop"),
        ("{{ messages[0].content }}{{ eos_token }}", "doesn't write the assistant's text"),
        (CHATML.replace("m.content", "m.content | reverse"), "once and unchanged"),
        (CHATML.replace("m.content", "m.content + m.content | length | string"), "rewrites"),
        (CHATML.replace("<|im_start|>assistant", "BOT:"), "generation prompt is not how"),
        ("{% for m in messages %}", "template failed"),
    ],
)
def test_a_template_whose_targets_cannot_be_found_is_refused(template, cause):
    with pytest.raises(UserError, match=cause):
        Viewer(template)


def test_a_missing_template_file_and_a_tokenizer_without_offsets_are_refused(tmp_path):
    with pytest.raises(UserError, match=r"chat\.template: can't read"):
        Viewer(template=str(tmp_path / "missing.jinja"))
    with pytest.raises(UserError, match=r"tokenizer\.json"):
        Viewer(ByT5Tokenizer())


def test_the_fingerprint_follows_what_changes_rows():
    changes = [
        {},
        {"template": "chatml"},
        {"train_on": "last"},
        {"plain_text": True},
        {"template_kwargs": {"a": 1}},
    ]
    assert len({json.dumps(Viewer(**change).setup.fingerprint) for change in changes}) == len(changes)


def test_a_printed_date_is_todays_unless_it_is_set():
    template = "{{ strftime_now('%d %b %Y') if strftime_now is defined }}" + CHATML
    viewer = Viewer(template)
    assert viewer.conversation(CHAT).startswith(viewer.setup.date.strftime("%d %b %Y"))
    assert (datetime.date.today() - viewer.setup.date).days in (0, 1)
    pinned = Viewer(template, date="2020-02-03")
    assert pinned.conversation(CHAT).startswith("03 Feb 2020<|im_start|>")
    assert pinned.tokenizer.chat_template == template
    assert Viewer().setup.date is None
