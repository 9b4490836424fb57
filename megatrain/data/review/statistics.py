"""Counts and lengths of the rows of one rank's loader, in memory that doesn't grow with the data."""

from collections import Counter
from collections.abc import Callable
from itertools import accumulate
from typing import Any

from megatrain.config.durations import EPOCH
from megatrain.data.batch import BadRow, Batch, TokenRow
from megatrain.data.events import named_fields, without_notes
from megatrain.data.records import accounting
from megatrain.errors import printable

_MOST_LISTED_BAD_ROWS = 20
_QUANTILES = {"min": 0.0, "median": 0.5, "p90": 0.9, "p99": 0.99, "max": 1.0}


class Statistics:
    def __init__(self, end_id: int | None) -> None:
        """`end_id` is given for packed rows, in which each such token closes a document."""
        self.rows = 0
        self._end_id = end_id
        self._targets = self._documents = self._consumed = self._bad_count = 0
        self._lengths: Counter[int] = Counter()
        self._counts: Counter[str] = Counter()
        self._bad_rows: list[BadRow] = []

    def add(self, batch: Batch[Any], token_rows: Callable[[Any], list[TokenRow]]) -> None:
        self.rows += len(batch.rows)
        for part in (part for row in batch.rows for part in token_rows(row)):
            self._lengths[len(part.input_ids)] += 1
            self._targets += int(part.loss_mask.sum())
            if self._end_id is not None:
                self._documents += int((part.input_ids == self._end_id).sum())
        self._counts.update(batch.counts)
        self._consumed = batch.consumed
        self._bad_count += len(batch.bad_rows)
        self._bad_rows = (self._bad_rows + batch.bad_rows)[:_MOST_LISTED_BAD_ROWS]

    def summary(self) -> dict[str, Any]:
        tokens = sum(length * count for length, count in self._lengths.items())
        found: dict[str, Any] = {"share_read": self._consumed / EPOCH, "rows": self.rows, "tokens": tokens}
        if self._documents:
            found |= {"documents": self._documents, "tokens_per_document": round(tokens / self._documents)}
        sources = {
            key.removeprefix("source/"): n for key, n in self._counts.items() if key.startswith("source/")
        }
        return found | {
            "targets": self._targets,
            "share_supervised": self._targets / max(1, tokens),
            "share_truncated": self._counts["truncated"] / max(1, self.rows + self._counts["no_target"]),
            "lengths": self._length_quantiles(),
            "source_shares": {name: count / sum(sources.values()) for name, count in sources.items()},
            "records": dict(accounting.fates(self._counts)),
            "events": {
                key: count
                for key, count in without_notes(self._counts).items()
                if not key.startswith(("source/", accounting.PREFIX))
            },
            "unused_fields": named_fields(self._counts),
            "bad_rows": self._bad_count,
            "first_bad_rows": [f"{bad.origin}: {bad.cause}" for bad in self._bad_rows],
        }

    def _length_quantiles(self) -> dict[str, int]:
        lengths = sorted(self._lengths)
        reached = list(accumulate(self._lengths[length] for length in lengths))
        return {
            name: next(n for n, count in zip(lengths, reached, strict=True) if count >= share * reached[-1])
            for name, share in (_QUANTILES.items() if lengths else ())
        }


def as_table(summary: dict[str, Any]) -> str:
    lines = []
    for key, value in summary.items():
        if key == "unused_fields":
            lines += [f"{'unused fields':<21}{', '.join(value)}"] if value else []
        elif isinstance(value, list):
            lines += [f"  {each}" for each in value]
        elif value != {}:
            lines.append(f"{key.replace('_', ' '):<21}{_shown(value)}")
    if summary["bad_rows"]:
        lines.append(f"Training stops at these unless data.max_bad_rows is at least {summary['bad_rows']}.")
    return printable("\n".join(lines))


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name} {_shown(each)}" for name, each in value.items())
    return f"{value:.1%}" if isinstance(value, float) else f"{value:,}"
