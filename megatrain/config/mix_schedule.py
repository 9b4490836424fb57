"""The durations in a source's `weight`, such as `80%` or `10B tokens`, as the steps that the data goes by."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from megatrain.config.data import SourceConfig, listed
from megatrain.config.durations import Span, parse_span
from megatrain.config.loading import Settings
from megatrain.config.schema import Config
from megatrain.errors import UserError


class _Start(NamedTuple):
    """The place from which the present settings give each step's tokens."""

    step: int = 0
    tokens: int = 0


def with_weights_by_step(explicit: Settings, resolve: Callable[[Settings], Config], packs: bool) -> Config:
    """`packs` says that every row has `data.seq_len` tokens, so that tokens can be told in steps."""
    data = explicit.get("data")
    if not (isinstance(data, dict) and isinstance(sources := data.get("train"), list)):
        return resolve(explicit)

    def changed(weight_of: Callable[[dict[Any, Any]], Any]) -> Settings:
        train = [s | {"weight": weight_of(s["weight"])} if _has_durations(s) else s for s in sources]
        return explicit | {"data": data | {"train": train}}

    if not any(map(_has_durations, sources)):
        return resolve(explicit)
    unweighted = resolve(changed(lambda _: 1))
    config = resolve(changed(lambda weights: _by_step(weights, unweighted, packs, _Start())))
    if packs:
        config.data._written_weights = {at: s["weight"] for at, s in enumerate(sources) if _has_durations(s)}
    return config


def with_weights_from(config: Config, step: int, tokens: int, earlier: Any) -> Config:
    """For a resume whose steps so far had another size: tokens count from those that the run has had.

    `earlier` is the checkpoint's `data.train`, which tells the steps of the changes that are past.
    """
    if not (config.data._written_weights and tokens) or math.isclose(
        _steps_in(tokens, config, _Start()), step
    ):
        return config
    sources = listed(config.data.train).copy()
    before = {each["path"]: each["weight"] for each in earlier} if isinstance(earlier, list) else {}
    for index, written in config.data._written_weights.items():
        weights, was = _by_step(written, config, True, _Start(step, tokens)), before.get(sources[index].path)
        past = (
            {int(at): weight for at, weight in was.items() if int(at) <= step}
            if isinstance(was, dict)
            else {}
        )
        if list(past.values()) == [weight for at, weight in weights.items() if at <= step]:
            weights = past | {at: weight for at, weight in weights.items() if at > step}
        sources[index] = SourceConfig.model_validate(dict(sources[index]) | {"weight": weights})
    return config.model_copy(update={"data": config.data.model_copy(update={"train": sources})})


def _by_step(weights: dict[Any, Any], config: Config, packs: bool, start: _Start) -> dict[int, Any]:
    starts = {key: _steps_before(key, config, packs, start) for key in weights}
    # Of two that fall within one step, the later holds.
    return {math.ceil(starts[key] - 1e-6) + 1: weights[key] for key in sorted(starts, key=starts.__getitem__)}


def _has_durations(source: Any) -> bool:
    weight = source.get("weight") if isinstance(source, dict) else None
    return isinstance(weight, dict) and any(isinstance(key, str) and not key.isdigit() for key in weight)


def _steps_before(key: Any, config: Config, packs: bool, start: _Start) -> float:
    train = config.train
    try:
        span: Span = parse_span(key)
    except ValueError as error:
        raise UserError(f"data.train: a weight can't start at {key!r}; {error}") from None
    if span.unit == "steps" or not span.amount:
        return max(0, span.amount - 1)
    if span.unit == "tokens" and packs:
        return _steps_in(span.amount, config, start)
    if span.unit == "percent" and not train.epochs and (packs or not train.max_tokens):
        by_tokens = (
            _steps_in(train.max_tokens * span.amount / 100, config, start) if train.max_tokens else math.inf
        )
        by_steps = train.max_steps * span.amount / 100 if train.max_steps else math.inf
        if math.isfinite(steps := min(by_tokens, by_steps)):
            return steps
    length = "train.max_steps" + " or train.max_tokens" * packs
    raise UserError(
        f"data.train: a weight can't start at {key!r}, as that step isn't known before the data is read. "
        f"Give a step{', tokens' * packs} or a percentage of a run whose length is set by {length} alone"
    )


def _steps_in(tokens: float, config: Config, start: _Start) -> float:
    if tokens < start.tokens:
        return start.step * tokens / start.tokens
    rows, steps = (tokens - start.tokens) / config.data.seq_len, start.step
    for last, size in sorted(each for each in config.train.batch_ramp.items() if each[0] > start.step):
        if rows <= (last - steps) * size:
            return steps + rows / size
        rows, steps = rows - (last - steps) * size, last
    return steps + rows / config.train.batch_size
