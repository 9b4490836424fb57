"""DeepSpeed's memory and traffic, from the configuration that the engine starts it with."""

from typing import Any

from megatrain.config.ds_config import offloads, zero_stage
from megatrain.config.loading import flatten
from megatrain.engines.precision import Precision
from megatrain.planning.footprint import Held, Traffic, ring
from megatrain.planning.models import PlannedModel
from megatrain.planning.trace import EMBEDDING, Phase

_FP32, _FP64 = 4, 8
# DeepSpeed's own, in elements.
_ALL_REDUCE_BUCKET = 5e8


def zero_footprint(
    model: PlannedModel, config: dict[str, Any], precision: Precision, ranks: int
) -> "ReplicatedFootprint | Zero2Footprint | Zero3Footprint":
    stage = zero_stage(config)
    kind = ReplicatedFootprint if stage < 2 else Zero2Footprint if stage == 2 else Zero3Footprint
    return kind(_Sizes(model, config, precision, ranks))


class _Sizes:
    """Counts in elements, and widths in bytes."""

    def __init__(self, model: PlannedModel, config: dict[str, Any], precision: Precision, ranks: int) -> None:
        self.model, self.ranks, self.stage = model, ranks, zero_stage(config)
        self.settings = flatten(config["zero_optimization"])
        self.precision = precision.name
        self.working, self.master = precision.working.itemsize, precision.master.itemsize
        self.wire = _FP32 if config["communication_data_type"] == "fp32" else 2
        self.offloads_optimizer, self.offloads_weights = (offloads(config, k) for k in ("optimizer", "param"))
        self.bucket = float(self.settings["reduce_bucket_size"])
        self.masters = model.trained * self.master / (ranks if self.stage else 1)
        """Bytes, as are the rest."""
        self.device_masters = 0 if self.offloads_optimizer else self.masters
        self.saved = (1 + model.optimizer.states) * self.masters
        self.host = (2 + model.optimizer.states) * self.masters * self.offloads_optimizer

    def norm_copy(self, largest: float) -> float:
        """A gradient's norm is taken on an fp64 copy."""
        return _FP64 * min(largest, self.model.trained / self.ranks)

    def reduced_at_once(self, place: int) -> float:
        """A bucket, or a parameter that is too large for one."""
        unit = self.model.root if place == EMBEDDING else self.model.blocks[place]
        return max(min(self.bucket, self.model.trained), unit.largest_trained)


class ReplicatedFootprint:
    """Stages 0 and 1, where a rank keeps its whole gradient until the update."""

    def __init__(self, sizes: _Sizes) -> None:
        self.has_whole_weights = sizes.model.parallel.ranks_per_layer == 1
        self._sizes, self._trained = sizes, sizes.model.trained
        has_masters = sizes.stage or sizes.working < sizes.master
        self.weights = sizes.model.size * sizes.working + (sizes.device_masters if has_masters else 0)
        self.saved = sizes.saved
        self.optimizer, self.host = sizes.model.optimizer.states * sizes.device_masters, sizes.host
        # DeepSpeed has another optimizer for this case, which keeps both gradients for good.
        self._is_bf16_optimizer = (
            sizes.stage == 1 and sizes.precision == "amp_bf16" and not sizes.offloads_optimizer
        )

    def at_rest(self, accumulating: bool) -> Held:
        if self._is_bf16_optimizer:
            return Held(self._trained * (_FP32 + self._sizes.working * accumulating))
        return Held(self._trained * self._sizes.master * accumulating)

    def in_pass(self, phase: Phase, reduced: float, accumulating: bool) -> Held:
        sizes, gradients = self._sizes, self.at_rest(accumulating).gradients
        if sizes.working < sizes.master and not sizes.stage:
            gradients += self._trained * sizes.working * reduced
        elif not accumulating:
            gradients += (
                self._trained * (sizes.working if self._is_bf16_optimizer else sizes.master) * reduced
            )
        has_bucket = sizes.stage and not self._is_bf16_optimizer and phase.work != "forward"
        return Held(gradients, sizes.bucket * sizes.master if has_bucket else 0)

    def in_update(self, accumulating: bool) -> Held:
        sizes, trained, largest = self._sizes, self._trained, self._sizes.model.largest_trained
        if self._is_bf16_optimizer:
            # Its two flat groups are joined for the all-reduce, unless the first fills a bucket alone.
            joined: float = trained if trained <= _ALL_REDUCE_BUCKET else 0
            return Held(self.at_rest(True).gradients, _FP32 * max(joined, largest))
        if sizes.stage:
            reducing = sizes.bucket * sizes.master + sizes.device_masters + sizes.norm_copy(largest)
            return Held(trained * sizes.master, reducing)
        joined = min(trained, _ALL_REDUCE_BUCKET + largest)
        if sizes.working == sizes.master:
            return Held(trained * sizes.master, joined * sizes.master)
        return Held(trained * sizes.working, max(trained * _FP32, joined * (sizes.working + sizes.wire)))

    def in_inference(self) -> float:
        return 0

    def update_traffic(self, micro_batches: int) -> Traffic:
        return _whole_weights_traffic(self._sizes, reductions=1)

    def inference_traffic(self) -> Traffic:
        return Traffic({})


