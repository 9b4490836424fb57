"""Reading the run folders and checkpoints of earlier versions, so that their runs go on as they began."""

import glob
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import yaml

from megatrain.config.chat import Dropped
from megatrain.models.hf.images import INNER_TOWER
from megatrain.monitor.run_folder import CONFIG_HEADER, LOGS, RunFolder, is_record_up_to

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

ORIGIN = "copied_from.txt"
"""The file in an older run's `base/` that names the `model.path` which it is a copy of."""


def run_id_of(state: Mapping[str, Any]) -> str | None:
    """The id of the run that wrote a checkpoint. An older run is known by its `output_dir`."""
    return state.get("run") or (_id_from(state["config"]) if "config" in state else None)


def is_older_id(run_id: str | None) -> bool:
    """Such an id changed when the run's folder moved, so another one doesn't prove another run."""
    return run_id is not None and run_id.startswith("in ")


def origins_in(state: Mapping[str, Any], run: Path) -> dict[str, dict[str, Any]]:
    """A checkpoint's `origins`. An older one has only paths, and its run folder says which it has copied."""
    if "origins" in state or "config" not in state:
        return dict(state.get("origins", {}))
    model, ppo = state["config"]["model"], state["config"].get("rl", {}).get("ppo", {})
    named = {
        "model.path": (model["path"], "base"),
        "rl.ppo.value_model": (ppo.get("value_model"), "value_base"),
    }
    origins: dict[str, dict[str, Any]] = {}
    for setting, (path, name) in named.items():
        if path:
            is_copied = (run / name / ORIGIN).is_file()
            folder = os.path.abspath(os.path.expanduser(path)) if _is_local(path) else None
            origins[setting] = {"path": path, "folder": folder, "copy": name if is_copied else None}
    if model["path"]:
        origins["model.path"]["options"] = [model["revision"], model["from_scratch"]]
    return origins


def places_of_older_base(recorded: Path, run: Path) -> list[Path]:
    """An older run has no copy of another's `final/`, but that run sets it aside when it writes a new one."""
    aside = (f"{kind}_*/{glob.escape(recorded.name)}" for kind in ("kept", "earlier"))
    return [run / "base", *(place for pattern in aside for place in sorted(recorded.parent.glob(pattern)))]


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


def _is_local(path: str) -> bool:
    """Whether it names a folder, and not a URL or a hub id such as `name` or `owner/name`."""
    first, *rest = path.split("/")
    looks_local = (
        path.startswith((".", "/", "~")) or os.path.isdir(first) or len(rest) > 1 or rest == ["final"]
    )
    return looks_local and "://" not in path


def _id_from(config: Mapping[str, Any]) -> str:
    return f"in {config.get('output_dir')}"


def kernels_in(state: Mapping[str, Any]) -> dict[str, str]:
    """A checkpoint's choices of kernels. An older run made none, and its float8 had only one recipe."""
    if "kernels" not in state and state.get("config", {}).get("model", {}).get("float8"):
        return {"float8": "rowwise", "float8 experts": "bf16"}
    return state.get("kernels", {})


def architecture_as_begun(architecture: "PreTrainedConfig", state: Mapping[str, Any]) -> "PreTrainedConfig":
    """Older runs took only a vision model's text half, and from scratch they kept a `quantization_config`."""
    from megatrain.models.hf.architecture import has_text_half  # Reading a checkpoint needs no transformers.

    saved = state["model"].get("architecture", {})
    if has_text_half(architecture) and saved.get("model_type") not in (None, architecture.model_type):
        architecture = architecture.get_text_config()
    if stated := saved.get("quantization_config"):
        architecture.quantization_config = stated
    return architecture


def trained_inner_towers(keys: Iterable[str]) -> bool:
    """Whether the run has optimizer state for encoders inside its decoder, which new runs freeze."""
    return any(key.startswith("optimizer/") and INNER_TOWER.fullmatch(key) for key in keys)


def began_without_adapter(state: Mapping[str, Any], base_fingerprint: str) -> bool:
    """An older run passed over an adapter that lay beside its starting weights."""
    return bool(state["model"].get("frozen weights") == base_fingerprint)


def began_without_carrying(state: Mapping[str, Any]) -> bool:
    """An older run's checkpoints lack the source's tensors that `transformers` ignores."""
    return "config" in state and "origins" not in state


def began_without_balancing(state: Mapping[str, Any]) -> bool:
    """An older run recorded no rule for its experts: it added the model's own loss, or nothing."""
    return "config" in state and "moe" not in state


def began_with_fused_matrices_whole(state: Mapping[str, Any]) -> bool:
    """An older run's Muon orthogonalized a fused projection as one matrix."""
    optimizers = [saved for key, saved in state.items() if key.endswith("optimizer") and saved]
    return any(o["name"] == "muon" for o in optimizers) and not any("in_parts" in o for o in optimizers)


def generators_in(state: Mapping[str, Any]) -> dict[str, Any]:
    """Format 1 lists each rank's random generators in the state that all ranks share."""
    return {str(rank): each for rank, each in enumerate(state.get("random", []))}


def chat_rules_in(chat: Mapping[str, Any]) -> dict[str, Any]:
    """Before these keys, a template could drop any text, and a spelled-out marker was a token."""
    rules = {"markers": "tokens", "allow_dropped": list(get_args(Dropped))}
    is_older = "train_on" in chat and chat.get("markers", "tokens") == "tokens"
    return {key: chat.get(key, value) for key, value in rules.items() if is_older}
