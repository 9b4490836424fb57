"""The user's tools and environments, taken as TRL takes them, and run where they can't stall a rank."""

import asyncio
import inspect
import logging
import queue
import threading
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from transformers.utils.chat_template_utils import get_json_schema

from megatrain.config.rl import RlConfig
from megatrain.data.batch import BadRecord, Record
from megatrain.errors import UserError
from megatrain.inference.event_loop import in_background
from megatrain.io.user_code import explain_exception, import_function, import_object

logger = logging.getLogger(__name__)

_NO_TOOLS = ("reset", "get_reward")
Schemas = list[dict[str, Any]]
Result = tuple[str, str, bool]
"""A call's name, its result and whether it failed."""
Outcome = tuple[Any, BaseException | None]
"""What a function returned, or what it raised."""


class Worker:
    """A thread that runs functions in order. One that hangs can be left behind, even at exit."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[tuple[Callable[[], Any], Future[Outcome]] | None] = queue.SimpleQueue()
        threading.Thread(target=self._work, name="megatrain-tool", daemon=True).start()

    async def run(self, function: Callable[[], Any]) -> Outcome:
        self._queue.put((function, future := Future[Outcome]()))
        result, error = await asyncio.wrap_future(future)
        if not inspect.isawaitable(result):
            return result, error
        # Not on our own loop, whose time limits must act even if the user's coroutine blocks.
        return await asyncio.wrap_future(in_background(_awaited(result), "tools"))

    def close(self) -> None:
        self._queue.put(None)

    def _work(self) -> None:
        while job := self._queue.get():
            function, future = job
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result((function(), None))
                except BaseException as error:
                    future.set_result((None, error))


async def _awaited(awaitable: Awaitable[Any]) -> Outcome:
    try:
        return await awaitable, None
    except BaseException as error:
        return None, error


@dataclass
class Environment:
    """An environment is made and used on one thread, as a database connection must be."""

    kind: str | None
    worker: Worker = field(default_factory=Worker)
    instance: Any = None
    has_hung: bool = False

    @property
    def methods(self) -> dict[str, Callable[..., Any]]:
        names = [name for name, _ in inspect.getmembers(type(self.instance), inspect.isfunction)]
        return {n: getattr(self.instance, n) for n in names if n not in _NO_TOOLS and not n.startswith("_")}


class Toolbox:
    def __init__(self, config: RlConfig) -> None:
        self._timeout_s, self._reward_timeout_s = config.tool_timeout.amount, config.reward_timeout.amount
        self._functions = [import_function(reference, "rl.tools") for reference in config.tools]
        self._factories = _factories(config.environment) if config.environment else {}
        self._idle: dict[str | None, list[Environment]] = {kind: [] for kind in self._factories}
        self._warned: set[str] = set()
        self._schemas: dict[str | None, Schemas] = {}
        if not self._factories:
            self._schemas[None] = _schemas(self._functions)
        self.has_rewards = False
        for kind in self._factories:
            environment = in_background(self._make(kind)).result()
            self._schemas[kind] = _schemas([*self._functions, *environment.methods.values()])
            self.has_rewards |= hasattr(environment.instance, "get_reward")
            self.release(environment)

    def schemas(self, record: Record) -> Schemas:
        kind = self._kind(record)
        if not isinstance(kind, str | None) or kind not in self._schemas:
            raise BadRecord(f"`environment` must be one of {list(self._schemas)}, not {kind!r:.80}")
        return self._schemas[kind]

    async def begin(self, record: Record, origin: str) -> tuple[Environment | None, str]:
        """An environment that is reset for the record, and its first observation."""
        if not self._factories:
            return None, ""
        kind = self._kind(record)
        environment = self._idle[kind].pop() if self._idle[kind] else await self._make(kind)
        fields = {key: value for key, value in record.items() if kind is None or key != "environment"}
        reset = partial(environment.instance.reset, **fields)
        observation = await self._need(environment, reset, f"reset() for {origin}")
        return environment, "" if observation is None else _text(observation)

    async def reward(self, environment: Environment | None, origin: str) -> Any:
        if environment is None or not hasattr(environment.instance, "get_reward"):
            return None
        function = environment.instance.get_reward
        return await self._need(environment, function, f"get_reward() for {origin}")

    def release(self, environment: Environment) -> None:
        if environment.has_hung:
            environment.worker.close()
        else:
            self._idle[environment.kind].append(environment)

    async def call(self, calls: list[dict[str, Any]], environment: Environment | None) -> list[Result]:
        """The calls run at the same time, except that an environment's run in order."""
        deadline, in_order = asyncio.get_running_loop().time() + self._timeout_s, asyncio.Lock()
        functions = {function.__name__: function for function in self._functions}
        methods = environment.methods if environment else {}

        async def one(name: str, arguments: dict[str, Any]) -> Result:
            if environment and name in methods:
                async with in_order:
                    call = partial(methods[name], **arguments)
                    result, error = await self._run(environment, call, deadline)
            elif name in functions:
                alone = Environment(None)
                result, error = await self._run(alone, partial(functions[name], **arguments), deadline)
                alone.worker.close()
            else:
                return failure(f"there is no tool {name!r:.80}; the tools are {[*functions, *methods]}")
            if error is None:
                try:
                    return name, _text(result), False
                except Exception as caught:  # Such as for an integer of over 4,300 digits.
                    error = caught
            if name not in self._warned:
                self._warned.add(name)
                cause = explain_exception(error)
                logger.warning("The tool %s raised %s. The model is told; see tool_errors.", name, cause)
            return failure(str(error) or type(error).__name__, name)

        return await asyncio.gather(*(one(call["name"], call["arguments"]) for call in calls))

    def _kind(self, record: Record) -> Any:
        return None if not self._factories or None in self._factories else record.get("environment")

    async def _make(self, kind: str | None) -> Environment:
        environment = Environment(kind)
        environment.instance = await self._need(environment, self._factories[kind], "making one")
        if not callable(getattr(environment.instance, "reset", None)):
            raise UserError(
                f"rl.environment: {type(environment.instance).__name__} has no method reset(); add one"
            )
        return environment

    async def _need(self, environment: Environment, function: Callable[[], Any], what: str) -> Any:
        deadline = asyncio.get_running_loop().time() + self._reward_timeout_s
        result, error = await self._run(environment, function, deadline)
        if error is not None:
            raise UserError(f"rl.environment: {what} raised {explain_exception(error)}")
        return result

    async def _run(self, environment: Environment, function: Callable[[], Any], deadline: float) -> Outcome:
        try:
            if asyncio.get_running_loop().time() < deadline:
                async with asyncio.timeout_at(deadline):
                    return await environment.worker.run(function)
        except TimeoutError:
            environment.worker.close()
            environment.worker, environment.has_hung = Worker(), True
        return None, TimeoutError("no answer within the time limit")


def failure(cause: str, name: str = "unknown") -> Result:
    return name, str({"error": cause}), True


def _factories(reference: str) -> dict[str | None, Callable[[], Any]]:
    found = import_object(reference, "rl.environment")
    factories: dict[str | None, Any] = dict(found) if isinstance(found, Mapping) else {None: found}
    if not factories or not all(map(callable, factories.values())):
        raise UserError(
            f"rl.environment: {reference} must be a class or a function, or a dict of those by name"
        )
    return factories


def _schemas(functions: list[Callable[..., Any]]) -> Schemas:
    schemas = {}
    for function in functions:
        try:
            name, schema = function.__name__, get_json_schema(function)
        except Exception as error:
            raise UserError(
                f"rl.tools: a tool needs type hints, and a docstring with `Args:`. {error}"
            ) from None
        if name in schemas:
            raise UserError(f"rl.tools: two tools are called {name}; rename one")
        schemas[name] = schema
    return list(schemas.values())


def _text(result: Any) -> str:
    """A list of text parts is the other form that TRL takes."""
    parts = result if isinstance(result, list) else []
    if parts and all(isinstance(part, dict) and part.get("type") == "text" for part in parts):
        return "".join(str(part.get("text")) for part in parts)
    return str(result)
