"""`metrics.jsonl`, `samples.jsonl` and TensorBoard."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from megatrain.monitor.console import printable
from megatrain.monitor.run_folder import RunFolder

METRICS = "metrics.jsonl"
SAMPLES = "samples.jsonl"


class MetricsLog:
    """Opening it at a step drops what an interrupted run logged after that step."""

    def __init__(self, folder: RunFolder, step: int, tensorboard: bool) -> None:
        self._folder = folder
        for name in (METRICS, SAMPLES):
            folder.forget_after(name, step)
        self.tensorboard: Any = None
        if tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self.tensorboard = SummaryWriter(
                str(folder.path / "tensorboard"), purge_step=step + 1, flush_secs=10
            )

    def write(self, step: int, values: dict[str, Any]) -> None:
        # JSON has no NaN or infinity.
        finite = {
            key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in values.items()
        }
        self._folder.append(METRICS, [{"step": step, **finite}])
        for key, value in finite.items():
            if self.tensorboard and isinstance(value, int | float):
                self.tensorboard.add_scalar(key, value, step)

    def write_samples(self, step: int, samples: Sequence[Mapping[str, Any]]) -> None:
        if samples:
            self._folder.append(SAMPLES, [{"step": step, **sample} for sample in samples])
        if samples and self.tensorboard:
            text = "\n\n".join(
                "\n".join(f"{key}: {value}" for key, value in each.items()) for each in samples
            )
            # Indented, so that TensorBoard shows it as it is and not as Markdown or HTML.
            self.tensorboard.add_text("samples", textwrap.indent(printable(text), "    "), step)

    def close(self) -> None:
        if self.tensorboard:
            self.tensorboard.close()
