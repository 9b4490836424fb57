"""`metrics.jsonl`, `layers.jsonl` and `samples.jsonl`, and their copies in TensorBoard and the trackers."""

import logging
import math
import textwrap
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from megatrain.config.schema import Config
from megatrain.distributed.agreement import describe
from megatrain.errors import printable, without_secrets
from megatrain.monitor.records import LAYERS, METRICS, POSITIONS, SAMPLES
from megatrain.monitor.run_folder import RunFolder
from megatrain.monitor.trackers.background import BackgroundTracker, Samples, samples_as_text

logger = logging.getLogger(__name__)


class MetricsLog:
    """Opening it at a step drops what an interrupted run logged after that step."""

    def __init__(self, folder: RunFolder, step: int, config: Config) -> None:
        self._folder = folder
        for name in (METRICS, SAMPLES, LAYERS, POSITIONS):
            folder.forget_after(name, step)
        self.tensorboard: Any = None
        if config.log.tensorboard:
            with self.sparing_the_run():
                from torch.utils.tensorboard import SummaryWriter

                path = str(folder.path / "tensorboard")
                self.tensorboard = SummaryWriter(path, purge_step=step + 1, flush_secs=10)
        names = dict.fromkeys(config.log.trackers)
        self._trackers = [BackgroundTracker(name, config, folder, step) for name in names]

    def write(self, step: int, values: dict[str, Any]) -> None:
        self._folder.append(METRICS, [{"step": step, **_finite(values)}])
        self._copy(step, _finite(values))

    def write_layers(
        self, step: int, figures: Mapping[str, Mapping[str, float]], blocks: Collection[str]
    ) -> None:
        """TensorBoard and the trackers get the blocks alone, since there may be thousands of matrices."""

        def flat(names: Collection[str]) -> dict[str, Any]:
            pairs = ((name, pair) for name in names for pair in figures.get(name, {}).items())
            return _finite({f"layers/{name}/{key}": float(f"{value:.7g}") for name, (key, value) in pairs})

        self._folder.append(LAYERS, [{"step": step, **flat(figures)}])
        self._copy(step, flat(blocks))

    def _copy(self, step: int, finite: dict[str, Any]) -> None:
        numbers = {key: float(value) for key, value in finite.items() if isinstance(value, int | float)}
        if self.tensorboard:
            with self.sparing_the_run():
                for key, value in numbers.items():
                    self.tensorboard.add_scalar(key, value, step)
        for tracker in self._trackers:
            tracker.write(step, numbers)

    def write_samples(self, step: int, samples: Samples) -> None:
        if not samples:
            return
        samples = without_secrets([dict(sample) for sample in samples])
        self._folder.append(SAMPLES, [{"step": step, **sample} for sample in samples])
        if self.tensorboard:
            # Indented, so that TensorBoard shows it as it is and not as Markdown or HTML.
            text = textwrap.indent(printable(samples_as_text(samples)), "    ")
            with self.sparing_the_run():
                self.tensorboard.add_text("samples", text, step)
        for tracker in self._trackers:
            tracker.write_samples(step, samples)

    def close(self) -> None:
        if self.tensorboard:
            with self.sparing_the_run():
                self.tensorboard.close()
        for tracker in self._trackers:
            tracker.close()

    @contextmanager
    def sparing_the_run(self) -> Iterator[None]:
        """A call to `tensorboard` that fails in this block turns it off."""
        try:
            yield
        except Exception as error:
            logger.warning("Training goes on without TensorBoard, which failed: %s", describe(error))
            broken, self.tensorboard = self.tensorboard, None
            with suppress(Exception):
                broken.close()


def _finite(values: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN or infinity."""
    return {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in values.items()}
