"""Naming a rank that is slow step after step."""

import logging
import statistics
import time
from collections import Counter
from collections.abc import Sequence

import torch

from megatrain.distributed.mesh import Mesh

logger = logging.getLogger(__name__)

COMPARE_EVERY_S = 60.0
_SLOW_FACTOR = 1.25
_SLOW_COMPARISONS = 3


class Stragglers:
    def __init__(self, mesh: Mesh, hosts: Sequence[str]) -> None:
        self._mesh, self._hosts = mesh, hosts
        self.own_s, self.tokens = 0.0, 0
        """This rank's time outside collectives and its tokens, since the last comparison."""
        self._compared_s = 0.0
        self._slow_for: Counter[int] = Counter()

    def compare_if_due(self, elapsed_s: float) -> None:
        """Collective, with a time that all ranks agree on."""
        span_s, mesh = elapsed_s - self._compared_s, self._mesh
        if span_s < COMPARE_EVERY_S or mesh.world.size == 1:
            return
        # A host waits for its GPU in the same places whichever rank is slow, so there a probe tells.
        probe_s = time_matmuls(mesh.device) if mesh.device.type == "cuda" else 0
        own = [round(self.own_s * 1e6), round(probe_s * 1e9), self.tokens]
        self.own_s, self.tokens, self._compared_s = 0.0, 0, elapsed_s
        found, per_stage = mesh.world.gather_integers(own), mesh.world.size // mesh.degrees.pipeline
        slow = {
            first + rank: cause
            for first in range(0, len(found), per_stage)
            for rank, cause in slow_ranks(found[first : first + per_stage], span_s).items()
        }
        self._slow_for = Counter({rank: self._slow_for[rank] + 1 for rank in slow})
        for rank in [rank for rank in slow if self._slow_for[rank] == _SLOW_COMPARISONS][:8]:
            logger.warning(
                "Rank %d on %s keeps holding up the others: %s.", rank, self._hosts[rank], slow[rank]
            )


def slow_ranks(found: list[list[int]], span_s: float) -> dict[int, str]:
    """`found` has each rank's microseconds outside collectives, its probe's time and its tokens."""
    usual_us, usual_probe, usual_tokens = (
        statistics.median_low(column) for column in zip(*found, strict=True)
    )
    slow = {}
    for rank, (own_us, probe, tokens) in enumerate(found):
        fair_us = usual_us * max(1, tokens / max(1, usual_tokens))
        if probe > _SLOW_FACTOR * usual_probe:
            slow[rank] = f"its GPU takes {probe / usual_probe:.1f} times as long for a matrix product"
        elif usual_tokens and (extra := (own_us - fair_us) / 1e6 / span_s) > 1 - 1 / _SLOW_FACTOR:
            slow[rank] = f"they wait for it {min(1, extra):.0%} of the time"
    return slow


def time_matmuls(device: torch.device, size: int = 2048, count: int = 32) -> float:
    """The best of three, in seconds."""
    matrix, times = torch.full((size, size), 1 / size, dtype=torch.float16, device=device), []
    for _ in range(3):
        matrix[0, 0].item()
        began = time.perf_counter()
        for _ in range(count):
            product = matrix @ matrix
        product[0, 0].item()
        times.append(time.perf_counter() - began)
    return min(times)
