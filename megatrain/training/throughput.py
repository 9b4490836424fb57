"""How fast a run goes and what it uses, over the steps since it last logged."""

import math
import time
from collections.abc import Sequence
from typing import Any, Protocol, TypeVar

from megatrain.distributed.mesh import Mesh
from megatrain.monitor.hardware import peak_memory_bytes
from megatrain.training.intake import BatchTotals
from megatrain.training.task import Stepper, StepResult

Row = TypeVar("Row", contravariant=True)


class Gauge(Protocol[Row]):
    """What an objective may offer as its `gauge`. Both methods work on the host."""

    def flops(self, rows: Sequence[Row]) -> float: ...

    def target_bytes(self, rows: Sequence[Row]) -> int:
        """The length of the targets' text; 0 where the loss is no cross-entropy per target."""


def gauge_of(stepper: Stepper[Any]) -> Gauge[Any] | None:
    return getattr(stepper.learners[""].objective, "gauge", None)


def bits_per_byte(summed_cross_entropy: float, target_bytes: float) -> float:
    return summed_cross_entropy / math.log(2) / target_bytes


class Throughput:
    def __init__(self, gauge: Gauge[Any] | None, mesh: Mesh, peak_tflops: float | None) -> None:
        self._gauge, self._mesh, self._peak_tflops = gauge, mesh, peak_tflops
        self.restart()

    def restart(self) -> None:
        self._start, self._tokens, self._waited_s, self._own_flops = time.monotonic(), 0, 0.0, 0.0

    def leave_out(self, seconds: float) -> None:
        self._start += seconds

    def add(self, rows: Sequence[Any], totals: BatchTotals, result: StepResult) -> None:
        self._tokens += totals.tokens + result.generated_tokens
        self._waited_s += totals.waited_s
        if self._gauge and not math.isnan(result.loss):
            self._own_flops += self._gauge.flops(rows)

    @property
    def tokens_per_s(self) -> float:
        return self._tokens / (time.monotonic() - self._start)

    def metrics(self, rows: Sequence[Any], totals: BatchTotals, result: StepResult) -> dict[str, float]:
        """Collective, with the step that was added last."""
        seconds, ranks = time.monotonic() - self._start, self._mesh.world
        own_bytes = self._gauge.target_bytes(rows) if self._gauge else 0
        own = [round(self._own_flops / 1e3), own_bytes, peak_memory_bytes(self._mesh.device)]
        kiloflops, text_bytes, memory = zip(*ranks.gather_integers(own), strict=True)
        metrics = {
            "tokens_per_s": self._tokens / seconds,
            "data_wait": min(1.0, self._waited_s / seconds),
            "peak_memory_gib": max(memory) / 2**30,
        }
        if self._gauge:
            metrics["tflops"] = sum(kiloflops) / 1e9 / seconds / ranks.size
        if self._gauge and self._peak_tflops:
            metrics["mfu"] = metrics["tflops"] / self._peak_tflops
        if any(text_bytes):
            cross_entropy = result.metrics.get("cross_entropy", result.loss)
            metrics["bits_per_byte"] = bits_per_byte(cross_entropy * totals.targets, sum(text_bytes))
        return metrics
