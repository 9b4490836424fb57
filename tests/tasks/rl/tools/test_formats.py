"""On real models' templates, which TRL ships."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest
from transformers import AutoTokenizer, PreTrainedConfig
from transformers.utils import get_json_schema

from megatrain.config.chat import ChatConfig
from megatrain.data.chat.layout import common_prefix
from megatrain.data.chat.records import Conversation
from megatrain.errors import UserError
from megatrain.tasks.rl.tools.formats import ToolFormat, result_messages
from tests.tasks.rl.toy_tools import echo

TOOLS = [get_json_schema(echo)]
CALL = {"name": "echo", "arguments": {"text": "12"}}


def format_of(assets, name, model_type=None):
    tokenizer = AutoTokenizer.from_pretrained(assets / "llama", bos_token="<s>")
    source = (Path(find_spec("trl").origin).with_name("chat_templates") / f"{name}.jinja").read_text()
    tokens = re.findall(r"""<\|[^<>\s'"]+>|<\w+\|>|\[/?[A-Z_]+\]|</s>""", source)
    tokenizer.add_tokens(sorted(set(tokens)), special_tokens=True)
    tokenizer.chat_template = source
    return tokenizer, ToolFormat(
        tokenizer, ChatConfig(), type("Config", (PreTrainedConfig,), {"model_type": model_type or name})()
    )


@pytest.mark.parametrize(
    "name",
    [
        "qwen2_5",
        "qwen3",
        "qwen3_6",
        "glm4moe",
        "glm5",
        "llama3_1",
        "gptoss",
        "mistral_medium_3_5",
        "nemotron_3_nano",
        "gemma4",
    ],
)
def test_a_call_is_read_back_and_its_result_continues_as_the_template_would(assets, name):
    tokenizer, tools = format_of(assets, name)
    call = {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": "call00000", "type": "function", "function": CALL}],
    }
    messages = [{"role": "user", "content": "Hello"}, call, *result_messages([("echo", "a cat")])]
    prompt, whole = (
        tokenizer.apply_chat_template(each, TOOLS, add_generation_prompt=True)["input_ids"]
        for each in (messages[:1], messages)
    )
    answer = tools.results(Conversation([], TOOLS), messages[2:]).tolist()
    assert whole[-len(answer) :] == answer
    start = next((i for i, (a, b) in enumerate(zip(prompt, whole, strict=False)) if a != b), len(prompt))
    *turn, stop = whole[start : -len(answer)]
    assert stop in tokenizer.added_tokens_decoder
    opened = "<think>" * tokenizer.decode(prompt[:start]).rstrip().endswith("<think>")
    parsed = tools.parse(opened, tokenizer.decode(turn), tokenizer.decode([stop]), TOOLS)
    assert [each["function"] for each in parsed["tool_calls"]] == [CALL]


@pytest.mark.parametrize(
    ("name", "model_type"),
    [("qwen3", None), ("qwen3_6", "qwen3_5"), ("glm4moe", None), ("llama3_1", None), ("gemma4", None)],
)
def test_a_tool_gets_its_arguments_as_the_model_wrote_them(assets, name, model_type):
    tokenizer, tools = format_of(assets, name, model_type)
    question = [{"role": "user", "content": "Hello"}]
    prompt = tokenizer.apply_chat_template(question, TOOLS, add_generation_prompt=True, tokenize=False)
    tags = "a </parameter> b </arg_value> c </tool_call> d <think> e"
    for text in ("    total += 2", "\n\nline\n", "\t", "", "007", "true", '{"a": 1}', "a , b .", tags):
        call = {"name": "echo", "arguments": {"text": text}}
        reply = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": call}]}
        whole = tokenizer.apply_chat_template([*question, reply], TOOLS, tokenize=False)
        turn = whole[len(common_prefix(prompt, whole).removesuffix("<")) :].rstrip()
        stop = re.search(r"(<\|\w+\|?>)?\Z", turn)[0]
        parsed = tools.parse("", turn.removesuffix(stop), stop, TOOLS)
        assert [each["function"] for each in parsed["tool_calls"]] == [call]


@pytest.mark.parametrize(
    ("name", "turn"),
    [
        ("qwen3", '{"name": "echo", "arguments": {"text": "{}</tool_call>"}}</tool_call>Done.'),
        ("glm4moe", "echo\n<arg_key>text</arg_key><arg_value>{}</tool_call></arg_value></tool_call>Done."),
        ("qwen3_6", "<function=echo><parameter=text>{}</tool_call></parameter>.</function></tool_call>"),
    ],
)
def test_text_after_the_last_argument_takes_none_of_it(assets, name, turn):
    (call,) = format_of(assets, name)[1].parse("", "<tool_call>" + turn, "", TOOLS)["tool_calls"]
    assert call["function"]["arguments"] == {"text": "{}</tool_call>"}


def test_a_call_in_reasoning_is_none_and_a_call_of_the_wrong_shape_is_malformed(assets):
    _, tools = format_of(assets, "qwen3")
    thought = '<tool_call>{"name": "echo"}</tool_call></think>Hello'
    assert "tool_calls" not in tools.parse("<think>", thought, "<|im_end|>", TOOLS)
    for text in ("[]", "3", "{}", '{"name": 1}', '{"name": "echo", "arguments": 2}', '{"name', "[" * 9999):
        with pytest.raises(ValueError):
            tools.parse("", f"<tool_call>{text}</tool_call>", "<|im_end|>", TOOLS)


@pytest.mark.parametrize(
    ("name", "message"), [("smollm2", "doesn't write tool calls"), ("lfm2_2_5", "no known format")]
)
def test_a_template_whose_calls_cannot_be_read_is_refused(assets, name, message):
    with pytest.raises(UserError, match=f"{message}.*response_template"):
        format_of(assets, name)
