import pytest

from megatrain.data.batch import BadRecord
from tests.data.chat.templates import (
    CHATML,
    FIRST_CALL_ONLY,
    NO_SYSTEM,
    NO_TEXT_BESIDE_CALLS,
    OPEN_ENDED,
    OWN_THOUGHT_BLOCK,
    STRIPS_THOUGHTS,
    SYSTEM_WHEN_LAST,
    Viewer,
    assistant,
    installed_tokenizer,
    system,
    user,
)

TOOLS = [{"type": "function", "function": {"name": "stock", "description": "Counts an item"}}]
RESULT = {"role": "tool", "content": "40"}


def calling(*items):
    calls = [{"function": {"name": "stock", "arguments": {"item": item}}} for item in items]
    return assistant("", tool_calls=calls)


def test_the_last_replys_reasoning_is_trained_although_the_template_strips_it():
    viewer, reply = Viewer(STRIPS_THOUGHTS), "<think>7 times 13 is 91.</think>No."
    chat = [user("Is 91 prime?"), assistant(reply)]
    assert viewer.targets(chat) == [reply + "<|im_end|>"]
    assert viewer.encoder.conversation({"messages": chat}).counts == {}
    assert viewer.targets(chat * 2) == ["No.<|im_end|>", reply + "<|im_end|>"]
    assert "earlier_reasoning_dropped" in viewer.encoder.conversation({"messages": chat * 2}).counts
    chosen, rejected = viewer.pair({"prompt": "q", "chosen": reply, "rejected": "<think>Odd.</think>No."})
    assert "7 times 13" in chosen and "Odd." in rejected


@pytest.mark.parametrize(
    "reply",
    [
        assistant("Nine.", reasoning_content="Halve it."),
        assistant("<think>\nHalve it.\n</think>\n\nNine."),
        assistant("Halve it.\n</think>\n\nNine."),
    ],
)
@pytest.mark.parametrize("name", ["deepseek_r1_distill", "qwen3_8", "qwen3_thinking_2507"])
def test_reasoning_in_any_form_continues_the_prompt_that_is_served(name, reply):
    viewer = Viewer(installed_tokenizer(name))
    served = viewer.tokenizer.apply_chat_template([user("q")], add_generation_prompt=True, tokenize=False)
    assert viewer.conversation([user("q"), reply]).startswith(served + "«Halve it.\n</think>\n\nNine.<")


@pytest.mark.parametrize("text", ["18 over 2.\n</think>\nNine.", "<think>18 over 2.</think>Nine."])
def test_a_template_with_a_reasoning_block_of_its_own_writes_only_one(text):
    row = Viewer(OWN_THOUGHT_BLOCK).conversation([user("Half of 18?"), assistant(text)])
    assert row.endswith("assistant\n<think>\n«18 over 2.\n</think>\nNine.<|im_end|>»\n")


def test_system_text_that_is_written_only_for_serving_is_in_the_row():
    viewer, chat = Viewer(SYSTEM_WHEN_LAST), [system("In French."), user("A colour?"), assistant("Bleu.")]
    served = viewer.tokenizer.apply_chat_template(chat[:2], add_generation_prompt=True, tokenize=False)
    assert "In French." in served
    assert viewer.conversation(chat) == served + "«Bleu.<|im_end|>»\n"
    assert viewer.pair({"prompt": chat[:2], "chosen": "Bleu.", "rejected": "Blue."}) == [
        served + f"«{answer}<|im_end|>»" for answer in ("Bleu.", "Blue.")
    ]


@pytest.mark.parametrize("stage", ["conversation", "pair", "prompt"])
def test_every_stage_refuses_to_lose_system_text_or_schemas_unless_allowed_and_a_call_always(stage):
    answers = {"conversation": {"completion": "a"}, "pair": {"chosen": "a", "rejected": "b"}}.get(stage, {})
    record = {"prompt": [system("Be brief."), user("q")], "tools": TOOLS, **answers}
    for allowed in ([], ["system"]):
        with pytest.raises(BadRecord, match=r"set chat.template .* chat.allow_dropped: \[system, tools\]"):
            getattr(Viewer(NO_SYSTEM, allow_dropped=allowed).encoder, stage)(record)
    assert getattr(Viewer(NO_SYSTEM, allow_dropped=["tools", "system"]).encoder, stage)(record).counts == {
        "system_dropped": 1,
        "tools_dropped": 1,
    }
    encode = getattr(Viewer(FIRST_CALL_ONLY).encoder, stage)
    assert encode(record | {"prompt": [user("q"), calling("nails"), RESULT]}).counts == {}
    for second in ("bolts", "nails", 5):
        with pytest.raises(BadRecord, match="leaves out a tool call of message 1"):
            encode(record | {"prompt": [user("q"), calling("nails", second), RESULT, RESULT]})


