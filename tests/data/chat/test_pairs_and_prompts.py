import pytest

from megatrain.data.batch import BadRecord
from tests.data.chat.templates import MISTRAL, REASONING, Viewer, assistant, make_tokenizer, system, user

PROMPT = "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n"
GOOD, BAD = [user("q"), assistant("so good")], [user("q"), assistant("so bad")]


@pytest.fixture(scope="module")
def viewer():
    return Viewer()


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "q", "chosen": "so good", "rejected": "so bad"},
        {"prompt": GOOD[:1], "chosen": GOOD[1:], "rejected": BAD[1:]},
        {"prompt": "q", "chosen": GOOD[1], "rejected": BAD[1:]},
        {"prompt": None, "chosen": GOOD, "rejected": BAD},
        {"prompt": "q", "chosen": GOOD, "rejected": BAD, "messages": GOOD},
        {"prompt": GOOD[:1], "chosen": GOOD, "rejected": BAD},
        {"messages": GOOD, "chosen": GOOD, "rejected": BAD},
        {"messages": GOOD, "chosen": "so good", "rejected": "so bad"},
        {"instruction": "q", "chosen": "so good", "rejected": "so bad"},
        {
            "conversations": [{"from": "human", "value": "q"}],
            "chosen": {"from": "gpt", "value": "so good"},
            "rejected": {"from": "gpt", "value": "so bad"},
        },
    ],
)
def test_every_pair_format_scores_whole_answers_up_to_the_end_token(viewer, record):
    assert viewer.pair(record) == [PROMPT + "«so good<|im_end|>»", PROMPT + "«so bad<|im_end|>»"]
    row = viewer.encoder.pair(record).row
    assert viewer.tokenizer.decode(row.prompt) == PROMPT
    assert row.chosen_mask.all() and row.rejected_mask.all()


def test_shared_turns_are_the_prompt_and_later_questions_are_not_scored():
    shared = [user("p"), assistant("old"), user("q")]
    record = {
        "chosen": [*shared, assistant("a"), user("r"), assistant("b")],
        "rejected": [*shared, assistant("c")],
    }
    prompt = "<s>[INST] p [/INST] old</s>[INST] q [/INST]"
    assert Viewer(MISTRAL).pair(record) == [prompt + "« a</s>»[INST] r [/INST]« b</s>»", prompt + "« c</s>»"]


def test_a_prefill_in_one_conversation_only_is_not_scored():
    record = {"chosen": [*GOOD, user("r"), assistant("b")], "rejected": BAD}
    assert Viewer(REASONING).pair(record)[1] == PROMPT + "<think>\n«</think>so bad<|im_end|>»"


def test_a_prompt_that_merges_with_one_answer_is_still_shared():
    viewer = Viewer(plain_text=True)
    record = {"prompt": "q: ", "chosen": "Ax", "rejected": "bx"}
    assert viewer.pair(record) == ["<s>q:« Ax</s>»", "<s>q:« bx</s>»"]
    row = viewer.encoder.pair(record).row
    assert (len(row.prompt), len(row.chosen), len(row.rejected)) == (3, 3, 4)


def test_a_header_that_merges_with_one_answer_is_still_shared(viewer):
    assert viewer.pair({"prompt": "q", "chosen": "a", "rejected": "\nb"}) == [
        PROMPT[:-1] + "«\na<|im_end|>»",
        PROMPT[:-1] + "«\n\nb<|im_end|>»",
    ]


def test_whole_texts_are_split_where_they_differ(viewer):
    record = {"chosen": "H: q B: yes", "rejected": "H: q B: no"}
    assert viewer.pair(record) == ["<s>H: q B: «yes</s>»", "<s>H: q B: «no</s>»"]


def test_the_prompt_always_has_a_token():
    viewer = Viewer(make_tokenizer(adds_start=False, bos_token=None), plain_text=True)
    assert viewer.pair({"prompt": " ", "chosen": "A", "rejected": "b"}) == ["</s>« A</s>»", "</s>« b</s>»"]


def test_each_answer_is_truncated_alone():
    record = {"prompt": "q:", "chosen": "very long", "rejected": "no"}
    viewer = Viewer(seq_len=7, plain_text=True)
    assert viewer.pair(record) == ["<s>q:«very»", "<s>q:«no</s>»"]
    assert viewer.encoder.pair(record).counts == {"truncated": 1}
    encoded = Viewer(seq_len=3, plain_text=True).encoder.pair(record)
    assert (encoded.row, encoded.counts) == (None, {"truncated": 1, "no_target": 1})


def test_identical_answers_are_counted(viewer):
    assert viewer.encoder.pair({"chosen": GOOD, "rejected": GOOD}).counts == {"identical_answers": 1}


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"prompt": "q", "chosen": "a", "rejected": None}, r"has \['prompt', 'chosen'\].*`fields`"),
        ({"question": "why?", "chosen": "a", "rejected": "b"}, "may be its `question`.*`fields`"),
        ({"chosen": GOOD[1:], "rejected": BAD[1:]}, "no `prompt`"),
        ({"chosen": GOOD, "rejected": [user("q"), user("r")]}, "`rejected` has no assistant turn"),
    ],
)
def test_a_malformed_pair_is_refused(viewer, record, cause):
    with pytest.raises(BadRecord, match=cause):
        viewer.encoder.pair(record)


@pytest.mark.parametrize(
    ("record", "prompt"),
    [
        ({"prompt": "q"}, "q"),
        ({"prompt": PROMPT}, PROMPT),
        ({"prompt": [user("q")]}, [user("q")]),
        ({"messages": GOOD, "prompt": None}, [user("q")]),
        ({"instruction": "q", "input": ""}, [user("q")]),
    ],
)
def test_a_prompt_ends_in_the_generation_prompt_and_keeps_its_columns(viewer, record, prompt):
    row = viewer.encoder.prompt(record | {"answer": 4}).row
    assert viewer.tokenizer.decode(row.input_ids).removeprefix("<s>") == PROMPT
    assert (row.prompt, row.columns) == (prompt, {"answer": 4})


def test_a_prompts_ids_are_the_templates():
    viewer = Viewer(MISTRAL)
    chat = [system("s"), user("q")]
    expected = viewer.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert viewer.encoder.prompt({"prompt": chat}).row.input_ids.tolist() == expected


def test_a_long_prompt_is_left_out_and_counted():
    encoder = Viewer(seq_len=4, plain_text=True).encoder
    assert len(encoder.prompt({"prompt": "abc"}).row.input_ids) == 4
    encoded = encoder.prompt({"prompt": "abcd"})
    assert (encoded.row, encoded.counts) == (None, {"prompt_too_long": 1})
