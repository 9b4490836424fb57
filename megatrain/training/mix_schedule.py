"""Sources' weights that start after a duration, such as `80%`, `10B tokens` or `2 epochs`.

A loader goes by steps and reads ahead of the run's clock. So when the run reaches a duration, that gets its
step, and the loader is opened again after the last batch that was used, as in a resume.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from megatrain.config.data import DataConfig
from megatrain.config.durations import parse_span
from megatrain.data.batch import Loader, LoaderPlan
from megatrain.distributed.mesh import Mesh
from megatrain.training.run_state import RunState


class MixSchedule:
    def __init__(
        self,
        data: DataConfig,
        open_loader: Callable[[DataConfig, LoaderPlan], Loader[Any]],
        plan: Callable[[], LoaderPlan],
        state: RunState,
        mesh: Mesh,
    ) -> None:
        self._data, self._open, self._plan, self._state, self._mesh = data, open_loader, plan, state, mesh
        self._spans = {start: parse_span(start) for start in data.durations}
        self._note_reached()
        self._loader = open_loader(data.by_step(state.weight_starts), plan())

    def loader(self) -> Loader[Any]:
        """Collective. The loader that has the next step's batch."""
        if self._note_reached():
            parts = self._mesh.data.gather(self._state.position)
            plan = replace(self._plan(), position={key: part[key] for part in parts for key in part})
            with self._mesh.world.together():
                self._loader.close()
                self._loader = self._open(self._data.by_step(self._state.weight_starts), plan)
        return self._loader

    def close(self) -> None:
        self._loader.close()

    def _note_reached(self) -> bool:
        state = self._state
        reached = {
            start: state.progress.step + 1
            for start, span in self._spans.items()
            if start not in state.weight_starts
            and state.length.read(state.progress.clock, span.unit) >= span.amount * (1 - 1e-12)
        }
        state.weight_starts = state.weight_starts | reached
        return bool(reached)
