"""What an engine holds and moves for one model on one rank, in bytes."""

from typing import NamedTuple, Protocol

from megatrain.planning.trace import Phase


class Held(NamedTuple):
    gradients: float = 0
    buffers: float = 0
    """Gathered weights, and the copies that gradients are reduced and updated in."""


class Traffic(NamedTuple):
    """Bytes through a rank's links."""

    among: dict[int, float]
    """By the number of consecutive ranks that the collective spans."""
    host: float = 0


class Footprint(Protocol):
    """`accumulating` says that an earlier micro-batch of the step has left its gradients."""

    weights: float
    """Working and master weights on the device."""
    optimizer: float
    host: float
    """All that is offloaded."""
    has_whole_weights: bool
    """In the working precision, so that a sampler needs no copy."""

    def at_rest(self, accumulating: bool) -> Held: ...

    def in_pass(self, phase: Phase, reduced: float, accumulating: bool) -> Held:
        """`reduced` is the share of the trained parameters whose backward pass is over."""

    def in_update(self, accumulating: bool) -> Held: ...

    def in_inference(self) -> float:
        """Buffers on top of those at rest."""

    def update_traffic(self, passes: int) -> Traffic: ...

    def inference_traffic(self) -> Traffic: ...


def ring(size: float, ranks: int) -> float:
    """What a rank sends in one all-gather or reduce-scatter of that size. An all-reduce is both."""
    return size * (ranks - 1) / ranks
