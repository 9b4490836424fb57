"""An exponential moving average of a model's trained weights, sharded as they are."""

import logging
from dataclasses import replace

import torch

from megatrain.checkpoint.reader import AVERAGE_PREFIX, Checkpoint
from megatrain.config.durations import Span
from megatrain.distributed.shards import Box, Shard
from megatrain.engines.engine import Engine
from megatrain.engines.loading import weight_shards
from megatrain.errors import UserError
from megatrain.monitor.progress import Clock, RunLength

logger = logging.getLogger(__name__)

_STATE = "moving_average"


class MovingAverage:
    """Over N steps it decays by 1 - 1/N a step. As in Adam's bias correction, its start has no weight."""

    def __init__(self, engine: Engine, duration: Span, length: RunLength) -> None:
        self._engine, self._duration, self._length = engine, duration, length
        self._mass = 0.0
        """The sum of the updates' decayed weights, which rises from 0 to 1."""
        live = weight_shards(engine)
        self._shards = {name: _copy_in_fp32(live[name]) for name in engine.shards}

    def update(self, covered: Clock) -> None:
        """Take in the weights after an update that covered so much of the run."""
        share = min(1.0, max(0.0, self._length.read(covered, self._duration.unit) / self._duration.amount))
        self._mass += share * (1 - self._mass)
        live, rate = weight_shards(self._engine), share / self._mass if self._mass else 1.0
        for name, shard in self._shards.items():
            for mean, box in zip(shard.boxes, live[name].boxes, strict=True):
                mean.values.lerp_(box.values.to(mean.values.dtype), rate)

    def weights(self) -> dict[str, Shard]:
        """The averaged parameters with the model's own buffers, as `Learner.with_weights` takes them."""
        return weight_shards(self._engine) | self._shards

    def tensors(self) -> dict[str, Shard]:
        return {AVERAGE_PREFIX + name: shard for name, shard in self._shards.items()}

    def state(self) -> dict[str, dict[str, float]]:
        return {_STATE: {"mass": self._mass}}

    def load(self, checkpoint: Checkpoint) -> None:
        if _STATE not in checkpoint.state:
            logger.info("%s has no moving average, so optim.average starts here.", checkpoint.path)
            return
        self._mass = checkpoint.state[_STATE]["mass"]
        checkpoint.load_into(self.tensors(), AVERAGE_PREFIX)


def require_average_kept(checkpoint: Checkpoint, duration: Span | None) -> None:
    """A slip in the command must not throw away the average in a run's own checkpoint."""
    if _STATE in checkpoint.state and duration is None:
        raise UserError(
            f"can't resume from {checkpoint.path} without optim.average, as its average would be lost. "
            "Restore the setting; or pass this checkpoint as --resume, with another --output_dir"
        )


def _copy_in_fp32(shard: Shard) -> Shard:
    """16 bits would round away the small share that each update has in a long average."""
    boxes = (Box(box.offsets, box.values.to(torch.float32, copy=True)) for box in shard.boxes)
    return replace(shard, boxes=tuple(boxes))
