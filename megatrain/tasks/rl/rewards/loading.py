"""Finding the function that `rl.reward` names."""

import inspect
from collections.abc import Callable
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
    """The result takes every keyword, and drops those that the function has no place for."""
    signature = inspect.signature(function)
    # The built-in ones take any keyword as a column, which would hide a misspelt option.
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
    unknown = sorted(reward.options.keys() - signature.parameters.keys())
    if unknown and (reward.function in BUILT_IN or not takes_any):
        raise UserError(f"rl.reward: {reward.function} has no option {unknown[0]!r}; it takes {signature}")

    def call(**keywords: Any) -> Any:
        given = keywords | reward.options
        return function(**{key: given[key] for key in given if takes_any or key in signature.parameters})

    return call