def test_only_a_reply_that_is_trained_on_must_keep_its_reasoning_and_its_text():
    encoder, thinking = Viewer(CHATML).encoder, assistant("a", reasoning_content="why")
    with pytest.raises(BadRecord, match=r"reasoning.* chat.allow_dropped: \[reasoning\]"):
        encoder.conversation({"messages": [user("q"), thinking]})
    with pytest.raises(BadRecord, match="reasoning"):
        encoder.pair({"prompt": "q", "chosen": "a", "rejected": [thinking]})
    with pytest.raises(BadRecord, match="reasoning"):
        encoder.conversation({"messages": [user("q"), thinking, user("Thanks.")]})
    earlier = [user("q"), thinking, user("r"), assistant("b")]
    assert encoder.conversation({"messages": earlier}).counts == {"earlier_reasoning_dropped": 1}

    encoder = Viewer(NO_TEXT_BESIDE_CALLS).encoder
    call = calling("nails") | {"content": "I'll look.", "reasoning_content": "why"}
    with pytest.raises(BadRecord, match=r"chat.allow_dropped: \[reasoning, text\]"):
        encoder.conversation({"messages": [user("q"), call, RESULT, assistant("a")]})
    for record in (
        {"messages": [user("q"), call | {"weight": 0}, RESULT, assistant("a")]},
        {"prompt": [user("q"), call, RESULT], "completion": "a"},
    ):
        assert encoder.conversation(record).counts == {"reasoning_dropped": 1, "call_text_dropped": 1}


def test_the_next_turns_header_ends_a_reply_where_the_template_writes_no_end():
    viewer = Viewer(OPEN_ENDED)
    assert viewer.conversation([user("q"), assistant("one"), user("r"), assistant("two")]) == (
        "<|user|>\nq<|assistant|>\n«one<|user|>»\nr<|assistant|>\n«two<|user|>»"
    )
    assert viewer.tokenizer.convert_ids_to_tokens(viewer.setup.stop_token_ids) == [
        "<|user|>",
        "<|tool|>",
        "</s>",
    ]


@pytest.mark.parametrize("name", ["glm4moe", "glm4_7", "glm5", "glm5_3"])
def test_glm_learns_to_stop_after_replies_and_calls(name):
    viewer = Viewer(installed_tokenizer(name))
    chat = [user("q"), calling("nails"), RESULT, assistant("Forty.", reasoning_content="Read it.")]
    call, reply = viewer.targets({"messages": chat, "tools": TOOLS})
    assert "nails" in call and call.endswith("</tool_call><|observation|>")
    assert "Read it." in reply and reply.endswith("Forty.<|user|>")
    assert viewer.targets({"messages": chat[:2], "tools": TOOLS}) == [call]
    ids = viewer.encoder.conversation({"messages": chat}).row.input_ids
    assert viewer.encoder.as_served(ids).tolist() == viewer.tokenizer.apply_chat_template(chat)["input_ids"]


@pytest.mark.parametrize("completion", ["a", '[{"role": "assistant", "content": "a"}]'])
@pytest.mark.parametrize("prompt", ["q", [user("q")]])
def test_a_reward_model_sees_the_whole_prompt_and_the_completion_as_it_was_sampled(prompt, completion):
    viewer = Viewer(OPEN_ENDED)
    record = {"prompt": prompt, "system_prompt": "s", "history": [["p", "o"]], "context": "c"}
    ids = viewer.encoder.sampled(viewer.encoder.prompt(record).row, completion)
    chat = [system("s"), user("p"), assistant("o"), user("q\n\nc"), assistant(completion)]
    assert ids.tolist() == viewer.tokenizer.apply_chat_template(chat)["input_ids"]
