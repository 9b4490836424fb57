"""What became of each record that was read. Each has one fate, so the counts add up."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from megatrain.errors import UserError

PREFIX = "records/"
"""In a batch's counts, a fate's name follows this."""
TRAINED, CUT, HELD_OUT = "trained", "cut", "held_out"
EVAL_COPY, BAD_ROW, SKIPPED_STEP, _OTHER = "copy_of_eval", "bad_row", "skipped_step", "left_out"
_LEAST_LOST = 5


class _Cause(NamedTuple):
    description: str
    advice: str | None = None
    """How to keep such records. It is None where the user has asked for the loss, or nothing is lost."""


_CAUSES = {
    "too_long": _Cause("no target within data.seq_len", "raise data.seq_len"),
    "no_target": _Cause(
        "no target", "give them a reply, or set chat.train_on; `megatrain data show` marks the targets"
    ),
    "prompt_too_long": _Cause("prompt too long", "raise data.seq_len, or lower rl.max_new_tokens"),
    "undesirable": _Cause("label is false", "rename the label with data.fields, as in {class: label}"),
    EVAL_COPY: _Cause(
        "copy of an evaluation record", "give data.eval other records, or set data.train_on_eval: true"
    ),
    "empty": _Cause("empty"),
    "dropped_by_transform": _Cause("dropped by the transform"),
    BAD_ROW: _Cause("bad row"),
    SKIPPED_STEP: _Cause("in a step without an update"),
    _OTHER: _Cause("by the task's encode()"),
}


def fate_of(has_row: bool, events: Mapping[str, int] | tuple[str, ...]) -> str:
    """A record's fate, from what its encoder reported."""
    if has_row:
        return CUT if "truncated" in events else TRAINED
    if "truncated" in events and "no_target" in events:
        return "too_long"
    return next((cause for cause in _CAUSES if cause in events), _OTHER)


def as_skipped(counts: Mapping[str, int]) -> Counter[str]:
    """A step's counts, where it made no update."""
    moved = Counter(counts)
    moved[PREFIX + SKIPPED_STEP] += moved.pop(PREFIX + TRAINED, 0) + moved.pop(PREFIX + CUT, 0)
    return +moved


def fates(counts: Mapping[str, int]) -> Counter[str]:
    return +Counter({key.removeprefix(PREFIX): n for key, n in counts.items() if key.startswith(PREFIX)})


def usable_and_lost(counts: Mapping[str, int]) -> tuple[int, int]:
    """How many records the user meant to train on, and how many of those were left out."""
    lost = sum(counts.get(PREFIX + name, 0) for name, cause in _CAUSES.items() if cause.advice)
    return lost + sum(counts.get(PREFIX + name, 0) for name in (TRAINED, CUT, SKIPPED_STEP)), lost


def is_too_much(usable: int, lost: int, limit: float) -> bool:
    """Whether the share lost is over the limit by three standard deviations, and so not by chance."""
    return lost >= _LEAST_LOST and lost > usable * limit + 3 * math.sqrt(usable * limit * (1 - limit))


def loss_error(counts: Mapping[str, int], limit: float) -> UserError:
    usable, lost = usable_and_lost(counts)
    causes = [
        f"\n  {count:,} {_CAUSES[name].description}: {_CAUSES[name].advice}"
        for name, count in fates(counts).most_common()
        if name in _CAUSES and _CAUSES[name].advice
    ]
    return UserError(
        f"{lost:,} of the first {usable:,} records would be left out, and data.max_left_out allows "
        f"{limit:.0%}:{''.join(causes)}\nTo accept the loss, set data.max_left_out: 1."
    )


def table(counts: Mapping[str, int]) -> str:
    found = fates(counts)
    left_out = [(f"  {cause.description}", found[name]) for name, cause in _CAUSES.items() if found[name]]
    lines = [
        ("read", found.total()),
        ("trained on whole", found[TRAINED]),
        ("cut at data.seq_len", found[CUT]),
        ("held out", found[HELD_OUT]),
        ("left out", sum(count for _, count in left_out)),
        *left_out,
    ]
    return "".join(f"\n  {name:<32}{n:>14,}{n / max(1, found.total()):>8.1%}" for name, n in lines)
