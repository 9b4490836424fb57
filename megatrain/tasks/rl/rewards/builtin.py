"""The rewards that need no code. They take the same arguments as a user's function."""

import re
from collections.abc import Callable
from typing import Any

from megatrain.tasks.rl.rewards.answers import expected_number, final_number
from megatrain.tasks.rl.rewards.math_checker import MathChecker

_MATH_CHECKER = MathChecker()


def numeric_answer(completions: list[Any], column: str = "answer", **columns: Any) -> list[float | None]:
    """The reward is 1 where the final number is the record's `column`, or None if that is no number."""
    expected = [expected_number(answer) for answer in _answers(columns, column)]
    return [
        None if number is None else float(final_number(text_of(completion)) == number)
        for completion, number in zip(completions, expected, strict=True)
    ]


def math_answer(
    completions: list[Any], column: str = "answer", limit_s: float = 3.0, **columns: Any
) -> list[float | None]:
    """The reward is 1 where `math_verify` finds the answer equal to the record's, in `limit_s` of CPU."""
    if not limit_s > 0:
        raise ValueError(f"options.limit_s must be above 0, not {limit_s}")
    return [
        _MATH_CHECKER.check(answer, text_of(completion), limit_s)
        for completion, answer in zip(completions, _answers(columns, column), strict=True)
    ]


def matches_format(completions: list[Any], pattern: str = r"####\s*-?[\d.,]*\d\s*$") -> list[float | None]:
    """The reward is 1 where the regular expression is found in the completion; `.` matches line ends too."""
    return [float(bool(re.search(pattern, text_of(completion), re.DOTALL))) for completion in completions]


BUILT_IN: dict[str, Callable[..., list[float | None]]] = {
    "numeric_answer": numeric_answer,
    "math": math_answer,
    "format": matches_format,
}


def text_of(completion: str | list[dict[str, Any]]) -> str:
    return completion if isinstance(completion, str) else completion[-1]["content"]


def _answers(columns: dict[str, Any], column: str) -> list[Any]:
    if column not in columns:
        raise ValueError(f"the data has no column {column!r}; name the right one in options.column")
    return columns[column]
