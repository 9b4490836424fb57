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
    record = state.get("base") or state["reference"]
    recorded, run = Path(record["source"]), checkpoint.run_folder
    if not recorded.is_absolute():
        return str(record["source"])
    places = [recorded, Path(state.get("config", {}).get("model", {}).get("path") or recorded).expanduser()]
    if "folder" in state:  # It may have moved with the run folder, inside it or beside it.
        places.insert(0, run / os.path.relpath(recorded, state["folder"]))
    else:
        places += places_of_older_base(recorded, run)
    folders = list(dict.fromkeys(os.path.abspath(place) for place in places if place.is_dir()))
    for folder in folders if folders != [str(recorded)] else ():
        with suppress(UserError):
            if fingerprint_weights(find_weight_files(folder, None, allow_pickle)) == record["fingerprint"]:
                return folder
    return str(recorded)
