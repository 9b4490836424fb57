"""A PyTorch profiler trace of chosen steps."""

import logging
import os
from pathlib import Path

import torch
from torch.profiler import profile

from megatrain.distributed.agreement import describe
from megatrain.io.owned import unused_path

logger = logging.getLogger(__name__)


class StepProfiler:
    """The run goes on without a trace if the profiler fails."""

    def __init__(self, steps: tuple[int, int] | None, folder: Path) -> None:
        self._first, self._last = steps or (0, -1)
        self._folder = folder
        self._profile: profile | None = None
        self._step = 0

    def before(self, step: int) -> None:
        if self._profile is None and self._first <= step <= self._last:
            try:
                started = profile(activities=torch.profiler.supported_activities(), record_shapes=True)
                started.start()
                self._profile, self._first = started, step
            except Exception as error:
                self._last = -1
                logger.warning("The profiler didn't start: %s", describe(error))

    def after(self, step: int) -> None:
        self._step = step
        if step >= self._last:
            self.close()

    def close(self) -> None:
        running, self._profile = self._profile, None
        if running is None:
            return
        path = self._folder / f"steps_{self._first}-{self._step}.json.gz"
        if os.path.lexists(path):
            path = unused_path(self._folder, path.name.replace(".json", "_{}.json"))
        try:
            running.stop()
            if self._step >= self._first:
                self._folder.mkdir(exist_ok=True)
                running.export_chrome_trace(str(path))
                logger.info("Wrote the profiler's trace to %s", path)
        except Exception as error:
            logger.warning("Couldn't write the profiler's trace to %s: %s", path, describe(error))
