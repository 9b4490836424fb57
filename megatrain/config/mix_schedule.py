"""The durations in a source's `weight`, such as `80%` or `10B tokens`, as the steps that the data goes by."""

import math
from collections.abc import Callable
from typing import Any

from megatrain.config.durations import Span, parse_span
from megatrain.config.loading import Settings
from megatrain.config.schema import Config
from megatrain.errors import UserError


def with_weights_by_step(explicit: Settings, resolve: Callable[[Settings], Config], packs: bool) -> Settings:
    """`packs` says that every row has `data.seq_len` tokens, so that tokens can be told in steps."""
    data = explicit.get("data")
    if not (isinstance(data, dict) and isinstance(sources := data.get("train"), list)):
        return explicit

    def changed(weight_of: Callable[[dict[Any, Any]], Any]) -> Settings:
        train = [s | {"weight": weight_of(s["weight"])} if _has_durations(s) else s for s in sources]
        return explicit | {"data": data | {"train": train}}

    def by_step(weights: dict[Any, Any]) -> dict[int, Any]:
        starts = {key: _steps_before(key, config, packs) for key in weights}
        # Of two that fall within one step, the later holds.
        return {
            math.ceil(starts[key] - 1e-6) + 1: weights[key] for key in sorted(starts, key=starts.__getitem__)
        }

    if not any(map(_has_durations, sources)):
        return explicit
    config = resolve(changed(lambda _: 1))
    return changed(by_step)


def _has_durations(source: Any) -> bool:
    weight = source.get("weight") if isinstance(source, dict) else None
    return isinstance(weight, dict) and any(isinstance(key, str) and not key.isdigit() for key in weight)


def _steps_before(key: Any, config: Config, packs: bool) -> float:
    train = config.train
    try:
        span: Span = parse_span(key)
    except ValueError as error:
        raise UserError(f"data.train: a weight can't start at {key!r}; {error}") from None
    if span.unit == "steps" or not span.amount:
        return max(0, span.amount - 1)
    if span.unit == "tokens" and packs:
        return _steps_in(span.amount, config)
    if span.unit == "percent" and not train.epochs and (packs or not train.max_tokens):
        by_tokens = _steps_in(train.max_tokens * span.amount / 100, config) if train.max_tokens else math.inf
        by_steps = train.max_steps * span.amount / 100 if train.max_steps else math.inf
        if math.isfinite(steps := min(by_tokens, by_steps)):
            return steps
    length = "train.max_steps" + " or train.max_tokens" * packs
    raise UserError(
        f"data.train: a weight can't start at {key!r}, as that step isn't known before the data is read. "
        f"Give a step{', tokens' * packs} or a percentage of a run whose length is set by {length} alone"
    )


def _steps_in(tokens: float, config: Config) -> float:
    rows, steps = tokens / config.data.seq_len, 0
    for last, size in sorted(config.train.batch_ramp.items()):
        if rows <= (last - steps) * size:
            return steps + rows / size
        rows, steps = rows - (last - steps) * size, last
    return steps + rows / config.train.batch_size
