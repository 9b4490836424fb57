"""Which checkpoint a run starts from, and whether it may."""

import datetime
import logging
import os
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Any

from megatrain.building.locations import START
from megatrain.checkpoint.older import chat_rules_in, is_older_id, run_id_of
from megatrain.checkpoint.reader import Checkpoint
from megatrain.checkpoint.snapshots import Snapshots
from megatrain.checkpoint.store import CheckpointStore
from megatrain.config.loading import differences, flatten
from megatrain.config.schema import Config
from megatrain.distributed.agreement import Ranks
from megatrain.errors import UserError, in_lines
from megatrain.models.hf.rotary import is_rotary_key
from megatrain.monitor.run_folder import RunFolder

logger = logging.getLogger(__name__)


def check_fresh_start(config: Config, store: CheckpointStore) -> None:
    """Collective. `resume: never` sets aside what is in the run folder, but can't move a `checkpoint.dir`."""
    if config.resume == "never" and config.checkpoint.dir and (own := store.newest_usable()):
        raise UserError(f"resume: never, but checkpoint.dir already holds {own.path}; pick an empty one")


def find_start(
    config: Config, store: CheckpointStore, snapshots: Snapshots, ranks: Ranks
) -> Checkpoint | None:
    """Collective. A branch goes on from its own checkpoints once it has any, so one command serves both."""
    store.claim(snapshots.leftovers.launches)
    own = store.newest_usable()
    if config.resume != "never":
        own = snapshots.newer_than(own, RunFolder(config.output_dir)) or own
    if config.resume == "required" and own is None:
        raise UserError(f"resume: required, but the run in {config.output_dir} has no checkpoint")
    if config.resume == "auto" and own is None:
        ranks.on_rank_zero(lambda: _refuse_to_start_over(config, None))
    if config.resume in ("auto", "required", "never"):
        return own
    if own is not None and (own.state.get("config") or {}).get("resume") == config.resume:
        return own
    with ranks.together():
        named = Checkpoint.open(config.resume)
    if own is None:
        ranks.on_rank_zero(lambda: _refuse_to_start_over(config, named))
        named.verify(ranks)
        return named
    if Path(named.path).resolve() != Path(own.path).resolve():
        raise UserError(
            f"resume: {config.output_dir} already holds another history, up to {own.path}; "
            f"give a new output_dir to branch from {named.path}"
        )
    return own


def _refuse_to_start_over(config: Config, named: Checkpoint | None) -> None:
    """Another history would replace the records and the model of a run whose checkpoints have moved."""
    folder = RunFolder(config.output_dir)
    if not folder.has_run() or (named and run_id_of(named.state) == folder.run_id()):
        return
    step, earlier_dir = folder.status().get("step"), flatten(folder.config()).get("checkpoint.dir")
    if _has_result(folder) or (step and earlier_dir != config.checkpoint.dir):
        own = folder.path / "checkpoints"
        afresh = "give the branch a new output_dir" if named else "pass --resume never to start afresh"
        raise UserError(
            f"the run in {folder.path} reached step {step}, saving to {earlier_dir or own}, but "
            f"{config.checkpoint.dir or own} has no checkpoint; restore them or set checkpoint.dir, "
            f"or {afresh}"
        )


def _has_result(folder: RunFolder) -> bool:
    status = folder.status()
    has_saved = status.get("step") and status.get("status") in ("stopped", "finished")
    return bool(has_saved) or ("final" in folder.owned.names() and any(folder.final.glob("*")))


def own_run_id(config: Config, store: CheckpointStore, own: Checkpoint | None) -> str:
    """The id that the run goes on under. `own` is the newest in its checkpoints folder, whoever wrote it."""
    folder = RunFolder(config.output_dir)
    run_id, writer = folder.run_id(), own and run_id_of(own.state)
    if not (own and writer):
        return run_id or secrets.token_hex(8)
    saved, takes_over = own.state["config"], config.resume == "required"
    if writer == run_id:
        is_own = True
    elif run_id and not is_older_id(run_id) and (_has_result(folder) or store.series.has_one_of(run_id)):
        is_own = False
    else:
        elsewhere = config.checkpoint.dir or (folder.path / "checkpoints").is_symlink()
        is_inside = not (elsewhere or saved["checkpoint"].get("dir"))
        # A host that is replaced has lost its run folder, or has one from a launch that never saved.
        is_same_place = os.path.abspath(saved["output_dir"]) == os.path.abspath(config.output_dir)
        is_same_dir = flatten(folder.config()).get("checkpoint.dir") == config.checkpoint.dir
        is_replaced = is_same_place and (run_id is None or is_same_dir)
        is_own = is_inside or is_replaced or (run_id is None and takes_over)
    if is_own and (takes_over or not _is_used_by_another_folder(own, store, folder)):
        return writer
    raise UserError(
        f"{own.path} is another run's checkpoint, made in {own.state.get('folder', saved['output_dir'])}. "
        "Give this run an output_dir and a checkpoint.dir of its own, and add --resume with that path to "
        "branch from it. To take that run's place instead, pass --resume required in a copy of its folder "
        "or in a new one."
    )


