"""The data layer's entry points."""

from collections.abc import Callable
from itertools import islice
from typing import Any

from megatrain.config.data import DataConfig, EvalData, Sources, listed
from megatrain.data.batch import Encoded, Loader, LoaderPlan, Record, Row, TokenRow
from megatrain.data.fingerprint import fingerprint
from megatrain.data.records.documents import DocumentEncoder
from megatrain.data.records.preparation import Preparer
from megatrain.data.sources.source import open_sources
from megatrain.data.stream.background import BackgroundLoader
from megatrain.data.stream.dealt import DealtBatches, Prepare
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

_HELD_OUT_NAME = "held_out"
_MOST_TRIED = 10_000


def open_packed_loader(data: DataConfig, tokenizer: Any, plan: LoaderPlan) -> Loader[TokenRow]:
    """Rows of `seq_len` tokens for pretraining, from a `transformers` tokenizer."""
    return BackgroundLoader(
        PackedBatches(data, DocumentEncoder(tokenizer, data.seq_len), plan), data.queue_size, plan.digest
    )


def open_record_loader(
    data: DataConfig,
    encode: Callable[[Record], Encoded[Row]],
    plan: LoaderPlan,
    prepare: Prepare | None = None,
) -> Loader[Row]:
    """A row for each record. A record that `encode` leaves out or refuses makes its batch one row shorter.

    A loader calls `encode` from one background thread, so two open loaders may call it at the same time.
    """
    if data.lanes not in (None, 1):
        raise UserError("data.lanes is for pretraining; the other stages read one stream, so remove it")
    return BackgroundLoader(DealtBatches(data, encode, plan, prepare), data.queue_size, plan.digest)


def first_record(data: DataConfig) -> Record:
    """Of the first training source, after its fields and its transform; empty if it gives none."""
    source = open_sources(data, packed=True)[0]
    prepare = Preparer(source, data, encoder=None)
    return next(filter(None, (prepare([item])[0].value for item in islice(source.items(), _MOST_TRIED))), {})


def stored_bytes(data: DataConfig) -> int:
    """The size of the training sources as they are stored, which gives a rough length for an epoch."""
    return sum(source.size for source in open_sources(data, packed=True))


def eval_sets(data: DataConfig) -> dict[str, DataConfig]:
    """Each evaluation set as data to open a loader on. A lone set without a name is called ""."""
    named = data.eval if isinstance(data.eval, dict) else {} if data.eval is None else {"": data.eval}
    sets = {name: _eval_set(data, _unmixed(name, each), 0, shuffle=False) for name, each in named.items()}
    if data.held_out:
        if _HELD_OUT_NAME in sets:
            raise UserError(f"data.eval has a set named {_HELD_OUT_NAME}, as data.held_out's is; rename it")
        # Shuffled, so that a few batches are a fair sample. Splits are the ones trained on.
        used = [source for source in listed(data.train) if source.is_used]
        once = [source.model_copy(update={"weight": None, "repeat": 1}) for source in used]
        sets[_HELD_OUT_NAME if sets else ""] = _eval_set(data, list(once), data.held_out, data.shuffle)
    return sets


def held_out_by_source(data: DataConfig) -> dict[str, DataConfig]:
    """The held-out set of a mix, as a set for each of its sources."""
    sets = eval_sets(data)
    whole = sets.get(_HELD_OUT_NAME, sets.get("")) if data.held_out else None
    if whole is None or len(listed(whole.train)) < 2:
        return {}
    sources = open_sources(whole, packed=False)
    parts = {
        f"{_HELD_OUT_NAME}/{each.name}": whole.model_copy(update={"train": each.config}) for each in sources
    }
    return parts if len(parts) > 1 else {}


def _unmixed(name: str, sources: Sources) -> Sources:
    if any(source.weight is not None or source.repeat != 1 for source in listed(sources)):
        key = f"data.eval.{name}".rstrip(".")
        raise UserError(f"{key}: evaluation reads each record once, so remove weight and repeat")
    return sources


def _eval_set(data: DataConfig, sources: Sources, held_out: float, shuffle: bool) -> DataConfig:
    transformed = data.transform or any(source.transform for source in listed(sources))
    changes = {"train": sources, "eval": None, "held_out": held_out, "shuffle": shuffle, "lanes": 1}
    return EvalData.model_validate(dict(data) | changes | {"processes": data.processes and bool(transformed)})
