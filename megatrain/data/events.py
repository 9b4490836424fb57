"""What became of records on their way to rows: the counts that are logged, and the warning for each."""

import logging
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from megatrain.data.batch import BadRecord, Record
from megatrain.errors import one_line

logger = logging.getLogger(__name__)

_NOTE = "note/"
"""These events lead to a warning, and are not logged."""
_UNUSED = "note/unused/"
_MOST_NAMED_FIELDS = 40
# These hold no text, but other trainers take from them what to train on.
_TRAINING_MARKS = {
    *["input_ids", "labels", "attention_mask", "position_ids", "seq_lengths", "completion_mask"],
    *["assistant_masks", "loss_mask", "step_loss_mask", "label", "weight", "loss", "loss_weight"],
    *["loss_scale", "train", "training", "trainable", "train_detail"],
}
_WARNINGS = {
    "reply_dropped": "Some conversations end in a reply, which is left out of the prompt. To have the model "
    "continue it, give the messages as `prompt`; to show it to rewards, copy it to a column with data.fields",
    "undesirable": "Records whose `label` is false are left out, as answers not to imitate. If it means "
    "something else, rename it with data.fields, as in {class: label}",
    "truncated": "Some rows are cut at data.seq_len tokens; raise it to keep them whole",
    "no_target": "Some records are left out, as nothing in them is a target. They have no reply, it is "
    "marked as not for training, or it starts after data.seq_len tokens; `megatrain data show` marks targets",
    "prompt_too_long": "Some prompts are left out, as they are too long; raise data.seq_len, or lower "
    "rl.max_new_tokens if the model's positions are the limit",
}


def has_items(value: Any) -> bool:
    """Whether a field that lists things, perhaps in a CSV file's cell, lists any."""
    if isinstance(value, str):
        return value.strip() not in ("", "[]", "null")
    return (
        any(item is not None for item in value)
        if isinstance(value, list)
        else isinstance(value, dict | bytes)
    )


def no_media(field: str) -> BadRecord:
    hint = " here (sft and dpo take a record's images, if the model does)" if "image" in field else ""
    return BadRecord(
        f"it has `{field}`, and only text can be trained on{hint}; "
        "to do without, remove that with data.transform"
    )


def without_notes(counts: Mapping[str, int]) -> dict[str, int]:
    return {key: count for key, count in counts.items() if not key.startswith(_NOTE)}


def without_unused_fields(counts: Mapping[str, int]) -> dict[str, int]:
    return {key: count for key, count in counts.items() if not key.startswith(_UNUSED)}


def unused_fields(record: Record, read: Collection[str], texts: Collection[str]) -> dict[str, int]:
    """A note for each other field with text that isn't in `texts`, where a template may have put it."""
    return {
        f"{_UNUSED}{name}": 1
        for name, value in record.items()
        if name not in read and str(name).lower() not in read and _is_left_out(name, value, texts)
    }


def named_fields(events: Iterable[str]) -> list[str]:
    names = [key.removeprefix(_UNUSED) for key in events if key.startswith(_UNUSED)]
    return [one_line(name[:60]) for name in sorted(names)[:_MOST_NAMED_FIELDS]]


def _is_left_out(name: str, value: Any, texts: Collection[str]) -> bool:
    if name in _TRAINING_MARKS and isinstance(value, int | float | list):
        return value not in (1, [])
    return any(piece and not any(piece in text for text in texts) for piece in _texts_in(value))


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value.strip()
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from () if key in ("role", "from") else _texts_in(item)
    elif isinstance(value, list) and value and not isinstance(value[0], int | float):
        for item in value:
            yield from _texts_in(item)


class EventWarnings:
    """Warns of each kind of loss once, with the way out."""

    def __init__(self) -> None:
        self._warned: set[str] = set()

    def due(self, events: Iterable[str]) -> list[str]:
        """The events that `warn` would speak of."""
        names_more = len(self._warned - _WARNINGS.keys()) < _MOST_NAMED_FIELDS
        return [
            key
            for key in events
            if key not in self._warned and (key in _WARNINGS or (names_more and key.startswith(_UNUSED)))
        ]

    def warn(self, events: Iterable[str]) -> None:
        due = set(self.due(events))
        self._warned |= due
        for key in sorted(due & _WARNINGS.keys()):
            logger.warning("%s. They are counted as %s.", _WARNINGS[key], key)
        if fields := named_fields(due):
            logger.warning(
                "These fields of the records are not used: %s. If one belongs in the rows, put it there with "
                "data.fields or data.template.",
                ", ".join(f"`{name}`" for name in fields),
            )
