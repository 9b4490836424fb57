"""What a tracker is told."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from megatrain.config.schema import Config

Samples = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class TrackedRun:
    config: Config
    folder: Path
    earlier_id: str | None
    """What the tracker called this run before it was interrupted."""

    @property
    def name(self) -> str:
        return self.config.log.run_name or self.folder.resolve().name


class Tracker(Protocol):
    """Made from a `TrackedRun`. It may be slow, and it may fail."""

    id: str

    def write(self, step: int, values: Mapping[str, float]) -> None: ...

    def write_samples(self, step: int, samples: Samples) -> None: ...

    def upload(self, folder: Path) -> None:
        """A checkpoint, or `final`."""

    def close(self, has_failed: bool) -> None: ...


def samples_as_text(samples: Samples) -> str:
    return "\n\n".join("\n".join(f"{key}: {value}" for key, value in each.items()) for each in samples)
