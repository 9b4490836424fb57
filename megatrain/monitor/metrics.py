"""`metrics.jsonl` and TensorBoard."""

import math
from typing import Any

from megatrain.monitor.run_folder import RunFolder

METRICS = "metrics.jsonl"


class MetricsLog:
    """Opening it at a step drops what an interrupted run logged after that step."""

    def __init__(self, folder: RunFolder, step: int, tensorboard: bool) -> None:
        self._folder = folder
        folder.forget_after(METRICS, step)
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

    def close(self) -> None:
        if self.tensorboard:
            self.tensorboard.close()