class Zero2Footprint:
    def __init__(self, sizes: _Sizes) -> None:
        self.has_whole_weights = sizes.model.parallel.ranks_per_layer == 1
        self._sizes = sizes
        self.weights = sizes.model.size * sizes.working + sizes.device_masters
        self.saved = sizes.saved
        self.optimizer, self.host = sizes.model.optimizer.states * sizes.device_masters, sizes.host
        # Mixed precision sums into one fp32 shard, on the device even under offload.
        self._is_mixed = sizes.working < sizes.master
        self._shard = sizes.masters if self._is_mixed else sizes.device_masters

    def at_rest(self, accumulating: bool) -> Held:
        return Held(self._shard * accumulating)

    def in_pass(self, phase: Phase, reduced: float, accumulating: bool) -> Held:
        sizes = self._sizes
        if phase.work == "forward" or phase.place == len(sizes.model.blocks):
            return self.at_rest(accumulating)
        # Otherwise each micro-batch has a shard of its own, which is then added to the first's.
        gradients = self._shard * (1 if self._is_mixed else 1 + accumulating)
        buffers = sizes.bucket * sizes.working * (1 + bool(sizes.settings["overlap_comm"]))
        if phase.work == "reduce":
            widths = sizes.working + (sizes.wire if sizes.wire != sizes.working else 0)
            buffers += sizes.reduced_at_once(phase.place) * widths
        return Held(gradients, buffers)

    def in_update(self, accumulating: bool) -> Held:
        sizes = self._sizes
        flat_copy = 0 if self._is_mixed else self._shard
        return Held(self._shard, max(flat_copy, sizes.norm_copy(sizes.model.largest_trained)))

    def in_inference(self) -> float:
        return 0

    def update_traffic(self, micro_batches: int) -> Traffic:
        return _whole_weights_traffic(self._sizes, reductions=micro_batches)

    def inference_traffic(self) -> Traffic:
        return Traffic({})


def _whole_weights_traffic(sizes: _Sizes, reductions: int) -> Traffic:
    """Below stage 3 gradients are all-reduced, and stages 1 and 2 then gather the updated weights."""
    widths = 2 * reductions * sizes.wire + (sizes.working if sizes.stage else 0)
    return Traffic({sizes.ranks: ring(sizes.model.trained * widths, sizes.ranks)}, sizes.host)


class Zero3Footprint:
    has_whole_weights = False

    def __init__(self, sizes: _Sizes) -> None:
        self._sizes, self._model = sizes, sizes.model
        self._shards = sizes.model.size * sizes.working / sizes.ranks
        self.weights = (0 if sizes.offloads_weights else self._shards) + sizes.device_masters
        self.optimizer = sizes.model.optimizer.states * sizes.device_masters
        self.saved = sizes.saved
        self.host = (
            sizes.host + sizes.masters * sizes.offloads_optimizer + self._shards * sizes.offloads_weights
        )
        self._prefetched, self._reused = self._gathered_ahead()

    def _gathered_ahead(self) -> tuple[float, float]:
        """Beside the running block: what is prefetched, and the last blocks, kept for backward."""
        settings, blocks = self._sizes.settings, sum(block.size for block in self._model.blocks)
        prefetched = min(settings["stage3_prefetch_bucket_size"], settings["stage3_max_live_parameters"])
        return min(prefetched, blocks), min(settings["stage3_max_reuse_distance"] / 2, blocks)

    def at_rest(self, accumulating: bool) -> Held:
        sizes = self._sizes
        has_bucket = self._model.trained and sizes.ranks > 1
        return Held(sizes.device_masters, sizes.bucket * sizes.wire if has_bucket else 0)

    def in_pass(self, phase: Phase, reduced: float, accumulating: bool) -> Held:
        sizes, (gradients, buffers) = self._sizes, self.at_rest(accumulating)
        buffers += self._gathered(phase.place) * sizes.working
        if phase.work == "reduce":  # The bucket is copied into the order of the ranks.
            buffers += sizes.reduced_at_once(phase.place) * sizes.wire
        return Held(gradients, buffers)

    def _gathered(self, place: int) -> float:
        root, blocks = self._model.root.size, self._model.blocks
        if place == EMBEDDING:
            return root
        if place == len(blocks):
            return root + self._reused + self._prefetched
        return root + blocks[place].size + max(self._prefetched, self._reused)

    def in_update(self, accumulating: bool) -> Held:
        return self.at_rest(accumulating)

    def in_inference(self) -> float:
        return max(map(self._gathered, range(EMBEDDING, len(self._model.blocks)))) * self._sizes.working

    def update_traffic(self, micro_batches: int) -> Traffic:
        sizes = self._sizes
        each = 2 * self._model.size * sizes.working + self._model.trained * sizes.wire
        to_host = 2 * (self._shards * sizes.offloads_weights + sizes.masters * sizes.offloads_optimizer)
        return Traffic({sizes.ranks: micro_batches * ring(each, sizes.ranks)}, micro_batches * to_host)

    def inference_traffic(self) -> Traffic:
        sizes = self._sizes
        gathered = ring(self._model.size * sizes.working, sizes.ranks)
        return Traffic({sizes.ranks: gathered}, self._shards * sizes.offloads_weights)
