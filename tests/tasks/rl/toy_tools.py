"""Tools, an environment and a reward for the `caller` fixture's model."""

import asyncio
import json
import sqlite3
from pathlib import Path

CALLS = {
    # Spaced as no template would write it.
    "echo": '<tool_call>{"name":"echo" , "arguments":{"text":"<|im_end|>!"}}</tool_call>',
    "count": '<tool_call>{"name": "count"}</tool_call>',
    "fail": '<tool_call>{"name": "fail", "arguments": {}}</tool_call>',
    "absent": '<tool_call>{"name": "absent", "arguments": {}}</tool_call>',
    "malformed": '<tool_call>{"name": </tool_call>',
}


async def echo(text: str) -> str:
    """Echo.

    Args:
        text: It.
    """
    await asyncio.sleep(0)
    return text


def fail() -> str:
    """Fail."""
    raise ValueError("no luck")


class Counter:
    def __init__(self):
        self._database = sqlite3.connect(":memory:")  # Which works on one thread only.

    def reset(self, start, **_):
        self.value = start
        return f" from {start}" if start % 2 else None

    def count(self) -> int:
        """Count."""
        (self.value,) = self._database.execute("select ? + 1", [self.value]).fetchone()
        return self.value

    def get_reward(self):
        return self.value / 4


def score(prompts, completions, completion_ids, environments, trainer_state, record, **_):
    rows = zip(prompts, completions, completion_ids, [each.value for each in environments], strict=True)
    with Path(record).open("a") as file:
        file.write("".join(json.dumps([trainer_state.global_step + 1, *row]) + "\n" for row in rows))
    return [len(messages) for messages in completions]
