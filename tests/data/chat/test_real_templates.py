"""Against SmolLM2's tokenizers, and the templates that TRL installs."""

import json
from itertools import islice
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from tests.data.chat.templates import Viewer, assistant, installed_tokenizer, user

PAIRS = Path(__file__).parents[4] / "shared" / "data" / "gsm8k_pairs.jsonl"
CHAT = [user("Ask1"), assistant("Say1"), user("Ask2"), assistant("Say2")]
PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}}
TOOLS = [{"type": "function", "function": {"name": "f", "description": "d", "parameters": PARAMETERS}}]
CALLS = [{"id": "abcdefghi", "type": "function", "function": {"name": "f", "arguments": {"x": "Say1"}}}]
RESULT = {"role": "tool", "name": "f", "tool_call_id": "abcdefghi", "content": "Ask2"}
CALL = assistant("", tool_calls=CALLS)
TOOL_CHAT = [user("Ask1"), CALL, RESULT, CALL, RESULT, assistant("Say2")]


def hub_tokenizer(name):
    for cached in (True, False):
        try:
            tokenizer = AutoTokenizer.from_pretrained(name, local_files_only=cached)
        except (OSError, ValueError):
            continue
        if len(tokenizer) > 1000:
            return tokenizer
    pytest.skip(f"{name} can't be had")


def installed_template(name):
    return Viewer(installed_tokenizer(name))


@pytest.mark.parametrize(
    ("name", "first", "last"),
    [
        ("llama3_2", "Say1<|eot_id|>", "Say2<|eot_id|>"),
        ("gemma3", "Say1<end_of_turn>", "Say2<end_of_turn>"),
        ("mistral", " Say1</s>", " Say2</s>"),
        ("phi3", "Say1<|end|>", "Say2<|end|>"),
        ("cohere", "Say1<|END_OF_TURN_TOKEN|>", "Say2<|END_OF_TURN_TOKEN|>"),
        ("qwen3", "Say1<|im_end|>", "<think>\n\n</think>\n\nSay2<|im_end|>"),
        ("qwen3_5_nothink", "Say1<|im_end|>", "Say2<|im_end|>"),
        ("deepseek_r1_distill", "Say1<｜end▁of▁sentence｜>", "Say2<｜end▁of▁sentence｜>"),
        ("gptoss", "<|channel|>final<|message|>Say1<|end|>", "<|channel|>final<|message|>Say2<|return|>"),
    ],
)
def test_published_templates_give_the_expected_targets(name, first, last):
    viewer = installed_template(name)
    assert viewer.targets(CHAT) == [first, last]
    ids = viewer.encoder.conversation({"messages": CHAT}).row.input_ids
    assert ids.tolist() == viewer.tokenizer.apply_chat_template(CHAT)["input_ids"]


@pytest.mark.parametrize(
    ("name", "opening", "end"),
    [
        ("llama3_1", '{"name"', "<|eot_id|>"),
        ("qwen2_5", "<tool_call>", "<|im_end|>"),
        ("qwen3_thinking_2507", "<tool_call>", "<|im_end|>"),
        ("mistral_medium_3_5", "[TOOL_CALLS]", "</s>"),
        ("gptoss", " to=functions.f", "<|call|>"),
        ("gemma4", "<|tool_call>", "<|tool_response>"),
    ],
)
def test_published_templates_train_on_calls_and_not_on_results(name, opening, end):
    viewer = installed_template(name)
    *calls, answer = viewer.targets({"messages": TOOL_CHAT, "tools": TOOLS})
    assert len(calls) == 2
    assert all(call.startswith(opening) and "Say1" in call and call.endswith(end) for call in calls), calls
    assert "Say2" in answer and "Ask" not in "".join([*calls, answer])
    assert viewer.tokenizer.convert_tokens_to_ids(end) in viewer.setup.stop_token_ids


def test_a_template_that_wants_arguments_as_text_gets_them_so():
    (call,) = installed_template("deepseekv3").targets({"messages": TOOL_CHAT[:2]})
    assert call.startswith("<｜tool▁calls▁begin｜>") and '\n{"x": "Say1"}\n' in call


def test_a_question_wrapped_in_a_tag_keeps_its_meaning_to_the_template():
    chat = [
        user("q"),
        assistant("a", reasoning_content="r"),
        user("<tool_response>t</tool_response>"),
        CHAT[3],
    ]
    assert installed_template("qwen3").targets(chat)[0] == "<think>\nr\n</think>\n\na<|im_end|>"


@pytest.mark.parametrize(("suffix", "new_tokens"), [("", ["<|im_start|>", "<|im_end|>"]), ("-Instruct", [])])
def test_smollm2_trains_on_replies_and_stops_after_them(suffix, new_tokens):
    tokenizer = hub_tokenizer("HuggingFaceTB/SmolLM2-135M" + suffix)
    size = len(tokenizer)
    viewer = Viewer(tokenizer)
    chat = [user("What is 2 + 2? "), assistant(" It is  4.\n"), user("Sûr? 🙂"), assistant("是的")]
    assert viewer.targets(chat) == [" It is  4.\n<|im_end|>", "是的<|im_end|>"]
    ids = viewer.encoder.conversation({"messages": chat}).row.input_ids
    assert ids.tolist() == tokenizer.apply_chat_template(chat)["input_ids"]
    assert tokenizer.convert_ids_to_tokens(viewer.setup.new_token_ids) == new_tokens
    assert tokenizer.convert_ids_to_tokens(viewer.setup.stop_token_ids[0]) == "<|im_end|>"
    assert len(tokenizer) == size


def test_plain_text_pairs_are_the_joined_strings_and_the_end_token():
    if not PAIRS.exists():
        pytest.skip(f"{PAIRS} is missing")
    viewer = Viewer(hub_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct"), plain_text=True)
    with PAIRS.open() as lines:
        records = [json.loads(line) for line in islice(lines, 50)]
    for record in records:
        rows = viewer.encoder.pair(record).row.token_rows()
        for row, answer in zip(rows, (record["chosen"], record["rejected"]), strict=True):
            assert row.input_ids.tolist() == viewer.tokenizer.encode(f"{record['prompt']}{answer}<|im_end|>")
            assert viewer.tokenizer.decode(row.input_ids[row.loss_mask]).endswith(f"{answer}<|im_end|>")
