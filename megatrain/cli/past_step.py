"""`megatrain data show RUN --step N`."""

import argparse
import json
import math
import os
import sys
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from megatrain.cli.train import leaving_the_world
from megatrain.config.loading import Settings
from megatrain.data.batch import DocumentSpan, TokenRow
from megatrain.data.review.display import as_json, documents_as_text, heading, legend, size_of
from megatrain.errors import one_line, printable, shown, without_secrets
from megatrain.learning.language_task import LanguageTask
from megatrain.workflows.past_steps import PastStep, read_step, score_step, weights_for

# The other flags decide the rows.
_FOR_SCORING = ("device", "precision", "engine", "ds_config", "fsdp", "parallel", "compile", "kernels")


def show_step(options: argparse.Namespace, settings: Settings, coloured: bool) -> Iterator[str]:
    weights = options.weights
    if weights and os.path.exists(weights):
        weights = os.path.abspath(weights)
    scoring = {key: settings.pop(key) for key in _FOR_SCORING if key in settings}
    past = read_step(Path(options.stage), options.step, options.task, settings)
    notes = [f"Step {options.step} of {past.folder.path} has {len(past.batch.rows):,} rows."]
    notes += [f"It made no update: {past.skipped}."] if past.skipped else []
    if options.loss or weights:
        weights = weights or weights_for(past)
        with leaving_the_world():
            ranked = score_step(past, weights, scoring)
        if ranked is None:
            return
        notes.append(f"Its documents follow, the highest loss first, under the weights of {weights}.")
        texts = (_scored(past, *each, options.json, coloured) for each in ranked)
    else:
        texts = (_row(past, place, options.json, coloured) for place in range(len(past.batch.rows)))
    if options.json:
        print(shown("\n".join(notes)), file=sys.stderr)
    else:
        yield "\n".join([*(one_line(without_secrets(note)) for note in notes), legend(coloured)])
    yield from islice(texts, options.rows)


def _row(past: PastStep, place: int, wants_json: bool, coloured: bool) -> str:
    documents, whole = _documents(past, place), _token_rows(past, place, slice(None))
    number = past.batch.indices[place] + 1
    if wants_json:
        named = [{"origin": origin, "start": tokens.start or 0} for origin, tokens in documents]
        return as_json(whole, row=number, documents=named)
    if documents[0][1] == slice(None):
        title = heading(f"row {number}: {size_of(whole) + ', ' if whole else ''}{documents[0][0]}", coloured)
        return f"{title}\n{_text(past, place, slice(None), None, coloured)}"
    texts = [_text(past, place, tokens, origin, coloured) for origin, tokens in documents]
    return "\n".join([heading(f"row {number}: {size_of(whole)}", coloured), *texts])


def _scored(
    past: PastStep, row: int, number: int, loss: float, weight: int, wants_json: bool, coloured: bool
) -> str:
    place = past.batch.indices.index(row)
    origin, tokens = _documents(past, place, slice(number, number + 1))[0]
    if wants_json:
        finite = loss if math.isfinite(loss) else None
        return json.dumps({"origin": origin, "loss": finite, "weight": weight, "row": row + 1})
    title = heading(f"loss {loss:.4f}, {size_of(_token_rows(past, place, tokens))}, {origin}", coloured)
    return f"{title}\n{_text(past, place, tokens, f'row {row + 1}', coloured)}"


def _documents(past: PastStep, place: int, which: slice = slice(None)) -> list[tuple[str, slice]]:
    """The `file:line` and the tokens of a row's documents."""
    if not past.batch.documents:
        return [(without_secrets(past.batch.origins[place]), slice(None))]
    return [(_origin(past, place, span), span.tokens) for span in past.batch.documents[place][which]]


def _origin(past: PastStep, place: int, span: DocumentSpan) -> str:
    excerpt = ""
    if isinstance(past.task, LanguageTask) and span.tokens != slice(None):
        ids = past.batch.rows[place].input_ids[span.tokens].tolist()
        # A row may begin or end inside a character.
        excerpt = past.task.tokenizer.decode(ids, skip_special_tokens=True).strip("\ufffd").strip()
    return str(without_secrets(span.item.part.locate(span.item, exact=True, excerpt=excerpt)))


def _token_rows(past: PastStep, place: int, tokens: slice) -> list[TokenRow]:
    def cut(row: Any) -> TokenRow:
        arrays = {name: getattr(row, name)[tokens] for name in ("input_ids", "position_ids", "loss_mask")}
        return replace(row, **arrays)

    task = past.task
    return list(map(cut, task.token_rows(past.batch.rows[place]))) if isinstance(task, LanguageTask) else []


def _text(past: PastStep, place: int, tokens: slice, name: str | None, coloured: bool) -> str:
    if not isinstance(past.task, LanguageTask):
        return printable(repr(past.batch.rows[place]))
    return documents_as_text(_token_rows(past, place, tokens), past.task.tokenizer, coloured, name)
