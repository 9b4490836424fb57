"""The day that a chat template prints. A run keeps its first, so that a later resume gets the same rows."""

import datetime
from contextlib import suppress
from typing import Any

from megatrain.checkpoint.reader import Checkpoint
from megatrain.config.schema import Config
from megatrain.distributed.agreement import Ranks
from megatrain.errors import UserError
from megatrain.monitor.run_folder import RunFolder


def with_fixed_date(config: Config, ranks: Ranks) -> Config:
    """Collective."""
    if config.chat.date:
        return config
    day = ranks.on_rank_zero(lambda: _earlier_day(config) or datetime.date.today().isoformat())
    chat = config.chat.model_copy(update={"date": datetime.date.fromisoformat(day)})
    return config.model_copy(update={"chat": chat})


def _earlier_day(config: Config) -> str | None:
    if config.resume == "never":
        return None
    if day := _day_in(RunFolder(config.output_dir).config()):
        return day
    named = None if config.resume in ("auto", "required") else config.resume
    for location in filter(None, (config.checkpoint.dir, named)):
        with suppress(UserError):  # The run itself says what is wrong with a checkpoint.
            if day := _day_in(Checkpoint.open(location).state.get("config")):
                return day
    return None


def _day_in(settings: Any) -> str | None:
    try:
        return datetime.date.fromisoformat(str(settings["chat"]["date"])).isoformat()
    except (KeyError, TypeError, ValueError):
        return None
