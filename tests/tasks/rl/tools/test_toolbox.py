import asyncio
import threading

import pytest

from megatrain.config.rl import RlConfig
from megatrain.data.batch import BadRecord
from megatrain.inference.event_loop import in_background
from megatrain.tasks.rl.tools.toolbox import Toolbox

HERE = "tests.tasks.rl.tools.test_toolbox"
MEETING = threading.Barrier(3, timeout=30)


def meet() -> str:
    """Returns only if three calls run at once."""
    MEETING.wait()
    return "met"


def hang() -> None:
    """Never returns."""
    threading.Event().wait()


async def hang_later() -> None:
    """Never returns."""
    await asyncio.Event().wait()


async def leave() -> None:
    """Ends the program, if it may."""
    raise SystemExit("bye")


def power() -> int:
    """Gives more digits than Python will write."""
    return 9**9999


class Stuck:
    async def reset(self, **record):
        return [{"type": "text", "text": str(sorted(record))}]

    def wait(self) -> None:
        """Never returns."""
        hang()

    def get_reward(self):
        return 3


class Bare:
    def reset(self, **_):
        pass


KINDS = {"stuck": Stuck, "bare": Bare}


def results(toolbox, *names, environment=None):
    calls = [{"name": name, "arguments": {}} for name in names]
    return [text for _, text, _ in in_background(toolbox.call(calls, environment)).result()]


def test_a_turns_calls_run_side_by_side():
    assert results(Toolbox(RlConfig(tools=f"{HERE}:meet")), "meet", "meet", "meet") == ["met"] * 3


def test_tools_that_hang_or_exit_become_errors():
    names = ["hang", "hang_later", "leave"]
    toolbox = Toolbox(RlConfig(tools=[f"{HERE}:{name}" for name in names], tool_timeout="0.5 s"))
    late = str({"error": "no answer within the time limit"})
    assert results(toolbox, *names) == [late, late, str({"error": "bye"})]


def test_a_result_that_cannot_be_written_is_an_error_for_the_model():
    (result,) = results(Toolbox(RlConfig(tools=f"{HERE}:power")), "power")
    assert result.startswith("{'error': 'Exceeds the limit")


def test_a_record_picks_its_environment_and_one_that_hung_is_scored_but_not_reused():
    toolbox, record = (
        Toolbox(RlConfig(environment=f"{HERE}:KINDS", tool_timeout="0.1 s")),
        {"environment": "stuck", "a": 1},
    )
    assert [len(toolbox.schemas({"environment": kind})) for kind in KINDS] == [1, 0]
    with pytest.raises(BadRecord, match="must be one of"):
        toolbox.schemas({})
    first, observation = in_background(toolbox.begin(record, "")).result()
    assert observation == "['a']"
    toolbox.release(first)
    assert in_background(toolbox.begin(record, "")).result()[0] is first
    assert "time limit" in results(toolbox, "wait", environment=first)[0]
    assert in_background(toolbox.reward(first, "")).result() == 3
    toolbox.release(first)
    assert in_background(toolbox.begin(record, "")).result()[0] is not first
