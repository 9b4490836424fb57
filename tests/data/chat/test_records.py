import copy
import json
import random

import pyarrow
import pytest

from megatrain.data.batch import BadRecord
from tests.data.chat.templates import Viewer, assistant, make_tokenizer, system, user

CHAT = [system("s"), user("q"), assistant("one"), user("r\n\ni"), assistant("two")]
SCHEMA = {"name": "add", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": SCHEMA}]
OPENAI = {
    "tools": TOOLS,
    "messages": [
        user("q"),
        assistant(None, tool_calls=[{"id": "1", "function": {"name": "add", "arguments": '{"x":1}'}}]),
        {"role": "tool", "tool_call_id": "1", "content": '{"sum": 2}'},
        assistant("two"),
    ],
}
SHAREGPT = {
    "tools": json.dumps([SCHEMA]),
    "conversations": [
        {"from": "human", "value": "q"},
        {"from": "function_call", "value": '{"name": "add", "arguments": {"x": 1}}'},
        {"from": "observation", "value": {"sum": 2}},
        {"from": "gpt", "value": "two"},
    ],
}
SPEAKERS = {"system": "system", "user": "Human", "assistant": "gpt"}
SAME_CHAT = [
    {"messages": json.dumps(CHAT)},
    {"system": "s", "messages": CHAT[1:], "prompt": "q"},
    {"messages": [m | {"content": [{"type": "text", "text": c} for c in m["content"]]} for m in CHAT]},
    {"conversations": [{"from": SPEAKERS[m["role"]], "value": m["content"]} for m in CHAT]},
    {"system": "s", "history": [["q", "one"]], "instruction": "r", "input": "i", "output": "two"},
    {"messages": None, "prompt": CHAT[:2], "completion": CHAT[2:], "tools": None},
]


@pytest.fixture(scope="module")
def viewer():
    return Viewer(make_tokenizer(adds_start=False))


@pytest.mark.parametrize("record", SAME_CHAT)
def test_every_format_gives_the_same_row(viewer, record):
    before = copy.deepcopy(record)
    assert viewer.conversation(record) == viewer.conversation(CHAT)
    assert record == before


def test_strings_become_a_question_and_a_reply(viewer):
    expected = "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n«42<|im_end|>»\n"
    assert viewer.conversation({"prompt": "q", "completion": "42"}) == expected
    assert viewer.conversation({"prompt": "q", "completion": 42}) == expected
    assert viewer.conversation({"instruction": "q", "input": "", "system": "", "output": "42"}) == expected
    formatted = expected.partition("«")[0]
    assert viewer.conversation({"prompt": formatted, "completion": "42"}) == expected.rstrip()


def test_replies_inside_a_prompt_are_no_targets(viewer):
    assert viewer.targets({"prompt": CHAT[:4], "completion": "two"}) == ["two<|im_end|>"]


@pytest.mark.parametrize(("prompt", "completion"), [("q:", "b"), ("<s>q:", "b</s>")])
def test_plain_text_gets_one_start_and_one_end_token(prompt, completion):
    assert (
        Viewer(plain_text=True).conversation({"prompt": prompt, "completion": completion}) == "<s>q:«b</s>»"
    )


@pytest.mark.parametrize("record", [OPENAI, SHAREGPT])
def test_tool_calls_are_targets_and_their_results_are_not(viewer, record):
    assert viewer.conversation(record) == (
        f"<|im_start|>system\nYou can call these tools:\n{json.dumps(TOOLS[0])}<|im_end|>\n"
        "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n"
        '«<tool_call>{"name": "add", "arguments": {"x": 1}}</tool_call><|im_end|>»\n'
        '<|im_start|>tool\n{"sum": 2}<|im_end|>\n<|im_start|>assistant\n«two<|im_end|>»\n'
    )


def test_arrows_nulls_count_as_absent(viewer):
    def call(**arguments):
        reply = assistant("", tool_calls=[{"function": {"name": "f", "arguments": arguments}}])
        return {"messages": [user("q"), reply], "tools": [{"name": "f", "parameters": arguments}]}

    records = [call(x=1), call(y="b"), {"messages": CHAT}, {"instruction": "q", "output": "a"}]
    filled = pyarrow.array(records).to_pylist()
    assert filled[0]["messages"][1]["tool_calls"][0]["function"]["arguments"] == {"x": 1, "y": None}
    assert list(map(viewer.conversation, filled)) == list(map(viewer.conversation, records))


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"question": "q", "answer": "a", "gone": None}, r"has \['question', 'answer'\].*`fields`"),
        ({"prompt": "q", "response": "a"}, r"has \['prompt', 'response'\].*`fields`"),
        ({"instruction": "q", "output": None}, r"has \['instruction'\]"),
        ({"messages": []}, "has no messages"),
        ({"messages": "hello"}, "not valid JSON"),
        ({"messages": ["q", "a"]}, r"messages\[0\]` must be a message"),
        ({"messages": [{"speaker": "user"}]}, r"no `role`.*speaker"),
        ({"messages": [{"role": "narrator\x1b", "content": "x"}]}, r"role 'narrator\\x1b'"),
        ({"messages": [user("q"), {"role": "assistant", "text": "a"}]}, r"\[1\]` has no `content`.*text"),
        ({"messages": [user([{"type": "image_url"}])]}, "only text"),
        ({"messages": [user("q"), assistant("a", weight=0.5)]}, "weight` must be 0, 1"),
        ({"messages": [user("q"), assistant("a", tool_calls=[{}])]}, "without a function's `name`"),
        ({"messages": CHAT, "tools": [1]}, "list of JSON schemas"),
        ({"messages": CHAT, "chat_template_kwargs": {"chat_template": "x"}}, "can't be set"),
        ({"instruction": "q", "output": "a", "history": [["x"]]}, "`history` must be"),
    ],
)
def test_a_malformed_record_is_refused_with_the_cause(viewer, record, cause):
    with pytest.raises(BadRecord, match=cause):
        viewer.encoder.conversation(record)


