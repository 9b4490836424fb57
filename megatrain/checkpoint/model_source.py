"""What `model.path` names: a hub model, a Hugging Face folder, a run folder or a checkpoint."""

import os
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedModel

from megatrain.checkpoint.export import export_checkpoint
from megatrain.checkpoint.reader import Checkpoint
from megatrain.checkpoint.weights import ModelWeights
from megatrain.config.schema import Config, ModelConfig
from megatrain.distributed.agreement import Ranks
from megatrain.errors import UserError
from megatrain.models.hf.weight_files import find_weight_files, fingerprint_weights, read_pretrained

_ORIGIN = "copied_from.txt"


class ModelSource:
    def __init__(self, path: str, settings: ModelConfig) -> None:
        self._settings, path = settings, os.path.expanduser(path)
        if os.path.isfile(path):
            raise UserError(
                f"model.path: {path} is a file; give the folder that holds the model's config.json"
            )
        self.checkpoint = Checkpoint.find(path)
        if self.checkpoint is None and _is_missing_folder(path):
            raise UserError(f"model.path: there is no folder {path}")
        self.location = str(self.checkpoint.model_folder()) if self.checkpoint else path
        """A folder or hub id with the config and the tokenizer."""

    @classmethod
    def for_run(cls, config: Config) -> "ModelSource":
        """A run outlives the checkpoint that it started from: it has its own copy of what it still needs."""
        path, folder = config.model.path, Path(config.output_dir).expanduser()
        if path is None:
            raise UserError("model.path is not set; give a hub id, a Hugging Face folder or a run folder")
        if config.resume != "never":
            origin = folder / "base" / _ORIGIN
            if origin.is_file() and origin.read_text() == path:
                return cls(str(origin.parent), config.model)
            if _is_missing_folder(path) and any(folder.glob("checkpoints/latest")):
                return cls(str(folder), config.model)
        return cls(path, config.model)

    @cached_property
    def files(self) -> list[Path]:
        """The weight files, fetched on first use. A checkpoint has none."""
        if self.checkpoint or self._settings.from_scratch:
            return []
        return find_weight_files(self.location, self._settings.revision, self._settings.allow_pickle)

    @property
    def has_weights(self) -> bool:
        return not self._settings.from_scratch and bool(self.checkpoint or self.files)

    def read(self, meta_model: PreTrainedModel) -> Iterable[tuple[str, torch.Tensor]]:
        if self.checkpoint is None:
            return read_pretrained(meta_model, self.files)
        return ModelWeights.of(
            self.checkpoint, self._settings.trust_remote_code, self._settings.allow_pickle
        ).tensors

    def generation_config(self) -> GenerationConfig:
        try:
            return GenerationConfig.from_pretrained(self.location, revision=self._settings.revision)
        except OSError:
            return GenerationConfig()

    def kept_in(self, folder: Path, ranks: Ranks) -> "ModelSource":
        """Collective. The same weights, copied if they are in a checkpoint, which pruning could remove."""
        checkpoint, settings = self.checkpoint, self._settings
        if checkpoint is None or not self.has_weights:
            return self

        def copy() -> None:
            export_checkpoint(
                checkpoint,
                folder,
                replace=True,
                trust_remote_code=settings.trust_remote_code,
                allow_pickle=settings.allow_pickle,
            )
            (folder / _ORIGIN).write_text(str(settings.path))

        ranks.on_rank_zero(copy)
        return ModelSource(str(folder), settings)

    def record(self) -> dict[str, Any]:
        """Where the weight files are, and their fingerprint."""
        is_local = os.path.isdir(self.location)
        return {
            "source": os.path.abspath(self.location) if is_local else self.location,
            "revision": None
            if is_local or not self.files
            else self.files[0].parent.name,  # The hub's commit.
            "fingerprint": fingerprint_weights(self.files),
        }


def _is_missing_folder(path: str) -> bool:
    """As opposed to a hub id, which is `name` or `owner/name`."""
    looks_local = path.startswith((".", "/")) or path.count("/") > 1 or os.path.isdir(path.partition("/")[0])
    return looks_local and "://" not in path and not os.path.exists(path)
