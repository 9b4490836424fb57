"""DeepSpeed's memory and traffic, from the configuration that the engine starts it with."""

from typing import Any

from megatrain.config.ds_config import offloads, zero_stage
from megatrain.config.loading import flatten
from megatrain.engines.precision import Precision
from megatrain.planning.footprint import Footprint, Group, Held, Traffic, ring
from megatrain.planning.models import PlannedModel
from megatrain.planning.trace import EMBEDDING, Phase

_FP32, _FP64 = 4, 8
# DeepSpeed's own, in elements.
_ALL_REDUCE_BUCKET = 5e8


def zero_footprint(
    model: PlannedModel, config: dict[str, Any], precision: Precision, ranks: int
) -> Footprint:
    stage = zero_stage(config)
    kind = ReplicatedFootprint if stage < 2 else Zero2Footprint if stage == 2 else Zero3Footprint
    return kind(model, config, precision, ranks)


class ZeroFootprint(Footprint):
    """What the stages share. Counts are in elements; widths and sizes are in bytes."""

    def __init__(self, model: PlannedModel, config: dict[str, Any], precision: Precision, ranks: int) -> None:
        self.model, self.ranks, self.stage = model, ranks, zero_stage(config)
        self.settings = flatten(config["zero_optimization"])
        self.working, self.master = precision.working.itemsize, precision.master.itemsize
        self.is_mixed = self.working < self.master
        self.wire = _FP32 if config["communication_data_type"] == "fp32" else 2
        self.bucket = float(self.settings["reduce_bucket_size"])
        self.has_whole_weights = self.stage < 3 and model.parallel.ranks_per_layer == 1

        masters = model.trained * self.master / (ranks if self.stage else 1)
        self.host_masters = masters * offloads(config, "optimizer")
        self.device_masters = masters - self.host_masters
        own = model.size * self.working / (ranks if self.stage == 3 else 1)
        self.host_weights = own * offloads(config, "param")
        self.weights = own - self.host_weights + (self.device_masters if self.stage or self.is_mixed else 0)
        self.optimizer = model.optimizer.states * self.device_masters
        self.saved = (1 + model.optimizer.states) * masters
        host_copies = model.optimizer.states + (3 if self.stage == 3 else 2)
        self.host = host_copies * self.host_masters + self.host_weights
        # DeepSpeed has another optimizer for this case, which keeps both gradients for good.
        self.is_bf16_optimizer = self.stage == 1 and precision.name == "amp_bf16" and not self.host_masters

    def norm_copy(self) -> float:
        """A gradient's norm is taken on an fp64 copy."""
        return _FP64 * min(self.model.largest_trained, self.model.trained / self.ranks)

    def reduced_at_once(self, place: int) -> float:
        """A bucket, or a parameter that is too large for one."""
        unit = self.model.root if place == EMBEDDING else self.model.blocks[place]
        return max(min(self.bucket, self.model.trained), unit.largest_trained)

    def update_traffic(self, micro_batches: int) -> Traffic:
        """Gradients are all-reduced, and stages 1 and 2 then gather the updated weights."""
        reductions = micro_batches if self.stage == 2 else 1
        widths = 2 * reductions * self.wire + (self.working if self.stage else 0)
        return Traffic({Group(self.ranks): ring(self.model.trained * widths, self.ranks)}, self.host)


