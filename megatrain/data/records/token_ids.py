"""Records that are tokenized already, with the masks that other trainers read beside the ids."""

import json
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megatrain.data.batch import BadRecord, Record

_NO_LABEL = -100
_TARGET_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
TOKEN_FIELDS = ("input_ids", "labels", "attention_mask", *_TARGET_MASKS)


def read_token_ids(record: Record, vocabulary: int) -> tuple[NDArray[np.integer], NDArray[np.bool_]]:
    """The ids without their padding, and which of them are targets."""
    ids = _as_array(record["input_ids"])
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise BadRecord("the field 'input_ids' is not a list of integers")
    targets = np.ones(len(ids), np.bool_)
    if any(name in record for name in TOKEN_FIELDS[1:]):
        if (labels := _beside_ids(record, "labels", len(ids))) is not None:
            targets = _labelled(ids, labels)
        for name in _TARGET_MASKS:
            targets &= _mask(record, name, len(ids))
        real = _mask(record, "attention_mask", len(ids))
        ids, targets = ids[real], targets[real]
    if ids.size and (ids.min() < 0 or ids.max() >= vocabulary):
        raise BadRecord(
            f"the token id {ids.min() if ids.min() < 0 else ids.max()} is outside the tokenizer's "
            f"{vocabulary} ids; use the tokenizer that made the data"
        )
    return ids, targets


def _as_array(value: Any) -> NDArray[Any]:
    try:
        return np.asarray(json.loads(value) if isinstance(value, str) else value)
    except (ValueError, RecursionError):
        return np.asarray(None)


def _beside_ids(record: Record, name: str, length: int) -> NDArray[Any] | None:
    values = _as_array(record.get(name))
    if values.ndim == 0:  # Absent, or a classifier's one label.
        return None
    if values.shape != (length,) or values.dtype.kind not in "biuf":
        raise BadRecord(f"the field '{name}' must have a number for each of the {length} 'input_ids'")
    return values


def _mask(record: Record, name: str, length: int) -> NDArray[np.bool_]:
    values = _beside_ids(record, name, length)
    if values is None:
        return np.ones(length, np.bool_)
    if not ((values == 0) | (values == 1)).all():
        raise BadRecord(f"the field '{name}' may only hold 0 and 1")
    return values.astype(np.bool_)


def _labelled(ids: NDArray[Any], labels: NDArray[Any]) -> NDArray[np.bool_]:
    """Some tools store each label beside the token before it."""
    for aligned in (labels, np.concatenate([ids[:1], labels[:-1]])):
        targets = aligned != _NO_LABEL
        if np.array_equal(aligned[targets], ids[targets]):
            return targets
    raise BadRecord(f"each of the 'labels' must be its token's id, or {_NO_LABEL} where it is no target")
