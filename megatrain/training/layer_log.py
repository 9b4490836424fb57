"""`log.layers_every`: measuring the steps that are due, and writing their figures."""

from collections.abc import Iterator
from contextlib import contextmanager

from megatrain.learning.layers import layer_statistics
from megatrain.learning.learner import Learner
from megatrain.learning.runtime import Runtime
from megatrain.monitor.progress import Progress
from megatrain.training.run_state import RunState


class LayerLog:
    def __init__(self, runtime: Runtime, state: RunState, learner: Learner) -> None:
        self._every, self._metrics = runtime.config.log.layers_every, runtime.metrics
        self._length, self._learner, self._last = state.length, learner, state.progress

    @contextmanager
    def measuring(self, after: Progress) -> Iterator[None]:
        """Collective. The block takes the step that will bring the run about so far."""
        before, self._last = self._last, after
        if not self._length.is_due(self._every, before, after):
            yield
            return
        with layer_statistics(self._learner) as statistics:
            yield
        if self._metrics:
            self._metrics.write_layers(after.step, statistics.figures, statistics.blocks)
