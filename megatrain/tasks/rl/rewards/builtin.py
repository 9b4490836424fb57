"""The rewards that need no code. They take the same arguments as a user's function."""

import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any

_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
# A minus sign after a digit or a letter is a subtraction or a hyphen.
_NUMBER = re.compile(rf"(?P<minus>(?<![\w)])[-−])?\\?\$?(?P<digits>{_DIGITS})(?:/(?P<divisor>\d+))?")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}")
_ANSWER_MARKS = ("####", "\\boxed{", "<answer>")
_LONGEST_NUMBER = 1000


def numeric_answer(completions: list[Any], column: str = "answer", **columns: Any) -> list[float | None]:
    """1 where the completion's final number is that of the record's `column`; None if that has none."""
    if column not in columns:
        raise ValueError(f"the data has no column {column!r}; name the right one in options.column")
    expected = [_expected_number(answer) for answer in columns[column]]
    return [
        None if number is None else float(final_number(text_of(completion)) == number)
        for completion, number in zip(completions, expected, strict=True)
    ]


def matches_format(completions: list[Any], pattern: str = r"####\s*-?[\d.,]*\d\s*$") -> list[float | None]:
    """1 where the regular expression is found in the completion; `.` matches line ends too."""
    return [float(bool(re.search(pattern, text_of(completion), re.DOTALL))) for completion in completions]


BUILT_IN: dict[str, Callable[..., list[float | None]]] = {
    "numeric_answer": numeric_answer,
    "format": matches_format,
}


def text_of(completion: str | list[dict[str, Any]]) -> str:
    return completion if isinstance(completion, str) else completion[-1]["content"]


def final_number(text: str) -> Fraction | None:
    """The first number after the last answer mark, or without a mark the last number."""
    text = _LATEX_FRACTION.sub(r"\1/\2", text).replace("{,}", ",")
    mark = max(text.rfind(mark) for mark in _ANSWER_MARKS)
    found = list(_NUMBER.finditer(text, max(0, mark)))
    match = found[0 if mark >= 0 else -1] if found else None
    if match is None or len(match[0]) > _LONGEST_NUMBER or int(match["divisor"] or 1) == 0:
        return None
    size = Fraction(match["digits"].replace(",", "")) / int(match["divisor"] or 1)
    return -size if match["minus"] else size


def _expected_number(answer: Any) -> Fraction | None:
    try:
        return Fraction(repr(answer)) if isinstance(answer, float) else final_number(str(answer))
    except ValueError:
        return None
