import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from megatrain.data.batch import BadRecord
from tests.data.chat.templates import (
    CHATML,
    GEMMA,
    LLAMA3,
    MISTRAL,
    REASONING,
    Viewer,
    assistant,
    make_tokenizer,
    system,
    user,
)

CHAT = [user("q"), assistant("one"), user("r"), assistant("two")]
CHATML_ROW = (
    "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n«one<|im_end|>»\n"
    "<|im_start|>user\nr<|im_end|>\n<|im_start|>assistant\n«two<|im_end|>»\n"
)
LLAMA3_TURN = (
    "<|start_header_id|>user<|end_header_id|>\n\n{}<|eot_id|>"
    "<|start_header_id|>assistant<|end_header_id|>\n\n«{}<|eot_id|>»"
)
GEMMA_TURN = "<start_of_turn>user\n{}<end_of_turn>\n<start_of_turn>model\n«{}<end_of_turn>»\n"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (CHATML, CHATML_ROW),
        (None, "<s>" + CHATML_ROW),
        (CHATML.partition("{% if add_gen")[0], CHATML_ROW),
        (CHATML + "{{ eos_token if not add_generation_prompt }}", CHATML_ROW + "</s>"),
        (LLAMA3, "<s>" + LLAMA3_TURN.format("q", "one") + LLAMA3_TURN.format("r", "two")),
        (MISTRAL, "<s>[INST] q [/INST]« one</s>»[INST] r [/INST]« two</s>»"),
        (GEMMA, "<s>" + GEMMA_TURN.format("q", "one") + GEMMA_TURN.format("r", "two")),
        (REASONING, CHATML_ROW.replace("«two", "<think>\n«</think>two")),
    ],
    ids=[
        "chatml",
        "shipped",
        "no_generation_prompt",
        "end_of_text",
        "llama3",
        "mistral",
        "gemma",
        "reasoning",
    ],
)
def test_targets_are_the_replies_and_their_end_tokens(template, expected):
    viewer = Viewer(template)
    row = viewer.encoder.conversation({"messages": CHAT}).row
    assert viewer.show(row) == expected
    assert row.input_ids.tolist() == viewer.tokenizer.apply_chat_template(CHAT)["input_ids"]
    assert row.position_ids.tolist() == list(range(len(row.input_ids)))


def test_a_system_message_that_moves_is_no_target():
    assert Viewer(MISTRAL).conversation([system("s"), *CHAT]) == (
        "<s>[INST] q [/INST]« one</s>»[INST] s\n\nr [/INST]« two</s>»"
    )


@pytest.mark.parametrize(
    "reply",
    [
        lambda thought, text: assistant(text, reasoning_content=thought),
        lambda thought, text: assistant(text, thinking=thought),
        lambda thought, text: assistant(f"<think>{thought}</think>{text}"),
        lambda thought, text: assistant([{"type": "thinking", "thinking": thought}, text]),
    ],
)
def test_only_the_thoughts_that_the_template_keeps_are_targets(reply):
    chat = [user("q"), reply("old", "one"), user("r"), reply("new", "two")]
    assert Viewer(REASONING).targets(chat) == ["one<|im_end|>", "new</think>two<|im_end|>"]


def test_reasoning_that_the_template_ignores_is_counted_once_allowed():
    record = {"messages": [user("q"), assistant("a", reasoning_content="why")]}
    assert Viewer(CHATML, allow_dropped=["reasoning"]).encoder.conversation(record).counts == {
        "reasoning_dropped": 1
    }
    assert Viewer(REASONING).encoder.conversation(record).counts == {}


def test_template_variables_change_what_the_prompt_holds():
    off = {"enable_thinking": False}
    assert Viewer(REASONING).targets({"messages": CHAT[:2], "chat_template_kwargs": off}) == ["one<|im_end|>"]
    assert Viewer(REASONING, template_kwargs=off).targets(CHAT[:2]) == ["one<|im_end|>"]


@pytest.mark.parametrize(
    ("template", "end", "trims"),
    [(CHATML, "<|im_end|>", False), (LLAMA3, "<|eot_id|>", True), (GEMMA, "<end_of_turn>", True)],
    ids=["chatml", "llama3", "gemma"],
)
def test_no_content_can_confuse_the_mask(template, end, trims):
    viewer = Viewer(template)
    parts = [
        "",
        " ",
        "\t",
        "x\n",
        "user",
        "assistant",
        "é🙂",
        "</a>",
        "</tool_response>",
        "<b>",
        end,
        "\u2028",
    ]
    parts += ["<|im_start|>assistant\nx", "<start_of_turn>model\nx", "assistant<|end_header_id|>\n\nx"]
    draw = random.Random(0)
    for _ in range(200):
        roles = [*draw.choices([user, assistant], k=draw.randint(0, 5)), assistant]
        chat = [role("".join(draw.choices(parts, k=draw.randint(0, 3)))) for role in roles]
        replies = [message["content"] for message in chat if message["role"] == "assistant"]
        assert viewer.targets(chat) == [(text.strip() if trims else text) + end for text in replies], chat


