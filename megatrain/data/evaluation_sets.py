"""The evaluation sets, and what keeps their records out of training."""

from collections.abc import Iterator

from megatrain.config.data import DataConfig, EvalData, Sources, listed
from megatrain.data.batch import Record
from megatrain.data.records.identity import Identify
from megatrain.data.records.preparation import Preparer, Separation
from megatrain.data.sources.source import Source, open_sources
from megatrain.errors import UserError

_HELD_OUT_NAME = "held_out"


def evaluation_records(data: DataConfig, packed: bool) -> Iterator[tuple[Record, str]]:
    """Each record of `data.eval` whose copies training leaves out, with its file's folder."""
    if data.train_on_eval or isinstance(data, EvalData):
        return
    for each in eval_sets(data.model_copy(update={"held_out": 0})).values():
        for source in open_sources(each, packed):
            records = Preparer(source, each).records()
            yield from (
                (outcome.value, item.folder) for item, outcome in records if outcome.value is not None
            )


def require_held_out(data: DataConfig, sources: list[Source], identify: Identify) -> None:
    held_out = _eval_set(data, listed(data.train), data.held_out, data.shuffle)  # type: ignore[arg-type]
    preparers = (Preparer(source, held_out, separation=Separation(identify)) for source in sources)
    if not any(outcome.value is not None for each in preparers for _, outcome in each.records()):
        raise UserError(f"data.held_out ({data.held_out}) holds out no readable record; raise it")


def eval_sets(data: DataConfig) -> dict[str, DataConfig]:
    """Each evaluation set as data to open a loader on. A lone set without a name is called ""."""
    sets = {
        name: _eval_set(data, _unmixed(name, each), 0, shuffle=False)
        for name, each in data.eval_by_name.items()
    }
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
    sources = [each for each in open_sources(whole, packed=False) if len(each.evaluated) < len(each.parts)]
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
    changes = {
        "train": sources,
        "eval": data.eval if held_out else None,
        "held_out": held_out,
        "shuffle": shuffle,
        "lanes": 1,
    }
    return EvalData.model_validate(dict(data) | changes | {"processes": data.processes and bool(transformed)})
