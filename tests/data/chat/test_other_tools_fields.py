"""Records as other trainers' users write them."""

import json

import pytest
from tokenizers import processors

from megatrain.data.batch import BadRecord
from megatrain.data.events import named_fields, without_notes
from tests.data.chat.templates import (
    CHATML,
    LLAMA3,
    OWN_THOUGHT_BLOCK,
    Viewer,
    assistant,
    make_tokenizer,
    system,
    user,
)

END = "<|im_end|>"
EXCHANGE = [user("Ask"), assistant("Say")]
PADDED = {
    "input_ids": [70, 71, 72, 73, 1, 1, 1],
    "attention_mask": [1, 1, 1, 1, 1, 0, 0],
    "labels": [-100, -100, 72, 73, 1, -100, -100],
}


@pytest.fixture(scope="module")
def viewer():
    return Viewer()


def prompt_of(viewer, record):
    return viewer.tokenizer.decode(viewer.encoder.prompt(record).row.input_ids)


@pytest.mark.parametrize("spell", [json.dumps, repr, lambda messages: json.dumps(messages[0], indent=1)])
def test_messages_may_be_spelled_as_a_string_in_every_field(viewer, spell):
    given = {"prompt": [user("A tree?")], "chosen": [assistant("Oak.")], "rejected": [assistant("Brick.")]}
    prompt, chosen, rejected = map(spell, given.values())
    assert viewer.pair({"prompt": prompt, "chosen": chosen, "rejected": rejected}) == viewer.pair(given)
    expected = viewer.conversation(given["prompt"] + given["chosen"])
    assert viewer.conversation({"prompt": prompt, "completion": chosen}) == expected
    assert viewer.conversation({"instruction": prompt, "output": chosen}) == expected
    assert prompt_of(viewer, {"prompt": prompt}) == expected.partition("«")[0]
    assert viewer.encoder.prompt({"prompt": prompt}).row.prompt == given["prompt"]


@pytest.mark.parametrize(
    "text", ['[{"name": "Ann", "role": "cook"}]', '{"role": "user"}', json.dumps([user("x")])]
)
def test_json_that_is_no_reply_stays_the_text_to_learn(viewer, text):
    assert viewer.targets({"prompt": "q", "completion": text}) == [text + END]


def test_messages_in_broken_json_are_a_bad_record(viewer):
    with pytest.raises(BadRecord, match="`prompt` spells messages, but is not valid JSON"):
        viewer.conversation({"prompt": '[{"role": "user", "content": "a "b""}]', "completion": "a"})


@pytest.mark.parametrize("template", [CHATML, LLAMA3, OWN_THOUGHT_BLOCK])
def test_a_prompt_that_starts_the_reply_is_continued_as_transformers_does(template):
    viewer, started = Viewer(template), [user("What is 6 + 7?"), assistant("Working:")]
    expected = viewer.tokenizer.apply_chat_template(started, continue_final_message=True, tokenize=False)
    assert prompt_of(viewer, {"prompt": started}) == expected
    assert prompt_of(viewer, {"prompt": [started[0], assistant("Working: ")]}) == expected + " "
    assert viewer.conversation({"prompt": started, "completion": " 13"}).startswith(expected + "« 13<")


def test_a_completion_and_both_answers_of_a_pair_end_the_started_reply(viewer):
    started = [user("Coal?"), assistant("Coal is")]
    lead = f"<|im_start|>user\nCoal?{END}\n<|im_start|>assistant\nCoal is"
    assert (
        viewer.conversation({"prompt": started, "completion": [assistant(" black.")]})
        == f"{lead}« black.{END}»\n"
    )
    assert viewer.pair({"prompt": started, "chosen": " black.", "rejected": [assistant(" red.")]}) == [
        f"{lead}« black.{END}»",
        f"{lead}« red.{END}»",
    ]


def test_the_reply_that_ends_a_conversation_is_left_out_of_a_prompt_and_counted(viewer):
    assert prompt_of(viewer, {"messages": EXCHANGE}) == prompt_of(viewer, {"prompt": "Ask"})
    assert viewer.encoder.prompt({"messages": EXCHANGE}).counts == {"reply_dropped": 1}


@pytest.mark.parametrize(
    "mark",
    [
        *({name: False} for name in ("loss", "training", "label")),
        *({name: 0} for name in ("loss_weight", "loss_scale", "step_loss_mask")),
        {"loss": "False"},
        {"masked": True},
        {"train_detail": [{"begin_offset": 0, "end_offset": 3, "train": False}]},
    ],
)
def test_a_mark_against_training_leaves_the_reply_out(viewer, mark):
    chat = [user("3 x 3?"), assistant("Six.", **mark), user("Again."), assistant("Nine.", loss=True)]
    assert viewer.targets(chat) == ["Nine." + END]
    assert viewer.encoder.conversation({"messages": chat}).counts == {}
    chosen, _ = viewer.pair({"prompt": chat[:1], "chosen": chat[1:], "rejected": [assistant("Ten.")]})
    assert "\nSix." in chosen and "«Nine." in chosen


