"""Finding the function that `rl.reward` names."""

import inspect
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

from megatrain.config.rl import RewardConfig
from megatrain.errors import UserError
from megatrain.io.user_code import import_function
from megatrain.tasks.rl.rewards.builtin import BUILT_IN

FORMS = f"write FILE.py:NAME, MODULE:NAME, {', '.join(BUILT_IN)}; a reward model is {{model: PATH}}"


def load_functions(rewards: list[RewardConfig]) -> list[Callable[..., Any] | None]:
    """Each reward's function with its options bound, or None for a model."""
    return [None if each.function is None else _with_options(_find(each.function), each) for each in rewards]


def _find(reference: str) -> Callable[..., Any]:
    if ":" not in reference and reference not in BUILT_IN:
        raise UserError(f"rl.reward: {reference!r} names no function; {FORMS}")
    if reference == "math" and not find_spec("math_verify"):
        raise UserError("rl.reward: math needs math-verify; run `pip install 'megatrain[math]'`")
    return BUILT_IN.get(reference) or import_function(reference, "rl.reward")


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