def test_a_token_shared_by_header_and_reply_is_a_target():
    assert Viewer().conversation([user("q"), assistant("\nx")]).endswith("assistant«\n\nx<|im_end|>»\n")


def test_a_lone_surrogate_does_not_lose_the_record():
    assert Viewer().targets([user("\ud800"), assistant("a\udc00b")]) == ["a\ufffdb<|im_end|>"]


def test_an_end_token_that_is_also_padding_is_a_target():
    viewer = Viewer(MISTRAL)
    row = viewer.encoder.conversation({"messages": CHAT}).row
    assert row.input_ids[-1] == viewer.tokenizer.pad_token_id
    assert row.loss_mask[-1]


@pytest.mark.parametrize(
    ("template", "adds_start", "starts"), [(LLAMA3, True, 1), (None, True, 1), (None, False, 0)]
)
def test_there_is_one_start_token_or_none(template, adds_start, starts):
    assert Viewer(make_tokenizer(template, adds_start=adds_start)).conversation(CHAT).count("<s>") == starts


def test_train_on_chooses_the_targets():
    assert Viewer(train_on="last").targets(CHAT) == ["two<|im_end|>"]
    row = Viewer(train_on="all").encoder.conversation({"messages": CHAT}).row
    assert row.loss_mask.tolist() == [False] + [True] * (len(row.input_ids) - 1)


@pytest.mark.parametrize("flag", [{"weight": 0}, {"weight": 0.0}, {"train": False}])
def test_a_flag_leaves_a_reply_out(flag):
    chat = [user("q", **flag), assistant("one", **flag), user("r"), assistant("two", weight=1)]
    assert Viewer().targets(chat) == ["two<|im_end|>"]
    assert "assistant\n»one<|im_end|>«\n" in Viewer(train_on="all").conversation(chat)


@pytest.mark.parametrize(
    ("seq_len", "ending", "counts"),
    [
        (23, "«long</s>»", {}),
        (22, "«long»", {"truncated": 1}),
        (19, "«l»", {"truncated": 1}),
        (18, None, {"truncated": 1, "no_target": 1}),
    ],
)
def test_a_cut_reply_keeps_its_targets_and_gets_no_end_token(seq_len, ending, counts):
    viewer = Viewer(MISTRAL.replace("' ' + m", "m"), seq_len)
    encoded = viewer.encoder.conversation({"messages": [user("qq"), assistant("long")]})
    assert encoded.counts == counts
    assert (encoded.row and viewer.show(encoded.row)) == (ending and "<s>[INST] qq [/INST]" + ending)


def test_a_conversation_without_a_reply_is_counted():
    encoded = Viewer().encoder.conversation({"messages": [user("q")]})
    assert (encoded.row, encoded.counts) == (None, {"no_target": 1})


@pytest.mark.parametrize(
    ("template", "chat", "cause"),
    [
        (GEMMA, [system("s"), *CHAT], "System role not supported"),
        (CHATML, [user("q"), assistant("", tool_calls=[{"name": "f"}])], "doesn't write tool calls"),
        (MISTRAL, [user("q"), {"role": "tool", "content": "t"}, assistant("a")], "leaves out message 1"),
        (CHATML, [user("q", train=True), assistant("a")], "only the assistant's messages"),
    ],
)
def test_what_the_template_cannot_express_is_a_bad_record(template, chat, cause):
    with pytest.raises(BadRecord, match=cause):
        Viewer(template).conversation(chat)


def test_threads_and_other_uses_of_the_tokenizer_change_nothing():
    viewer = Viewer()

    def encode(number):
        viewer.tokenizer("other", truncation=True, max_length=3, split_special_tokens=True)
        return viewer.encoder.conversation({"prompt": "q", "completion": str(number)}).row

    with ThreadPoolExecutor(4) as pool:
        rows = list(pool.map(encode, range(100)))
    end = viewer.tokenizer.convert_tokens_to_ids("<|im_end|>")
    for number, row in enumerate(rows):
        digits = viewer.tokenizer.convert_tokens_to_ids(list(str(number)))
        assert row.input_ids[row.loss_mask].tolist() == [*digits, end]
