"""What an engine holds and moves for one model on one rank, in bytes; and FSDP's case."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from megatrain.config.schema import FsdpConfig
from megatrain.engines.precision import Precision
from megatrain.planning.hardware import Hardware
from megatrain.planning.models import GatherUnit, PlannedModel
from megatrain.planning.trace import EMBEDDING, Phase


class Held(NamedTuple):
    gradients: float = 0
    buffers: float = 0
    """Gathered weights, and the copies that gradients are reduced and updated in."""


class Traffic(NamedTuple):
    """Bytes through a rank's links."""

    among: dict[int, float]
    """The key is the number of ranks in the collective, which are the nearest that shard the same weights."""
    host: float = 0


class Footprint(ABC):
    """`accumulating` says that an earlier micro-batch of the step has left its gradients."""

    weights: float
    """Working and master weights on the device."""
    optimizer: float
    host: float
    """All that is offloaded."""
    saved: float
    """The rank's part of a checkpoint."""
    has_whole_weights = False
    """The rank has them in the working precision, so a sampler needs no copy."""

    @abstractmethod
    def at_rest(self, accumulating: bool) -> Held: ...

    @abstractmethod
    def in_pass(self, phase: Phase, reduced: float, accumulating: bool) -> Held:
        """`reduced` is the share of the trained parameters whose backward pass is over."""

    @abstractmethod
    def in_update(self, accumulating: bool) -> Held: ...

    def in_inference(self) -> float:
        """Buffers on top of those at rest."""
        return 0

    @abstractmethod
    def update_traffic(self, micro_batches: int) -> Traffic: ...

    def inference_traffic(self) -> Traffic:
        return Traffic({})


def ring(size: float, ranks: int) -> float:
    """What a rank sends in one all-gather or reduce-scatter of that size. An all-reduce is both."""
    return size * (ranks - 1) / ranks


_NOTHING = GatherUnit(())


class FsdpFootprint(Footprint):
    def __init__(
        self, model: PlannedModel, config: FsdpConfig, shards: int, precision: Precision, hardware: Hardware
    ) -> None:
        self._config, self._shards, self._hardware = config, shards, hardware
        self._working, self._master = precision.working.itemsize, precision.master.itemsize
        padded = {unit: unit.padded(shards) for unit in model.units}
        self._root, self._blocks = padded[model.root], [padded[block] for block in model.blocks]
        self._size = self._root.size + sum(block.size for block in self._blocks)
        self._trained = self._root.trained + sum(block.trained for block in self._blocks)
        self._is_sharded = shards > 1 or config.cpu_offload
        self._reshards = self._is_sharded and config.reshard_after_forward and model.parallel.pipeline == 1

        masters = self._trained * self._master / shards
        weights = masters + (self._size - self._trained) * self._working / shards
        on_device = not config.cpu_offload
        self.weights, self._gradients = weights * on_device, masters * on_device
        self.optimizer = model.optimizer.states * self._gradients
        self.saved = (1 + model.optimizer.states) * masters
        self.host = 0 if on_device else weights + (1 + model.optimizer.states) * masters

    def at_rest(self, accumulating: bool) -> Held:
        """Unless it is resharded, the working copy stays from one micro-batch to the next."""
        if not accumulating:
            return Held()
        return Held(self._gradients, 0 if self._reshards else self._size * self._working)

    def in_pass(self, phase: Phase, reduced: float, accumulating: bool) -> Held:
        gradients = self._gradients * (1 if accumulating else reduced)
        gathered = self._size if accumulating and not self._reshards else self._gathered(phase)
        buffers: float = (gathered + self._in_transit(phase)) * self._working
        if phase.work == "backward":  # A reduction's input lives until the next one starts.
            buffers += self._block(phase.place + 1).trained * self._master
        elif phase.work == "reduce":
            # Its input is made beside the working gradients, which go before its output is.
            trained = (self._root if phase.place == EMBEDDING else self._block(phase.place)).trained
            buffers += trained * (self._master + max(0, self._master / self._shards - self._working))
        return Held(gradients, buffers)

    def _gathered(self, phase: Phase) -> int:
        work, place, _ = phase
        if work == "reduce" and place == EMBEDDING:
            return 0
        current = 0 if work == "reduce" else self._block(place).size
        earlier = 0 if self._reshards else sum(block.size for block in self._blocks[: max(0, place)])
        return self._root.size + current + earlier

    def _in_transit(self, phase: Phase) -> int:
        """A gather lands in one flat buffer, which is then copied out into the parameters."""
        work, place, _ = phase
        if self._shards == 1:
            return 0
        if work != "forward":
            return self._block(place - 1).size if self._reshards else 0
        following = self._block(place + 1).size if self._hardware.device == "cuda" else 0
        return self._root.size if place == EMBEDDING else self._block(place).size + following

    def _block(self, place: int) -> GatherUnit:
        return self._blocks[place] if 0 <= place < len(self._blocks) else _NOTHING

    def in_update(self, accumulating: bool) -> Held:
        return Held(self._gradients)

    def in_inference(self) -> float:
        phases = (Phase("forward", place, 0) for place in range(EMBEDDING, len(self._blocks)))
        return max(self._gathered(phase) + self._in_transit(phase) for phase in phases) * self._working

    def update_traffic(self, micro_batches: int) -> Traffic:
        ranks, shards, gradients = self._hardware.ranks, self._shards, self._trained * self._master
        each = (2 if self._reshards else 1 / micro_batches) * self._size * self._working + gradients
        among = {ranks: 2 * ring(gradients / shards, ranks // shards)}
        among[shards] = among.get(shards, 0) + micro_batches * ring(each, shards)
        return Traffic(among, micro_batches * each / shards * self._config.cpu_offload)

    def inference_traffic(self) -> Traffic:
        size = self._size * self._working
        return Traffic(
            {self._shards: ring(size, self._shards)}, size / self._shards * self._config.cpu_offload
        )


class LoneFootprint(FsdpFootprint):
    """One rank gathers and reduces nothing. In mixed precision it keeps a working copy of what it trains."""

    has_whole_weights = True

    def __init__(
        self, model: PlannedModel, config: FsdpConfig, shards: int, precision: Precision, hardware: Hardware
    ) -> None:
        super().__init__(model, config, shards, precision, hardware)
        self.weights += self._trained * self._working * (precision.working != precision.master)

    def at_rest(self, accumulating: bool) -> Held:
        return Held(self._gradients * accumulating)

    def in_pass(self, phase: Phase, reduced: float, accumulating: bool) -> Held:
        return Held(self._gradients * (1 if accumulating else reduced))

    def in_inference(self) -> float:
        return 0


class PipelineFootprint(FsdpFootprint):
    """A rank's stages stay gathered through a step, and their gradient stays whole until its last pass."""

    def at_rest(self, accumulating: bool) -> Held:
        return Held(self._trained * self._master, self._size * self._working) if accumulating else Held()

    def in_pass(self, phase: Phase, reduced: float, accumulating: bool) -> Held:
        whole = self.at_rest(accumulating).gradients
        buffers: float = self._size * self._working
        if phase.work == "reduce":
            # The last reduction's input lives until this one starts, and its gradient is gone by then.
            trained = (self._root if phase.place == EMBEDDING else self._block(phase.place)).trained
            buffers += trained * self._master * (1 + 1 / self._shards)
        return Held(whole * (1 - reduced) + self._gradients * reduced, buffers)

    def in_inference(self) -> float:
        return self._size * self._working

    def update_traffic(self, micro_batches: int) -> Traffic:
        return super().update_traffic(1)
