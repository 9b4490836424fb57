"""Going back from a divergence: to which checkpoint, over which batches, and when to stop trying."""

import hashlib
import json
import logging
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NoReturn

from megatrain.checkpoint.reader import Checkpoint
from megatrain.checkpoint.store import CheckpointStore
from megatrain.config.schema import Config
from megatrain.distributed.agreement import Ranks
from megatrain.distributed.launcher import is_restart
from megatrain.engines.engine import Engine
from megatrain.engines.loading import weight_shards
from megatrain.errors import UserError
from megatrain.io.storage import storage_errors
from megatrain.monitor.records import read_records
from megatrain.monitor.run_folder import RunFolder

logger = logging.getLogger(__name__)

INCIDENTS = "incidents.jsonl"
LayerFigures = Mapping[str, Mapping[str, float]]

_SAME_INCIDENT_STEPS = 100
# Momentum carries a bad gradient into the next updates, so the loss may rise well after it.
_FURTHER_BACK_STEPS = 20
_FROM_SCRATCH = ""
_OF_THE_UPDATES = {
    **dict.fromkeys(("optim", "data", "precision"), True),
    "train": {"batch_size", "batch_ramp", "max_steps", "max_tokens", "epochs"},  # The length sets the rate.
}


@dataclass
class Diverged(Exception):
    """Raised on every rank at once, before anything of `step` is saved."""

    step: int
    sound_step: int
    reason: str
    layers: LayerFigures
    """Each layer's figures on a calm batch."""
    measure: Callable[[], LayerFigures]
    """Collective. It gives those figures again, under the weights that the model then has."""


