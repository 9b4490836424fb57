"""A stage's rows as it trains on them, with no weights loaded."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatrain.config.loading import merge
from megatrain.config.resolve import read_request, resolve_config
from megatrain.config.schema import Config
from megatrain.config.stages import DEMO_ASSETS, stage_named
from megatrain.data.batch import Loader, LoaderPlan, TokenRow
from megatrain.workflows.demo import make_assets


@dataclass(frozen=True)
class Preview:
    config: Config
    tokenizer: Any
    loader: Loader[Any]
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
    loader = task.open_loader(config.data, LoaderPlan(config.seed, config.train.batch_size_at, epochs=1))
    return Preview(config, task.model.tokenizer, loader, task.token_rows)