def damage(value, draw):
    if draw.random() < 0.07:
        return draw.choice([None, "", "x", "[]", "null", 0, 1.5, True, [], [None], [[]], {}, {"a": 1}, b"x"])
    if isinstance(value, dict):
        return {key: damage(item, draw) for key, item in value.items()}
    return [damage(item, draw) for item in value] if isinstance(value, list) else value


@pytest.mark.parametrize("plain_text", [False, True])
def test_damaged_records_give_rows_or_bad_records(plain_text):
    encoder = Viewer(None, plain_text=plain_text).encoder
    draw = random.Random(0)
    outcomes = set()
    for _ in range(600):
        record = draw.choice([OPENAI, SHAREGPT, *SAME_CHAT, {"prompt": "q", "completion": "a"}, {}])
        answers = draw.choice([("a", "b"), (CHAT, CHAT[:3]), (assistant("a"), [assistant("b")])])
        record = record | {"chosen": answers[0], "rejected": answers[1], "chat_template_kwargs": {}}
        record = {key: damage(value, draw) for key, value in record.items()}
        for encode in (encoder.conversation, encoder.pair, encoder.prompt):
            try:
                outcomes.add(type(encode(record).row).__name__)
            except BadRecord:
                outcomes.add("refused")
    assert outcomes >= {"TokenRow", "PairRow", "PromptRow", "refused"}


def test_a_null_argument_stays_if_its_tool_requires_it():
    parameters = {"type": "object", "properties": {"a": {}, "b": {}, "c": {}}, "required": ["a"]}
    call = {"function": {"name": "f", "arguments": {"a": None, "b": None, "c": 1, "of_another_tool": None}}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    (reply,) = Viewer(None).targets(
        {"messages": [user("q"), assistant("", tool_calls=[call])], "tools": tools}
    )
    assert '"arguments": {"a": null, "c": 1}' in reply


def test_a_role_may_have_capitals_and_spaces_around_it(viewer):
    spaced = [message | {"role": f" {message['role'].title()} "} for message in CHAT]
    assert viewer.conversation(spaced) == viewer.conversation(CHAT)


@pytest.mark.parametrize("field", ["parameters", "args", "input"])
def test_a_calls_arguments_are_kept_under_their_other_names(field):
    call = assistant("", tool_calls=[{"name": "f", field: {"x": 1}}])
    assert '"arguments": {"x": 1}' in Viewer(None).conversation([user("q"), call])