def test_marks_on_parts_of_a_reply_leave_those_out():
    tokenizer = make_tokenizer(CHATML)
    tokenizer.backend_tokenizer.post_processor = processors.ByteLevel(trim_offsets=False)
    viewer = Viewer(tokenizer)
    spans = [(0, 3, True), (4, 7, False), (8, 12, True)]
    detail = [{"begin_offset": first, "end_offset": last, "train": train} for first, last, train in spans]
    parts = [{"type": "text", "text": "one "}, {"type": "text", "text": "two ", "weight": 0}, "three"]
    for reply in (assistant("one two three", train_detail=detail), assistant(parts)):
        assert viewer.targets([user("q"), reply]) == ["one ", "three" + END]
    merged = ["one ", {"type": "text", "text": "A ", "weight": 0}, "And"]  # " A" is one token.
    assert viewer.targets([user("q"), assistant(merged)]) == ["one", " And" + END]


@pytest.mark.parametrize("mark", [{"label": False}, {"label": "FALSE"}, {"kto_tag": False}])
def test_an_answer_that_is_marked_as_bad_is_not_imitated(viewer, mark):
    encoded = viewer.encoder.conversation({"prompt": "Greet.", "completion": "Go away.", **mark})
    assert (encoded.row, without_notes(encoded.counts)) == (None, {"undesirable": 1})
    assert viewer.encoder.conversation({"prompt": "Greet.", "completion": "Hi.", "label": True}).counts == {}


@pytest.mark.parametrize(
    ("fields", "opening"),
    [
        ({"system_prompt": "Rule"}, [system("Rule"), user("Ask")]),
        ({"context": "Passage"}, [user("Ask\n\nPassage")]),
        ({"context": ["One", "Two"]}, [user("Ask\n\nOne\n\nTwo")]),
        ({"context": "Ask"}, [user("Ask")]),
        ({"context": [user("p"), assistant("o")]}, [user("p"), assistant("o"), user("Ask")]),
        ({"history": '[["p", "o"]]', "system": "s"}, [system("s"), user("p"), assistant("o"), user("Ask")]),
        ({"system_prompt": "", "context": "", "history": []}, [user("Ask")]),
    ],
)
def test_context_fields_are_part_of_the_prompt_in_every_stage(viewer, fields, opening):
    served = viewer.tokenizer.apply_chat_template(opening, add_generation_prompt=True, tokenize=False)
    for record in ({"prompt": "Ask"}, {"instruction": "Ask"}, {"messages": [user("Ask")]}):
        record |= fields
        row = viewer.conversation(record | {"completion": "Say"})
        assert row.replace("«o", "o").replace(END + "»", END) == f"{served}«Say{END}\n"
        assert viewer.pair(record | {"chosen": "Say", "rejected": "No"})[0] == f"{served}«Say{END}»"
        assert prompt_of(viewer, record) == served


@pytest.mark.parametrize(
    ("record", "names"),
    [
        ({"messages": EXCHANGE, "source": "web", "id": 7, "copy": "Ask", "blank": ""}, ["source"]),
        ({"messages": [system("Rule"), *EXCHANGE], "system": "Another rule"}, ["system"]),
        ({"prompt": "Ask", "completion": "Say", "input": "Passage", "weight": 0}, ["input", "weight"]),
        (
            {"messages": [user("Ask", note="Aside"), assistant("Say", loss_weight=0.5)]},
            ["loss_weight", "note"],
        ),
        (
            {"messages": EXCHANGE, "documents": [{"text": "Passage"}], **PADDED},
            sorted(["documents", *PADDED]),
        ),
    ],
)
def test_fields_that_go_nowhere_are_named(viewer, record, names):
    assert named_fields(viewer.encoder.conversation(record).counts) == names


@pytest.mark.parametrize("stage", ["conversation", "pair", "prompt"])
def test_a_record_with_images_is_bad(viewer, stage):
    encode = getattr(viewer.encoder, stage)
    record = {"prompt": "<image>What is it?", "completion": "a", "chosen": "a", "rejected": "b"}
    for media in (
        {"images": ["cat.png"]},
        {"image": {"bytes": b"x"}},
        {"image": "cat.jpg"},
        {"videos": ["a"]},
    ):
        with pytest.raises(BadRecord, match="only text can be trained on"):
            encode(record | media)
    for nothing in ({"images": []}, {"images": None}, {"images": "[]"}, {"image": "python:3.12"}):
        assert encode(record | nothing).row is not None


@pytest.mark.parametrize(
    "record",
    [
        PADDED,
        {name: json.dumps(values) for name, values in PADDED.items()},
        {"input_ids": [70, 71, 72, 73, 1], "completion_mask": [0, 0, 1, 1, 1]},
        {"input_ids": [70, 71, 72, 73, 1], "labels": [-100, 72, 73, 1, -100]},
    ],
)
def test_token_ids_are_trained_on_as_their_labels_say(viewer, record):
    row = viewer.encoder.conversation(record).row
    assert (row.input_ids.tolist(), row.loss_mask.tolist()) == ([70, 71, 72, 73, 1], [0, 0, 1, 1, 1])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"labels": [1]}, "a number for each"),
        ({"labels": [9] * 7}, "its token's id"),
        ({"attention_mask": [2] * 7}, "0 and 1"),
    ],
)
def test_masks_that_do_not_fit_the_ids_make_a_bad_record(viewer, change, cause):
    with pytest.raises(BadRecord, match=cause):
        viewer.encoder.conversation(PADDED | change)
