"""What became of each record that was read. Each has one fate, so the counts add up."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from megatrain.errors import UserError

PREFIX = "records/"
"""A fate's name follows this in a batch's counts."""
SOURCE, LOST_BY_SOURCE = "source/", PREFIX + "lost/"
"""A source's name follows these, for its rows or tokens and for its records that are lost."""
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
    return +Counter({name: counts.get(PREFIX + name, 0) for name in (TRAINED, CUT, HELD_OUT, *_CAUSES)})


def is_loss(fate: str) -> bool:
    """Whether the user meant to train on a record that met this fate, and it was left out."""
    return fate in _CAUSES and _CAUSES[fate].advice is not None


def losses(counts: Mapping[str, int]) -> Counter[str]:
    return Counter({fate: n for fate, n in fates(counts).items() if is_loss(fate)})


def refuse_large_loss(counts: Mapping[str, int], limit: float) -> None:
    """Raises if all the data, or one source of a mix, has lost more than that share of its records."""
    lost = losses(counts)
    shares = {"": (lost.total(), sum(fates(counts)[fate] for fate in (TRAINED, CUT, SKIPPED_STEP)))}
    for name in (key.removeprefix(LOST_BY_SOURCE) for key in counts if key.startswith(LOST_BY_SOURCE)):
        shares[f" of {name}"] = counts[LOST_BY_SOURCE + name], counts.get(SOURCE + name, 0)
    for whose, (count, kept) in shares.items():
        expected = (count + kept) * limit
        # Three standard deviations over the limit are no chance.
        if count >= (_LEAST_LOST if limit else 1) and count > expected + 3 * math.sqrt(
            expected * (1 - limit)
        ):
            causes = [
                f"\n  {n:,} {_CAUSES[c].description}: {_CAUSES[c].advice}" for c, n in lost.most_common()
            ]
            raise UserError(
                f"{count:,} of the first {count + kept:,} records{whose} would be left out, and "
                f"data.max_left_out allows {limit:.0%}. The causes, in all the data:{''.join(causes)}\n"
                "To accept the loss, set data.max_left_out: 1."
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
