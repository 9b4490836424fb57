"""What a tracker is told, in a thread of its own, so that none can slow or stop training."""

import importlib
import importlib.util
import logging
import queue
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from megatrain.config.schema import Config
from megatrain.distributed.agreement import describe
from megatrain.errors import UserError
from megatrain.monitor.run_folder import RunFolder

logger = logging.getLogger(__name__)

Samples = Sequence[Mapping[str, Any]]
Job = Callable[["Tracker"], None]

# name: its class, in this package's module of that name. The client's package has that name too.
TRACKERS = {"wandb": "WandbTracker", "aim": "AimTracker"}
CLOSING_S = 120.0
_CLOSING_WITH_UPLOADS_S = 3600.0
_MOST_WAITING = 100_000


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
    """A tracker is made from a `TrackedRun`. It may be slow, and it may fail."""

    id: str

    def write(self, step: int, values: Mapping[str, float]) -> None: ...

    def write_samples(self, step: int, samples: Samples) -> None: ...

    def upload(self, folder: Path) -> None:
        """A checkpoint, or `final`."""

    def close(self, has_failed: bool) -> None: ...


def samples_as_text(samples: Samples) -> str:
    return "\n\n".join("\n".join(f"{key}: {value}" for key, value in each.items()) for each in samples)


def check_trackers(config: Config) -> None:
    for name in config.log.trackers:
        if importlib.util.find_spec(name) is None:
            raise UserError(f"log.trackers: {name} is not installed; run pip install 'megatrain[{name}]'")
    if config.log.upload == "checkpoints" and "://" in (config.checkpoint.dir or ""):
        raise UserError("log.upload: checkpoint.dir is a URL, so no checkpoint is here to upload; use final")


class BackgroundTracker:
    def __init__(self, name: str, config: Config, folder: RunFolder, step: int) -> None:
        """A `step` above 0 continues the run that the tracker already has for this folder."""
        self._name, self._config, self._folder = name, config, folder
        self._uploaded_step = step
        self._jobs: queue.Queue[Job | None] = queue.Queue()
        self._warnings: set[str] = set()
        self._thread = threading.Thread(target=self._serve, args=(step > 0,), name=name, daemon=True)
        try:
            # Not in the thread: two threads that import at once can get each other's half-made modules.
            self._make = getattr(importlib.import_module(f"{__package__}.{name}"), TRACKERS[name])
        except Exception as error:
            self._do_without(error)
        else:
            self._thread.start()

    def write(self, step: int, values: Mapping[str, float]) -> None:
        self._submit(lambda tracker: tracker.write(step, values))
        self._submit(self._upload_checkpoints)

    def write_samples(self, step: int, samples: Samples) -> None:
        self._submit(lambda tracker: tracker.write_samples(step, samples))

    def close(self) -> None:
        if not self._thread.is_alive():
            return
        status, upload = self._folder.status().get("status"), self._config.log.upload
        self._submit(self._upload_checkpoints)
        if status == "finished" and upload:
            self._submit(lambda tracker: tracker.upload(self._folder.final))
        self._jobs.put(lambda tracker: tracker.close(has_failed=status not in ("finished", "stopped")))
        self._jobs.put(None)
        self._thread.join(_CLOSING_WITH_UPLOADS_S if upload and status != "failed" else CLOSING_S)
        if self._thread.is_alive():
            logger.warning("%s isn't answering, and may lack this run's last records.", self._name)

    def _submit(self, job: Job) -> None:
        if self._thread.is_alive() and self._jobs.qsize() < _MOST_WAITING:
            self._jobs.put(job)

    def _serve(self, resumes: bool) -> None:
        try:
            tracker = self._connect(resumes)
        except Exception as error:
            self._do_without(error)
            return
        while job := self._jobs.get():
            try:
                job(tracker)
            except Exception as error:
                if type(error).__name__ not in self._warnings:
                    self._warnings.add(type(error).__name__)
                    logger.warning("%s failed, and may miss some records: %s", self._name, describe(error))

    def _do_without(self, error: Exception) -> None:
        logger.warning("Training goes on without %s, which didn't start: %s", self._name, describe(error))

    def _connect(self, resumes: bool) -> Tracker:
        id_file, earlier_id = f"{self._name}_id.txt", None
        with suppress(OSError):
            earlier_id = (self._folder.path / id_file).read_text().strip() if resumes else None
        tracker: Tracker = self._make(TrackedRun(self._config, self._folder.path, earlier_id or None))
        self._folder.replace(id_file, tracker.id)
        return tracker

    def _upload_checkpoints(self, tracker: Tracker) -> None:
        """It uploads those that have become complete since the last look."""
        root = Path(self._config.checkpoint.dir or self._folder.path / "checkpoints")
        if self._config.log.upload != "checkpoints" or not (root / "latest").exists():
            return
        newest = int((root / "latest").read_text().strip().removeprefix("step_"))
        steps = {int(path.name[5:]): path for path in root.glob("step_*") if path.name[5:].isdecimal()}
        for step in sorted(steps):
            if self._uploaded_step < step <= newest:
                self._uploaded_step = step
                tracker.upload(steps[step])
