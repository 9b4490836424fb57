"""What an engine holds and moves for one model on one rank, in bytes; and FSDP's case."""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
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


class Group(NamedTuple):
    """The ranks in a collective."""

    ranks: int
    stride: float = 1
    """The distance between them, where that between the ranks that shard a layer's experts is 1."""


class Traffic(NamedTuple):
    """Bytes through a rank's links."""

    among: dict[Group, float]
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
        self._config, self._hardware, parallel = config, hardware, model.parallel
        self._spread = parallel.ranks_per_layer // parallel.tensor
        self._shards = shards, shards * (1 if config.sharding == "replicate" else self._spread)
        """Their number for experts, and for the rest."""
        self._working, self._master = precision.working.itemsize, precision.master.itemsize
        padded = {unit: unit.padded(self._shards) for unit in model.units}
        self._root, self._blocks = padded[model.root], [padded[block] for block in model.blocks]
        self._counts = Counter([self._root, *self._blocks])
        self._size = sum(unit.size * count for unit, count in self._counts.items())
        self._trained = sum(unit.trained * count for unit, count in self._counts.items())
        self._is_sharded = self._shards[1] > 1 or config.cpu_offload
        self._reshards = self._is_sharded and config.reshard_after_forward and parallel.pipeline == 1
        apart = model.roots if model.has_tables_apart and self._reshards else {}
        self._roots = {key: unit.padded(self._shards) for key, unit in apart.items()}

        masters = self._master * sum(self._own(unit)[1] * count for unit, count in self._counts.items())
        size = sum(self._own(unit)[0] * count for unit, count in self._counts.items())
        weights = masters + (size - masters / self._master) * self._working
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
        if self._roots and phase.work != "forward" and phase.place < len(self._blocks):
            # The trace holds the output layer's gradient to the end, but it is reduced before the blocks'.
            head = self._root.trained - self._roots["first"].trained
            buffers -= head * self._working * (phase[:2] != ("reduce", EMBEDDING))
            buffers += (
                head * self._master * (phase.work == "backward" and phase.place + 1 == len(self._blocks))
            )
        if phase.work == "backward":  # A reduction's input lives until the next one starts.
            buffers += self._block(phase.place + 1).trained * self._master
        elif phase.work == "reduce":
            # Its input is made beside the working gradients, which go before its output is.
            unit = self._root_at(EMBEDDING) if phase.place == EMBEDDING else self._block(phase.place)
            output = self._own(unit)[1] * self._master
            buffers += unit.trained * self._master + max(0, output - unit.trained * self._working)
        return Held(gradients, buffers)

    def _own(self, unit: GatherUnit) -> tuple[float, float]:
        """A rank's shard of its parameters, and of the trained ones."""
        (experts, rest), (few, many) = unit.parts, self._shards
        return experts.size / few + rest.size / many, experts.trained / few + rest.trained / many

    def _root_at(self, place: int) -> GatherUnit:
        key = "first" if place == EMBEDDING else "last" if place >= len(self._blocks) - 1 else "middle"
        return self._roots.get(key, self._root)

    def _gathered(self, phase: Phase) -> int:
        work, place, _ = phase
        if place == EMBEDDING and (work == "reduce" or (work == "backward" and self._roots)):
            return 0
        current = 0 if work == "reduce" else self._block(place).size
        earlier = 0 if self._reshards else sum(block.size for block in self._blocks[: max(0, place)])
        return self._root_at(place).size + current + earlier

    def _in_transit(self, phase: Phase) -> int:
        """A gather lands in one flat buffer, which is then copied out into the parameters."""
        work, place, _ = phase
        if work != "forward":
            units = [self._block(place - 1)] * self._reshards
        elif place == EMBEDDING or (self._roots and place == len(self._blocks)):
            units = [self._root_at(place)]
        else:
            units = [self._block(place), *[self._block(place + 1)] * (self._hardware.device == "cuda")]
        parts = (each for unit in units for each in zip(unit.parts, self._shards, strict=True))
        return sum(part.size for part, shards in parts if shards > 1)

    def _block(self, place: int) -> GatherUnit:
        return self._blocks[place] if 0 <= place < len(self._blocks) else _NOTHING

    def in_update(self, accumulating: bool) -> Held:
        return Held(self._gradients)

    def in_inference(self) -> float:
        phases = (Phase("forward", place, 0) for place in range(EMBEDDING, len(self._blocks)))
        tables = {phase: self._root.size - self._root_at(phase.place).size for phase in phases}
        return (
            max(self._gathered(at) + self._in_transit(at) + more for at, more in tables.items())
            * self._working
        )

    def update_traffic(self, micro_batches: int) -> Traffic:
        return self._traffic(2 * micro_batches if self._reshards else 1, micro_batches)

    def inference_traffic(self) -> Traffic:
        return self._traffic(gathers=1, reductions=0)

    def _traffic(self, gathers: int, reductions: int) -> Traffic:
        among, host = defaultdict[Group, float](float), 0.0
        for index, (shards, spread) in enumerate(zip(self._shards, (1, self._spread), strict=True)):
            size = sum(unit.parts[index].size * count for unit, count in self._counts.items())
            gradients = self._master * sum(unit.parts[index].trained * n for unit, n in self._counts.items())
            moved, replicas = (
                gathers * size * self._working + reductions * gradients,
                self._hardware.ranks * spread // shards,
            )
            among[Group(shards, 1 / spread)] += ring(moved, shards)
            among[Group(replicas, shards / spread)] += (
                2 * ring(gradients / shards, replicas) * bool(reductions)
            )
            host += moved / shards * self._config.cpu_offload
        return Traffic(among, host)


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
            unit = self._root if phase.place == EMBEDDING else self._block(phase.place)
            buffers += (unit.trained + self._own(unit)[1]) * self._master
        return Held(whole * (1 - reduced) + self._gradients * reduced, buffers)

    def in_inference(self) -> float:
        return self._size * self._working

    def update_traffic(self, micro_batches: int) -> Traffic:
        return super().update_traffic(1)
