"""Lengths of training: `500`, `2%`, `1B tokens`, `1 epoch`, `30 min`."""

import re
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import BeforeValidator, PlainSerializer, PlainValidator

Unit = Literal["steps", "tokens", "epochs", "percent", "seconds"]

EPOCH = 10**12
"""One epoch in the units of consumed data, an integer so that its sum over ranks is exact."""

_MULTIPLIERS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}
_UNITS: dict[str, tuple[Unit, int]] = {
    **dict.fromkeys(["", "step", "steps"], ("steps", 1)),
    **dict.fromkeys(["token", "tokens"], ("tokens", 1)),
    **dict.fromkeys(["epoch", "epochs"], ("epochs", 1)),
    **dict.fromkeys(["%", "percent"], ("percent", 1)),
    **dict.fromkeys(["s", "sec", "second", "seconds"], ("seconds", 1)),
    **dict.fromkeys(["min", "minute", "minutes"], ("seconds", 60)),
    **dict.fromkeys(["h", "hour", "hours"], ("seconds", 3600)),
    **dict.fromkeys(["day", "days"], ("seconds", 86400)),
}
_PATTERN = re.compile(r"(\d[\d_]*\.?\d*(?:e[+-]?\d+)?|\.\d+)\s*(?:([kmbt])\b)?\s*([a-z%]*)")


@dataclass(frozen=True)
class Span:
    amount: float
    unit: Unit

    def __str__(self) -> str:
        return f"{self.amount:.15g}{'%' if self.unit == 'percent' else ' ' + self.unit}"


def parse_span(value: object) -> Span:
    if isinstance(value, Span):
        return value
    text = str(value).strip().lower()
    match = _PATTERN.fullmatch(text)
    if match is None or match[3] not in _UNITS:
        raise ValueError("write a number of steps, or a length such as 2%, 1B tokens, 1 epoch or 30 min")
    if match[2] == "m" and not match[3]:
        raise ValueError(f"this could mean '{match[1]} min' or '{match[1]}M steps'; write one of those")
    unit, scale = _UNITS[match[3]]
    amount = float(match[1]) * _MULTIPLIERS[match[2] or ""] * scale
    if unit == "steps" and not amount.is_integer():
        raise ValueError("a number of steps is whole; for a share of the run write a percentage such as 2%")
    if unit == "percent" and amount > 100:
        raise ValueError("a share of the run is at most 100%")
    return Span(amount, unit)


def parse_duration(value: object) -> Span:
    span = parse_span(value)
    if span.unit == "seconds":
        raise ValueError(
            "clock time would make the result depend on the machine; use steps, tokens, epochs or %"
        )
    return span


def _parse_positive_duration(value: object) -> Span:
    span = parse_duration(value)
    if span.amount == 0:
        raise ValueError("this duration must be above zero; use null for none")
    return span


def _parse_interval(value: object) -> Span:
    span = parse_span(value)
    if span.amount == 0:
        raise ValueError("an interval must be above zero; use null for none")
    return span


def _parse_clock_time(value: object) -> Span:
    span = parse_span(value)
    if span.unit != "seconds" or span.amount == 0:
        raise ValueError("write a time with its unit, such as 90 s, 30 min or 4 h")
    return span


def _parse_count(value: object) -> object:
    match = _PATTERN.fullmatch(value.strip().lower()) if isinstance(value, str) else None
    if match is None or match[3] not in ("", "tokens"):
        return value
    return round(float(match[1]) * _MULTIPLIERS[match[2] or ""])


_as_text = PlainSerializer(lambda span: int(span.amount) if span.unit == "steps" else str(span))
Duration = Annotated[Span, PlainValidator(parse_duration), _as_text]
PositiveDuration = Annotated[Span, PlainValidator(_parse_positive_duration), _as_text]
Interval = Annotated[Span, PlainValidator(_parse_interval), _as_text]
ClockTime = Annotated[Span, PlainValidator(_parse_clock_time), _as_text]
TokenCount = Annotated[int, BeforeValidator(_parse_count)]
