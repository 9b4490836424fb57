"""The data layer's entry points."""

from collections.abc import Callable
from dataclasses import replace
from itertools import islice
from typing import Any

from megatrain.config.data import DataConfig
from megatrain.data.batch import Encoded, Loader, LoaderPlan, Record, Row, TokenRow
from megatrain.data.evaluation_sets import eval_sets, held_out_by_source
from megatrain.data.fingerprint import fingerprint
from megatrain.data.records.documents import DocumentEncoder
from megatrain.data.records.identity import Identify, document_content
from megatrain.data.records.preparation import Preparer
from megatrain.data.sources.source import open_sources
from megatrain.data.stream.background import BackgroundLoader
from megatrain.data.stream.dealt import DealtBatches, Prepare
from megatrain.data.stream.mix import as_first_cut
from megatrain.data.stream.packed import PackedBatches
from megatrain.errors import UserError

__all__ = [
    "eval_sets",
    "fingerprint",
    "first_record",
    "held_out_by_source",
    "open_packed_loader",
    "open_record_loader",
    "stored_bytes",
]

_MOST_TRIED = 10_000


def open_packed_loader(data: DataConfig, tokenizer: Any, plan: LoaderPlan) -> Loader[TokenRow]:
    """Rows of `seq_len` tokens for pretraining, from a `transformers` tokenizer."""
    encoder = DocumentEncoder(tokenizer, as_first_cut(data, plan).seq_len)
    return BackgroundLoader(PackedBatches(data, encoder, plan), data.queue_size, plan.digest)


def open_record_loader(
    data: DataConfig,
    encode: Callable[[Record], Encoded[Row]],
    plan: LoaderPlan,
    prepare: Prepare | None = None,
    identify: Identify | None = document_content,
) -> Loader[Row]:
    """A row for each record. A record that `encode` leaves out or refuses makes its batch one row shorter.

    A loader calls `encode` from one background thread, so two open loaders may call it at the same time.
    Without `identify`, the files of `data.eval` are left out, but no copies of its records.
    """
    if data.lanes not in (None, 1):
        raise UserError("data.lanes is for pretraining; the other stages read one stream, so remove it")
    return BackgroundLoader(DealtBatches(data, encode, plan, prepare, identify), data.queue_size, plan.digest)


def first_record(data: DataConfig) -> Record:
    """The first source's first record, after its fields and its transform; empty if it gives none."""
    source = open_sources(data, packed=True)[0]
    if len(source.evaluated) == len(source.parts):  # The data is only scored, or an older run trains on it.
        source = replace(source, evaluated=frozenset())
    prepare = Preparer(source, data)
    return next(filter(None, (prepare([item])[0].value for item in islice(source.items(), _MOST_TRIED))), {})


def stored_bytes(data: DataConfig) -> int:
    """The size of the training sources as they are stored, which gives a rough length for an epoch."""
    return sum(source.size for source in open_sources(data, packed=True))