class ReplicatedFootprint(ZeroFootprint):
    """Stages 0 and 1, where a rank keeps its whole gradient until the update."""

    def at_rest(self, accumulating: bool) -> Held:
        if self.is_bf16_optimizer:
            return Held(self.model.trained * (_FP32 + self.working * accumulating))
        return Held(self.model.trained * self.master * accumulating)

    def in_pass(self, phase: Phase, reduced: float, accumulating: bool) -> Held:
        gradients, arrived = self.at_rest(accumulating).gradients, self.model.trained * reduced
        if self.is_mixed and not self.stage:
            gradients += arrived * self.working
        elif not accumulating:
            gradients += arrived * (self.working if self.is_bf16_optimizer else self.master)
        has_bucket = self.stage and not self.is_bf16_optimizer and phase.work != "forward"
        return Held(gradients, self.bucket * self.master if has_bucket else 0)

    def in_update(self, accumulating: bool) -> Held:
        trained, largest = self.model.trained, self.model.largest_trained
        if self.is_bf16_optimizer:
            # Its two flat groups are joined for the all-reduce, unless the first fills a bucket alone.
            joined: float = trained if trained <= _ALL_REDUCE_BUCKET else 0
            return Held(self.at_rest(True).gradients, _FP32 * max(joined, largest))
        if self.stage:
            reducing = self.bucket * self.master + self.device_masters + self.norm_copy()
            return Held(trained * self.master, reducing)
        joined = min(trained, _ALL_REDUCE_BUCKET + largest)
        if not self.is_mixed:
            return Held(trained * self.master, joined * self.master)
        return Held(trained * self.working, max(trained * _FP32, joined * (self.working + self.wire)))


class Zero2Footprint(ZeroFootprint):
    @property
    def _shard(self) -> float:
        """Mixed precision sums into one fp32 shard, which is on the device even under offload."""
        return self.device_masters + self.host_masters * self.is_mixed

    def at_rest(self, accumulating: bool) -> Held:
        return Held(self._shard * accumulating)

    def in_pass(self, phase: Phase, reduced: float, accumulating: bool) -> Held:
        if phase.work == "forward" or phase.place == len(self.model.blocks):
            return self.at_rest(accumulating)
        # Without mixed precision each micro-batch has a shard of its own, which is added to the first's.
        gradients = self._shard * (1 if self.is_mixed else 1 + accumulating)
        buffers = self.bucket * self.working * (1 + bool(self.settings["overlap_comm"]))
        if phase.work == "reduce":
            widths = self.working + (self.wire if self.wire != self.working else 0)
            buffers += self.reduced_at_once(phase.place) * widths
        return Held(gradients, buffers)

    def in_update(self, accumulating: bool) -> Held:
        flat_copy = 0 if self.is_mixed else self._shard
        return Held(self._shard, max(flat_copy, self.norm_copy()))


class Zero3Footprint(ZeroFootprint):
    def at_rest(self, accumulating: bool) -> Held:
        has_bucket = self.model.trained and self.ranks > 1
        return Held(self.device_masters, self.bucket * self.wire if has_bucket else 0)

    def in_pass(self, phase: Phase, reduced: float, accumulating: bool) -> Held:
        gradients, buffers = self.at_rest(accumulating)
        buffers += self._gathered(phase.place) * self.working
        if phase.work == "reduce":  # The bucket is copied into the order of the ranks.
            buffers += self.reduced_at_once(phase.place) * self.wire
        return Held(gradients, buffers)

    def _gathered(self, place: int) -> float:
        """The root and the running block, what is prefetched, and the last blocks, kept for backward."""
        settings, root, blocks = self.settings, self.model.root.size, self.model.blocks
        if place == EMBEDDING:
            return root
        rest = self.model.size - root
        ahead = min(settings["stage3_prefetch_bucket_size"], settings["stage3_max_live_parameters"], rest)
        reused = min(settings["stage3_max_reuse_distance"] / 2, rest)
        return root + (reused + ahead if place == len(blocks) else blocks[place].size + max(ahead, reused))

    def in_update(self, accumulating: bool) -> Held:
        return self.at_rest(accumulating)

    def in_inference(self) -> float:
        return max(map(self._gathered, range(EMBEDDING, len(self.model.blocks)))) * self.working

    def update_traffic(self, micro_batches: int) -> Traffic:
        each = 2 * self.model.size * self.working + self.model.trained * self.wire
        to_host = 2 * (self.host_weights + self.host_masters)
        return Traffic({Group(self.ranks): micro_batches * ring(each, self.ranks)}, micro_batches * to_host)

    def inference_traffic(self) -> Traffic:
        return Traffic(
            {Group(self.ranks): ring(self.model.size * self.working, self.ranks)}, self.host_weights
        )
