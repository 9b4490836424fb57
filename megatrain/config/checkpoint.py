"""The `checkpoint` section."""

from pydantic import Field, JsonValue, PositiveInt

from megatrain.config.durations import Interval, Span
from megatrain.config.section import Section


class CheckpointConfig(Section):
    every: Interval | None = Span(500, "steps")
    """How often to save. A run also saves when it stops or ends."""
    keep: PositiveInt | None = 3
    """How many rolling checkpoints to keep; null keeps all."""
    permanent_every: Interval | None = None
    """How often to save a checkpoint that is never pruned."""
    keep_best: bool = False
    """Also keep the checkpoint with the lowest evaluation loss."""
    background: bool = True
    """Write while training goes on, which takes host memory for one copy of the rank's shards."""
    dir: str | None = None
    """A folder or fsspec URL for the checkpoints, instead of `checkpoints/` in the run folder."""
    metadata: dict[str, JsonValue] = Field(default_factory=dict)
    """Your own values, stored in every checkpoint."""
