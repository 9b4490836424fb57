"""Finding the weights that a run kept frozen, as LoRA's base or as its reference, after folders moved."""

import os
from contextlib import suppress
from pathlib import Path

from megatrain.checkpoint.older import places_of_older_base
from megatrain.checkpoint.reader import Checkpoint
from megatrain.errors import UserError
from megatrain.models.hf.weight_files import find_weight_files, fingerprint_weights


def frozen_location(checkpoint: Checkpoint, allow_pickle: bool = False) -> str:
    """A folder that has those weights now, or else the folder or hub id that the checkpoint recorded."""
    state = checkpoint.state
    named = state.get("config", {}).get("model", {}).get("path")
    # The first release recorded only a reference's fingerprint.
    record = state.get("base") or state.get("reference") or {}
    source = str(record.get("source") or named)
    wanted = record.get("fingerprint") or state.get("model", {}).get("frozen weights")
    if record and not os.path.isabs(source):
        return source
    recorded, run = Path(source).expanduser(), checkpoint.run_folder
    places = [recorded, Path(named or source).expanduser()]
    if "folder" in state:  # It may have moved with the run folder, inside it or beside it.
        places.insert(0, run / os.path.relpath(recorded, state["folder"]))
    else:
        places += places_of_older_base(recorded, run)
    folders = list(dict.fromkeys(os.path.abspath(place) for place in places if place.is_dir()))
    for folder in folders if folders != [str(recorded)] else ():
        with suppress(UserError):
            if fingerprint_weights(find_weight_files(folder, None, allow_pickle)) == wanted:
                return folder
    return source
