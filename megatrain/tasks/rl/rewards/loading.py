"""Finding the function that `rl.reward` names."""

import difflib
import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from megatrain.config.rl import RewardConfig
from megatrain.errors import UserError
from megatrain.tasks.rl.rewards.builtin import BUILT_IN

FORMS = f"write FILE.py:NAME, MODULE:NAME, {' or '.join(BUILT_IN)}; a reward model is {{model: PATH}}"


def load_functions(rewards: list[RewardConfig]) -> list[Callable[..., Any] | None]:
    """Each reward's function with its options bound, or None for a model. A file is run once."""
    modules: dict[str, ModuleType] = {}
    functions: list[Callable[..., Any] | None] = []
    for reward in rewards:
        function = _find(reward.function, modules) if reward.function is not None else None
        functions.append(function and _with_options(function, reward))
    return functions


def explain_exception(error: BaseException) -> str:
    """The exception, and the last line of the user's own code that it passed through."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith(("<", sys.prefix, sys.base_prefix, str(Path(__file__).parent)))
    ]
    place = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
    return f"{type(error).__name__}({str(error)[:500]!r}){place}"


def _find(reference: str, modules: dict[str, ModuleType]) -> Callable[..., Any]:
    if reference in BUILT_IN:
        return BUILT_IN[reference]
    source, _, name = reference.rpartition(":")
    if not source or not name:
        raise UserError(f"rl.reward: {reference!r} names no function; {FORMS}")
    if source not in modules:
        modules[source] = _import(source)
    function = getattr(modules[source], name, None)
    if not callable(function):
        nearest = difflib.get_close_matches(name, set(dir(modules[source])) - {name}, n=1)
        hint = f"; did you mean {nearest[0]}?" if nearest else ""
        raise UserError(f"rl.reward: {source} has no function {name!r}{hint}")
    return function


def _import(source: str) -> ModuleType:
    path = Path(source).expanduser().resolve()
    if source.endswith(".py") and not path.is_file():
        raise UserError(f"rl.reward: there is no file {path}; a relative path starts in the working folder")
    # As for a script, its neighbours can be imported. They come last, so that they hide no library.
    folder = str(path.parent if source.endswith(".py") else Path.cwd())
    if folder not in sys.path:
        sys.path.append(folder)
    try:
        return _run_file(path) if source.endswith(".py") else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        raise UserError(f"rl.reward: importing {source} raised {explain_exception(error)}") from None


def _run_file(path: Path) -> ModuleType:
    # Under its own name where that is free, so that worker processes which it starts can import it.
    known = sys.modules.get(path.stem)
    found = (
        getattr(known, "__spec__", None) if known else importlib.util.find_spec(path.stem.replace(".", "_"))
    )
    name = path.stem if found and found.origin == str(path) else f"megatrain_reward_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _with_options(function: Callable[..., Any], reward: RewardConfig) -> Callable[..., Any]:
    """Callable with every keyword; those that the function has no place for are dropped."""
    signature = inspect.signature(function)
    # The built-in ones take any keyword as a column, which would hide a misspelt option.
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
    unknown = sorted(reward.options.keys() - signature.parameters.keys())
    if unknown and (reward.function in BUILT_IN or not takes_any):
        raise UserError(f"rl.reward: {reward.function} has no option {unknown[0]!r}; it takes {signature}")
    return partial(_call, function, reward.options, None if takes_any else set(signature.parameters))


def _call(
    function: Callable[..., Any], options: dict[str, Any], names: set[str] | None, /, **keywords: Any
) -> Any:
    return function(
        **{key: value for key, value in (keywords | options).items() if names is None or key in names}
    )
