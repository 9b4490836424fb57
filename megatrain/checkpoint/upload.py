"""Publishing an exported model on the Hugging Face Hub."""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path

from huggingface_hub import HfApi
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from megatrain.checkpoint.adapters import ADAPTER_CONFIG
from megatrain.checkpoint.model_card import model_card
from megatrain.checkpoint.reader import Checkpoint
from megatrain.errors import UserError
from megatrain.io.storage import storage_errors

# What an earlier upload may have left, and a loader would take for part of this model.
_STALE = ["*.safetensors", "model.safetensors.index.json", "config.json", ADAPTER_CONFIG]
_ADVICE = "log in with `hf auth login` or HF_TOKEN, with a token that may write there"


def upload(checkpoint: Checkpoint, repository: str, export: Callable[[Path], None], public: bool) -> None:
    """`export` writes the model to a new folder. Nothing is created on the Hub until that has succeeded."""
    try:
        validate_repo_id(repository)
    except HFValidationError:
        repository = ""
    if "/" not in repository:
        raise UserError("name the repository as hf://USER/NAME")
    with tempfile.TemporaryDirectory(prefix="megatrain-") as temporary:
        export(folder := Path(temporary, "model"))
        if is_adapter := (folder / ADAPTER_CONFIG).exists():
            _forget_local_base(folder / ADAPTER_CONFIG)
        card = model_card(checkpoint, repository.partition("/")[2], is_adapter)
        (folder / "README.md").write_text(card, encoding="utf-8")
        api = _open_repository(repository, public)
        with storage_errors(f"upload to hf://{repository}", _ADVICE):
            api.upload_folder(
                repo_id=repository,
                folder_path=folder,
                delete_patterns=_STALE,
                commit_message="Upload the model",
            )


def _open_repository(repository: str, public: bool) -> HfApi:
    api = HfApi()
    with storage_errors(f"create hf://{repository}", _ADVICE):
        api.create_repo(repository, private=not public, exist_ok=True)
        is_public = not api.model_info(repository).private
    if is_public and not public:
        raise UserError(f"hf://{repository} exists and is public; pass --public to upload to it")
    if public and not is_public:
        raise UserError(f"hf://{repository} exists and is private; drop --public, or change that on the Hub")
    return api


def _forget_local_base(path: Path) -> None:
    config = json.loads(path.read_bytes())
    if Path(config["base_model_name_or_path"]).is_absolute():
        path.write_text(json.dumps(config | {"base_model_name_or_path": None}, indent=2))
        print("warning: the adapter's base is a local folder, so the upload doesn't name it")
