"""Run folders and checkpoints from before a run recorded what it wrote and had an id."""

from collections.abc import Mapping
from typing import Any

import yaml

from megatrain.monitor.run_folder import CONFIG_HEADER, LOGS, RunFolder, is_record_up_to

ORIGIN = "copied_from.txt"
"""In such a run's `base/`, the `model.path` that it is a copy of."""


def run_id_of(state: Mapping[str, Any]) -> str | None:
    """The id of the run that wrote a checkpoint. An older run is known by its `output_dir`."""
    return state.get("run") or (_id_from(state["config"]) if "config" in state else None)


def adopt_older_run(folder: RunFolder) -> None:
    """Give an older run its record. What can't be told from a user's file counts as edited, and is kept."""
    status, config = folder.status(), folder.config()
    if folder.has_run() or status.keys() != {"status", "step", "reason"}:
        return
    as_written = CONFIG_HEADER + yaml.safe_dump(config, sort_keys=False, allow_unicode=True)
    for path in folder.path.iterdir():
        name = path.name
        if name == "final" or (name in ("base", "value_base") and (path / ORIGIN).is_file()):
            folder.owned.adopt(name, as_it_is=False)
        elif not path.is_file():
            continue
        elif name in LOGS:
            with path.open("rb") as lines:
                folder.owned.adopt(name, all(is_record_up_to(line, float("inf")) for line in lines))
        elif name == "config.yaml":
            folder.owned.adopt(name, path.read_bytes() == as_written.encode())
        elif name in ("train.log", "expert_loads.json", "wandb_id.txt", "aim_id.txt", "stage.json"):
            folder.owned.adopt(name)
    if "output_dir" in config:
        folder.set_run_id(_id_from(config))
    folder.owned.adopt("status.json")  # Last, so that a kill leaves it all to do again.


def _id_from(config: Mapping[str, Any]) -> str:
    return f"in {config.get('output_dir')}"