class Rollbacks:
    """A rollback is in the run folder before it takes effect, so a restart doesn't try the same again."""

    def __init__(self, config: Config, folder: RunFolder, ranks: Ranks) -> None:
        self._config, self._folder, self._ranks = config, folder, ranks
        deciding = json.dumps(config.model_dump(mode="json", include=_OF_THE_UPDATES), sort_keys=True)  # type: ignore[arg-type]
        self._settings = hashlib.sha256(deciding.encode()).hexdigest()[:16]
        self._settings_since = 0
        self._origin: dict[str, Any] | None = {"resume": _FROM_SCRATCH, "step": 0}
        """What the run began from, if that is known."""
        self._made: list[dict[str, Any]] = []

    def load(self, checkpoint: Checkpoint | None, is_own: bool) -> None:
        """Collective. What was tried under other settings, such as a rate since lowered, no longer counts."""
        saved = checkpoint.state.get("rollbacks", {}) if checkpoint else {}
        step = checkpoint.state["progress"]["step"] if checkpoint else 0
        if checkpoint:
            is_same = saved.get("settings") == self._settings
            self._settings_since = saved["settings_since"] if is_same and is_own else step
            self._origin = saved.get("origin") if is_own else {"resume": self._config.resume, "step": step}
        recorded = self._ranks.on_rank_zero(self._recorded)
        made = [each for each in saved.get("made", ()) if each["settings"] == self._settings]
        self._made = made + [each for each in recorded if each["event"] == "rollback" and each not in made]
        # A launcher that restarts failed ranks would make the same steps again each time.
        last = recorded[-1] if recorded else {}
        is_spent = last.get("event") == "stop" and last["tries"] >= self._config.guard.rollbacks
        if is_spent and step < last["step"] and self._ranks.reduce_integers([is_restart()], "max")[0]:
            raise UserError(last["message"])

    def _recorded(self) -> list[dict[str, Any]]:
        is_own = INCIDENTS in self._folder.owned.names()
        records = read_records(self._folder.path / INCIDENTS) if is_own else ()
        return [each for each in records if each.get("settings") == self._settings]

    def state(self, sound_step: int | None) -> dict[str, Any]:
        """Pruning spares the newest checkpoint up to `sound_step`."""
        state = {"settings": self._settings, "settings_since": self._settings_since, "origin": self._origin}
        spared = {} if sound_step is None else {"sound_step": max(sound_step, self._settings_since)}
        return state | {"made": self._made} | spared

    def record(self, incident: dict[str, Any]) -> None:
        """Collective."""
        self._ranks.on_rank_zero(lambda: self._folder.append(INCIDENTS, [incident]))

    def passes_over(self, step: int) -> bool:
        return any(each["passes_over"][0] <= step <= each["step"] for each in self._made)

    def wants_checkpoint(self, step: int) -> bool:
        """The weights from before the damage are saved on the way, in case it comes again."""
        return bool(self._made) and step == (self._made[-1]["passes_over"][0] - 1 or self._made[-1]["step"])

    def go_back(self, diverged: Diverged, store: CheckpointStore, engine: Engine) -> None:
        """Collective. The next start is from before the damage. It raises if the run isn't to try again."""
        step, sound, last = diverged.step, diverged.sound_step, self._made[-1] if self._made else None
        if step > self._settings_since + 1:  # The weights that these settings began with passed a step.
            sound = max(sound, self._settings_since)
        tries = last["tries"] if last and step <= last["step"] + _SAME_INCIDENT_STEPS else 0
        may_try = tries < self._config.guard.rollbacks
        store.wait()
        saved, origin = self._ranks.on_rank_zero(lambda: self._places(store, sound))
        sound_weights = store.path_of(saved[0]) if saved else self._config.resume if origin else None
        layer = self._first_to_move(diverged, engine, sound_weights) if sound_weights else None
        finding = f"diverged at step {step}: {diverged.reason}."
        finding += f" The first layer that moved is {layer[0]}, whose output {layer[1]}." if layer else ""
        incident = {"step": step, "reason": diverged.reason, "layer": layer and layer[0]}
        incident |= {"settings": self._settings, "tries": tries}

        places = (
            saved if origin is None else [*(each for each in saved if not self.passes_over(each)), origin]
        )
        if not places:
            incident["tries"] = self._config.guard.rollbacks
            self._stop(
                incident, f"{finding} It has no checkpoint from before step {sound + 1} to go back to."
            )
        # Not past a change of settings: those steps would be made again under the new ones.
        wanted = max(sound - _FURTHER_BACK_STEPS * tries * may_try, min(self._settings_since, sound))
        target = incident["back_to"] = next((each for each in places if each <= wanted), places[-1])

        def give_up_later_checkpoints() -> None:
            with storage_errors(f"go back to {store.path_of(target)}"):
                store.series.end_at(target if target in saved else None)

        self._ranks.on_rank_zero(give_up_later_checkpoints)
        if not may_try:
            finding += " Going back and passing over batches didn't help." * bool(tries)
            advice = "Lower optim.lr or lengthen optim.warmup, and run it again"
            self._stop(incident, f"{finding} {advice}: it goes on from step {target}, before the damage.")
        first = max(wanted, target) + 1
        self.record(incident | {"event": "rollback", "passes_over": [first, step], "tries": tries + 1})
        plan = f"It goes back to step {target}, and passes over steps {first} to {step}."
        logger.warning("The run %s %s", finding, plan)

    def _stop(self, incident: dict[str, Any], finding: str) -> NoReturn:
        self.record(incident | {"event": "stop", "message": f"the run {finding}"})
        raise UserError(f"the run {finding}")

    def _places(self, store: CheckpointStore, sound: int) -> tuple[list[int], int | None]:
        """The sound checkpoints' steps, newest first; and the origin's, if a run without any starts there."""
        with storage_errors(f"read {store.series.root.path}"):
            saved = [step for step in store.series.completed_steps() if step <= sound]
        resume = self._config.resume
        start = _FROM_SCRATCH if resume in ("auto", "required", "never") else resume
        origin, has_result = self._origin, any(self._folder.final.glob("*"))
        is_reachable = origin and origin["resume"] == start and origin["step"] <= sound and not has_result
        return saved, origin["step"] if origin and is_reachable else None

    def _first_to_move(self, diverged: Diverged, engine: Engine, sound: str) -> tuple[str, str] | None:
        """It overwrites the model, which is of no more use."""
        with suppress(UserError):
            with self._ranks.patiently():
                checkpoint, shards = Checkpoint.open(sound), weight_shards(engine)
                stored = (name for name in shards if f"model/{name}" in checkpoint.shapes)
                checkpoint.fill({f"model/{name}": shards[name] for name in stored})
            engine.refresh()
            return first_to_move(diverged.measure(), diverged.layers)
        return None


def first_to_move(before: LayerFigures, after: LayerFigures) -> tuple[str, str] | None:
    """The earliest layer whose output changed size, and how. A change spreads to all the layers after it."""
    sizes = {
        name: (figures["output_rms"], after[name]["output_rms"])
        for name, figures in before.items()
        if figures.get("output_rms")
    }
    moves = {name: abs(math.log(new / old)) if new > 0 else math.inf for name, (old, new) in sizes.items()}
    largest = min(10, max(moves.values(), default=0))
    moved = [name for name, move in moves.items() if move >= max(min(math.log(2), largest), largest / 4)]
    if not largest:
        return None
    name = next(
        (each for each in moved if each.startswith(f"{moved[0]}.")), moved[0]
    )  # A block's own matrix.
    return name, "went from an RMS of {:.3g} to {:.3g}".format(*sizes[name])
