"""Each document's loss in a step's rows, and the file and line that it came from."""

import heapq
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from megatrain.data.batch import DocumentSpan
from megatrain.learning.learner import Learner
from megatrain.learning.step import GlobalBatch
from megatrain.learning.task import Task

# A line's number comes from counting the lines before it, and a run shouldn't wait long for that.
_MOST_BYTES_TO_COUNT_LINES_IN = 1 << 30


class DocumentLoss(NamedTuple):
    row: int
    """The row's place in the global batch."""
    number: int
    """The document's place in its row."""
    loss: float
    """The mean for each unit of weight."""
    weight: int
    """Its targets, or whatever else the task divides its loss by."""


def document_losses(learner: Learner[Task], batch: GlobalBatch) -> list[DocumentLoss]:
    """Collective. This rank's documents under the present weights, without dropout or gradients.

    Of the ranks that read the same rows, one reports them. Documents of no weight are left out, and so are
    all of a task whose rows have no loss by themselves, such as RL's prompts.
    """
    mesh, found = learner.engine.mesh, []
    by_row = learner.task.score_rows(learner, batch) if learner.task.has_loss_by_row() else []
    if not (mesh.sequence.is_first and mesh.pipeline.rank == mesh.pipeline.size - 1):
        return []
    for place, (losses, weights) in enumerate(by_row):
        spans = batch.documents[place] if batch.documents else [DocumentSpan(None)]
        for number, span in enumerate(spans):
            if weight := int(weights[span.tokens].sum()):
                loss = float(losses[span.tokens].sum(dtype=np.float64)) / weight
                found.append(DocumentLoss(batch.indices[place], number, loss, weight))
    return found


def worst_first(document: DocumentLoss) -> tuple[float, int, int]:
    return -math.inf if math.isnan(document.loss) else -document.loss, document.row, document.number


def worst_documents(
    learner: Learner[Task], batch: GlobalBatch, count: int, key: Callable[[DocumentLoss], Any] = worst_first
) -> list[tuple[str, DocumentLoss]]:
    """Collective. The global batch's first documents by `key`, each after its `file:line`."""
    own = heapq.nsmallest(count, document_losses(learner, batch), key=key)
    parts = learner.engine.mesh.world.gather(own)
    worst = heapq.nsmallest(count, (DocumentLoss(*each) for part in parts for each in part), key=key)
    mine = {each[:2] for each in own}
    with learner.engine.mesh.world.patiently():
        named = [(at, _origin(batch, each)) for at, each in enumerate(worst) if each[:2] in mine]
    origins = dict(pair for part in learner.engine.mesh.world.gather(named) for pair in part)
    return [(origins[at], each) for at, each in enumerate(worst)]


def _origin(batch: GlobalBatch, document: DocumentLoss) -> str:
    place = batch.indices.index(document.row)
    if not batch.documents:
        return batch.origins[place] if batch.origins else f"row {document.row + 1}"
    item = batch.documents[place][document.number].item
    return item.part.locate(item, exact=item.line > 0 or item.at <= _MOST_BYTES_TO_COUNT_LINES_IN)
