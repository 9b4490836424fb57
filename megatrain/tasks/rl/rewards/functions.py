"""Calling users' reward functions the way TRL does, and saying where one went wrong."""

import asyncio
import inspect
import itertools
import time
import weakref
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from transformers.trainer_callback import TrainerState

from megatrain.errors import UserError
from megatrain.io.user_code import explain_exception
from megatrain.tasks.rl.rewards.samples import Sample, as_reward
from megatrain.tasks.rl.rewards.time_limit import TimeIsUp, time_limit

Functions = Mapping[str, Callable[..., Any]]


@dataclass(frozen=True)
class Context:
    """What a function is told besides its samples, and what it logs."""

    columns: Sequence[str]
    """The fields of any record in the global batch. A record without one gives None."""
    trainer_state: TrainerState
    metrics: dict[str, list[float]] = field(default_factory=dict)
    extras: dict[str, list[Any]] = field(default_factory=dict)

    def keywords(self, samples: Sequence[Sample]) -> dict[str, Any]:
        given = {column: [sample.row.columns.get(column) for sample in samples] for column in self.columns}
        environments = [sample.tools.environment for sample in samples if sample.tools]
        if any(each is not None for each in environments):
            given["environments"] = environments
        return given | {
            "prompts": [sample.row.prompt for sample in samples],
            "completions": [sample.answer for sample in samples],
            "completion_ids": [sample.completion.ids.tolist() for sample in samples],
            "trainer_state": self.trainer_state,
            "log_metric": lambda name, value: self.metrics.setdefault(str(name), []).append(float(value)),
            "log_extra": lambda column, values: self.extras.setdefault(str(column), []).extend(values),
        }


class _Fault(Exception):
    def __init__(self, name: str, cause: str) -> None:
        self.name, self.cause = name, cause


class RewardFunctions:
    def __init__(self, functions: Functions, timeout_s: float) -> None:
        self._functions, self._timeout_s = functions, timeout_s
        self._late = f"didn't return within rl.reward_timeout ({timeout_s:g} s)"
        # One loop for the whole run, since clients and semaphores are bound to the loop that first used them.
        self._loop = asyncio.new_event_loop()
        weakref.finalize(self, self._loop.close)

    def score(self, samples: Sequence[Sample], context: Context) -> dict[str, list[float]]:
        """Each function's rewards, with NaN for None. The async ones run at the same time."""
        try:
            return self._call_all(self._functions, samples, context) if samples else {}
        except _Fault as fault:
            raise UserError(self._locate(fault, samples, context)) from None

    def _call_all(
        self, functions: Functions, samples: Sequence[Sample], context: Context
    ) -> dict[str, list[float]]:
        results = {}
        for name, function in functions.items():
            with self._blamed_on(name), time_limit(self._timeout_s):
                results[name] = function(**context.keywords(samples))
        waiting = {name: result for name, result in results.items() if inspect.isawaitable(result)}
        results |= self._await_all(waiting) if waiting else {}
        return {name: _as_rewards(name, result, len(samples)) for name, result in results.items()}

    def _await_all(self, waiting: dict[str, Awaitable[Any]]) -> dict[str, Any]:
        tasks = {name: self._loop.create_task(self._guarded(name, each)) for name, each in waiting.items()}
        with suppress(TimeIsUp), time_limit(self._timeout_s):
            self._loop.run_until_complete(asyncio.wait(tasks.values(), return_when=asyncio.FIRST_EXCEPTION))
        unfinished = [name for name, task in tasks.items() if task.cancel()]
        self._loop.run_until_complete(asyncio.sleep(0))  # Lets the cancelled ones end.
        results = {name: task.result() for name, task in tasks.items() if name not in unfinished}
        if unfinished:
            raise _Fault(unfinished[0], self._late)
        return results

    async def _guarded(self, name: str, awaitable: Awaitable[Any]) -> Any:
        with self._blamed_on(name):
            return await awaitable

    @contextmanager
    def _blamed_on(self, name: str) -> Iterator[None]:
        try:
            yield
        except TimeIsUp:
            raise _Fault(name, self._late) from None
        except (Exception, SystemExit) as error:
            raise _Fault(name, f"raised {explain_exception(error)}") from None

    def _locate(self, fault: _Fault, samples: Sequence[Sample], context: Context) -> str:
        """A function sees many prompts at once, so it is given one at a time to find the one that fails."""
        groups = [list(group) for _, group in itertools.groupby(samples, key=lambda sample: id(sample.row))]
        where = f"{len(groups)} prompts, the first being {samples[0].describe_prompt()}"
        deadline = time.monotonic() + self._timeout_s  # The other ranks are waiting.
        for group in itertools.takewhile(lambda _: time.monotonic() < deadline, groups):
            try:
                if len(groups) == 1:
                    raise fault
                self._call_all({fault.name: self._functions[fault.name]}, group, context)
            except _Fault as narrower:
                fault, where = narrower, group[0].describe_prompt()
                break
        return (
            f"rl.reward: {fault.name} {fault.cause}, for {where}. It must return a number or None for each "
            "completion; correct it, and the same command resumes from the last checkpoint"
        )


def _as_rewards(name: str, result: Any, count: int) -> list[float]:
    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple):
        raise _Fault(name, f"returned a {type(result).__name__} and not a list")
    if len(values) != count:
        raise _Fault(name, f"returned {len(values)} rewards for {count} completions")
    rewards = []
    for value in values:
        if (reward := as_reward(value)) is None:
            raise _Fault(name, f"returned {value!r:.100} as a reward")
        rewards.append(reward)
    return rewards
