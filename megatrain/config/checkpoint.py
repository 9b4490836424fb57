"""The `checkpoint` section."""

import os
from typing import Annotated

from pydantic import Field, JsonValue, PositiveInt, field_validator

from megatrain.config.durations import Interval, Span
from megatrain.config.section import Section
from megatrain.errors import UserError, without_secrets


def refuse_credentials(url: str) -> None:
    """A URL is written to the run's config, state and log, so it mustn't hold a secret."""
    if "?" in url or without_secrets(url) != url:
        # Not a ValueError, which would be reported together with the value.
        raise UserError(
            "a checkpoint URL (checkpoint.dir) can't hold a password or a query; "
            "put credentials in the environment or fsspec's config"
        )


class CheckpointConfig(Section):
    every: Interval | None = Span(500, "steps")
    """How often to save. A run also saves when it stops or ends."""
    keep: PositiveInt | None = 3
    """How many of the newest checkpoints to keep; null keeps all."""
    permanent_every: Interval | None = None
    """How often to save a checkpoint that is never pruned."""
    keep_best: Annotated[bool | str, Field(union_mode="left_to_right")] = False
    """Also keep the checkpoint with the lowest evaluation loss, or the best by a figure that you name."""
    snapshot_every: Interval | None = None
    """How often to keep the state in the hosts' memory, from which a restart goes on if a host is lost."""
    background: bool = True
    """Save asynchronously, which takes host memory for one copy of the rank's shards."""
    dir: str | None = None
    """A folder or fsspec URL for the checkpoints, instead of `checkpoints/` in the run folder."""
    metadata: dict[str, JsonValue] = Field(default_factory=dict)
    """Your own values, stored in every checkpoint."""

    @field_validator("dir")
    @classmethod
    def _findable_from_anywhere(cls, location: str | None) -> str | None:
        if not location:
            return None
        if "://" not in location:
            return os.path.abspath(os.path.expanduser(location))
        refuse_credentials(location)
        return location
