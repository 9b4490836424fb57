"""`data_positions.jsonl`: the place in the data before some steps, from which any step's rows are found."""

import base64
import json
import os
import zlib
from typing import Any

from megatrain.config.schema import Config
from megatrain.data.batch import Position
from megatrain.data.stream.mix import SKIPS
from megatrain.distributed.mesh import Mesh
from megatrain.monitor.records import POSITIONS
from megatrain.monitor.run_folder import RunFolder
from megatrain.training.intake import StepData
from megatrain.training.run_state import RunState


def steps_between_positions(batch_size: int) -> int:
    """A position has an entry for each row of a batch, so large batches write fewer."""
    return 10 if batch_size <= 256 else 100


class PositionLog:
    def __init__(self, config: Config, stage: str, state: RunState, mesh: Mesh, folder: RunFolder) -> None:
        self._config, self._stage, self._state, self._mesh, self._folder = config, stage, state, mesh, folder
        self._first_step, self._due = state.progress.step + 1, 0

    def record(self, data: StepData) -> None:
        """Collective. The state must still have the position before the step. A later record replaces it."""
        step, ranks = data.agreed.step, self._mesh.data
        starts = self._state.weight_starts
        is_due = step >= self._due or data.batches > 1 or step in starts.values()
        if not (is_due and self._mesh.replica.is_first):
            return
        self._due = step + steps_between_positions(self._config.train.batch_size)
        before = self._state.position or {}
        # A checkpoint's position is read as it is needed, and each rank has read only its own part.
        keys = list(before) if isinstance(before, dict) else [*data.batch.position, SKIPS]
        first_keys = set(ranks.broadcast(keys))
        own = {
            key: before[key] for key in keys if key in before and (ranks.is_first or key not in first_keys)
        }
        parts = ranks.gather(json.dumps(own, separators=(",", ":")))
        if not ranks.is_first:
            return
        record = {
            "step": step,
            "launch": self._first_step,
            "batches": data.batches,
            "weight_starts": starts,
            "batch_hash": data.totals.batch_hash,
            "position": base64.b64encode(zlib.compress("\n".join(parts).encode())).decode(),
        }
        self._folder.append(POSITIONS, [record | (self._launch() if step == self._first_step else {})])

    def _launch(self) -> dict[str, Any]:
        """What else decides the rows, which stays the same until the next launch."""
        return {
            "stage": self._stage,
            "working_folder": os.getcwd(),
            "config": self._config.model_dump(mode="json"),
            "catalog": self._state.catalog.as_json(),
        }


def position_in(record: dict[str, Any]) -> Position | None:
    parts = zlib.decompress(base64.b64decode(record["position"])).splitlines()
    return {key: value for part in parts for key, value in json.loads(part).items()} or None