def _is_used_by_another_folder(own: Checkpoint, store: CheckpointStore, folder: RunFolder) -> bool:
    """A copy of a run folder has the same id, and would prune the checkpoints that they share."""
    if own.state.get("saved_in") != store.place:
        return False
    writer = RunFolder(own.state["folder"])
    with suppress(OSError):
        return writer.run_id() == own.state["run"] and not writer.path.samefile(folder.path)
    return False


def check_resume(checkpoint: Checkpoint, config: Config, model: dict[str, Any]) -> None:
    """Refuse a model or method that contradicts the checkpoint, and list the settings that changed."""
    saved = checkpoint.state
    if "config" not in saved:  # Imported or averaged: the tensors' shapes are the check.
        return
    rotary, changed = rotary_changes(checkpoint, model), differences(saved["model"], model)
    if any("rope_parameters" in key for key in flatten(model)):
        changed = {key: line for key, line in changed.items() if not key.endswith("max_position_embeddings")}
    if changed := {key: line for key, line in changed.items() if key not in rotary}:
        raise UserError(
            f"can't resume from {checkpoint.path}, made with another model or method:"
            f"{in_lines(changed.values())}\n"
            "Restore these, or start a new run in another output_dir (model.path may name this checkpoint)."
        )
    _require_same_base(checkpoint, config)
    lines = in_lines(rotary.values())
    if rotary and not _asks_for_rotary_change(saved["config"], config):
        raise UserError(
            f"can't resume from {checkpoint.path}, made with other rotary positions:{lines}\n"
            "Restore them, or name the new ones in model.overrides."
        )
    if rotary:
        logger.warning("The weights and optimizer go on under other rotary positions:%s", lines)
    if settings := differences(saved["config"], config.model_dump(mode="json")):
        logger.info(
            "Settings changed since the checkpoint:%s", "".join(f"\n  {line}" for line in settings.values())
        )


def require_grown_model(place: Checkpoint, origins: dict[str, Any]) -> None:
    """The place has no weights, so a slip in the command would go on from any others."""
    if origins.get(START, {}).get("fingerprint") != place.state["grown"]:
        raise UserError(
            f"resume: {place.path} is the place of a grown model, and model.path gives other weights. Set it "
            f"to {os.path.dirname(place.path)}, without model.from_scratch"
        )
    logger.info("The grown model starts with a new optimizer state.")


def _require_same_base(checkpoint: Checkpoint, config: Config) -> None:
    """µP's rates fit only the initial values that were drawn for the same base."""
    changed = differences(checkpoint.state["config"], config.model_dump(mode="json"))
    if lines := [changed[key] for key in ("optim.base_width", "optim.base_depth") if key in changed]:
        raise UserError(
            f"can't resume from {checkpoint.path}, made with other µP settings:{in_lines(lines)}\n"
            "Restore these, or start a new run in another output_dir (model.path may name this checkpoint)."
        )


def rotary_changes(checkpoint: Checkpoint, model: dict[str, Any]) -> dict[str, str]:
    changed = differences(checkpoint.state.get("model", model), model)
    return {key: line for key, line in changed.items() if "rope_parameters" in key}


def _asks_for_rotary_change(saved: dict[str, Any], config: Config) -> bool:
    """Whether the change is meant, and isn't just a resume that has lost the run's overrides."""
    before, now = (
        any(map(is_rotary_key, flatten(overrides)))
        for overrides in (saved["model"]["overrides"], config.model.overrides)
    )
    return now or (bool(config.new_data) and not before)


def with_fixed_date(config: Config, ranks: Ranks) -> Config:
    """Collective. A run keeps its first day and its chat rules, so a resume gets the same rows."""
    earlier = ranks.on_rank_zero(lambda: {"date": datetime.date.today().isoformat()} | _earlier_chat(config))
    kept = {
        key: value for key, value in chat_rules_in(earlier).items() if key not in config.chat.model_fields_set
    }
    kept["date"] = config.chat.date or datetime.date.fromisoformat(earlier["date"])
    return config.model_copy(update={"chat": config.chat.model_copy(update=kept)})


def _earlier_chat(config: Config) -> dict[str, Any]:
    """The chat settings in the run folder, or else in the checkpoint that the run will go on from."""
    if config.resume == "never":
        return {}
    named = None if config.resume in ("auto", "required") else config.resume
    for location in (None, *filter(None, (config.checkpoint.dir, named))):
        # The run itself says what is wrong with a checkpoint.
        with suppress(UserError, KeyError, TypeError, ValueError):
            state = Checkpoint.open(location).state if location else RunFolder(config.output_dir).config()
            chat = (state.get("config") or state)["chat"]
            return dict(chat, date=datetime.date.fromisoformat(str(chat["date"])).isoformat())
    return {}
