"""Random conversations, each piece a word of its own, through templates of every trait."""

import random
from collections import Counter
from itertools import count

import pytest

from megatrain.data.batch import BadRecord
from megatrain.data.events import without_notes
from tests.data.chat import templates
from tests.data.chat.templates import ANY_LOSS, Viewer, assistant, installed_tokenizer, system, user

# What each may lose. The pieces' kinds are the events that count them.
THOUGHTS = {"reasoning_dropped", "earlier_reasoning_dropped"}
TRAITS = {
    "CHATML": {"tools_dropped", *THOUGHTS},
    "MISTRAL": {"tools_dropped", *THOUGHTS},
    "REASONING": {"tools_dropped", "earlier_reasoning_dropped"},
    "STRIPS_THOUGHTS": {"tools_dropped", "earlier_reasoning_dropped"},
    "OWN_THOUGHT_BLOCK": {"tools_dropped"},
    "THINKING_FIELD": {"tools_dropped"},
    "SYSTEM_WHEN_LAST": {"tools_dropped", *THOUGHTS},
    "NO_SYSTEM": {"system_dropped", "tools_dropped", *THOUGHTS},
    "NO_SCHEMAS": {"tools_dropped", *THOUGHTS},
    "NO_PARAMETERS": {"tools_dropped", *THOUGHTS},
    "FIRST_CALL_ONLY": THOUGHTS,
    "NO_TEXT_BESIDE_CALLS": {"call_text_dropped", *THOUGHTS},
    "OPEN_ENDED": {"tools_dropped", *THOUGHTS},
}
PUBLISHED = [
    *["deepseek_r1_distill", "deepseekv3", "gemma4", "glm4moe", "glm5", "gptoss", "lfm2", "llama3_1"],
    *["mistral_v2", "nemotron_3_nano", "olmo3_think", "qwen3", "qwen3_8", "smollm2"],
]


class Drawn:
    """A record's messages and tools, and for each word in them the event that must count its loss."""

    def __init__(self, draw):
        self._draw, self._numbers = draw, count(100)
        self.events, self.spoken = {}, set()
        self.tools = [self._tool() for _ in range(draw.choice([0, 0, 1, 2]))]
        self.messages = [system(self._word("system_dropped"))] if draw.random() < 0.5 else []
        for left in reversed(range(draw.randint(1, 3))):
            self._thought_event = "earlier_reasoning_dropped" if left else "reasoning_dropped"
            self.messages.append(user(self._word(None)))
            if self.tools and draw.random() < 0.6:
                self._use_tools()
            self.messages.append(self.reply())

    def reply(self, event=None, has_text=True, **more):
        text = self._word(event, is_spoken=True) if has_text else ""
        form = self._draw.choice([None, None, "field", "<think>{}</think>", "<think>\n{}\n</think>\n\n"])
        if form is None:
            return assistant(text, **more)
        thought = self._word(self._thought_event, is_spoken=True)
        if form == "field":
            return assistant(text, **more, **{self._draw.choice(["reasoning_content", "thinking"]): thought})
        return assistant(form.format(thought) + text, **more)

    def _word(self, event, is_spoken=False):
        word = f"w{next(self._numbers)}w"
        self.events[word] = event
        self.spoken |= {word} if is_spoken else set()
        return word

    def _tool(self):
        description, first, second = (self._word("tools_dropped") for _ in range(3))
        properties = {name: {"type": "string", "description": "A value."} for name in (first, second)}
        parameters = {"type": "object", "properties": properties, "required": [first]}
        function = {"name": f"f{next(self._numbers)}", "description": description, "parameters": parameters}
        return {"type": "function", "function": function}

    def _use_tools(self):
        calls = []
        for _ in range(self._draw.choice([1, 1, 2])):
            arguments = {key: self._word(None, is_spoken=True) for key in "ab"}
            function = {"name": self._draw.choice(self.tools)["function"]["name"], "arguments": arguments}
            calls.append({"id": f"call00{next(self._numbers)}", "type": "function", "function": function})
        self.messages.append(self.reply("call_text_dropped", self._draw.random() < 0.5, tool_calls=calls))
        for call in calls:
            names = {"name": call["function"]["name"], "tool_call_id": call["id"]}
            self.messages.append({"role": "tool", "content": self._word(None), **names})


def encode(viewer, stage, drawn):
    """The text of the stage's rows, that of their targets, the counts, and the record."""
    *prompt, reply = drawn.messages
    record = {
        "conversation": lambda: {"messages": drawn.messages},
        "pair": lambda: {"prompt": prompt, "chosen": [reply], "rejected": [drawn.reply()]},
        "prompt": lambda: {"prompt": prompt},
    }[stage]() | {"tools": drawn.tools}
    encoded, decode = getattr(viewer.encoder, stage)(record), viewer.tokenizer.decode
    rows = encoded.row.token_rows() if stage == "pair" else [encoded.row]
    targets = "" if stage == "prompt" else "".join(decode(row.input_ids[row.loss_mask]) for row in rows)
    return "".join(decode(row.input_ids) for row in rows), targets, without_notes(encoded.counts), record


def check_random_conversations(viewer, number, seed=0):
    """Returns how often each loss was counted, and how many records gave rows."""
    draw, seen = random.Random(seed), Counter()
    for index in range(number):
        drawn, stage = Drawn(draw), ("conversation", "pair", "prompt")[index % 3]
        try:
            text, targets, counts, record = encode(viewer, stage, drawn)
        except BadRecord:
            assert any("tool_calls" in message or message["role"] == "system" for message in drawn.messages)
            continue
        words = {word: event for word, event in drawn.events.items() if word in repr(record)}
        lost = {event for word, event in words.items() if word not in text}
        assert counts.keys() == lost, (record, text)
        trained = {word for word in words if word in targets}
        assert trained <= drawn.spoken, (record, text, targets)
        if stage == "conversation":
            assert trained == {word for word in drawn.spoken if word in text}, (record, text, targets)
        seen.update([*lost, "rows"])
    return seen


@pytest.mark.parametrize(("trait", "losses"), TRAITS.items(), ids=list(TRAITS))
def test_every_piece_is_kept_or_counted_under_each_trait(trait, losses):
    seen = check_random_conversations(Viewer(getattr(templates, trait), allow_dropped=ANY_LOSS), 90)
    assert seen.pop("rows") > 40
    assert seen.keys() - {"earlier_reasoning_dropped"} == losses - {"earlier_reasoning_dropped"}


def test_the_shipped_template_loses_nothing():
    assert check_random_conversations(Viewer(None), 90) == {"rows": 90}


@pytest.mark.parametrize("name", PUBLISHED)
def test_every_piece_is_kept_or_counted_under_published_templates(name):
    viewer = Viewer(installed_tokenizer(name), allow_dropped=ANY_LOSS)
    assert check_random_conversations(viewer, 45)["rows"] > 20
