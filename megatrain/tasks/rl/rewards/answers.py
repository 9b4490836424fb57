"""Finding the answer in a reply or in a record's solution, and reading it if it is a plain number."""

import re
from fractions import Fraction
from typing import Any

BOX = "\\boxed{"
_MARKS = ("####", BOX, "<answer>")
_LONGEST_NUMBER = 1000

_DIGITS = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d{1,3})?"
# A minus sign after a digit or a letter is a subtraction or a hyphen.
_NUMBER = re.compile(rf"(?P<minus>(?<![\w)])[-−] ?)?(?P<digits>{_DIGITS})(?: ?/ ?(?P<divisor>\d+))?")
# Typesetting that leaves a number what it is, each with its replacement.
_TYPESETTING = [
    (re.compile(pattern), replacement)
    for pattern, replacement in {
        r"\{,\}": ",",
        r"\\?[$%]|[€£¥₹°`]|\^\{?\\circ\}?|(?<!\w)\*\*|\*\*(?![\w(])|\\[,!()\[\]]|(?m:^ *[-*] (?=\D))": "",
        r"\\[ ;:]": " ",
        r"\\(?:text[a-z]*|math(?:rm|bf)|mbox)\{([^{}]*)\}": r"\1",
        r"(?<=\d)(?=\\[dt]?frac)": " ",
        r"\\[dt]?frac(?:\{(-?\d+)\}|(\d))(?:\{(\d+)\}|(\d))": r"\1\2/\3\4",
    }.items()
]
_FUNCTIONS = "pi|sqrt|sin|cos|tan|log|ln|exp|xy"
_UNITS = "st|nd|rd|th|[ap]m|[kcm]m|[km]g|m[lL]|mph|lbs?|oz|ft|mins?|hrs?"
# What parts one expression from the next: words and units, equals signs, tags, and punctuation.
_BETWEEN = re.compile(
    rf"""[-/]?(?: (?<![\\\w])(?!(?:{_FUNCTIONS})(?![a-z]))[a-zA-Z']{{2,}} | (?<=\d)(?:{_UNITS})\b
        | (?<=[ ])(?:[aIA](?=[ ][a-z]{{2}}|[ ]\d)|[mgshL]\b) | [^\W\d_a-zA-Z\u0370-\u03ff²³½¼¾]+ )
        (?:/[a-z]\b)? (?:\^\{{?[23]\}}?|[²³])?
    | <<[^<>]*>> | </?[a-zA-Z|][^<>]*> | [-=]> | (?<![<>!])[=≈] | \\approx | [\n"。，：]
    | [.;:?](?=\s|$) | ,(?!\s*-?\d)""",
    re.VERBOSE,
)
_NAMED = re.compile(r"^[^=<>!]*=(?=[^=]*$)")  # The `x =` of an equation.
_NOT_A_UNIT = re.compile(r"\b(?:or|and|hundred|thousand|[mb]illion|trillion|dozen)\b", re.IGNORECASE)
_SYMBOLIC = re.compile(r"[^\d\s.,()!*'#−-]|[\d)] ?\*+ ?[\d(]|\(.*\d, ?-?\d|\d \d+/|\d [-−] \d")


def marked_answer(text: str) -> tuple[str, str]:
    """The last answer mark and what it marks; without one, an empty mark and the whole text."""
    start, mark = max((text.rfind(mark), mark) for mark in _MARKS)
    if start < 0:
        return "", text
    rest = text[start + len(mark) :]
    if mark != BOX:
        return mark, rest.partition("</answer>")[0]
    depth = 1
    for brace in re.finditer(r"(?<!\\)[{}]", rest):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return mark, rest[: brace.start()]
    return mark, rest


def final_number(text: str) -> Fraction | None:
    """The first number after the last answer mark, or without a mark the last number.

    None if that number is only part of an expression, as the 5 in `5\\sqrt{7}`.
    """
    mark, answer = marked_answer(text)
    if mark == BOX:
        return _only_number(_NAMED.sub("", answer))
    expressions = _expressions(answer)
    if not expressions:
        return None
    if mark:
        return _value(_NUMBER.fullmatch(expressions[0].strip("!*#() ")))
    *_, last = _NUMBER.finditer(expressions[-1])
    return None if _SYMBOLIC.search(_NUMBER.sub(_shape, expressions[-1])) else _value(last)


def expected_number(answer: Any) -> Fraction | None:
    """A record's answer, if it is one plain number or a solution that marks one."""
    mark, text = marked_answer(str(answer))
    text = text.strip().partition("\n")[0] if mark == "####" else text.rpartition("answer is")[2]
    text = _untypeset(_NAMED.sub("", text)).strip(": \n")
    return _only_number(text) if _NUMBER.match(text) and not _NOT_A_UNIT.search(text) else None


def _shape(number: re.Match[str]) -> str:
    """Hides a number's own letter and slash, but not that it is the second half of `2 1/2` or `7 - 2`."""
    follows_number = re.search(r"\d $", number.string[: number.start()])
    return "0/" if follows_number and (number["divisor"] or number["minus"]) else "0"


def _untypeset(text: str) -> str:
    for pattern, replacement in _TYPESETTING:
        text = pattern.sub(replacement, text)
    return text


def _expressions(text: str) -> list[str]:
    return [part.strip() for part in _BETWEEN.split(_untypeset(text)) if re.search(r"\d", part)]


def _only_number(text: str) -> Fraction | None:
    expressions = _expressions(text)
    return _value(_NUMBER.fullmatch(expressions[0])) if len(expressions) == 1 else None


def _value(number: re.Match[str] | None) -> Fraction | None:
    if number is None or len(number[0]) > _LONGEST_NUMBER or int(number["divisor"] or 1) == 0:
        return None
    size = Fraction(number["digits"].replace(",", "")) / int(number["divisor"] or 1)
    return -size if number["minus"] else size
