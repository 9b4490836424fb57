"""A stage's rows as it trains on them, with no weights loaded."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatrain.config.loading import merge
from megatrain.config.schema import Config
from megatrain.data.batch import Feed, FeedPlan, TokenRow
from megatrain.stages.catalog import DEMO_ASSETS, stage_named
from megatrain.stages.demo.assets import make_assets
from megatrain.stages.settings import read_request, resolve_config


@dataclass(frozen=True)
class Preview:
    config: Config
    tokenizer: Any
    feed: Feed[Any]
    """One epoch, on one rank."""
    token_rows: Callable[[Any], list[TokenRow]]


def open_preview(stage: str, arguments: list[str]) -> Preview:
    request = read_request(stage, arguments)
    config = request.config
    if request.is_demo:
        make_assets(Path(DEMO_ASSETS))
        # Every demo has this tokenizer, and the model that it starts from may not be trained yet.
        config = resolve_config(
            stage, merge(request.explicit, {"model": {"path": f"{DEMO_ASSETS}/model"}}), True
        )
    task = stage_named(stage).make_task(config)
    feed = task.open_feed(config.data, FeedPlan(config.seed, config.train.batch_size_at, epochs=1))
    return Preview(config, task.model.tokenizer, feed, task.token_rows)
