"""The documents and the layer behind a spike."""

import math
from collections.abc import Mapping
from typing import Any

from megatrain.health.attempts import Attempts
from megatrain.health.guard import NO_UPDATE
from megatrain.health.rollback import LayerFigures
from megatrain.learning.documents import DocumentLoss, worst_documents
from megatrain.learning.learner import Learner
from megatrain.learning.step import GlobalBatch
from megatrain.learning.task import Task

_MOST_DOCUMENTS = 16
_MOST_PASSES = 64


def steep_rows(attempts: Attempts, batch: GlobalBatch, size: int, usual_norm: float) -> set[int]:
    """Collective. The rows with a large gradient, by bisection. A repeated token has one at any loss."""
    found, waiting, passes = set[int](), [range(size)], 0
    while waiting and passes < _MOST_PASSES:
        if len(places := waiting.pop()) == 1:
            found.add(places[0])
            continue
        for half in (places[: len(places) // 2], places[len(places) // 2 :]):
            own = {index: row for index, row in zip(batch.indices, batch.rows, strict=True) if index in half}
            part, passes = attempts.learner.batch_of([*own.values()], [*own], batch.step), passes + 1
            norm = attempts.run(part, NO_UPDATE).grad_norm if part.weight else 0
            # A usual part's norm is at most the batch's over the root of its share, where noise is all.
            waiting += [half] * (norm * math.sqrt(part.weight / batch.weight) > 2 * usual_norm)
    return found


def odd_documents(
    learner: Learner[Task], batch: GlobalBatch, usual: float, steep: set[int]
) -> tuple[list[Any], bool]:
    """Collective. Those whose loss is far from the usual one, either way, or else all of a steep row.

    It also says whether there is any of the first kind.
    """

    def distance(document: DocumentLoss) -> float:
        return abs(document.loss - usual) if math.isfinite(document.loss) else math.inf

    def surprise(document: DocumentLoss) -> float:
        return document.weight * distance(document)

    found = worst_documents(
        learner, batch, _MOST_DOCUMENTS, lambda each: (each.row not in steep, -surprise(each), *each[:2])
    )
    if not (parts := [part for _, part in found]):
        return [], False
    oddest = max(parts, key=surprise)

    def is_odd(document: DocumentLoss) -> bool:
        by_chance = abs(usual) * max(1 / 4, 2 / math.sqrt(document.weight))  # A few tokens' loss varies more.
        is_far = distance(document) >= max(distance(oddest) / 3, by_chance)
        return is_far and surprise(document) >= surprise(oddest) / 8

    odd = set(filter(is_odd, parts))
    unexplained = steep - {each.row for each in odd}
    named = odd | {each for each in parts if each.row in unexplained} or {oddest}
    sums: dict[str, tuple[float, int]] = {}
    for origin, part in found:  # A document may reach over several rows.
        if part in named:
            loss, weight = sums.get(origin, (0.0, 0))
            sums[origin] = loss + part.loss * part.weight, weight + part.weight
    documents = [
        {"origin": origin, "loss": loss / weight if math.isfinite(loss) else None, "weight": weight}
        for origin, (loss, weight) in sums.items()
    ]
    return documents, bool(odd)


def begins_at_output(before: LayerFigures, now: LayerFigures) -> bool:
    """Whether the last layer's gradient has grown. If not, the rise arose within the backward pass."""
    last = [name for name in now if "grad_norm" in now[name]][-1]
    return not now[last]["grad_norm"] <= 1.5 * before.get(last, {}).get("grad_norm", 0)


def most_grown(before: LayerFigures, now: LayerFigures) -> str | None:
    """The parameter with the largest part in the rise of the gradient's norm."""

    def square(figures: Mapping[str, float]) -> float:
        return figures.get("grad_norm", 0) ** 2

    parents = {name.rsplit(".", depth)[0] for name in now for depth in range(1, name.count(".") + 1)}
    rises = {name: square(now[name]) - square(before.get(name, {})) for name in now if name not in parents}
    return max((name for name in rises if rises[name] > 0), key=rises.__getitem__, default=None)
